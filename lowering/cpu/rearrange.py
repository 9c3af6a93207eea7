"""Moves triangles between storages and across the diagonal. XLA transposes slowly."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jblas.lowering.cpu import batched
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.builder import CACHE_LINE, libc
from jblas.lowering.cpu.lines import line_of
from jblas.lowering.cpu.packing import transposer
from jblas.lowering.cpu.values import I8, Value, type_for, vector
from jblas.primitives.dtypes import F32, F64
from jblas.primitives.elementwise import Repack
from jblas.primitives.structure import PACKED, Structure

_ROWS_PER_PART = 64


def dense(structure: Structure, stored: Array) -> Array:
    """`structure.dense(stored)`, for a symmetric or Hermitian matrix in full storage."""
    if stored.dtype not in (F32, F64):
        return structure.dense(stored)
    n = stored.shape[-1]
    return batched.run(
        _mirror,
        (structure.uplo, stored.dtype),
        [stored],
        jax.ShapeDtypeStruct(stored.shape, stored.dtype),
        batch_rank=stored.ndim - 2,
        sizes=[n],
        workers=batched.workers_for(stored.size * stored.dtype.itemsize),
        parts=-(-n // _ROWS_PER_PART),
        in_place=True,
    )


def _mirror(task: Task, uplo: str | None, dtype: np.dtype) -> None:
    """Pairs some rows of the lower triangle with the same columns of the upper one."""
    f, matrix, n = task.f, task.pointers[-1], task.size(0)
    lanes, stride = f.machine.vector_bytes // dtype.itemsize, n * dtype.itemsize
    scalar, transpose = type_for(dtype), transposer(f.machine, dtype)

    def source_and_copy(i: Value, j: Value) -> list[Value]:
        places = [
            matrix + row * stride + column * dtype.itemsize for row, column in ((i, j), (j, i))
        ]
        return places[::-1] if uplo == "U" else places

    first = (task.parts - 1 - task.part) * _ROWS_PER_PART
    end = (first + _ROWS_PER_PART).min(n)
    squares_end = end // lanes * lanes
    with (
        f.range(0, squares_end, lanes) as j,
        f.range(first.max(j + lanes), squares_end, lanes) as i,
    ):
        source, copy = source_and_copy(i, j)
        if uplo is None:
            wide, size = vector(scalar, lanes), f.machine.vector_bytes
            turned = f.stack(wide, lanes)
            f.call(transpose, turned, size, copy, stride, lanes)
            for row in range(lanes):
                at = source + row * stride
                f.store(at, f.load(at, wide) + f.load(turned + row * size, wide))
        f.call(transpose, copy, stride, source, stride, lanes)
    with (
        f.range(first, end) as i,
        f.range((i < squares_end).select(i // lanes * lanes, 0), i + 1) as j,
    ):
        source, copy = source_and_copy(i, j)
        if uplo is None:
            f.store(source, f.load(source, scalar) + f.load(copy, scalar))
        f.store(copy, f.load(source, scalar))


def repack(call: Repack) -> Array:
    n = call.sizes["n"]
    return batched.run(
        _repack,
        (call.source, call.a.dtype.itemsize),
        [call.a],
        jax.ShapeDtypeStruct(call.shape, call.out_dtype),
        batch_rank=len(call.batch_shape),
        sizes=[n],
        workers=batched.workers_for(call.a.size * call.a.dtype.itemsize),
        parts=-(-n // _ROWS_PER_PART),
    )


def _repack(task: Task, source: Structure, itemsize: int) -> None:
    """Moves some rows, a cache line's worth of columns at a time."""
    f, n, unpacks = task.f, task.size(0), source.storage == PACKED
    packed, full = task.pointers if unpacks else task.pointers[::-1]
    entry, width = vector(I8, itemsize), CACHE_LINE // itemsize
    first = task.part * _ROWS_PER_PART
    end = (first + _ROWS_PER_PART).min(n)

    def columns(i: Value) -> tuple[Any, Any]:
        return (f.constant(0), i + 1) if source.uplo == "L" else (i, n)

    if unpacks:
        f.call(libc("memset"), full + first * n * itemsize, 0, (end - first) * n * itemsize)
    with f.range(columns(first)[0], columns(end - 1)[1], width) as left, f.range(first, end) as i:
        start, stop = columns(i)
        with f.range(left.max(start), (left + width).min(stop)) as j:
            column = line_of(source.replace(storage=PACKED), j, n, n)
            places = packed + (column.base + i) * itemsize, full + (i * n + j) * itemsize
            origin, to = places if unpacks else places[::-1]
            f.store(to, f.load(origin, entry))
