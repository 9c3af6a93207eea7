"""Multiplies a few rows with a large matrix, which is decoded in registers as it streams past.

Which loop runs depends on how the large matrix is stored. If the contraction runs along its rows,
each gives dot products. Otherwise its rows are scaled and added.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from jblas.lowering.cpu.builder import Function, Native, Variable
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.matrices import HALF_BLOCK, STORED_PARAMETERS, Encoding, Reader, Stored
from jblas.lowering.cpu.packing import expander
from jblas.lowering.cpu.tiles import (
    Method,
    Span,
    TileLimits,
    padded_stride,
    round_up,
    tile_function,
)
from jblas.lowering.cpu.values import I64, POINTER, Value, fold_each, type_for, vector
from jblas.primitives.mx.formats import BLOCK

MAX_ROWS = 32
# The decoded part of the small operand stays in the first-level cache.
_SMALL_BYTES = 32 * 1024
_WIDEST = 128


@dataclasses.dataclass(frozen=True)
class Skinny(Method):
    """The small operand must have the contraction along its rows.

    Attributes:
      few: an upper bound on the rows of `a`, or if `mirrored` on the columns of `b`.
    """

    few: int
    mirrored: bool

    @property
    def _large(self) -> Encoding:
        return self.a if self.mirrored else self.b

    @property
    def _group(self) -> int:
        """How many of the few rows share one pass over the large matrix."""
        most = 4 if self._large.k_is_columns else self.machine.registers // 4
        if self._large.blocks_in_rows and not self._large.k_is_columns:
            most = min(most, max(1, (self.machine.registers - 8) * self.lanes // BLOCK))
        return -(-self.few // -(-self.few // most))

    @property
    def _chunk(self) -> int:
        return _SMALL_BYTES // (self.few * self.dtype.itemsize) // BLOCK * BLOCK

    def limits(self, m: int, n: int, k: int) -> TileLimits:
        # Dot products read whole rows, so small tasks cost little and balance the threads.
        tasks, multiple = (4, BLOCK) if self._large.k_is_columns else (1, _WIDEST)
        order = -1 if self.mirrored else 1
        largest = max(512, 8192 // self.few // _WIDEST * _WIDEST)
        return TileLimits((MAX_ROWS, largest)[::order], (BLOCK, multiple)[::order], tasks)

    def _sums_stride(self, many: Any) -> Any:
        return padded_stride(many, self.dtype, _WIDEST)

    def scratch_bytes(self, rows: int, columns: int, k: int) -> tuple[int, ...]:
        many, few = rows if self.mirrored else columns, round_up(self.few, self._group)
        return (
            few * padded_stride(min(k, self._chunk), self.dtype),
            (round_up(few, self.lanes) if self.mirrored else few) * self._sums_stride(many),
            BLOCK * padded_stride(self.few, self.dtype) * self.mirrored,
            0,
        )

    @functools.cache  # noqa: B019 (the code lives as long as the process)
    def compile(self) -> Native:
        f, tile = tile_function(self.machine, "skinny")
        decoded, sums, staging, _ = tile.scratch
        order = -1 if self.mirrored else 1
        (small, large), (few, many) = (tile.a, tile.b)[::order], (tile.rows, tile.columns)[::order]
        expand = expander(self.machine, (self.a, self.b)[self.mirrored], self.dtype, False, None)
        loop = _dot_rows if self._large.k_is_columns else _add_rows
        multiply = loop(self.machine, self._large, self.dtype, self._group)
        sums_stride, itemsize = self._sums_stride(many.size), self.dtype.itemsize

        with (
            f.range(0, round_up(few.size, self._group)) as i,
            f.range(0, round_up(many.size, _WIDEST), self.lanes) as j,
        ):
            f.store(sums + i * sums_stride + j * itemsize, self.zeros(f))
        with f.range(0, tile.k, self._chunk) as k_start:
            ks = Span(k_start, (tile.k - k_start).min(self._chunk))
            stride = padded_stride(ks.size, self.dtype)
            f.call(expand, decoded, stride, 0, *small, *few, *ks)
            f.call(multiply, sums, sums_stride, decoded, stride, few.size, *large, *many, *ks)

        if self.mirrored:
            tile.finish_transposed(f, self.dtype, sums, sums_stride, many, few, staging)
        else:
            tile.finish(f, sums, sums_stride, few, many)
        return f.compile()


class _Loop:
    """A function that adds `x @ large[ks, many]` to `sums`. `x` is decoded and zero-padded."""

    def __init__(self, machine: Machine, name: str, encoding: Encoding, dtype: np.dtype) -> None:
        parameters = [POINTER, I64, POINTER, I64, I64, *STORED_PARAMETERS, I64, I64, I64, I64]
        self.f = f = Function(machine, name, parameters)
        self._sums, self._sums_stride, self._x, self._x_stride, self.few, *rest = f.arguments
        self.reader = Reader(f, encoding, Stored(*rest[:-4]))
        self.many, self.ks = Span(*rest[-4:-2]), Span(*rest[-2:])
        self.itemsize, self.lanes = dtype.itemsize, machine.vector_bytes // dtype.itemsize
        self.scalar = type_for(dtype)
        self.wide = vector(self.scalar, self.lanes)

    def x(self, row: Value, k: Any) -> Value:
        return self._x + row * self._x_stride + k * self.itemsize

    def totals(self, *shape: int) -> dict[tuple[int, ...], Variable]:
        return {cell: Variable(self.f, self.f.constant(0, self.wide)) for cell in np.ndindex(shape)}

    def add_to_sums(self, row: Value, column: Value, value: Value) -> None:
        at = self._sums + row * self._sums_stride + column * self.itemsize
        self.f.store(at, self.f.load(at, value.type) + value)


@functools.cache
def _dot_rows(machine: Machine, encoding: Encoding, dtype: np.dtype, group: int) -> Native:
    loop = _Loop(machine, "dot_rows", encoding, dtype)
    f, reader, lanes = loop.f, loop.reader, loop.lanes
    height = 4 if machine.registers == 32 or group == 1 else 2
    # Separate totals for alternate vectors keep enough additions in flight.
    ways = 2 if height * group <= 4 else 1

    with f.range(0, loop.many.size, height) as j, f.range(0, loop.few, group) as i:
        last = loop.many.size - 1
        rows = [reader.row(loop.many.start + (j + r).min(last)) for r in range(height)]
        rows = [reader.skip(row, loop.ks.start) for row in rows]
        totals = loop.totals(group, height, ways)
        for k, count in reader.spans(loop.ks.size, BLOCK):
            # The next rows take turns to be fetched, several steps' worth at a time.
            turn = k // BLOCK % height
            reader.prefetch(
                rows[0], k - turn * BLOCK, height * BLOCK, (height + turn) * reader.stride
            )
            weights = [reader.read(row, k, BLOCK, dtype, count).split(lanes) for row in rows]
            for v in range(BLOCK // lanes):
                for g in range(group):
                    x = f.load(loop.x(i + g, k + v * lanes), loop.wide)
                    for r in range(height):
                        total = totals[g, r, v % ways]
                        total.value = f.multiply_add(x, weights[r][v], total.value)
        for g in range(group):
            sums = fold_each([_total(totals, g, r) for r in range(height)], operator.add)
            loop.add_to_sums(i + g, j, sums)
    return f.compile()


@functools.cache
def _add_rows(machine: Machine, encoding: Encoding, dtype: np.dtype, group: int) -> Native:
    loop = _Loop(machine, "add_rows", encoding, dtype)
    f, reader, lanes = loop.f, loop.reader, loop.lanes
    # The totals take up to half of the registers, and leave room for a scale for each vector.
    vectors = 1 << (machine.registers // (2 * max(group, 2))).bit_length() - 1
    vectors = BLOCK // lanes if encoding.blocks_in_rows else vectors
    width = vectors * lanes
    halves_share_bytes = encoding.halves_share_bytes
    bits = encoding.format.bits if encoding.format and encoding.blocks_in_columns else 8
    next_block = BLOCK * bits // 8 * reader.stride
    # Two rows a step, 16 apart, read shared bytes once, or keep more additions in flight.
    can_double = halves_share_bytes or group * vectors <= 4
    ways = 2 if group * vectors <= 4 else 1

    def blocks_of_rows() -> Iterator[tuple[Value, Value | None]]:
        """Yields where each starts, and how many rows to take singly, or None to double."""
        if can_double:
            yield from f.chunks(loop.ks.size, BLOCK)
        else:
            with f.range(0, loop.ks.size, BLOCK) as k:
                yield k, (loop.ks.size - k).min(BLOCK)

    for k, singles in blocks_of_rows():
        block = (loop.ks.start + k) // BLOCK
        for j, count in reader.spans(loop.many.size, width):
            column = loop.many.start + j
            with f.range(0, loop.few, group) as i:
                totals = loop.totals(group, vectors, ways)
                with f.range(0, HALF_BLOCK if singles is None else singles) as r:
                    steps: list[Any] = (
                        [(0, r), (1, r)] if singles is None else [(r // HALF_BLOCK, r % HALF_BLOCK)]
                    )
                    for way, (half, offset) in enumerate(steps):
                        row = reader.row_in_block(block, half, offset)
                        if not (way and halves_share_bytes):
                            reader.prefetch(row, column, width, next_block, into_first_level=False)
                        weights = reader.read(row, column, width, dtype, count).split(lanes)
                        for g in range(group):
                            x = f.load(loop.x(i + g, k + r + way * HALF_BLOCK), loop.scalar)
                            for v, weight in enumerate(weights):
                                total = totals[g, v, way % ways]
                                total.value = f.multiply_add(x.splat(lanes), weight, total.value)
                for g, v in np.ndindex(group, vectors):
                    loop.add_to_sums(i + g, j + v * lanes, _total(totals, g, v))
    return f.compile()


def _total(totals: dict[tuple[int, ...], Variable], *cell: int) -> Value:
    """Adds up the ways of one cell."""
    return functools.reduce(operator.add, [t.value for at, t in totals.items() if at[:-1] == cell])
