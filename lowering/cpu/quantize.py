"""Quantises to MX with the shared arithmetic, a vector's worth of blocks at a time.

What belongs to a block, such as its scale, has a lane of its own. The two layouts differ only in
how they bring that together with the block's elements.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jblas.lowering.cpu import batched
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.builder import CACHE_LINE, Function, Variable
from jblas.lowering.cpu.codecs import load_dense
from jblas.lowering.cpu.elementwise import emit
from jblas.lowering.cpu.values import (
    I8,
    I32,
    Value,
    bits_of,
    element_of,
    fold_each,
    type_for,
    vector,
)
from jblas.lowering.kernel import Kernel, Target
from jblas.primitives.dtypes import BF16, E4M3, E5M2, F16, F32, F64
from jblas.primitives.mx.quantize import Quantize
from jblas.primitives.mx.rounding import Rounding, element_noise, excess
from jblas.primitives.mx.storage import pack_parts

_TASKS_PER_WORKER = 4
_PREFETCH_GROUPS = 2

# Takes elements' bits, their places in their blocks, and each one's block's values.
Elementwise = Callable[..., Value]


class _Group:
    """Some blocks whose scales are neighbours: `count`, or if that is None a full `lanes`."""

    def __init__(
        self,
        f: Function,
        rounding: Rounding,
        x: Value,
        data: Value,
        inner: Value,
        count: Value | None,
    ) -> None:
        self.f, self.rounding, self.format = f, rounding, rounding.format
        self.x, self.data, self.inner, self.count = x, data, inner, count
        self.parts = 8 // min(self.format.planes)

    def _bits(self, at: Value, lanes: int, count: Value | None = None) -> Value:
        dtype, layout = self.rounding.dtype, self.rounding.layout
        return load_dense(self.f, at, dtype, layout.float, lanes, count).bitcast(
            type_for(layout.int)
        )

    def _prefetch(self, at: Value, entries: int, ahead: int) -> None:
        itemsize = self.rounding.dtype.itemsize
        for offset in range(0, entries * itemsize, CACHE_LINE):
            self.f.prefetch(at + ahead * itemsize + offset, into_first_level=False)


class _AlongRows(_Group):
    """The blocks follow one another in memory."""

    @staticmethod
    def lanes(f: Function, rounding: Rounding) -> int:
        return f.machine.vector_bytes // rounding.layout.float.itemsize

    def _each(
        self, fn: Elementwise, values: Any, use: Callable[[Value, Value, Value], None]
    ) -> None:
        f, block, lanes = self.f, self.format.block, self.lanes(self.f, self.rounding)
        leaves, tree = jax.tree.flatten(values)
        slots = [f.stack(x.type) for x in leaves]
        for slot, x in zip(slots, leaves, strict=True):
            f.store(slot, x)
        with f.range(0, lanes if self.count is None else self.count) as i:
            own = [
                f.load(slot + i * (bits_of(x.type) // 8), element_of(x.type)).splat(block)
                for slot, x in zip(slots, leaves, strict=True)
            ]
            at = self.x + i * block * self.rounding.dtype.itemsize
            places = f.constant(range(block), vector(I32, block))
            use(i, at, fn(self._bits(at, block), places, *jax.tree.unflatten(tree, own)))

    def reduce(
        self, fn: Elementwise, combine: Callable[..., Value], like: Value, *values: Any
    ) -> Value:
        f, size = self.f, self.f.machine.vector_bytes
        partial = f.stack(like.type, like.lanes)
        for i in range(0 if self.count is None else like.lanes):
            f.store(partial + i * size, like)

        def keep(i: Value, _: Value, x: Value) -> None:
            f.store(partial + i * size, functools.reduce(combine, x.split(like.lanes)))

        self._each(fn, values, keep)
        return fold_each(
            [f.load(partial + i * size, like.type) for i in range(like.lanes)], combine
        )

    def write(self, fn: Elementwise, *values: Any) -> None:
        block, lanes = self.format.block, self.lanes(self.f, self.rounding)

        def store(i: Value, at: Value, codes: Value) -> None:
            self._prefetch(at, block, _PREFETCH_GROUPS * lanes * block)
            size = block // self.parts
            for run, x in enumerate(pack_parts(codes.split(size), self.format)):
                self.f.store(self.data + i * self.format.block_bytes + run * size, x.convert(I8))

        self._each(fn, values, store)


class _DownColumns(_Group):
    """The blocks lie side by side, `inner` to a row."""

    @staticmethod
    def lanes(f: Function, rounding: Rounding) -> int:
        return 2 * _AlongRows.lanes(f, rounding)

    def _row(self, fn: Elementwise, row: Value, values: Any, prefetch: bool = False) -> Value:
        lanes = self.lanes(self.f, self.rounding)
        at = self.x + row * self.inner * self.rounding.dtype.itemsize
        if prefetch:
            self._prefetch(at, lanes, _PREFETCH_GROUPS * lanes)
        return fn(self._bits(at, lanes, self.count), row.convert(I32).splat(lanes), *values)

    def reduce(
        self, fn: Elementwise, combine: Callable[..., Value], like: Value, *values: Any
    ) -> Value:
        total = Variable(self.f, like)
        with self.f.range(0, self.format.block) as row:
            total.value = combine(total.value, self._row(fn, row, values))
        return total.value

    def write(self, fn: Elementwise, *values: Any) -> None:
        size = self.format.block // self.parts
        with self.f.range(0, size) as row:
            parts = [self._row(fn, row + i * size, values, True) for i in range(self.parts)]
            for run, x in enumerate(pack_parts(parts, self.format)):
                self.f.store(self.data + (row + run * size) * self.inner, x.convert(I8), self.count)


def _quantize_group(
    group: _AlongRows | _DownColumns, seeds: Value | None, tensor_scale: Value | None
) -> Value:
    """Writes the codes and returns the scales, as `Rounding.quantize_tile` would."""
    f, r = group.f, group.rounding
    zeros = f.constant(0, vector(type_for(r.layout.int), group.lanes(f, r)))
    largest = group.reduce(lambda bits, _: bits & r.layout.magnitude_mask, Value.max, zeros)
    first = emit(f, r.first_scale, largest, tensor_scale)
    scales = Variable(f, first)

    def divisor(scales: Value) -> Any:
        return emit(f, r.divisor, scales, largest, tensor_scale)

    def added_error(bits: Value, _: Value, other: Any, baseline: Any) -> Value:
        errors = (emit(f, r.error, bits, *choice, baseline[1]) for choice in (other, baseline))
        return excess(*errors)

    if r.other_scales:
        no_change = zeros.bitcast(type_for(r.layout.float))
        least, baseline = Variable(f, no_change), (divisor(first), first)
        with (
            f.range(min(r.other_scales), max(r.other_scales) + 1) as offset,
            f.when(~offset.equals(0)),
        ):
            other = emit(
                f, r.clip_scale, first + offset.convert(element_of(first.type)).splat(first.lanes)
            )
            change = group.reduce(
                added_error, operator.add, no_change, (divisor(other), other), baseline
            )
            scales.value = (change < least.value).select(other, scales.value)
            least.value = least.value.min(change)

    def codes(bits: Value, places: Value, divisor: Any, seeds: Value | None) -> Value:
        noise = None if seeds is None else emit(f, element_noise, seeds, places)
        return emit(f, r.codes, bits, divisor, noise)

    group.write(codes, divisor(scales.value), seeds)
    return emit(f, r.stored, scales.value, largest).convert(I8)


def _quantize(task: Task, rounding: Rounding, along_rows: bool) -> None:
    """The scales form a matrix. A task takes some groups of them, in row-major order."""
    f, fmt, (x, *extras, data, scales) = task.f, rounding.format, task.pointers
    rows, columns = task.sizes(2)
    layout = _AlongRows if along_rows else _DownColumns
    lanes = layout.lanes(f, rounding)
    across = columns.ceil_div(lanes)
    first, end = (rows * across * (task.part + i) // task.parts for i in (0, 1))

    def run(row: Value, column: Value, count: Value | None) -> None:
        def start(size: int) -> Value:
            return column * size if along_rows else row * size * columns + column

        index = start(1)
        seeds = (
            f.load(extras[0] + 4 * index, vector(I32, lanes), count)
            if rounding.stochastic
            else None
        )
        tensor = (
            load_dense(f, extras[-1] + 4 * index, F32, F32, lanes, count)
            if fmt.scale_format
            else None
        )
        source = x + start(fmt.block) * rounding.dtype.itemsize
        group = layout(f, rounding, source, data + start(fmt.block_bytes), columns, count)
        f.store(scales + index, _quantize_group(group, seeds, tensor), count)

    with f.range(first, end) as index:
        row, column = index // across, index % across * lanes
        with f.when(columns - column >= lanes):
            run(row, column, None)
        with f.when(columns - column < lanes):
            run(row, column, columns - column)


def _run(call: Quantize, _: Target) -> Any:
    outer, blocks, inner = call.extents
    extras = [
        jnp.broadcast_to(x, call.shapes[1])
        for x in (call.seeds, call.tensor_scales)
        if x is not None
    ]
    workers = batched.workers_for(call.x.size * 4)
    return batched.run(
        _quantize,
        (call.rounding, inner == 1),
        [call.x, *extras],
        [jax.ShapeDtypeStruct(shape, call.out_dtype) for shape in call.shapes],
        batch_rank=0,
        sizes=[1, outer * blocks] if inner == 1 else [outer * blocks, inner],
        workers=workers,
        parts=1 if workers == 1 else workers * _TASKS_PER_WORKER,
    )


def _declines(call: Quantize, _: Target) -> str | None:
    if call.x.dtype not in (F32, F64, BF16, F16, E4M3, E5M2):
        return f"it does not read {call.x.dtype}"
    return None


QUANTIZE_KERNELS = [Kernel("quantize", "native", _run, _declines)]
