"""Moves triangles between storages and across the diagonal. XLA transposes slowly."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jblas.lowering.cpu import batched
from jblas.lowering.cpu.arithmetic import conjugate
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.builder import libc
from jblas.lowering.cpu.lines import line_of
from jblas.lowering.cpu.packing import transposed
from jblas.lowering.cpu.values import I16, Value, type_for, vector
from jblas.primitives.dtypes import is_complex, real_dtype
from jblas.primitives.elementwise import Repack
from jblas.primitives.structure import HERMITIAN, PACKED, Structure

_ROWS_PER_PART = 256
_LARGEST_SIDE = 16

# Gives the address of an entry from its line and its place in that line.
Addresses = Callable[[Value, Value], Value]


class _Squares:
    """Generates a walk over one part of a triangle, in squares that fit the registers."""

    def __init__(self, task: Task, dtype: np.dtype) -> None:
        self.f, self.n, self.itemsize = task.f, task.size(0), dtype.itemsize
        self.first = (task.parts - 1 - task.part) * _ROWS_PER_PART
        self.end = (self.first + _ROWS_PER_PART).min(self.n)
        self.lanes_per_entry = 2 if is_complex(dtype) else 1
        self._lane = I16 if dtype.itemsize == 2 else type_for(real_dtype(dtype))

    def walk(self, uplo: str | None) -> Iterator[tuple[Value, Value, int]]:
        """Yields (row, column, side). The diagonal and the ragged edge come in single entries."""
        f, first, end, order = self.f, self.first, self.end, -1 if uplo == "U" else 1
        side = min(f.machine.vector_bytes // self.itemsize, _LARGEST_SIDE)
        squares_end = end // side * side
        with (
            f.range(0, squares_end, side) as j,
            f.range(first.max(j + side), squares_end, side) as i,
        ):
            yield *(i, j)[::order], side  # type: ignore[misc]
        with (
            f.range(first, end) as i,
            f.range((i < squares_end).select(i // side * side, 0), i + 1) as j,
        ):
            yield *(i, j)[::order], 1  # type: ignore[misc]

    def rows_of(self, matrix: Value) -> Addresses:
        return lambda i, j: matrix + (i * self.n + j) * self.itemsize

    def load(self, at: Addresses, line: Value, start: Value, side: int) -> list[Value]:
        wide = vector(self._lane, side * self.lanes_per_entry)
        return [self.f.load(at(line + r, start), wide) for r in range(side)]

    def store(self, at: Addresses, line: Value, start: Value, square: list[Value]) -> None:
        for r, values in enumerate(square):
            self.f.store(at(line + r, start), values)


def _run(
    generate: batched.Generator,
    settings: tuple[Hashable, ...],
    a: Array,
    shape: tuple[int, ...],
    **options: Any,
) -> Array:
    n = min(a.shape[-1], shape[-1])
    return batched.run(
        generate,
        (*settings, a.dtype),
        [a],
        jax.ShapeDtypeStruct(shape, a.dtype),
        batch_rank=max(a.ndim, len(shape)) - 2,
        sizes=[n],
        workers=batched.workers_for(a.size * a.dtype.itemsize),
        parts=-(-n // _ROWS_PER_PART),
        **options,
    )


def dense(structure: Structure, stored: Array, *, in_place: bool) -> Array:
    """`structure.dense(stored)`, for a symmetric or Hermitian matrix in full storage.

    `in_place` saves a copy if nothing else reads `stored`, and costs one otherwise.
    """
    if structure.uplo is None and stored.dtype.itemsize == 2:
        return structure.dense(stored)
    return _run(_mirror, (structure, in_place), stored, stored.shape, in_place=in_place)


def _mirror(task: Task, structure: Structure, in_place: bool, dtype: np.dtype) -> None:
    squares = _Squares(task, dtype)
    source, result = map(squares.rows_of, task.pointers)
    conjugates = structure.kind == HERMITIAN and is_complex(dtype)

    def mirrored(square: list[Value]) -> list[Value]:
        lines = transposed(square)
        return list(map(conjugate, lines)) if conjugates else lines

    for i, j, side in squares.walk(structure.uplo):
        own = squares.load(source, i, j, side)
        if structure.uplo is None:
            other = mirrored(squares.load(source, j, i, side))
            own = [x + y for x, y in zip(own, other, strict=True)]
        elif conjugates and side == 1:
            own = [i.equals(j).select(own[0].shuffle([0, 2], own[0].like(0)), own[0])]
        squares.store(result, j, i, mirrored(own))
        if structure.uplo is None or not in_place or side == 1:
            squares.store(result, i, j, own)


def repack(call: Repack) -> Array:
    return _run(_repack, (call.source,), call.a, call.shape)


def _repack(task: Task, source: Structure, dtype: np.dtype) -> None:
    squares, unpacks = _Squares(task, dtype), source.storage == PACKED
    packed, full = task.pointers if unpacks else task.pointers[::-1]
    rows, n = squares.rows_of(full), squares.n

    def columns(j: Value, i: Value) -> Value:
        return packed + (line_of(source.replace(storage=PACKED), j, n, n).base + i) * dtype.itemsize

    if unpacks:
        with task.f.range(squares.first, squares.end) as i:
            start, stop = (i + 1, n) if source.uplo == "L" else (task.f.constant(0), i)
            task.f.call(libc("memset"), rows(i, start), 0, (stop - start) * dtype.itemsize)
    for i, j, side in squares.walk(source.uplo):
        if unpacks:
            squares.store(rows, i, j, transposed(squares.load(columns, j, i, side)))
        else:
            squares.store(columns, j, i, transposed(squares.load(rows, i, j, side)))
