"""Solves for many vectors with OpenBLAS, a slab of them in each task."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jblas.lowering.cpu import batched, openblas
from jblas.lowering.cpu.batched import Task
from jblas.primitives.solve import Solve
from jblas.primitives.structure import PACKED, Structure


def solve(call: Solve) -> Array:
    structure, dtype, (n, r) = call.structure, call.raw_dtype, (call.sizes[axis] for axis in "nr")
    a = structure.dense(call.a) if structure.storage == PACKED else call.a
    entries = math.prod(call.batch_shape)
    workers = batched.workers_for(entries * n * n * r) if openblas.is_single_threaded() else 1
    solved = batched.run(
        _trsm,
        (structure, call.layout, call.transposed, dtype),
        [jnp.broadcast_to(call.x.astype(dtype), call.shape), a.astype(dtype)],
        jax.ShapeDtypeStruct(call.shape, dtype),
        batch_rank=len(call.batch_shape),
        sizes=[n, r],
        workers=workers,
        parts=min(r, -(-workers // entries)),
        in_place=True,
    )
    return call.finish(solved)


def _trsm(task: Task, structure: Structure, layout: str, transposed: bool, dtype: np.dtype) -> None:
    (_, a, x), (n, r) = task.pointers, task.sizes(2)
    first = r * task.part // task.parts
    count = r * (task.part + 1) // task.parts - first
    # Fortran sees the transpose of each matrix, so rows that hold vectors become its columns.
    is_left = layout == "rn"
    flags = (
        "L" if is_left else "R",
        "U" if structure.uplo == "L" else "L",
        "N" if transposed == is_left else "T",
        "U" if structure.unit else "N",
    )
    sizes, stride, offset = ((n, count), n, first * n) if is_left else ((count, n), r, first)
    openblas.call(
        task.f, "trsm", dtype, *flags, *sizes, 1.0, a, n, x + offset * dtype.itemsize, stride
    )
