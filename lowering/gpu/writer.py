"""The fused epilogue: from one consumer's sums to the result in global memory."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.batches import batch_entry
from jblas.lowering.gpu.boxes import WGMMA, Box, read, write
from jblas.lowering.gpu.plan import SWIZZLE_BYTES, WGMMA_ROWS, Plan
from jblas.lowering.kernel import result_type
from jblas.primitives.epilogue import finish_tile
from jblas.primitives.gemm import Gemm

_CORE_RANKS = {"alpha": 0, "c": 2, "beta": 0, "bias": 1}


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a consumer's sums belong. `row` counts along the left factor, `column` the right."""

    consumer: Array
    batch: Array
    row: Array
    column: Array


@dataclasses.dataclass(frozen=True)
class Writer:
    """Finishes the sums a strip of columns at a time, through two buffers in turn.

    The result and `c` must have 16 or 32 bits. `refs` below are the kernel's view of `inputs()`
    and `scratch_types()`, and of the result as "out".
    """

    call: Gemm
    plan: Plan

    def inputs(self) -> dict[str, Array]:
        inputs = {name: x for name, x in self.call.operands.items() if name in _CORE_RANKS}
        for name in inputs.keys() & {"alpha", "beta"}:
            inputs[name] = inputs[name].reshape(-1)
        if "c" in inputs:
            inputs["c"] = self._box(inputs["c"].dtype).aligned(inputs["c"])
        if "bias" in inputs:
            # Threads load it themselves, with no bounds check.
            n, tiles = self.call.sizes["n"], self.plan.tiles
            padding = -n % (tiles.rows if self.plan.swapped else tiles.columns)
            bias = inputs["bias"].reshape(-1, n)
            inputs["bias"] = jnp.pad(bias, [(0, 0), (0, padding)]) if padding else bias
        return inputs

    def out_type(self) -> jax.ShapeDtypeStruct:
        dtype = self.call.out_dtype
        return result_type(self._box(dtype).aligned_shape(self.call.shape), dtype)

    def scratch_types(self) -> dict[str, Any]:
        types = {"out_buffers": self._box(self.call.out_dtype).buffers(self._buffer_count)}
        if self.call.c is not None:
            types["c_buffers"] = self._box(self.call.c.dtype).buffers(self._buffer_count)
            types["c_arrived"] = plgpu.Barrier(num_barriers=self._buffer_count)
        return types

    @property
    def scratch_bytes(self) -> int:
        return self._buffer_count * sum(self._box(dtype).nbytes for dtype in self._dtypes)

    def prefetch(self, refs: dict[str, Any], place: Place) -> None:
        """Starts to fetch `c`. Call it before each `finish`, as early as possible."""
        for strip in range(self._slots):
            self._fetch_c(refs, place, strip)

    def finish(self, refs: dict[str, Any], place: Place, raw: Array) -> None:
        dtype, swapped, width = self.call.epilogue_dtype, self.plan.swapped, self._strip_width
        factors: dict[str, Array] = {
            name: refs[name][self._entry(name, place)].astype(dtype)
            for name in ("alpha", "beta")
            if name in refs
        }
        for strip in range(self._strips):
            slot, terms = self._slot(place, strip), dict(factors)
            if "bias" in refs:
                terms["bias"] = self._bias(refs["bias"], place, strip)
            if "c" in refs:
                plgpu.barrier_wait(refs["c_arrived"].at[slot])
                terms["c"] = read(refs["c_buffers"].at[slot], transposed=swapped).astype(dtype)
            sums = raw[:, strip * width : (strip + 1) * width].astype(dtype)
            result = finish_tile(sums, activation=self.call.activation, **terms)

            buffer = refs["out_buffers"].at[slot]
            plgpu.wait_smem_to_gmem(self._slots - 1, wait_read_only=True)
            write(buffer, result.astype(self.call.out_dtype), transposed=swapped)
            plgpu.copy_smem_to_gmem(buffer, self._strip_of(refs["out"], place.batch, place, strip))
            # The fence in `write` also orders this copy after the reads of its buffer.
            self._fetch_c(refs, place, strip + self._slots)

    def close(self) -> None:
        """Shared memory must outlive the copies that read it."""
        plgpu.wait_smem_to_gmem(0)

    @property
    def _dtypes(self) -> list[Any]:
        return [self.call.out_dtype] + ([] if self.call.c is None else [self.call.c.dtype])

    @property
    def _strip_width(self) -> int:
        return min(self.plan.tiles.columns, *(SWIZZLE_BYTES // d.itemsize for d in self._dtypes))

    @property
    def _strips(self) -> int:
        return self.plan.tiles.columns // self._strip_width

    @property
    def _slots(self) -> int:
        # Each tile starts again at the first slot, so their number must divide that of the strips.
        return math.gcd(2, self._strips)

    @property
    def _buffer_count(self) -> int:
        return self.plan.tiles.consumers * self._slots

    def _slot(self, place: Place, strip: int) -> Array:
        return place.consumer * self._slots + strip % self._slots

    def _in_result_order(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.plan.swapped else (row, column)

    def _box(self, dtype: Any) -> Box:
        return Box(self._in_result_order(WGMMA_ROWS, self._strip_width), dtype)

    def _strip_of(self, ref: Any, entry: Any, place: Place, strip: int) -> Any:
        corner = self._in_result_order(place.row, place.column + strip * self._strip_width)
        return self._box(ref.dtype).within(ref, entry, *corner)

    def _entry(self, name: str, place: Place) -> Any:
        shape = self.call.operands[name].shape
        own_batch = shape[: len(shape) - _CORE_RANKS[name]]
        return batch_entry(place.batch, self.call.batch_shape, own_batch)

    def _fetch_c(self, refs: dict[str, Any], place: Place, strip: int) -> None:
        if "c" in refs and strip < self._strips:
            slot = self._slot(place, strip)
            source = self._strip_of(refs["c"], self._entry("c", place), place, strip)
            plgpu.copy_gmem_to_smem(source, refs["c_buffers"].at[slot], refs["c_arrived"].at[slot])

    def _bias(self, ref: Any, place: Place, strip: int) -> Array:
        shape = WGMMA_ROWS, self._strip_width
        axis = 0 if self.plan.swapped else 1
        start = (place.row, place.column + strip * self._strip_width)[axis]
        part = ref.at[self._entry("bias", place), pl.ds(start, shape[axis])]
        bias = plgpu.load(part, layout=WGMMA.reduce(1 - axis), optimized=False)
        bias = bias.astype(self.call.epilogue_dtype)
        return plgpu.layout_cast(lax.broadcast_in_dim(bias, shape, (axis,)), WGMMA)
