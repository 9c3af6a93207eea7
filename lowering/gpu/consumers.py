"""The loops that sum a tile in registers, with `wgmma` or with `mma`.

Every `wgmma`, every wait for one and every release of their operands is in this file, because
neither the interpreter nor the compiler notices when they are out of order. The rules:

- A stage is released only after a wait that covers each `wgmma` that reads it.
- A converted factor lives in registers or scratch memory that the next step overwrites, so such a
  step ends with nothing in flight. The other consumers keep the tensor cores busy meanwhile.
- An accumulator is read only through `accumulator[...]`, which waits for everything in flight.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu.arithmetic import WGMMA
from jblas.lowering.gpu.boxes import FRAGMENTS
from jblas.lowering.gpu.loaders import Stage, right_chunk
from jblas.lowering.gpu.mma import mma_sum
from jblas.lowering.gpu.ring import Ring
from jblas.lowering.gpu.terms import Term

Pair = tuple[Any, Any]


@dataclasses.dataclass(frozen=True)
class Run:
    """The steps of one term of one tile.

    Attributes:
      buffers: given a step and its slot, returns the left factor's stage and the right's buffers.
    """

    term: Term
    start: Array
    stop: Array
    buffers: Callable[[Array, Array], tuple[Stage, Sequence[Any]]]

    def pairs(self, step: Array, slot: Array) -> Iterator[Pair]:
        """Yields the operands of each product of a step."""
        stage, right = self.buffers(step, slot)
        for index, pieces in enumerate(self.term.left.chunks(stage)):
            yield from self.with_right(pieces, right, index)

    def with_right(self, pieces: Sequence[Any], right: Sequence[Any], index: int) -> Iterator[Pair]:
        size = pieces[0].shape[1]
        for i, j in self.term.plan.arithmetic.pairs:
            yield pieces[i], right_chunk(self.term.right[j], right[j], index * size, size)


def tile_sums(ring: Ring, slot: Array, runs: Sequence[Run]) -> tuple[Array, Array]:
    """Returns one consumer's sums, and the slot after their last step."""
    plan = runs[0].term.plan
    shape, arithmetic = (plan.tiles.lines, plan.tiles.columns), plan.arithmetic
    if plan.instruction == WGMMA and not arithmetic.promotes and not plan.takes_any_scale:

        def accumulate(accumulator: Any) -> tuple[Array, Array]:
            end = slot
            for run in runs:
                loop = _draining if run.term.left.converts else _overlapping
                end = loop(ring, accumulator, run, end)
            return accumulator[...], end

        return pl.run_scoped(accumulate, plgpu.ACC(shape, arithmetic.accumulator_dtype))

    carry = _zeros(shape, arithmetic.raw_dtype), slot
    for run in runs:
        carry = lax.fori_loop(run.start, run.stop, functools.partial(_whole_step, ring, run), carry)
    return carry


def _overlapping(ring: Ring, accumulator: Any, run: Run, slot: Array) -> Array:
    def multiply(step: Array, slot: Array) -> Array:
        ring.wait(slot)
        _issue(run, accumulator, run.pairs(step, slot))
        # A step is one wgmma. Only the newest may still run, so the previous step has finished.
        plgpu.wgmma_wait(1)
        pl.when(step > run.start)(lambda: ring.release(ring.before(slot)))
        return ring.after(slot)

    end = lax.fori_loop(run.start, run.stop, multiply, slot)
    plgpu.wgmma_wait(0)
    pl.when(run.stop > run.start)(lambda: ring.release(ring.before(end)))
    return end


def _draining(ring: Ring, accumulator: Any, run: Run, slot: Array) -> Array:
    def multiply(step: Array, slot: Array) -> Array:
        ring.wait(slot)
        _issue(run, accumulator, run.pairs(step, slot))
        _fence_reads(run)
        plgpu.wgmma_wait(0)
        ring.release(slot)
        return ring.after(slot)

    return lax.fori_loop(run.start, run.stop, multiply, slot)


def _whole_step(
    ring: Ring, run: Run, step: Array, carry: tuple[Array, Array]
) -> tuple[Array, Array]:
    """A step that ends with its products added to a total in ordinary registers."""
    (total, slot), plan, loader = carry, run.term.plan, run.term.left
    k_axis = run.term.right[0].k_axis

    def product(pairs: Iterable[Pair]) -> Array:
        shape, dtype = (plan.tiles.lines, plan.tiles.columns), plan.arithmetic.accumulator_dtype
        if plan.instruction != WGMMA:
            return mma_sum(_zeros(shape, dtype), pairs, k_axis).astype(total.dtype)

        def finished(accumulator: Any) -> Array:
            _issue(run, accumulator, pairs)
            return accumulator[...]

        return pl.run_scoped(finished, plgpu.ACC(shape, dtype)).astype(total.dtype)

    def usual(total: Array) -> Array:
        if plan.instruction == WGMMA or plan.arithmetic.promotes:
            return total + product(run.pairs(step, slot))
        return mma_sum(total, run.pairs(step, slot), k_axis)

    def unusual(total: Array) -> Array:
        assert loader.scaled_chunks
        for index, (values, factor) in enumerate(loader.scaled_chunks(stage)):
            total += factor * product(run.with_right([values], right, index))
        return total

    ring.wait(slot)
    if loader.is_unusual:
        stage, right = run.buffers(step, slot)
        total = lax.cond(loader.is_unusual(stage), unusual, usual, total)
    else:
        total = usual(total)
    _fence_reads(run)
    ring.release(slot)
    return total, ring.after(slot)


def _issue(run: Run, accumulator: Any, pairs: Iterable[Pair]) -> None:
    for index, (left, right) in enumerate(pairs):
        plgpu.wgmma(accumulator, left, right)
        if index and not run.term.plan.arithmetic.is_split:
            # Frees the previous chunk's registers, or ptxas would run out and serialise everything.
            plgpu.wgmma_wait(1)


def _fence_reads(run: Run) -> None:
    """Orders the threads' own reads of a stage before the copy engine overwrites it."""
    plan = run.term.plan
    if plan.gpu.has_tma and (run.term.left.converts or plan.instruction != WGMMA):
        plgpu.commit_smem()


def _zeros(shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), FRAGMENTS)
