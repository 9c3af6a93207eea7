"""The two inner loops of `skinny.py`, one for each way to store the large matrix."""

import operator
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from jblas.lowering.cpu.builder import Function, Native, Variable
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.matrices import HALF_BLOCK, STORED_PARAMETERS, Encoding, Reader, Row, Stored
from jblas.lowering.cpu.packing import add_products, pair
from jblas.lowering.cpu.tiles import Span
from jblas.lowering.cpu.values import I64, POINTER, Value, fold_each, type_for, vector
from jblas.primitives.mx.formats import BLOCK

# The decoded part of the small operand stays in the first-level cache.
SMALL_BYTES = 32 * 1024

# A lane of `x` within its block, and what decodes the weights that it multiplies.
_Step = tuple[Value, Callable[[], Value]]


class _Loop:
    """A function that adds `x @ large[ks, many]` to `sums`. `x` is decoded and zero-padded.

    The rows of `x` are taken a `group` at a time. Where decoding is slow, the first group keeps
    what it decodes on the stack for the others.
    """

    def __init__(
        self,
        machine: Machine,
        encoding: Encoding,
        dtype: np.dtype,
        group: int,
        groups: int,
        paired: bool,
    ) -> None:
        parameters = [POINTER, I64, POINTER, I64, I64, *STORED_PARAMETERS, I64, I64, I64, I64]
        self.f = f = Function(machine, "skinny_loop", parameters)
        self._sums, self._sums_stride, self._x, self._x_stride, self._few, *rest = f.arguments
        self.reader = Reader(f, encoding, Stored(*rest[:-4]))
        self.many, self.ks = Span(*rest[-4:-2]), Span(*rest[-2:])
        self._dtype, self._group = dtype, group
        # Reading narrow strips of many rows again is slow too.
        is_narrow = not encoding.k_is_columns and not machine.has_avx512
        self._keeps = groups > 1 and (paired or encoding.is_slow_to_decode or is_narrow)
        self.lanes = machine.vector_bytes // dtype.itemsize
        self.scalar = type_for(dtype)
        self.wide = vector(self.scalar, self.lanes)
        self._is_decoding = True

    def x(self, row: Value, k: Any) -> Value:
        return self._x + row * self._x_stride + k * self._dtype.itemsize

    def groups(self, kept_lanes: int) -> Iterator[Value]:
        """Yields the first row of each group. The caller's body may be generated twice."""
        f, group, self._is_decoding = self.f, self._group, True
        if self._keeps:
            self._kept = f.stack(self.scalar, kept_lanes)
        with f.range(0, group if self._keeps else self._few, group) as i:
            yield i
        if self._keeps:
            self._is_decoding = False
            with f.range(group, self._few, group) as i:
                yield i

    def decoded(self, lane: Value, lanes: int, decode: Callable[[], Value]) -> list[Value]:
        """Returns the vectors of `decode()`, which has so many lanes and is kept from `lane` on."""
        if not self._keeps:
            return decode().split(self.lanes)
        home = self._kept + lane * self._dtype.itemsize
        if not self._is_decoding:
            return self.f.load(home, vector(self.scalar, lanes)).split(self.lanes)
        self.f.store(home, values := decode())
        return values.split(self.lanes)

    def totals(self, *shape: int) -> dict[tuple[int, ...], Variable]:
        return {cell: Variable(self.f, self.f.constant(0, self.wide)) for cell in np.ndindex(shape)}

    def add_to_sums(self, row: Value, column: Value, value: Value) -> None:
        at = self._sums + row * self._sums_stride + column * self._dtype.itemsize
        self.f.store(at, self.f.load(at, value.type) + value)


@cache
def dot_rows(
    machine: Machine, encoding: Encoding, dtype: np.dtype, group: int, groups: int, paired: bool
) -> Native:
    loop = _Loop(machine, encoding, dtype, group, groups, paired)
    f, reader, lanes = loop.f, loop.reader, loop.lanes
    height = 4 if machine.registers == 32 or (group == 1 and not encoding.is_slow_to_decode) else 2
    # Separate totals for alternate vectors keep enough additions in flight.
    ways = 2 if height * group <= 4 else 1
    longest = SMALL_BYTES // (group * dtype.itemsize)
    per_block = HALF_BLOCK if paired else BLOCK

    def prefetch(first: Row, group_index: Value, k: Value) -> None:
        """Fetches the next rows at an even pace."""
        if groups == 1:
            turn = k // BLOCK % height
            reader.prefetch(
                first, k - turn * BLOCK, height * BLOCK, (height + turn) * reader.stride
            )
            return
        share = -(-height // groups)
        for r in range(share):
            reader.prefetch(first, k, BLOCK, (height + group_index * share + r) * reader.stride)

    def read(row: Row, k: Value, count: Value | None) -> Value:
        values = reader.read(row, k, BLOCK, dtype, count)
        return pair(*values.split(HALF_BLOCK)) if paired else values

    with f.range(0, loop.many.size, height) as j:
        last = loop.many.size - 1
        rows = [reader.row(loop.many.start + (j + r).min(last)) for r in range(height)]
        rows = [reader.skip(row, loop.ks.start) for row in rows]
        for i in loop.groups(height * longest):
            totals = loop.totals(group, height, ways)
            for k, count in reader.spans(loop.ks.size, BLOCK):
                prefetch(rows[0], i // group, k)
                lane = k // 2 if paired else k
                weights = [
                    loop.decoded(
                        lane * height + r * per_block, per_block, partial(read, row, k, count)
                    )
                    for r, row in enumerate(rows)
                ]
                for v, g in np.ndindex(per_block // lanes, group):
                    x = f.load(loop.x(i + g, lane + v * lanes), loop.wide)
                    for r in range(height):
                        total = totals[g, r, v % ways]
                        total.value = add_products(f, x, weights[r][v], total.value, paired)
            for g in range(group):
                sums = fold_each([_total(totals, g, r) for r in range(height)], operator.add)
                loop.add_to_sums(i + g, j, sums)
    return f.compile()


@cache
def add_rows(
    machine: Machine, encoding: Encoding, dtype: np.dtype, group: int, groups: int, paired: bool
) -> Native:
    loop = _Loop(machine, encoding, dtype, group, groups, paired)
    f, reader, lanes = loop.f, loop.reader, loop.lanes
    # The totals take up to half of the registers, and leave room for a scale for each vector.
    vectors = 1 << (machine.registers // (2 * max(group, 2))).bit_length() - 1
    vectors = BLOCK // lanes if encoding.blocks_in_rows else vectors
    width = vectors * lanes
    halves_share_bytes = encoding.halves_share_bytes
    bits = encoding.format.bits if encoding.format and encoding.blocks_in_columns else 8
    # The rows that are read side by side. Narrow vectors take so little of each that fewer pay.
    is_whole = machine.has_avx512 or groups > 1 or (encoding.format and (bits < 8 or group > 1))
    tall = BLOCK if is_whole else 4 if group <= 2 and not encoding.format else 8
    half_tall, next_block = tall // 2, tall * bits // 8 * reader.stride
    # A row from each half in one step reads shared bytes once, or keeps more additions in flight.
    can_double = paired or halves_share_bytes or group * vectors <= 4
    has_registers = machine.registers == 32 or not encoding.format
    ways = 2 if group * vectors <= 4 and has_registers else 1

    def blocks_of_rows() -> Iterator[tuple[Value, Value | None]]:
        """Yields where each starts, and its number of rows, or None for a whole one to double."""
        if can_double:
            yield from f.chunks(loop.ks.size, tall)
        else:
            with f.range(0, loop.ks.size, tall) as k:
                yield k, (loop.ks.size - k).min(tall)

    def read(k: Value, half: Any, offset: Value, j: Value, count: Value | None) -> Value:
        index = loop.ks.start + k + offset + half * half_tall
        row = reader.row_in_block((loop.ks.start + k) // BLOCK, half, offset, index)
        column = loop.many.start + j
        if not (halves_share_bytes and isinstance(half, int) and half):
            reader.prefetch(row, column, width, next_block, into_first_level=False)
        return reader.read(row, column, width, dtype, count)

    def steps(k: Value, rows: Value | None, *columns: Any) -> Iterator[list[_Step]]:
        """Loops over one block of rows."""
        if not paired:
            with f.range(0, half_tall if rows is None else rows) as r:
                single = r // half_tall, r % half_tall
                places: Any = [(0, r), (1, r)] if rows is None else [single]
                yield [
                    (r + way * half_tall, partial(read, k, *place, *columns))
                    for way, place in enumerate(places)
                ]
            return

        def read_pair(r: Value) -> Value:
            low = read(k, 0, r, *columns)
            if rows is None:
                return pair(low, read(k, 1, r, *columns))
            exists = r + HALF_BLOCK < rows
            return pair(low, exists.select(read(k, exists.select(1, 0), r, *columns), 0))

        with f.range(0, HALF_BLOCK if rows is None else rows.min(HALF_BLOCK)) as r:
            yield [(r, partial(read_pair, r))]

    for k, rows in blocks_of_rows():
        for j, count in reader.spans(loop.many.size, width):
            for i in loop.groups(BLOCK * width):
                totals = loop.totals(group, vectors, ways)
                for step in steps(k, rows, j, count):
                    for way, (line, decode) in enumerate(step):
                        weights = loop.decoded(line * width, width, decode)
                        for g, v in np.ndindex(group, vectors):
                            x = f.load(loop.x(i + g, (k // 2 if paired else k) + line), loop.scalar)
                            total = totals[g, v, way % ways]
                            total.value = add_products(
                                f, x.splat(lanes), weights[v], total.value, paired
                            )
                for g, v in np.ndindex(group, vectors):
                    loop.add_to_sums(i + g, j + v * lanes, _total(totals, g, v))
    return f.compile()


def _total(totals: dict[tuple[int, ...], Variable], *cell: int) -> Value:
    """Adds up the ways of one cell."""
    return reduce(operator.add, [t.value for at, t in totals.items() if at[:-1] == cell])
