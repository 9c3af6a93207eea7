"""A ring of buffers between warpgroups that fill them and warpgroups that empty them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

# A source, a buffer, and the cluster axis along which the blocks share the copy, if any.
Copy = tuple[Any, Any, str | None]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Each warpgroup visits the slots in turn, and carries its place from one tile to the next.

    So the producer fetches for the next tile while the consumers finish this one.

    Attributes:
      filled: a barrier for each slot. A thread must wait for every phase of a barrier or for none,
        so consumers that take tiles in turn have a set each, of which `team` picks one.
    """

    filled: Any
    released: Any
    slots: int
    team: Any = 0

    def open(self) -> None:
        """Hands the empty slots to the producer. Call it as often as one slot is released."""
        for slot in range(self.slots):
            self.release(slot)

    def close(self) -> None:
        """The producer's last act. A block must not exit while others may still signal it."""
        for slot in range(self.slots):
            self.acquire(slot)

    def acquire(self, slot: Array | int) -> None:
        plgpu.barrier_wait(self.released.at[slot])

    def wait(self, slot: Array) -> None:
        plgpu.barrier_wait(self.arrival(slot))

    def release(self, slot: Array | int) -> None:
        plgpu.barrier_arrive(self.released.at[slot])

    def arrival(self, slot: Array) -> Any:
        return self.filled.at[self.team * self.slots + slot]

    def after(self, slot: Array) -> Array:
        return lax.select(slot == self.slots - 1, jnp.int32(0), slot + 1)

    def before(self, slot: Array, count: int = 1) -> Array:
        return lax.select(slot < count, slot + (self.slots - count), slot - count)


@dataclasses.dataclass(frozen=True)
class TmaProducer:
    """Fills slots with the copy engine, which signals their arrival by itself."""

    def fill(self, ring: Ring, slot: Array, unsignalled: Array, copies: Iterable[Copy]) -> Array:
        for source, buffer, axis in copies:
            plgpu.copy_gmem_to_smem(source, buffer, ring.arrival(slot), collective_axes=axis)
        return unsignalled

    def flush(self, ring: Ring, slot: Array, unsignalled: Array) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class AmpereProducer:
    """Fills slots with `cp.async`, and signals each once `lag` later ones are on their way."""

    lag: int

    def fill(self, ring: Ring, slot: Array, unsignalled: Array, copies: Iterable[Copy]) -> Array:
        copies = list(copies)
        for source, buffer, _ in copies:
            plgpu.copy_gmem_to_smem(source, buffer, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        plgpu.wait_gmem_to_smem(self.lag * len(copies))
        self._signal(ring, slot, self.lag, unsignalled == self.lag)
        return jnp.minimum(unsignalled + 1, self.lag)

    def flush(self, ring: Ring, slot: Array, unsignalled: Array) -> None:
        """`slot` is the one that would have been filled next."""
        plgpu.wait_gmem_to_smem(0)
        for back in range(self.lag, 0, -1):
            self._signal(ring, slot, back, back <= unsignalled)

    def _signal(self, ring: Ring, slot: Array, back: int, is_due: Array) -> None:
        pl.when(is_due)(lambda: plgpu.barrier_arrive(ring.arrival(ring.before(slot, back))))
