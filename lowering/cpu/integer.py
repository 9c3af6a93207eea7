"""Multiplies MXINT8 rows with MXFP4 or MXINT8 weights in integers, a block at a time.

The weights are transposed as they stream past, so that each 32-bit lane belongs to one of their
rows. A lane then sums a whole block exactly, and is scaled once.
"""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from jblas.lowering.cpu import byte_dots, codecs, machine
from jblas.lowering.cpu.blocked import Blocked
from jblas.lowering.cpu.builder import CACHE_LINE, Function, Native
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.matrices import STORED_PARAMETERS, Encoding, Reader, Stored
from jblas.lowering.cpu.packing import transposed
from jblas.lowering.cpu.tiles import (
    Method,
    Span,
    TileLimits,
    padded_stride,
    pieces,
    round_up,
    tile_function,
)
from jblas.lowering.cpu.values import FLOAT, I8, I32, I64, POINTER, Value, vector
from jblas.primitives.dtypes import F32
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.formats import BLOCK, FORMATS, MXFormat

_INT8, _FP4 = FORMATS["mxint8"], FORMATS["mxfp4"]
_DOUBLED_FP4 = [int(2 * x) for x in np.arange(16, dtype=np.uint8).view(_FP4.element).astype(float)]
_WORDS = BLOCK // 4

# Two scales are multiplied before they meet their block's sum. Within this range, which has the
# byte that zero blocks store, the boost keeps that product normal and the totals finite.
_ORDINARY_SCALES, _BOOST = (61, 160), 2.0**20

# A block of a row is copied with what to start its sum from, and its scale.
_ENTRY_BYTES = BLOCK + 8
_COPY_BYTES = 1 << 19
_MOST_ROWS = 96
LARGEST_GROUP = 2
# The blocks of the weights that are transposed at once.
_STEP = 8
# One stream of reads leaves a third of the memory bandwidth unused.
_STREAMS = 4


def weights_of(call: Gemm) -> str | None:
    """Returns the operand to stream as the weights, or None if the kernel does not apply."""
    host, axes = machine.host(), dict(zip("ab", call.k_axes, strict=True))
    if len(call.mx_operands) < 2 or not (host.has_byte_dot or host.has_avx2):
        return None
    operands = dict(zip("ab", call.mx_operands, strict=True))
    if any(x.matrix_axis != axes[name] for name, x in operands.items()):
        return None
    formats = (_FP4, _INT8) if host.has_byte_dot else (_FP4,)
    weights, rows = "ab" if call.mnk[0] > call.mnk[1] else "ba"
    # MXFP4 can only be the weights. Else the larger operand is, as the other gets copied.
    if operands[rows].format == _FP4:
        weights, rows = rows, weights
    fits = operands[weights].format in formats and operands[rows].format == _INT8
    return weights if fits and axes[weights] == -1 else None


@dataclasses.dataclass(frozen=True)
class Integer(Method):
    """The weights are `b`, or if `mirrored` `a`. Both have the contraction along their rows.

    Attributes:
      group: how many rows are multiplied in one step.
    """

    group: int
    mirrored: bool

    @property
    def _order(self) -> int:
        return -1 if self.mirrored else 1

    def ordinary_scales(self, fmt: MXFormat) -> tuple[int, int]:
        return _ORDINARY_SCALES

    def in_dtype(self, dtype: np.dtype) -> Method:
        return Blocked(self.machine, dtype, self.a, self.b)

    def limits(self, m: int, n: int, k: int) -> TileLimits:
        return TileLimits((_MOST_ROWS, 1024)[:: self._order], tasks_per_worker=2)

    def scratch_bytes(self, rows: int, columns: int, k: int) -> tuple[int, ...]:
        few, many = (rows, columns)[:: self._order]
        few = round_up(few, self.group)
        return (
            min(few * -(-k // BLOCK) * _ENTRY_BYTES, _COPY_BYTES),
            round_up(few, self.lanes) * padded_stride(many, F32),
            BLOCK * padded_stride(few, F32) * self.mirrored,
            0,
        )

    @functools.cache  # noqa: B019 (the code lives as long as the process)
    def compile(self) -> Native:
        f, tile = tile_function(self.machine, "integer")
        copied, sums, staging, _ = tile.scratch
        (x, weights), (few, many) = (
            (tile.a, tile.b)[:: self._order],
            (tile.rows, tile.columns)[:: self._order],
        )
        x_encoding, encoding = (self.a, self.b)[:: self._order]
        assert encoding.format
        stride, height = padded_stride(many.size, F32), round_up(few.size, self.group)
        copy = _copier(self.machine, x_encoding, _offset(self.machine, encoding.format))
        multiply = _multiplier(self.machine, encoding, self.group)

        def each_sum() -> Any:
            with f.range(0, height) as i, f.range(0, round_up(many.size, BLOCK), self.lanes) as j:
                yield sums + i * stride + 4 * j

        for at in each_sum():
            f.store(at, self.zeros(f))
        all_blocks = Span(f.constant(0), tile.k.ceil_div(BLOCK))
        for blocks in pieces(f, all_blocks, f.constant(_COPY_BYTES) // (height * _ENTRY_BYTES)):
            f.call(copy, copied, height, *x, *few, *blocks)
            f.call(multiply, sums, stride, copied, height, *weights, *many, *blocks)
        for at in each_sum():
            f.store(
                at,
                f.load(at, self.zeros(f).type) * ((0.5 if encoding.format == _FP4 else 1) / _BOOST),
            )

        if self.mirrored:
            tile.finish_transposed(f, F32, sums, stride, many, few, staging)
        else:
            tile.finish(f, sums, stride, few, many)
        return f.compile()


def _offset(machine: Machine, fmt: MXFormat) -> int:
    """What is added to the weights to make them unsigned, where they must be."""
    return byte_dots.is_unsigned(machine) * (max(_DOUBLED_FP4) if fmt == _FP4 else 128)


@functools.cache
def _copier(machine: Machine, encoding: Encoding, offset: int) -> Native:
    """Compiles `(to, height, *stored, *rows, *blocks)`, which writes [block][row] entries."""
    f = Function(machine, "copy_rows", [POINTER, I64, *STORED_PARAMETERS, *[I64] * 4])
    to, height, *stored, first_row, rows, first_block, blocks = f.arguments
    reader = Reader(f, encoding, Stored(*stored))
    with f.range(0, height) as i, f.range(0, blocks) as block:
        row = reader.skip(reader.row(first_row + i.min(rows - 1)), (first_block + block) * BLOCK)
        codes, entry = f.load(row.data, vector(I8, BLOCK)), to + (block * height + i) * _ENTRY_BYTES
        # The sum of unsigned bytes is one instruction on x86.
        raised = (codes ^ 0x80).convert(I32, unsigned=True)
        total = f.intrinsic(f"vector.reduce.add.v{BLOCK}i32", I32, raised) - 128 * BLOCK
        f.store(entry, codes)
        f.store(entry + BLOCK, total * -offset)
        f.store(entry + BLOCK + 4, codecs.one_scale(f, f.byte(row.scales), _INT8, F32) * _BOOST)
    return f.compile()


@functools.cache
def _word_transposer(machine: Machine) -> Native:
    """Compiles `(to, source, stride, rows, length)`, for rows of `length` bytes.

    Vector i gets word i of each row. Lanes past the last row repeat it.
    """
    f = Function(machine, "transpose_words", [POINTER, POINTER, I64, I64, I64])
    to, source, stride, rows, length = f.arguments
    size, lanes = machine.vector_bytes, machine.vector_bytes // 4
    for start, count in f.chunks(length, size):
        starts = (source + (rows - 1).min(i) * stride + start for i in range(lanes))
        square = [f.load(at, vector(I8, size), count).bitcast(FLOAT) for at in starts]
        for i, words in enumerate(transposed(square)):
            f.store(to + start * lanes + i * size, words)
    return f.compile()


@functools.cache
def _multiplier(machine: Machine, encoding: Encoding, group: int) -> Native:
    """Compiles `(sums, stride, copied, height, *stored, *columns, *blocks)`, which adds to sums."""
    f = Function(
        machine, "multiply_bytes", [POINTER, I64, POINTER, I64, *STORED_PARAMETERS, *[I64] * 4]
    )
    sums, stride, copied, height, *stored = f.arguments[:-4]
    columns, blocks = Span(*f.arguments[-4:-2]), Span(*f.arguments[-2:])
    fmt, reader, transpose = (
        encoding.format,
        Reader(f, encoding, Stored(*stored)),
        _word_transposer(machine),
    )
    assert fmt
    size, lanes = machine.vector_bytes, machine.vector_bytes // 4
    words, floats, offset = vector(I32, lanes), vector(FLOAT, lanes), _offset(machine, fmt)
    panels = range(machine.registers // 16)
    width = len(panels) * lanes
    codes = [f.stack(words, _STEP * fmt.block_bytes // 4) for _ in panels]
    scales = [f.stack(words, lanes) for _ in panels]

    def decoded(panel: int, block: Value) -> list[Value]:
        start = codes[panel] + block * fmt.block_bytes * lanes
        packed = [f.load(start + i * size, words) for i in range(fmt.block_bytes // 4)]
        if fmt.is_integer:
            return [(x.bitcast(I8) ^ offset).bitcast(I32) for x in packed]
        table = [x + offset for x in _DOUBLED_FP4]
        return [byte_dots.look_up(f, table, x >> shift) for shift in (0, 4) for x in packed]

    def scale(panel: int, block: Value) -> Value:
        four = f.load(scales[panel] + block // 4 * size, words)
        return codecs.scales(f, four >> (block % 4 * 8).convert(I32).splat(lanes) & 255, fmt, F32)

    def add_block(
        at: Value, entries: Value, weights: list[list[Value]], factors: list[Value]
    ) -> None:
        with f.range(0, height, group) as first:
            for i in (first + g for g in range(group)):
                entry = entries + i * _ENTRY_BYTES
                *xs, start, own = (
                    f.load(entry + 4 * w, I32).splat(lanes) for w in range(_WORDS + 2)
                )
                for panel in panels:
                    dots = byte_dots.add_dots(f, start, weights[panel], xs).convert(FLOAT)
                    home = at + i * stride + panel * size
                    factor = factors[panel] * own.bitcast(FLOAT)
                    f.store(home, f.multiply_add(dots, factor, f.load(home, floats)))

    def load(
        to: list[Value], field: str, row_bytes: Value, some: Span, span: Span, unit: int
    ) -> None:
        for panel in panels:
            skipped = (some.size - 1).min(panel * lanes)
            row = reader.skip(reader.row(some.start + skipped), span.start * BLOCK)
            f.call(
                transpose,
                to[panel],
                getattr(row, field),
                row_bytes,
                some.size - skipped,
                span.size * unit,
            )

    def prefetch(rows: Value, block: Value) -> None:
        """Fetches one block's share of some later rows, in the order of memory."""
        height = width // _STREAMS
        share = height * fmt.block_bytes
        for first, line in itertools.product(range(0, width, height), range(0, share, CACHE_LINE)):
            f.prefetch(rows + first * reader.stride + block * share + line)

    for some in pieces(f, columns, width):
        following = reader.row(some.start + width).data
        for scaled in pieces(f, blocks, size):
            load(scales, "scales", reader.scale_stride, some, scaled, 1)
            for step in pieces(f, scaled, _STEP):
                load(codes, "data", reader.stride, some, step, fmt.block_bytes)
                with f.range(step.start, step.start + step.size) as block:
                    prefetch(following, block)
                    add_block(
                        sums + 4 * (some.start - columns.start),
                        copied + (block - blocks.start) * height * _ENTRY_BYTES,
                        [decoded(panel, block - step.start) for panel in panels],
                        [scale(panel, block - scaled.start) for panel in panels],
                    )
    return f.compile()
