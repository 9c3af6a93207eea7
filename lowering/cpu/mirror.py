"""Copies one triangle of a matrix onto the other, which XLA's transposition does slowly."""

import jax
import numpy as np
from jax import Array

from jblas.lowering.cpu import batched
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.packing import transposer
from jblas.lowering.cpu.values import Value, type_for
from jblas.primitives.dtypes import F32, F64
from jblas.primitives.structure import Structure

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


def _mirror(task: Task, uplo: str, dtype: np.dtype) -> None:
    """Pairs some rows of the lower triangle with the same columns of the upper one."""
    f, matrix, n = task.f, task.pointers[-1], task.size(0)
    lanes, stride = f.machine.vector_bytes // dtype.itemsize, n * dtype.itemsize

    def source_and_copy(i: Value, j: Value) -> list[Value]:
        places = [
            matrix + row * stride + column * dtype.itemsize for row, column in ((i, j), (j, i))
        ]
        return places if uplo == "L" else places[::-1]

    first = (task.parts - 1 - task.part) * _ROWS_PER_PART
    end = (first + _ROWS_PER_PART).min(n)
    squares_end = end // lanes * lanes
    with (
        f.range(0, squares_end, lanes) as j,
        f.range(first.max(j + lanes), squares_end, lanes) as i,
    ):
        source, copy = source_and_copy(i, j)
        f.call(transposer(f.machine, dtype), copy, stride, source, stride, lanes)
    with f.range(first, end) as i, f.range((i < squares_end).select(i // lanes * lanes, 0), i) as j:
        source, copy = source_and_copy(i, j)
        f.store(copy, f.load(source, type_for(dtype)))
