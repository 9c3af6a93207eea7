"""The ring of shared-memory stages between a block's producer and its consumers.

Every `wgmma`, every wait for one and every release of a stage is in this file, because neither the
interpreter nor the compiler notices when they are out of order. The rules:

- A stage is released only after a wait that covers each `wgmma` that reads it.
- A converted factor lives in registers or scratch memory that the next step overwrites, so such a
  step ends with nothing in flight. The other consumer keeps the tensor cores busy meanwhile.
- An accumulator is read only through `accumulator[...]`, which waits for everything in flight.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu.boxes import WGMMA
from jblas.lowering.gpu.plan import Arithmetic

# Given a step and the slot that holds it, yields pairs: what to copy where, or what to multiply.
PairsOfStep = Callable[[Array, Array], Iterable[tuple[Any, Any]]]


def ring_barriers(stages: int, copies: int, consumers: int) -> tuple[Any, Any]:
    """Describes a `Ring`'s `filled` and `released`."""
    return (
        plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
        plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
    )


@dataclasses.dataclass(frozen=True)
class Ring:
    """Each warpgroup visits the slots in turn, and carries its place from one tile to the next.

    So the producer fetches for the next tile while the consumers finish this one.
    """

    filled: Any
    released: Any
    stages: int
    steps: int

    def open(self) -> None:
        """Each consumer calls this once, to hand the empty slots to the producer."""
        for slot in range(self.stages):
            self._release(slot)

    def produce(self, slot: Array, copies: PairsOfStep) -> Array:
        """Fetches every step of one tile, and returns the next slot."""

        def fetch(step: Array, slot: Array) -> Array:
            plgpu.barrier_wait(self.released.at[slot])
            for source, buffer in copies(step, slot):
                plgpu.copy_gmem_to_smem(source, buffer, self.filled.at[slot])
            return self._after(slot)

        return lax.fori_loop(0, self.steps, fetch, slot)

    def consume(
        self,
        slot: Array,
        factors: PairsOfStep,
        shape: tuple[int, int],
        arithmetic: Arithmetic,
        *,
        converts: bool,
    ) -> tuple[Array, Array]:
        """Returns the sum of the products of every step of one tile, and the next slot."""
        accumulator_type = plgpu.ACC(shape, arithmetic.accumulator_dtype)

        def issue(accumulator: Any, step: Array, slot: Array) -> None:
            plgpu.barrier_wait(self.filled.at[slot])
            for left, right in factors(step, slot):
                plgpu.wgmma(accumulator, left, right)
            if converts:
                # Orders the threads' own reads of the stage before the copy that overwrites it.
                plgpu.commit_smem()

        def promoting(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            total, slot = carry

            def step_sum(accumulator: Any) -> Array:
                issue(accumulator, step, slot)
                return accumulator[...]

            part = pl.run_scoped(step_sum, accumulator_type)
            self._release(slot)
            return total + part.astype(total.dtype), self._after(slot)

        def draining(accumulator: Any) -> tuple[Array, Array]:
            def multiply(step: Array, slot: Array) -> Array:
                issue(accumulator, step, slot)
                plgpu.wgmma_wait(0)
                self._release(slot)
                return self._after(slot)

            end = lax.fori_loop(0, self.steps, multiply, slot)
            return accumulator[...], end

        def overlapping(accumulator: Any) -> tuple[Array, Array]:
            def multiply(step: Array, slot: Array) -> Array:
                issue(accumulator, step, slot)
                # Only the newest wgmma may still run, so the previous step has finished.
                plgpu.wgmma_wait(1)
                pl.when(step > 0)(lambda: self._release(self._before(slot)))
                return self._after(slot)

            end = lax.fori_loop(0, self.steps, multiply, slot)
            total = accumulator[...]
            self._release(self._before(end))
            return total, end

        if arithmetic.promotes:
            zeros = plgpu.layout_cast(jnp.zeros(shape, arithmetic.raw_dtype), WGMMA)
            return lax.fori_loop(0, self.steps, promoting, (zeros, slot))
        return pl.run_scoped(draining if converts else overlapping, accumulator_type)

    def _release(self, slot: Array | int) -> None:
        plgpu.barrier_arrive(self.released.at[slot])

    def _after(self, slot: Array) -> Array:
        return jnp.where(slot == self.stages - 1, 0, slot + 1)

    def _before(self, slot: Array) -> Array:
        return jnp.where(slot == 0, self.stages - 1, slot - 1)
