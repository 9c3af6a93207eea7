"""The two inner loops of `skinny.py`, one for each way to store the large matrix."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from jblas.lowering.cpu.builder import Function, Native, Variable
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.matrices import HALF_BLOCK, STORED_PARAMETERS, Encoding, Reader, Row, Stored
from jblas.lowering.cpu.tiles import Span
from jblas.lowering.cpu.values import I64, POINTER, Value, fold_each, type_for, vector
from jblas.primitives.mx.formats import BLOCK

# The decoded part of the small operand stays in the first-level cache.
SMALL_BYTES = 32 * 1024


class _Loop:
    """A function that adds `x @ large[ks, many]` to `sums`. `x` is decoded and zero-padded.

    The rows of `x` are taken a `group` at a time. If it `keeps`, the first group leaves what it
    decodes on the stack for the others.
    """

    def __init__(
        self, machine: Machine, encoding: Encoding, dtype: np.dtype, group: int, keeps: bool
    ) -> None:
        parameters = [POINTER, I64, POINTER, I64, I64, *STORED_PARAMETERS, I64, I64, I64, I64]
        self.f = f = Function(machine, "skinny_loop", parameters)
        self._sums, self._sums_stride, self._x, self._x_stride, self._few, *rest = f.arguments
        self.reader = Reader(f, encoding, Stored(*rest[:-4]))
        self.many, self.ks = Span(*rest[-4:-2]), Span(*rest[-2:])
        self._dtype, self._group, self._keeps = dtype, group, keeps
        self.lanes = machine.vector_bytes // dtype.itemsize
        self.scalar = type_for(dtype)
        self.wide = vector(self.scalar, self.lanes)
        self.is_decoding = True

    def x(self, row: Value, k: Any) -> Value:
        return self._x + row * self._x_stride + k * self._dtype.itemsize

    def groups(self, kept_entries: int) -> Iterator[Value]:
        """Yields the first row of each group. The caller's body may be generated twice."""
        f, group, self.is_decoding = self.f, self._group, True
        if self._keeps:
            self._kept = f.stack(self.scalar, kept_entries)
        with f.range(0, group if self._keeps else self._few, group) as i:
            yield i
        if self._keeps:
            self.is_decoding = False
            with f.range(group, self._few, group) as i:
                yield i

    def read(
        self, row: Row, column: Value, width: int, count: Value | None, kept_at: Value
    ) -> list[Value]:
        """Returns `Reader.read` as vectors. `kept_at` is their place among the kept entries."""
        if self.is_decoding:
            values = self.reader.read(row, column, width, self._dtype, count)
        if self._keeps:
            home = self._kept + kept_at * self._dtype.itemsize
            if self.is_decoding:
                self.f.store(home, values)
            else:
                values = self.f.load(home, vector(self.scalar, width))
        return values.split(self.lanes)

    def totals(self, *shape: int) -> dict[tuple[int, ...], Variable]:
        return {cell: Variable(self.f, self.f.constant(0, self.wide)) for cell in np.ndindex(shape)}

    def add_to_sums(self, row: Value, column: Value, value: Value) -> None:
        at = self._sums + row * self._sums_stride + column * self._dtype.itemsize
        self.f.store(at, self.f.load(at, value.type) + value)


@functools.cache
def dot_rows(
    machine: Machine, encoding: Encoding, dtype: np.dtype, group: int, keeps: bool
) -> Native:
    loop = _Loop(machine, encoding, dtype, group, keeps)
    f, reader, lanes = loop.f, loop.reader, loop.lanes
    height = 4 if machine.registers == 32 or group == 1 else 2
    # Separate totals for alternate vectors keep enough additions in flight.
    ways = 2 if height * group <= 4 else 1
    longest = SMALL_BYTES // (group * dtype.itemsize)

    with f.range(0, loop.many.size, height) as j:
        last = loop.many.size - 1
        rows = [reader.row(loop.many.start + (j + r).min(last)) for r in range(height)]
        rows = [reader.skip(row, loop.ks.start) for row in rows]
        for i in loop.groups(height * longest):
            totals = loop.totals(group, height, ways)
            for k, count in reader.spans(loop.ks.size, BLOCK):
                if loop.is_decoding:
                    # The next rows take turns to be fetched, several steps' worth at a time.
                    turn = k // BLOCK % height
                    ahead = (height + turn) * reader.stride
                    reader.prefetch(rows[0], k - turn * BLOCK, height * BLOCK, ahead)
                weights = [
                    loop.read(row, k, BLOCK, count, k * height + r * BLOCK)
                    for r, row in enumerate(rows)
                ]
                for v, g in np.ndindex(BLOCK // lanes, group):
                    x = f.load(loop.x(i + g, k + v * lanes), loop.wide)
                    for r in range(height):
                        total = totals[g, r, v % ways]
                        total.value = f.multiply_add(x, weights[r][v], total.value)
            for g in range(group):
                sums = fold_each([_total(totals, g, r) for r in range(height)], operator.add)
                loop.add_to_sums(i + g, j, sums)
    return f.compile()


@functools.cache
def add_rows(
    machine: Machine, encoding: Encoding, dtype: np.dtype, group: int, keeps: bool
) -> Native:
    loop = _Loop(machine, encoding, dtype, group, keeps)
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
            for i in loop.groups(BLOCK * width):
                totals = loop.totals(group, vectors, ways)
                with f.range(0, HALF_BLOCK if singles is None else singles) as r:
                    steps: list[Any] = (
                        [(0, r), (1, r)] if singles is None else [(r // HALF_BLOCK, r % HALF_BLOCK)]
                    )
                    for way, (half, offset) in enumerate(steps):
                        row = reader.row_in_block(block, half, offset)
                        if loop.is_decoding and not (way and halves_share_bytes):
                            reader.prefetch(row, column, width, next_block, into_first_level=False)
                        line = r + way * HALF_BLOCK
                        weights = loop.read(row, column, width, count, line * width)
                        for g in range(group):
                            x = f.load(loop.x(i + g, k + line), loop.scalar)
                            for v, weight in enumerate(weights):
                                total = totals[g, v, way % ways]
                                total.value = f.multiply_add(x.splat(lanes), weight, total.value)
                for g, v in np.ndindex(group, vectors):
                    loop.add_to_sums(i + g, j + v * lanes, _total(totals, g, v))
    return f.compile()


def _total(totals: dict[tuple[int, ...], Variable], *cell: int) -> Value:
    """Adds up the ways of one cell."""
    return functools.reduce(operator.add, [t.value for at, t in totals.items() if at[:-1] == cell])
