"""The fused epilogue: from one consumer's sums to the result in global memory."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.batches import batch_entry
from jblas.lowering.gpu.arithmetic import TCGEN05
from jblas.lowering.gpu.boxes import (
    FRAGMENTS,
    Box,
    copyable,
    copyable_dtype,
    load,
    read,
    store,
    write,
)
from jblas.lowering.gpu.plan import SWIZZLE_BYTES, Plan
from jblas.lowering.gpu.streams import as_matrices
from jblas.lowering.kernel import result_type
from jblas.lowering.structured import StructuredGemm
from jblas.primitives.epilogue import finish_tile
from jblas.primitives.gemm import Gemm

_CORE_RANKS = {"alpha": 0, "c": 2, "beta": 0, "bias": 1}


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a consumer's sums belong. `row` counts along the left factor, `column` the right."""

    consumer: Array
    batch: Array
    output: Array
    row: Array
    column: Array


def can_mirror(call: Gemm, plan: Plan) -> bool:
    """Whether a strip of the result is a square that can also be stored transposed."""
    is_square = call.out_dtype.itemsize == 2 and not plan.is_narrow and plan.instruction != TCGEN05
    return is_square and call.c is None


@dataclasses.dataclass(frozen=True)
class Writer:
    """Finishes the sums a strip of columns at a time.

    Strips leave through two buffers in turn. Without TMA, the threads move them, and the
    arrays are padded to whole tiles. The result and `c` must have 16 bits or more. `refs` below
    are the kernel's view of `inputs()` and `scratch_types()`, and of the result as "out".
    """

    problem: StructuredGemm
    plan: Plan

    @property
    def call(self) -> Gemm:
        return self.problem.gemm

    @property
    def overwrites_c(self) -> bool:
        """Only for BLAS's own epilogue, since XLA first copies a `c` that is needed later.

        The slow paths of pieces and of MX need it.
        """
        call, c = self.call, self.call.c
        is_alike = c is not None and (c.shape, c.dtype) == (call.shape, call.out_dtype)
        has_slow_path = self.plan.arithmetic.is_split or bool(call.mx_operands)
        return is_alike and call.bias is None and not call.activation and not has_slow_path

    def inputs(self) -> dict[str, Array]:
        inputs = {name: x for name, x in self.call.operands.items() if name in _CORE_RANKS}
        for name in inputs.keys() & {"alpha", "beta"}:
            inputs[name] = inputs[name].reshape(-1)
        if "c" in inputs:
            inputs["c"] = copyable(as_matrices(inputs["c"], self._padded_shape(inputs["c"].dtype)))
        if "bias" in inputs:
            # Threads load it themselves, with no bounds check.
            bias = as_matrices(inputs["bias"][..., None, :], (1, self._whole_tiles[1]))
            inputs["bias"] = bias.squeeze(1)
        return inputs

    def out_type(self) -> jax.ShapeDtypeStruct:
        dtype, count = self.call.out_dtype, self.plan.entries * self.plan.splits
        return result_type((count, *self._padded_shape(dtype)), copyable_dtype(dtype))

    def scratch_types(self) -> dict[str, Any]:
        types = {"out_buffers": self._box(self.call.out_dtype).buffers(self._buffer_count)}
        if self.call.c is not None and self.plan.gpu.has_tma:
            types["c_buffers"] = self._box(self.call.c.dtype).buffers(self._buffer_count)
            types["c_arrived"] = plgpu.Barrier(num_barriers=self._buffer_count)
        return types

    @property
    def scratch_bytes(self) -> int:
        dtypes = self._dtypes if self.plan.gpu.has_tma else [self.call.out_dtype]
        return self._buffer_count * sum(self._box(dtype).nbytes for dtype in dtypes)

    def prefetch(self, refs: dict[str, Any], place: Place) -> None:
        """Starts to fetch `c`. Call it before each `finish`, as early as possible."""
        for strip in range(self._slots):
            self._fetch_c(refs, place, strip)

    def finish(self, refs: dict[str, Any], place: Place, sums: Callable[[slice], Array]) -> None:
        """`sums` gives the raw sums of some of the tile's columns."""
        dtype, width = self.call.epilogue_dtype, self._strip_width
        factors: dict[str, Array] = {
            name: refs[name][self._entry(name, place)].astype(dtype)
            for name in ("alpha", "beta")
            if name in refs
        }
        for strip in range(self._strips):
            terms = dict(factors)
            if "bias" in refs:
                terms["bias"] = self._bias(refs["bias"], place, strip)
            if "c" in refs:
                terms["c"] = self._c(refs, place, strip).astype(dtype)
            raw = sums(slice(strip * width, (strip + 1) * width)).astype(dtype)
            result = finish_tile(raw, activation=self.call.activation, **terms)
            if self.problem.result.uplo:
                result = jnp.where(self._in_triangle(place, strip), result, terms.get("c", 0))
            self._store(refs, place, strip, result.astype(self.call.out_dtype))
            # The fence in `_store` also orders this copy after the reads of its buffer.
            self._fetch_c(refs, place, strip + self._slots)

    def close(self) -> None:
        """Shared memory must outlive the copies that read it."""
        if self.plan.gpu.has_tma:
            plgpu.wait_smem_to_gmem(0)

    def _store(self, refs: dict[str, Any], place: Place, strip: int, result: Array) -> None:
        box = self._box(result.dtype)
        target = self._strip_of(refs["out"], place.output, place, strip)

        def through(slot: int, target: Any, transposed: bool) -> None:
            buffer = refs["out_buffers"].at[self._slot(place, slot)]
            self._await_stores(self._slots - 1)
            write(buffer, result, transposed=transposed, plainly=not self.plan.gpu.has_tma)
            if self.plan.gpu.has_tma:
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffer, target)
            else:
                store(target, load(buffer, box.copying_layout))

        if not self.problem.is_symmetric or self.problem.result.uplo:
            return through(strip, target, self.plan.swapped)
        column = self._column(place, strip)
        image = box.within(refs["out"], place.output, column, place.row)
        pl.when(place.row >= column)(lambda: through(0, target, False))
        # A square on the diagonal has no image, so the next store will take the same buffer.
        lax.cond(place.row > column, lambda: through(1, image, True), lambda: self._await_stores(0))

    def _await_stores(self, left_in_flight: int) -> None:
        if self.plan.gpu.has_tma:
            plgpu.wait_smem_to_gmem(left_in_flight, wait_read_only=True)

    @property
    def _layout(self) -> Any:
        return plgpu.Layout.TCGEN05 if self.plan.instruction == TCGEN05 else FRAGMENTS

    @property
    def _dtypes(self) -> list[Any]:
        return [self.call.out_dtype] + ([] if self.call.c is None else [self.call.c.dtype])

    @property
    def _strip_width(self) -> int:
        shares = len(self._dtypes) if self.plan.gpu.has_little_shared_memory else 1
        widths = [SWIZZLE_BYTES // shares // dtype.itemsize for dtype in self._dtypes]
        # Promoted sums leave few registers for a strip of 128 lines.
        return min(self.plan.tiles.columns, 4096 // self.plan.tiles.lines, *widths)

    @property
    def _strips(self) -> int:
        return self.plan.tiles.columns // self._strip_width

    @property
    def _slots(self) -> int:
        plan = self.plan
        # Two stages of Blackwell's tall tiles, in pieces, leave room for one.
        is_crowded = plan.instruction == TCGEN05 and plan.arithmetic.is_split
        if is_crowded or not plan.gpu.has_tma or plan.gpu.has_little_shared_memory:
            return 1
        # Each tile starts again at the first slot, so their number must divide that of the strips.
        return math.gcd(2, self._strips)

    @property
    def _buffer_count(self) -> int:
        return self.plan.tiles.consumers * self._slots

    def _slot(self, place: Place, strip: int) -> Array:
        return place.consumer * self._slots + strip % self._slots

    def _in_result_order(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.plan.swapped else (row, column)

    @property
    def _whole_tiles(self) -> tuple[int, int]:
        (rows, columns), tiles = self.plan.grid, self.plan.tiles
        return self._in_result_order(rows * tiles.rows, columns * tiles.columns)

    def _padded_shape(self, dtype: Any) -> tuple[int, int]:
        if self.plan.gpu.has_tma:
            return self._box(dtype).aligned(self.call.shape)
        return self._whole_tiles

    def _box(self, dtype: Any) -> Box:
        shape = self._in_result_order(self.plan.tiles.lines, self._strip_width)
        return Box(shape, dtype) if self.plan.gpu.has_tma else Box(shape, dtype).for_threads()

    def _column(self, place: Place, strip: int) -> Array:
        return place.column + strip * self._strip_width

    def _strip_of(self, ref: Any, entry: Any, place: Place, strip: int) -> Any:
        corner = self._in_result_order(place.row, self._column(place, strip))
        return self._box(ref.dtype).within(ref, entry, *corner)

    def _entry(self, name: str, place: Place) -> Any:
        shape = self.call.operands[name].shape
        own_batch = shape[: len(shape) - _CORE_RANKS[name]]
        return batch_entry(place.batch, self.call.batch_shape, own_batch)

    def _c_strip(self, refs: dict[str, Any], place: Place, strip: int) -> Any:
        return self._strip_of(refs["c"], self._entry("c", place), place, strip)

    def _fetch_c(self, refs: dict[str, Any], place: Place, strip: int) -> None:
        if "c_buffers" in refs and strip < self._strips:
            slot, source = self._slot(place, strip), self._c_strip(refs, place, strip)
            plgpu.copy_gmem_to_smem(source, refs["c_buffers"].at[slot], refs["c_arrived"].at[slot])

    def _c(self, refs: dict[str, Any], place: Place, strip: int) -> Array:
        if "c_buffers" in refs:
            plgpu.barrier_wait(refs["c_arrived"].at[self._slot(place, strip)])
            source = refs["c_buffers"].at[self._slot(place, strip)]
        else:
            source = self._c_strip(refs, place, strip)
        plainly = not self.plan.gpu.has_tma
        return read(source, transposed=self.plan.swapped, layout=self._layout, plainly=plainly)

    def _bias(self, ref: Any, place: Place, strip: int) -> Array:
        shape = self.plan.tiles.lines, self._strip_width
        axis = 0 if self.plan.swapped else 1
        start = (place.row, self._column(place, strip))[axis]
        part = ref.at[self._entry("bias", place), pl.ds(start, shape[axis])]
        bias = plgpu.load(part, layout=self._layout.reduce(1 - axis), optimized=False)
        bias = bias.astype(self.call.epilogue_dtype)
        return plgpu.layout_cast(lax.broadcast_in_dim(bias, shape, (axis,)), self._layout)

    def _in_triangle(self, place: Place, strip: int) -> Array:
        shape = self.plan.tiles.lines, self._strip_width
        rows, columns = (
            plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=self._layout) for axis in (0, 1)
        )
        diagonal = self._column(place, strip) - place.row
        below = rows - columns
        return below >= diagonal if self.problem.result.uplo == "L" else below <= diagonal
