"""Finds out whether the MX scales that a tile reads are ordinary."""

import functools

from jblas.lowering.cpu.builder import Function, Native, Variable
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.matrices import STORED_PARAMETERS, Encoding, Reader, Stored
from jblas.lowering.cpu.values import I1, I8, I32, I64, vector
from jblas.primitives.mx.formats import BLOCK, F32_MANTISSA_BITS, NAN_SCALE


@functools.cache
def extreme_scale_finder(machine: Machine, encoding: Encoding, least: int, greatest: int) -> Native:
    """Compiles `(*stored, start, size) -> bool`, for a span of the axis that is not contracted."""
    f = Function(machine, "find_extreme_scales", [*STORED_PARAMETERS, I64, I64], I1)
    *fields, start, size = f.arguments
    stored = Stored(*fields)
    stride = Reader(f, encoding, stored).scale_stride
    is_along_k = encoding.blocks_in_rows == encoding.k_is_columns
    if encoding.has_tensor_scales:
        k = stored.columns if encoding.k_is_columns else stored.rows
        start, length = (start, size) if is_along_k else (f.constant(0), k)
        first, lines, entry = stored.tensor_scales + 4 * start, f.constant(1), I32
    else:
        if not is_along_k:
            start, size = start // BLOCK, size.ceil_div(BLOCK)
        if encoding.k_is_columns:
            first, lines, length = stored.scales + start * stride, f.constant(1), size * stride
        else:
            lines = stored.rows if encoding.blocks_in_rows else stored.rows.ceil_div(BLOCK)
            first, length = stored.scales + start, size
        entry = I8

    itemsize = entry.width // 8
    wide = vector(entry, machine.vector_bytes // itemsize)
    found = Variable(f, f.constant(0, vector(I8, wide.count)))
    with f.range(0, lines) as line:
        for offset, count in f.chunks(length, wide.count):
            scales = f.load(first + line * stride + offset * itemsize, wide, count)
            if encoding.has_tensor_scales:
                scales = (scales >> F32_MANTISSA_BITS).convert(I8)
            # Comparisons are signed, so the bytes are moved down by 128.
            signed = scales ^ 0x80
            extreme = (signed < least - 128) | (signed > greatest - 128)
            extreme &= ~scales.equals(NAN_SCALE)
            if count is not None:
                extreme &= f.first_lanes(wide, count)
            found.value |= extreme.convert(I8)
    return f.compile(f.any(~found.value.equals(0)))
