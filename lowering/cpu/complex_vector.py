"""Multiplies a complex matrix and one vector in one pass. OpenBLAS's gemm would copy the matrix."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jblas.lowering.cpu import batched
from jblas.lowering.cpu.arithmetic import Numbers
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.lines import Line, Walker
from jblas.lowering.cpu.tiles import round_up
from jblas.lowering.cpu.values import Value
from jblas.primitives.gemm import Gemm
from jblas.primitives.structure import GENERAL, Structure

# So much of the result stays in the first-level cache while every row passes.
_LONGEST_PART = 2048


def run(call: Gemm) -> Array:
    (m, n, k), dtype, batch = call.mnk, call.raw_dtype, call.batch_shape
    factors: Any = call.a, call.b
    sides = zip(factors, (call.trans_a, call.trans_b), call.k_axes, strict=True)
    (matrix, matrix_flag, k_axis), (x, x_flag, _) = list(sides)[:: 1 if n == 1 else -1]
    # conj(A) x is conj(A conj(x)), so only vectors are conjugated.
    x = x.reshape(*x.shape[:-2], k).astype(dtype)
    x = jnp.conj(x) if (x_flag == "C") != (matrix_flag == "C") else x
    entries, length = math.prod(batch), m * n
    workers = batched.workers_for(entries * length * k * dtype.itemsize)
    parts = max(-(-workers // entries), -(-length // _LONGEST_PART))
    part = round_up(-(-length // parts), 8)
    y = batched.run(
        _multiply_complex_vector,
        (k_axis == -1, dtype),
        [matrix.astype(dtype), x],
        jax.ShapeDtypeStruct((*batch, m, n), dtype),
        batch_rank=len(batch),
        sizes=[length, k, part],
        workers=workers,
        parts=-(-length // part),
    )
    return call.finish(jnp.conj(y) if matrix_flag == "C" else y)


def _multiply_complex_vector(task: Task, takes_dots: bool, dtype: np.dtype) -> None:
    f, numbers, (a, x, y) = task.f, Numbers(task.f, dtype), task.pointers
    length, k, part = task.sizes(3)
    first = task.part * part
    end = (first + part).min(length)
    walker = Walker(numbers, Structure(GENERAL), dtype, a)

    def dot_rows(i: Value, count: int) -> None:
        rows = [Line((i + r) * k, f.constant(0), k) for r in range(count)]
        for r, total in enumerate(walker.walk(rows, x, None)):
            numbers.store(y, i + r, total)

    def add_rows(i: Value, count: int) -> None:
        rows = [Line((i + r) * length, first, end) for r in range(count)]
        walker.walk(rows, None, (y, [numbers.load(x, i + r) for r in range(count)]))

    if takes_dots:
        walker.in_groups(dot_rows, first, end)
    else:
        numbers.clear(y, first, end)
        walker.in_groups(add_rows, f.constant(0), k)
