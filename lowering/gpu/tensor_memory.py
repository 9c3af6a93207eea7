"""Blackwell's products, which one warpgroup starts and another reads from tensor memory.

The sums have a ring of their own, of two accumulators, so the tensor cores fill one while the
consumer finishes the other. If the arithmetic promotes, each step takes an accumulator, and
otherwise each tile. The tensor cores themselves release a stage when they have read it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu import block_scaled
from jblas.lowering.gpu.consumers import Run
from jblas.lowering.gpu.plan import Plan
from jblas.lowering.gpu.ring import Ring

_ACCUMULATORS = 2
_PROMOTED_COLUMNS = 32
_LAYOUT = plgpu.Layout.TCGEN05

# The next slot of the ring of stages, and of the ring of accumulators.
Slots = tuple[Array, Array]


def scratch_types(plan: Plan) -> dict[str, Any]:
    shape = plan.tiles.lines, _ACCUMULATORS * plan.tiles.columns
    barriers = plgpu.Barrier(num_barriers=_ACCUMULATORS, orders_tensor_core=True)
    return {
        "accumulators": plgpu.TMEM(shape, plan.arithmetic.accumulator_dtype),
        "accumulator_ring": (barriers, barriers),
        "scale_memory": block_scaled.scale_types(plan) if plan.arithmetic.block_scaled else (),
    }


@dataclasses.dataclass(frozen=True)
class TensorMemory:
    """`refs` holds what `scratch_types` describes."""

    plan: Plan
    refs: dict[str, Any]

    @property
    def sums(self) -> Ring:
        filled, released = self.refs["accumulator_ring"]
        return Ring(filled, released, _ACCUMULATORS)

    def multiply(self, stages: Ring, slots: Slots, runs: Sequence[Run]) -> Slots:
        """Starts the products of one tile."""
        promotes, sums = self.plan.arithmetic.promotes, self.sums

        def acquire(sum_slot: Array) -> None:
            sums.acquire(sum_slot)
            _keep_warps_together()

        def hand_over(sum_slot: Array) -> Array:
            plgpu.tcgen05_commit_arrive(sums.arrival(sum_slot))
            return sums.after(sum_slot)

        def one_step(run: Run, earlier: Array, step: Array, slots: Slots) -> Slots:
            slot, sum_slot = slots
            if promotes:
                acquire(sum_slot)
            stages.wait(slot)
            _keep_warps_together()
            adds = False if promotes else earlier + step > run.start
            self._issue(run, step, slot, self._columns(sum_slot), adds)
            plgpu.tcgen05_commit_arrive(stages.released.at[slot])
            return stages.after(slot), hand_over(sum_slot) if promotes else sum_slot

        if not promotes:
            acquire(slots[1])
        earlier = jnp.int32(0)
        for run in runs:
            body = functools.partial(one_step, run, earlier)
            slots = lax.fori_loop(run.start, run.stop, body, slots)
            earlier += run.stop - run.start
        return slots if promotes else (slots[0], hand_over(slots[1]))

    def consume(
        self, sum_slot: Array, steps: Array, finish: Callable[[Callable[[slice], Array]], None]
    ) -> Array:
        """Hands the sums of one tile to `finish`, and returns the next accumulator."""
        sums, tiles, dtype = self.sums, self.plan.tiles, self.plan.arithmetic.raw_dtype

        def load(sum_slot: Array, columns: slice) -> Array:
            return plgpu.async_load_tmem(self._columns(sum_slot, columns), layout=_LAYOUT)

        def release(sum_slot: Array) -> Array:
            plgpu.wait_load_tmem()
            sums.release(sum_slot)
            return sums.after(sum_slot)

        def promote(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            total, sum_slot = carry
            sums.wait(sum_slot)
            starts = range(0, tiles.columns, _PROMOTED_COLUMNS)
            parts = [slice(start, start + _PROMOTED_COLUMNS) for start in starts]
            added = [total[:, part] + load(sum_slot, part).astype(dtype) for part in parts]
            return jnp.concatenate(added, axis=1), release(sum_slot)

        if not self.plan.arithmetic.promotes:
            sums.wait(sum_slot)
            # A tile with no steps finds an earlier one's sums.
            finish(lambda columns: jnp.where(steps > 0, load(sum_slot, columns), 0))
            return release(sum_slot)
        zeros = plgpu.layout_cast(jnp.zeros((tiles.lines, tiles.columns), dtype), _LAYOUT)
        total, sum_slot = lax.fori_loop(jnp.int32(0), steps, promote, (zeros, sum_slot))
        finish(lambda columns: total[:, columns])
        return sum_slot

    def _columns(self, sum_slot: Array, columns: slice = slice(None)) -> Any:
        width = self.plan.tiles.columns
        start, stop, _ = columns.indices(width)
        return self.refs["accumulators"].at[:, pl.ds(sum_slot * width + start, stop - start)]

    def _issue(self, run: Run, step: Array, slot: Array, accumulator: Any, adds: Any) -> None:
        if self.plan.arithmetic.block_scaled:
            stage, right = run.buffers(step, slot)
            scales = self.refs["scale_memory"]
            block_scaled.multiply(accumulator, stage.buffers, right, scales, adds)
            return
        for index, (left, right) in enumerate(run.pairs(step, slot)):
            plgpu.tcgen05_mma(accumulator, left, right, accumulate=True if index else adds)


def _keep_warps_together() -> None:
    """One thread starts the products. A warp left two phases behind it would wait for ever."""
    # Pallas has no bare barrier for a warpgroup, but this ends with one.
    plgpu.commit_smem()
