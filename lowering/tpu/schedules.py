"""What each step of the matmul kernel's grid reads, multiplies and stores.

A block is fetched one step ahead, and only if its index changes. So steps with no work come first,
and name the blocks of the next step that has some: they then cost neither traffic nor a stall.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jblas.lowering import tile_lists
from jblas.lowering.structured import StructuredGemm
from jblas.lowering.tpu.tiles import Tiles, written_dtype
from jblas.primitives.structure import TRIANGULAR

PARALLEL, IN_ORDER = pltpu.PARALLEL, pltpu.ARBITRARY


class Term(NamedTuple):
    """A way to multiply a step's blocks, and when it applies.

    Attributes:
      inside: the start and end of the part of the blocks that is summed, or None for all.
      factor: for a structured factor, "diagonal" or "mirrored" if its block is not as stored.
    """

    when: Any
    inside: tuple[Any, Any] | None = None
    factor: str = ""


@dataclasses.dataclass(frozen=True)
class Step:
    """Each condition and index is a scalar, traced or not.

    Attributes:
      blocks: indices by name: "batch"; "m", "n" and "k" for the factors; "M" and "N" for the
        result; "i" and "j" for the stored triangle of a symmetric factor.
      starts: whether a new sum starts here.
      ends: whether the sum is then complete, and is stored.
      mirrors: whether it stores the last sum's mirror image.
      rows: the start and end of the block's rows that it stores, or None for all.
      is_new: with `rows`, whether the block's other rows are still to be cleared.
    """

    blocks: dict[str, Any]
    terms: Sequence[Term]
    starts: Any
    ends: Any
    mirrors: Any = False
    rows: tuple[Any, Any] | None = None
    is_new: Any = False


@dataclasses.dataclass(frozen=True)
class Schedule:
    """All tiles, each with all steps along k. The grid starts with the flattened batch."""

    problem: StructuredGemm
    tiles: Tiles

    # Cores may share out the batch and the result's tiles, but not the steps of one sum.
    semantics: ClassVar[tuple[Any, ...]] = PARALLEL, PARALLEL, PARALLEL, IN_ORDER

    @property
    def result_batch(self) -> tuple[int, ...]:
        return self.problem.gemm.batch_shape

    @property
    def grid(self) -> tuple[int, ...]:
        return math.prod(self.result_batch), *map(self.count, "mnk")

    @property
    def share_of_work(self) -> float:
        """Of the multiplications in the whole gemm."""
        return 1

    @property
    def keeps_sums(self) -> bool:
        """Whether a sum outlasts a step."""
        return self.count("k") > 1 or type(self) is not Schedule

    @property
    def overwritten(self) -> str | None:
        """The operand whose memory becomes the result."""
        return "c" if self.can_overwrite("c") else None

    def can_overwrite(self, name: str) -> bool:
        gemm = self.problem.gemm
        x = getattr(gemm, name)
        is_alike = x is not None and (x.shape, x.dtype) == (gemm.shape, gemm.out_dtype)
        return is_alike and x.dtype == written_dtype(gemm)

    def count(self, axis: str) -> int:
        return pl.cdiv(self.problem.gemm.sizes[axis], getattr(self.tiles, axis))

    def tables(self) -> list[Array]:
        """Flat int32 arrays, which `step` reads from scalar memory."""
        return []

    def step(self, ids: Sequence[Any], tables: Sequence[Any]) -> Step:
        batch, m, n, k = ids
        return Step(blocks(batch, m, n, k), self.terms(k), k == 0, k == self.count("k") - 1)

    def terms(self, k: Any, when: Any = True) -> list[Term]:
        """Only the last step of a ragged contraction pays for the mask."""
        whole, ragged = divmod(self.problem.gemm.sizes["k"], self.tiles.k)
        if not ragged or not whole:
            return [Term(when, (0, ragged) if ragged else None)]
        return [Term(when & (k < whole)), Term(when & (k == whole), (0, ragged))]


def blocks(batch: Any, m: Any, n: Any, k: Any, **others: Any) -> dict[str, Any]:
    return {"batch": batch, "m": m, "n": n, "k": k, "M": m, "N": n} | others


@dataclasses.dataclass(frozen=True)
class WithFactor(Schedule):
    """One factor is structured, and its tiles are square."""

    def factor_terms(self, k: Any, cases: dict[str, Any]) -> list[Term]:
        # A ragged contraction is masked on every step here, to keep to one product for each case.
        size, depth = self.problem.gemm.sizes["k"], self.tiles.k
        inside = (0, size - k * depth) if size % depth else None
        return [Term(when, inside, name) for name, when in cases.items()]


@dataclasses.dataclass(frozen=True)
class SymmetricFactor(WithFactor):
    """Reads each block from the stored triangle."""

    def step(self, ids: Sequence[Any], tables: Sequence[Any]) -> Step:
        _, m, n, k = ids
        own = m if self.problem.side == "a" else n
        near, far = jnp.minimum(own, k), jnp.maximum(own, k)
        i, j = (far, near) if self.problem.factor.uplo == "L" else (near, far)
        stored, mirrored = (k < own, k > own)[:: 1 if self.problem.stored_steps_come_first else -1]
        terms = self.factor_terms(k, {"": stored, "mirrored": mirrored, "diagonal": k == own})
        return Step(blocks(*ids, i=i, j=j), terms, k == 0, k == self.count("k") - 1)


@dataclasses.dataclass(frozen=True)
class TriangularFactor(WithFactor):
    """Skips the steps in the zero triangle.

    Tiles along the factor come in an order in which none is read after it is written, so the
    result can take the place of the dense factor.
    """

    semantics = PARALLEL, PARALLEL, IN_ORDER, IN_ORDER

    @property
    def grid(self) -> tuple[int, ...]:
        axes = "nmk" if self.problem.side == "a" else "mnk"
        return math.prod(self.result_batch), *map(self.count, axes)

    @property
    def share_of_work(self) -> float:
        return (1 + 1 / self.count("k")) / 2

    @property
    def overwritten(self) -> str | None:
        dense = "b" if self.problem.side == "a" else "a"
        is_upright = getattr(self.problem.gemm, f"trans_{dense}") == "N"
        return super().overwritten or (dense if is_upright and self.can_overwrite(dense) else None)

    def step(self, ids: Sequence[Any], tables: Sequence[Any]) -> Step:
        batch, other, idle, turn = ids
        last = self.count("k") - 1
        if self.problem.stored_steps_come_first:
            own, k = last - idle, jnp.maximum(turn - idle, 0)
        else:
            own, k = idle, jnp.maximum(turn, idle)
        works = turn >= idle
        terms = self.factor_terms(k, {"": works & (k != own), "diagonal": works & (k == own)})
        m, n = (own, other) if self.problem.side == "a" else (other, own)
        return Step(blocks(batch, m, n, k), terms, turn == idle, turn == last)


@dataclasses.dataclass(frozen=True)
class OneTriangle(Schedule):
    """Sums only the square tiles of one triangle of the result.

    One more step for each fills its mirror image, unless that is `c`, which is there already.
    """

    semantics = PARALLEL, PARALLEL, IN_ORDER

    @property
    def _mirrors(self) -> bool:
        return not (self.problem.result.uplo and self.overwritten)

    @property
    def grid(self) -> tuple[int, ...]:
        tiles = self.count("m") * (self.count("m") + 1) // 2
        return math.prod(self.result_batch), tiles, self.count("k") + self._mirrors

    @property
    def share_of_work(self) -> float:
        return (1 + 1 / self.count("m")) / 2 * (2 if self.problem.second else 1)

    def tables(self) -> list[Array]:
        tiles = tile_lists.banded_tiles(self.count("m"), self.count("n"))
        inside, _ = tile_lists.split_at_diagonal(tiles, (1, 1), self.problem.result.uplo or "L")
        return list(map(jnp.asarray, inside.T))

    def step(self, ids: Sequence[Any], tables: Sequence[Any]) -> Step:
        batch, tile, turn = ids
        (m, n), last = (table[tile] for table in tables), self.count("k") - 1
        k, is_extra = jnp.minimum(turn, last), turn > last
        return Step(
            blocks(batch, m, n, k, M=jnp.where(is_extra, n, m), N=jnp.where(is_extra, m, n)),
            self.terms(k, turn <= last),
            starts=turn == 0,
            ends=turn == last,
            mirrors=self._mirrors and is_extra & (m != n),
        )


def schedule_for(problem: StructuredGemm, tiles: Tiles) -> Schedule:
    if problem.result.is_mirrored:
        return OneTriangle(problem, tiles)
    if problem.factor.kind == TRIANGULAR:
        return TriangularFactor(problem, tiles)
    return (SymmetricFactor if problem.factor.uplo else Schedule)(problem, tiles)
