"""Which tiles each cluster of blocks computes, and in what order."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.lowering import tile_lists
from jblas.lowering.gpu.plan import Plan
from jblas.lowering.structured import StructuredGemm
from jblas.primitives.structure import TRIANGULAR

Carry = TypeVar("Carry")

# Tiles that run together span this many lines of the left factor, and share operands in L2.
_BAND_LINES = 2048


@dataclasses.dataclass(frozen=True)
class Selection:
    """Says at run time what each matrix of the result is. All arrays are int32.

    Attributes:
      batch: `[entries]`, the index of each in the gemm's flattened batch.
      count: `[1]`, how many entries are wanted. The others are left undefined.
      bounds: `[entries + 1]`. Entry i sums only the steps from bound i to bound i + 1.
    """

    batch: Array
    count: Array | None = None
    bounds: Array | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    """One tile, for the steps from `start` to `stop`.

    Attributes:
      entry: the matrix of the result, to which `batch` in the operands belongs.
      output: where its sums go: each split has a matrix of its own.
    """

    entry: Array
    batch: Array
    output: Array
    row: Array
    column: Array
    start: Array
    stop: Array


@dataclasses.dataclass(frozen=True)
class Jobs:
    problem: StructuredGemm
    plan: Plan
    selection: Selection | None
    overwrites_c: bool

    @property
    def clusters(self) -> int:
        return min(self._count(self.plan.entries), self.plan.workers)

    def inputs(self) -> dict[str, Array]:
        """The tables that `for_each` reads."""
        tables = dict(vars(self.selection)) if self.selection else {}
        tables["tiles"] = self._table[0].reshape(-1) if self._table else None
        return {name: jnp.asarray(x, jnp.int32) for name, x in tables.items() if x is not None}

    def for_each(
        self, refs: dict[str, Any], visit: Callable[[Array, Job, Carry], Carry], carry: Carry
    ) -> Carry:
        """Calls `carry = visit(turn, job, carry)` on each of this cluster's jobs."""
        first, stride = lax.axis_index("cluster"), self.clusters
        count = self._count(refs["count"][0] if "count" in refs else self.plan.entries)
        turns = lax.div(count - first + (stride - 1), jnp.int32(stride))

        def take(turn: Array, carry: Carry) -> Carry:
            return visit(turn, self._job(refs, first + turn * stride), carry)

        return lax.fori_loop(jnp.int32(0), turns, take, carry)

    def _count(self, entries: Any) -> Any:
        return entries * (self.plan.splits * self._tile_count)

    @property
    def _tile_count(self) -> int:
        return len(self._table[0]) if self._table else math.prod(self.plan.grid)

    @property
    def _band(self) -> int:
        return min(_BAND_LINES // self.plan.tiles.rows, self.plan.grid[0])

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray, int] | None:
        """Lists the tiles of a structured problem, and says how many of them have work."""
        problem, plan = self.problem, self.plan
        if not problem.is_symmetric and problem.factor.kind != TRIANGULAR:
            return None
        tiles = tile_lists.banded_tiles(*plan.grid, self._band)
        if not problem.is_symmetric:
            along_factor = tiles[:, int((problem.side == "b") != plan.swapped)]
            work = along_factor if problem.stored_steps_come_first else -along_factor
            return tile_lists.evenly_dealt(tiles, work, plan.workers), len(tiles)
        shape = plan.tiles.rows, plan.tiles.columns
        inside, outside = tile_lists.split_at_diagonal(tiles, shape, problem.result.uplo or "L")
        # The other triangle is copied or zeroed, unless it is there already or is a mirror image.
        fills_other = problem.result.uplo and not self.overwrites_c
        return np.concatenate([inside, outside]) if fills_other else inside, len(inside)

    def _job(self, refs: dict[str, Any], index: Array) -> Job:
        plan = self.plan
        output, tile = _divmod(index, self._tile_count)
        entry, split = _divmod(output, plan.splits)
        if "bounds" in refs:
            start, stop = refs["bounds"][entry], refs["bounds"][entry + 1]
        else:
            length = -(-plan.steps // plan.splits)
            start, stop = split * length, jnp.minimum((split + 1) * length, plan.steps)
        if self._table:
            row, column = refs["tiles"][2 * tile], refs["tiles"][2 * tile + 1]
            stop = lax.select(tile < self._table[1], stop, start)
        else:
            # The order of `banded_tiles`, with no table.
            rows, columns = plan.grid
            band, tile = _divmod(tile, self._band * columns)
            column, row = _divmod(tile, jnp.minimum(self._band, rows - band * self._band))
            row += band * self._band
        batch = refs["batch"][entry] if "batch" in refs else entry
        return Job(entry, batch, output, row, column, start, stop)


def _divmod(x: Array, y: Array | int) -> tuple[Array, Array]:
    return lax.div(x, jnp.int32(y)), lax.rem(x, jnp.int32(y))
