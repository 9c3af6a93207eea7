"""Launches the matmul kernel: its grid, its shared memory, and the arrays that it copies from."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.batches import batch_entry
from jblas.lowering.gpu import tensor_memory
from jblas.lowering.gpu.arithmetic import TCGEN05
from jblas.lowering.gpu.boxes import copyable, from_copyable
from jblas.lowering.gpu.jobs import Job, Jobs, Selection
from jblas.lowering.gpu.plan import Plan
from jblas.lowering.gpu.streams import Stream, as_matrices
from jblas.lowering.gpu.terms import Term, terms_of
from jblas.lowering.gpu.warpgroups import Warpgroups
from jblas.lowering.gpu.writer import Writer
from jblas.lowering.structured import StructuredGemm

MAX_STAGES = 8
# For barriers and alignment, and the driver's share of each block.
_RESERVED_BYTES = 3 * 1024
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
        warpgroups = Warpgroups(
            self.plan, self.terms, self.jobs, self.writer, self.stages, self._source_entry
        )

        def jblas_matmul(inputs: dict[str, Any], out: Any, **scratch: Any) -> None:
            warpgroups.run({**inputs, **scratch, "out": inputs["c"] if in_place else out})

        kernel = plgpu.kernel(
            jblas_matmul,
            out_type={} if in_place else self.writer.out_type(),
            scratch_types=self._scratch_types(),
            grid=(self.jobs.clusters,),
            grid_names=("cluster",),
            cluster=(tiles.cluster,) if tiles.cluster > 1 else (),
            cluster_names=("block",) if tiles.cluster > 1 else (),
            num_threads=warpgroups.count,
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

    def _source_entry(self, term: Term, side: str, stream: Stream, job: Job) -> Any:
        is_gathered = self._is_gathered(term, side, stream)
        return job.entry if is_gathered else self._entry(stream, job.batch)

    def _array(self, term: Term, side: str, stream: Stream) -> Array:
        array = as_matrices(stream.array)
        if self.jobs.selection and self._is_gathered(term, side, stream):
            array = jnp.take(array, self._entry(stream, self.jobs.selection.batch), 0, mode="clip")
        return copyable(as_matrices(array, self._padded_shape(term, side, stream), stream.filler))
