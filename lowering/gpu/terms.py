"""A tile's sum as a few runs of steps, each with its own arrays.

A gemm is one term and syr2k two. A triangular factor is its stored part and its diagonal blocks,
and a symmetric one also that part read the other way. No term touches an entry that must not be
read, so the kernel masks nothing.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jblas.lowering.gpu.arithmetic import Factor
from jblas.lowering.gpu.block_scaled import block_scaled_streams
from jblas.lowering.gpu.jobs import Job
from jblas.lowering.gpu.loaders import LeftLoader, dense_loader, right_streams
from jblas.lowering.gpu.mx_loader import mx_loader
from jblas.lowering.gpu.plan import Plan
from jblas.lowering.gpu.streams import Stream
from jblas.lowering.structured import StructuredGemm, diagonal_blocks
from jblas.primitives.mx.storage import BlockScaled

_BEFORE, _DIAGONAL, _AFTER = range(3)


@dataclasses.dataclass(frozen=True)
class Term:
    """All the terms of a product have the same boxes, so they share the ring.

    Attributes:
      region: which steps it has, relative to the diagonal block of the structured factor.
      side: that factor, "left" or "right".
    """

    plan: Plan
    left: LeftLoader
    right: Sequence[Stream]
    region: int | None = None
    side: str = "left"

    def streams(self, side: str) -> Sequence[Stream]:
        return self.left.streams if side == "left" else self.right

    def steps(self, job: Job) -> tuple[Array, Array]:
        if self.region is None:
            return job.start, job.stop
        tiles, size = self.plan.tiles, _diagonal_size(self.plan, self.side)
        line = job.row * tiles.rows if self.side == "left" else job.column * tiles.columns
        first = (line & -size) >> _log2(tiles.depth)
        edges = [job.start, first, first + size // tiles.depth, job.stop]
        start, stop = (
            jnp.minimum(jnp.maximum(edge, job.start), job.stop)
            for edge in edges[self.region : self.region + 2]
        )
        return start, stop

    def within_array(self, side: str, tile: Any, step: Any) -> tuple[Any, Any]:
        """Maps a tile and a step of a factor to those of its stream."""
        if self.region != _DIAGONAL or side != self.side:
            return tile, step
        tiles, size = self.plan.tiles, _diagonal_size(self.plan, side)
        if getattr(self.plan, side).k_axis == -1:
            return tile, step & size // tiles.depth - 1
        return tile & size // (tiles.lines if side == "left" else tiles.columns) - 1, step


def reads_both_ways(problem: StructuredGemm, plan: Plan) -> bool:
    """Whether the kernel can take a symmetric factor from its triangle, with square boxes."""
    is_left = (problem.side == "b") == plan.swapped
    return is_left and plan.converts_in_registers and plan.tiles.lines == plan.tiles.depth


def terms_of(problem: StructuredGemm, plan: Plan) -> list[Term]:
    if plan.arithmetic.block_scaled:
        left, right = (block_scaled_streams(plan, x) for x in (plan.left, plan.right))
        return [Term(plan, LeftLoader(left, lambda stage: iter([stage.buffers]), False), right)]
    whole = Term(plan, _left_loader(plan, plan.left), right_streams(plan, plan.right))
    if problem.second:
        a, b = map(Factor, problem.second, problem.gemm.k_axes)
        return [whole, Term(plan, _left_loader(plan, a), right_streams(plan, b))]
    if not problem.factor.uplo:
        return [whole]

    side = "left" if (problem.side == "b") == plan.swapped else "right"
    stored = getattr(plan, side)

    def part(region: int, x: Factor) -> Term:
        if side == "left":
            return Term(plan, _left_loader(plan, x), whole.right, region, side)
        return Term(plan, whole.left, right_streams(plan, x), region, side)

    near, far = (_BEFORE, _AFTER) if problem.stored_steps_come_first else (_AFTER, _BEFORE)
    blocks = diagonal_blocks(stored.matrix, problem.factor, _diagonal_size(plan, side))
    terms = [dataclasses.replace(whole, region=near, side=side)]
    terms.append(part(_DIAGONAL, Factor(blocks, stored.k_axis)))
    if problem.factor.is_mirrored:
        terms.append(part(far, Factor(stored.matrix, -3 - stored.k_axis)))
    # Tiles that run together then pass along k together, and share the other factor in L2.
    return sorted(terms, key=lambda term: term.region or 0)


def _left_loader(plan: Plan, x: Factor) -> LeftLoader:
    if isinstance(x.matrix, BlockScaled) and plan.converts_in_registers:
        return mx_loader(plan, x.matrix)
    return dense_loader(plan, x)


def _diagonal_size(plan: Plan, side: str) -> int:
    return max(plan.tiles.depth, plan.tiles.rows if side == "left" else plan.tiles.columns)


def _log2(power: int) -> int:
    return power.bit_length() - 1
