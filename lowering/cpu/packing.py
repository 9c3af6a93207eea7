"""Decodes parts of a matrix into the scratch layouts that the multiplication loops read."""

import functools
from collections.abc import Sequence

import numpy as np

from jblas.lowering.cpu.builder import Function, Native
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.matrices import HALF_BLOCK, STORED_PARAMETERS, Encoding, Reader, Stored
from jblas.lowering.cpu.values import FLOAT, I16, I32, I64, POINTER, Value, type_for, vector
from jblas.primitives.mx.formats import BLOCK

_PREFETCH_ROWS = 8


@functools.cache
def expander(
    machine: Machine, encoding: Encoding, dtype: np.dtype, paired: bool, panel: int | None
) -> Native:
    """Compiles `(to, line_stride, panel_stride, *stored, row, rows, column, columns)`.

    Each row of the source becomes a line of `dtype`, zero-filled to a multiple of 32 entries.

    Args:
      paired: each 32-bit lane holds two bf16 numbers that are 16 apart in the contraction, which
        is zero-filled to a multiple of 32. That halves either the lines or their length.
      panel: if given, lines are cut into panels of this many lanes, `panel_stride` apart.
    """
    f = Function(machine, "expand", [POINTER, I64, I64, *STORED_PARAMETERS, I64, I64, I64, I64])
    to, line_stride, panel_stride, *stored, first_row, rows, first_column, columns = f.arguments
    reader = Reader(f, encoding, Stored(*stored))
    lanes = machine.vector_bytes // dtype.itemsize
    pairs_rows = paired and not encoding.k_is_columns

    with f.range(0, rows.ceil_div(BLOCK) * HALF_BLOCK if pairs_rows else rows) as line:
        if pairs_rows:
            low = line // HALF_BLOCK * BLOCK + line % HALF_BLOCK
            indices = [low, low + HALF_BLOCK]
        else:
            indices = [line]
        sources = [reader.row(first_row + index.min(rows - 1)) for index in indices]
        for source in sources if encoding.blocks_in_rows else ():
            f.prefetch(
                reader.skip(source, first_column).scales + _PREFETCH_ROWS * reader.scale_stride
            )
        for offset, count in reader.spans(columns, BLOCK):
            column, values = first_column + offset, []
            for source in sources:
                reader.prefetch(source, column, BLOCK, _PREFETCH_ROWS * reader.stride)
                values.append(reader.read(source, column, BLOCK, dtype, count))
            if pairs_rows:
                values = [(i < rows).select(x, 0) for i, x in zip(indices, values, strict=True)]
            elif paired:
                values, offset = values[0].split(HALF_BLOCK), offset // 2
            for i, part in enumerate((pair(*values) if paired else values[0]).split(lanes)):
                lane = offset + i * lanes
                at = to + line * line_stride
                if panel:
                    at, lane = at + lane // panel * panel_stride, lane % panel
                f.store(at + lane * dtype.itemsize, part)
    return f.compile()


def pair(low: Value, high: Value) -> Value:
    """Packs float32 values that are exact in bf16."""
    return ((low.bitcast(I32) >> 16) | high.bitcast(I32)).bitcast(FLOAT)


def add_products(f: Function, x: Value, y: Value, total: Value, paired: bool) -> Value:
    if not paired:
        return f.multiply_add(x, y, total)
    factors = x.bitcast(I16), y.bitcast(I16)
    return f.intrinsic("x86.avx512bf16.dpbf16ps.512", total.type, total, *factors)


@functools.cache
def transposer(machine: Machine, dtype: np.dtype) -> Native:
    """Compiles `(to, to_stride, source, source_stride, columns)`.

    The source has as many rows as a vector has lanes. `columns` is rounded up to that number.
    """
    f = Function(machine, "transpose", [POINTER, I64, POINTER, I64, I64])
    to, to_stride, source, source_stride, columns = f.arguments
    lanes = machine.vector_bytes // dtype.itemsize
    with f.range(0, columns, lanes) as column:
        square = [
            f.load(
                source + i * source_stride + column * dtype.itemsize, vector(type_for(dtype), lanes)
            )
            for i in range(lanes)
        ]
        for i, line in enumerate(transposed(square)):
            f.store(to + (column + i) * to_stride, line)
    return f.compile()


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Returns the columns of a square of vectors. An entry may take several lanes."""
    square, lanes = list(rows), rows[0].lanes
    per_entry = lanes // len(rows)
    # Each round swaps the off-diagonal corners of squares twice as large as the last.
    for size in (1 << bit for bit in range(len(rows).bit_length() - 1)):
        width = size * per_entry
        upper = [lanes + j - width if j & width else j for j in range(lanes)]
        lower = [lanes + j if j & width else j + width for j in range(lanes)]
        for i in (i for i in range(len(rows)) if not i & size):
            x, y = square[i], square[i + size]
            square[i], square[i + size] = x.shuffle(upper, y), x.shuffle(lower, y)
    return square
