"""Vector code that converts between stored number types and the types that kernels compute in."""

import functools

import numpy as np

from jblas.lowering.cpu.builder import CACHE_LINE, Function
from jblas.lowering.cpu.values import (
    DOUBLE,
    FLOAT,
    HALF,
    I16,
    I32,
    I64,
    Value,
    concatenate,
    type_for,
    vector,
)
from jblas.primitives.dtypes import BF16, E4M3, E5M2, F16, F32, F64
from jblas.primitives.mx.formats import FORMATS, NAN_SCALE, SCALE_BIAS

# `float8_bits` leaves E4M3 short of this factor, which MX code folds into the scale.
FLOAT8_GAIN = {E4M3: 2.0**8, E5M2: 1.0}


def load_dense(
    f: Function, pointer: Value, stored: np.dtype, wanted: np.dtype, lanes: int, count: Value | None
) -> Value:
    """Loads `lanes` numbers, or the first `count` of them and zeros, as `wanted`."""
    x = f.load(pointer, vector(type_for(stored), lanes), count)
    if stored == BF16:
        x = (x.convert(I32, unsigned=True) << 16).bitcast(FLOAT)
    elif stored == F16:
        x = x.convert(FLOAT)
    elif stored in FLOAT8_GAIN:
        x = float8_bits(x, stored) * FLOAT8_GAIN[stored]
    return x.convert(type_for(wanted))


def round_to(x: Value, stored: np.dtype) -> Value:
    if stored != BF16:
        return x.convert(type_for(stored))
    bits = x.bitcast(I32)
    to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.equals(x).select(to_nearest_even, 0x7FC0).convert(I16)


def float8_bits(codes: Value, dtype: np.dtype) -> Value:
    """Decodes bytes by way of float16, whose subnormals survive XLA's flush-to-zero mode."""
    if dtype == E5M2:
        halves = codes.convert(I16, unsigned=True) << 8
    else:
        # Bit 14 starts as a copy of the sign. Only the NaN code carries into it, so this leaves
        # it set, and with it the whole exponent, for NaN alone.
        shifted = codes.convert(I16) << 7
        halves = shifted ^ ((shifted + 0x80) & 0x4000)
    return halves.bitcast(HALF).convert(FLOAT)


def float4(f: Function, codes: Value, scale: Value | None = None) -> Value:
    """Decodes the low four bits of int32 lanes, times the value of one scale byte if given."""
    machine, lanes = f.machine, f.machine.vector_bytes // 4
    if not machine.has_avx2 or codes.lanes < lanes:
        halves = (codes.convert(I16) << 12).shift_signed(3) & 0x8E00
        values = halves.bitcast(HALF).convert(FLOAT) * 2.0**14
        return values if scale is None else values * one_scale(f, scale).splat(codes.lanes)

    # A lane permutation looks the codes up in a table of their scaled values.
    row = SCALE_BIAS if scale is None else scale
    floats = vector(FLOAT, lanes)
    table = f.load(f.address(_float4_tables(lanes)) + row * (4 * lanes), floats)
    parts = []
    for part in codes.split(lanes):
        if machine.has_avx512:
            parts.append(f.intrinsic("x86.avx512.permvar.sf.512", floats, table, part))
        else:
            magnitudes = f.intrinsic("x86.avx2.permps", floats, table, part)
            parts.append((magnitudes.bitcast(I32) ^ (part << 28)).bitcast(FLOAT))
    return concatenate(parts)


def one_scale(f: Function, scale: Value, dtype: np.dtype = F32, gain: float = 1.0) -> Value:
    """Decodes one scale byte, given as an int64, times `gain`."""
    return f.load(f.address(_scale_table(dtype, gain)) + dtype.itemsize * scale, type_for(dtype))


def ordinary_scales(f: Function, scales: Value, gain: float) -> Value:
    """Decodes a vector of ordinary or NaN scale bytes, times `gain`."""
    powers = (scales.convert(I32, unsigned=True) << 23).bitcast(FLOAT)
    # Byte 255 has become Inf, which the subtraction turns into NaN.
    return f.multiply_add(powers, gain + 1, -powers)


def exact_scales(f: Function, scales: Value, gain: float) -> Value:
    """Decodes a vector of any scale bytes to float64, times `gain`."""
    powers = ((scales.convert(I64, unsigned=True) + (1023 - SCALE_BIAS)) << 52).bitcast(DOUBLE)
    return scales.equals(NAN_SCALE).select(np.nan, powers * gain)


@functools.cache
def _scale_table(dtype: np.dtype, gain: float = 1.0) -> np.ndarray:
    table = gain * 2.0 ** (np.arange(256) - SCALE_BIAS)
    table[NAN_SCALE] = np.nan
    with np.errstate(over="ignore"):
        return table.astype(dtype)


@functools.cache
def _float4_tables(lanes: int) -> np.ndarray:
    """For each scale byte, the values of the first `lanes` codes."""
    codes = np.arange(lanes, dtype=np.uint8)
    elements = codes.view(FORMATS["mxfp4"].element).astype(np.float64)
    with np.errstate(over="ignore"):
        tables = np.outer(_scale_table(F64), elements).astype(F32).view(np.uint32)
    if lanes == 8:
        # XOR with the code in the top four bits will undo this, and add the sign.
        tables ^= codes.astype(np.uint32) << 28
    padded = np.empty(tables.size + CACHE_LINE // 4, np.uint32)
    aligned = padded[-padded.ctypes.data % CACHE_LINE // 4 :][: tables.size]
    aligned[:] = tables.ravel()
    return aligned
