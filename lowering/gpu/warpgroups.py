"""The matmul kernel: persistent blocks in which one warpgroup copies and the others multiply."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu import tensor_memory
from jblas.lowering.gpu.arithmetic import TCGEN05
from jblas.lowering.gpu.consumers import Run, tile_sums
from jblas.lowering.gpu.jobs import Job, Jobs
from jblas.lowering.gpu.loaders import Stage
from jblas.lowering.gpu.plan import Plan
from jblas.lowering.gpu.ring import AmpereProducer, Copy, Ring, TmaProducer
from jblas.lowering.gpu.streams import Stream
from jblas.lowering.gpu.terms import Term
from jblas.lowering.gpu.writer import Place, Writer

# Three warpgroups start with 168 registers a thread. A request for more than they free would hang.
_HELPER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


@dataclasses.dataclass(frozen=True)
class Warpgroups:
    """The consumers of one block, then its producer, and on Blackwell one that starts products.

    Attributes:
      source_entry: says which matrix of a stream's array a job reads.
    """

    plan: Plan
    terms: Sequence[Term]
    jobs: Jobs
    writer: Writer
    stages: int
    source_entry: Callable[[Term, str, Stream, Job], Any]

    @property
    def count(self) -> int:
        return self.plan.tiles.consumers + len(self._helpers)

    @property
    def _helpers(self) -> list[Callable[[dict[str, Any], Ring], None]]:
        return [self._produce, *[self._start_products] * (self.plan.instruction == TCGEN05)]

    def run(self, refs: dict[str, Any]) -> None:
        plan, warpgroup = self.plan, lax.axis_index("warpgroup")
        filled, released = refs["ring"]
        ring = Ring(filled, released, self.stages)
        moves_registers = not plan.is_narrow and plan.gpu.has_tma

        def as_helper() -> None:
            if moves_registers:
                plgpu.set_max_registers(_HELPER_REGISTERS, action="decrease")
            roles = [functools.partial(role, refs, ring) for role in self._helpers]
            lax.switch(warpgroup - plan.tiles.consumers, roles)

        def as_consumer() -> None:
            if moves_registers:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            consume = self._read_sums if plan.instruction == TCGEN05 else self._form_sums
            consume(refs, ring, warpgroup)
            self.writer.close()

        lax.cond(warpgroup >= plan.tiles.consumers, as_helper, as_consumer)

    def _left_tile(self, job: Job, sharer: Array | int) -> Array:
        """Which 64 or 128 lines of the left factor a consumer of this block has."""
        tiles = self.plan.tiles
        block = lax.axis_index("block") if tiles.cluster > 1 else 0
        return (job.row * tiles.cluster + block) * tiles.sharers + sharer

    def _team(self, turn: Array) -> Array | int:
        return turn & 1 if self.plan.tiles.alternates else 0

    def _produce(self, refs: dict[str, Any], ring: Ring) -> None:
        tiles = self.plan.tiles
        producer = TmaProducer() if self.plan.gpu.has_tma else AmpereProducer(self.stages - 2)

        def copies(index: int, job: Job, step: Array, slot: Array) -> Iterator[Copy]:
            term, sharers = self.terms[index], range(tiles.sharers)
            boxes = [("left", self._left_tile(job, i), slot * tiles.sharers + i) for i in sharers]
            for side, tile, place in [*boxes, ("right", job.column, slot)]:
                axis = "block" if side == "right" and tiles.cluster > 1 else None
                parts = zip(term.streams(side), refs["terms"][index][side], refs[side], strict=True)
                for stream, ref, buffers in parts:
                    entry = self.source_entry(term, side, stream, job)
                    source = stream.source(ref, entry, *term.within_array(side, tile, step))
                    yield source, buffers.at[place], axis

        def fetch_tile(turn: Array, job: Job, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            own = dataclasses.replace(ring, team=self._team(turn))

            def fetch(index: int, step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                slot, unsignalled = carry
                own.acquire(slot)
                unsignalled = producer.fill(own, slot, unsignalled, copies(index, job, step, slot))
                return own.after(slot), unsignalled

            for index, term in enumerate(self.terms):
                carry = lax.fori_loop(*term.steps(job), functools.partial(fetch, index), carry)
            return carry

        end = self.jobs.for_each(refs["tables"], fetch_tile, (jnp.int32(0), jnp.int32(0)))
        producer.flush(ring, *end)
        ring.close()

    def _runs(self, refs: dict[str, Any], job: Job, sharer: Array | int) -> list[Run]:
        def buffers(step: Array, slot: Array) -> tuple[Stage, list[Any]]:
            left = [ref.at[slot * self.plan.tiles.sharers + sharer] for ref in refs["left"]]
            scratch = [ref.at[sharer] for ref in refs["left_scratch"]]
            stage = Stage(left, scratch, self._left_tile(job, sharer), step)
            return stage, [ref.at[slot] for ref in refs["right"]]

        return [Run(term, *term.steps(job), buffers) for term in self.terms]

    def _step_count(self, job: Job) -> Array:
        spans = (term.steps(job) for term in self.terms)
        return sum((stop - start for start, stop in spans), jnp.int32(0))

    def _place(self, job: Job, consumer: Array, sharer: Array | int) -> Place:
        tiles = self.plan.tiles
        row, column = self._left_tile(job, sharer) * tiles.lines, job.column * tiles.columns
        return Place(consumer, job.batch, job.output, row, column)

    def _form_sums(self, refs: dict[str, Any], ring: Ring, consumer: Array) -> None:
        alternates = self.plan.tiles.alternates
        sharer, team = (0, consumer) if alternates else (consumer, 0)
        ring = dataclasses.replace(ring, team=team)

        def compute(job: Job, slot: Array) -> Array:
            place = self._place(job, consumer, sharer)
            self.writer.prefetch(refs, place)
            raw, slot = tile_sums(ring, slot, self._runs(refs, job, sharer))
            self.writer.finish(refs, place, lambda columns: raw[:, columns])
            return slot

        def visit(turn: Array, job: Job, slot: Array) -> Array:
            if not alternates:
                return compute(job, slot)

            @pl.when(self._team(turn) == consumer)
            def _() -> None:
                compute(job, slot)

            return lax.rem(slot + self._step_count(job), jnp.int32(ring.slots))

        pl.when(team == 0)(ring.open)
        self.jobs.for_each(refs["tables"], visit, jnp.int32(0))

    def _start_products(self, refs: dict[str, Any], ring: Ring) -> None:
        memory = tensor_memory.TensorMemory(self.plan, refs)
        ring.open()
        self.jobs.for_each(
            refs["tables"],
            lambda _, job, slots: memory.multiply(ring, slots, self._runs(refs, job, 0)),
            (jnp.int32(0), jnp.int32(0)),
        )
        memory.sums.close()

    def _read_sums(self, refs: dict[str, Any], _: Ring, consumer: Array) -> None:
        memory = tensor_memory.TensorMemory(self.plan, refs)

        def visit(_: Array, job: Job, sum_slot: Array) -> Array:
            place = self._place(job, consumer, 0)
            self.writer.prefetch(refs, place)
            finish = functools.partial(self.writer.finish, refs, place)
            return memory.consume(sum_slot, self._step_count(job), finish)

        memory.sums.open()
        self.jobs.for_each(refs["tables"], visit, jnp.int32(0))
