"""The matmul kernel: persistent blocks in which one warpgroup copies and the others multiply."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.batches import batch_entry
from jblas.lowering.gpu import tensor_memory
from jblas.lowering.gpu.arithmetic import TCGEN05
from jblas.lowering.gpu.boxes import copyable, from_copyable
from jblas.lowering.gpu.consumers import Run, tile_sums
from jblas.lowering.gpu.jobs import Job, Jobs, Selection
from jblas.lowering.gpu.loaders import Stage
from jblas.lowering.gpu.plan import Plan
from jblas.lowering.gpu.ring import AmpereProducer, Copy, Ring, TmaProducer
from jblas.lowering.gpu.streams import Stream, as_matrices
from jblas.lowering.gpu.terms import Term, terms_of
from jblas.lowering.gpu.writer import Place, Writer
from jblas.lowering.structured import StructuredGemm

MAX_STAGES = 8
# For barriers and alignment, and the driver's share of each block.
_RESERVED_BYTES = 3 * 1024
# Three warpgroups start with 168 registers a thread. A request for more than they free would hang.
_HELPER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_SIDES = ("left", "right")


def matmul(problem: StructuredGemm, plan: Plan, selection: Selection | None = None) -> Array:
    """Returns the finished products, `[entries * splits, m, n]`."""
    m, n, _ = problem.gemm.mnk
    return from_copyable(_kernel(problem, plan, selection).launch())[:, :m, :n]


def stage_count(problem: StructuredGemm, plan: Plan) -> int:
    return _kernel(problem, plan, None).stages


def _kernel(problem: StructuredGemm, plan: Plan, selection: Selection | None) -> "_Kernel":
    writer = Writer(problem, plan)
    jobs = Jobs(problem, plan, selection, writer.overwrites_c)
    return _Kernel(plan, terms_of(problem, plan), jobs, writer)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    plan: Plan
    terms: Sequence[Term]
    jobs: Jobs
    writer: Writer

    @functools.cached_property
    def stages(self) -> int:
        plan, (term, *_) = self.plan, self.terms
        room = plan.gpu.shared_bytes // plan.blocks_per_multiprocessor - _RESERVED_BYTES
        room -= self.writer.scratch_bytes
        room -= plan.tiles.consumers * sum(box.nbytes for box in term.left.scratch)
        left, right = (sum(stream.box.nbytes for stream in term.streams(side)) for side in _SIDES)
        return min(MAX_STAGES, room // (plan.tiles.sharers * left + right))

    def launch(self) -> Array:
        tiles, in_place = self.plan.tiles, self.writer.overwrites_c

        def jblas_matmul(inputs: dict[str, Any], out: Any, **scratch: Any) -> None:
            self._run({**inputs, **scratch, "out": inputs["c"] if in_place else out})

        kernel = plgpu.kernel(
            jblas_matmul,
            out_type={} if in_place else self.writer.out_type(),
            scratch_types=self._scratch_types(),
            grid=(self.jobs.clusters,),
            grid_names=("cluster",),
            cluster=(tiles.cluster,) if tiles.cluster > 1 else (),
            cluster_names=("block",) if tiles.cluster > 1 else (),
            num_threads=tiles.consumers + len(self._helpers),
            thread_name="warpgroup",
            # The loaders state every register layout, which leaves nothing to infer.
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )
        arrays = [
            {side: [self._array(term, side, s) for s in term.streams(side)] for side in _SIDES}
            for term in self.terms
        ]
        inputs: dict[str, Any] = {"terms": arrays, "tables": self.jobs.inputs()}
        inputs |= self.writer.inputs()
        if not in_place:
            return kernel(inputs)
        c = jax.new_ref(inputs["c"])
        kernel(inputs | {"c": c})
        return jax.freeze(c)

    def _scratch_types(self) -> dict[str, Any]:
        plan, tiles, stages, (term, *_) = self.plan, self.plan.tiles, self.stages, self.terms
        copies = tiles.sharers * len(term.left.streams) + len(term.right)
        filled = plgpu.Barrier(
            num_arrivals=copies if plan.gpu.has_tma else 1,
            num_barriers=stages * tiles.consumers // tiles.sharers,
        )
        counts: Any = {"num_arrivals": tiles.sharers, "num_barriers": stages}
        is_blackwell = plan.instruction == TCGEN05
        released: Any = plgpu.Barrier(**counts, orders_tensor_core=is_blackwell)
        if tiles.cluster > 1:
            # A shared copy lands in both blocks, so it waits for the consumers of both.
            released = plgpu.ClusterBarrier(collective_axes=("block",), **counts)
        return {
            "left": [stream.box.buffers(stages * tiles.sharers) for stream in term.left.streams],
            "right": [stream.box.buffers(stages) for stream in term.right],
            "left_scratch": [box.buffers(tiles.consumers) for box in term.left.scratch],
            "ring": (filled, released),
            **self.writer.scratch_types(),
            **(tensor_memory.scratch_types(plan) if is_blackwell else {}),
        }

    def _padded_shape(self, term: Term, side: str, stream: Stream) -> tuple[int, int]:
        plan, (rows, columns) = self.plan, self.plan.grid
        count = rows * plan.tiles.rows // plan.tiles.lines if side == "left" else columns
        last = term.within_array(side, count - 1, plan.steps - 1)
        return stream.padded_shape(*last, clips=plan.gpu.has_tma)

    def _is_gathered(self, term: Term, side: str, stream: Stream) -> bool:
        """Whether an array that must be copied in any case has more matrices than are used."""
        is_copied = self._padded_shape(term, side, stream) != stream.array.shape[-2:]
        has_spare = math.prod(stream.array.shape[:-2]) > self.plan.entries
        return self.jobs.selection is not None and is_copied and has_spare

    def _entry(self, stream: Stream, batch: Array) -> Any:
        return batch_entry(batch, self.writer.call.batch_shape, stream.array.shape[:-2])

    def _array(self, term: Term, side: str, stream: Stream) -> Array:
        array = as_matrices(stream.array)
        if self.jobs.selection and self._is_gathered(term, side, stream):
            array = jnp.take(array, self._entry(stream, self.jobs.selection.batch), 0, mode="clip")
        return copyable(as_matrices(array, self._padded_shape(term, side, stream), stream.filler))

    @property
    def _helpers(self) -> list[Callable[[dict[str, Any], Ring], None]]:
        return [self._produce, *[self._start_products] * (self.plan.instruction == TCGEN05)]

    def _run(self, refs: dict[str, Any]) -> None:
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
                    is_gathered = self._is_gathered(term, side, stream)
                    entry = job.entry if is_gathered else self._entry(stream, job.batch)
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
