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
from jblas.primitives.mx.formats import FORMATS, NAN_SCALE, SCALE_BIAS, MXFormat

# `float8_bits` leaves E4M3 short of this factor, which MX code folds into the scale.
FLOAT8_GAIN = {E4M3: 2.0**8, E5M2: 1.0}
_FP4 = FORMATS["mxfp4"]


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


def elements(f: Function, codes: Value, fmt: MXFormat) -> Value:
    """Decodes MX codes to float32, short of a gain that `scales` and `one_scale` make up."""
    if fmt.is_integer:
        return codes.convert(FLOAT)
    if fmt.bits == 8:
        return float8_bits(codes, fmt.element)
    return float4(f, codes) if fmt.bits == 4 else _through_half(codes, fmt)


def _gain(fmt: MXFormat) -> float:
    return 2.0**-fmt.mantissa_bits if fmt.is_integer else FLOAT8_GAIN.get(fmt.element, 1.0)


def _through_half(codes: Value, fmt: MXFormat) -> Value:
    """Decodes a float that has no NaN. Bits above the code are ignored."""
    spare = 5 - fmt.exponent_bits
    halves = (codes.convert(I16) << 16 - fmt.bits).shift_signed(spare) & (0x8000 | 0x7FFF >> spare)
    return halves.bitcast(HALF).convert(FLOAT) * 2.0 ** (15 - fmt.bias)


def float4(f: Function, codes: Value, scale: Value | None = None) -> Value:
    """Decodes the low four bits of int32 lanes, times the value of one scale byte if given."""
    machine, lanes = f.machine, f.machine.vector_bytes // 4
    if not machine.has_avx2 or codes.lanes < lanes:
        values = _through_half(codes, _FP4)
        return (
            values if scale is None else values * one_scale(f, scale, _FP4, F32).splat(codes.lanes)
        )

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


def one_scale(f: Function, scale: Value, fmt: MXFormat, dtype: np.dtype) -> Value:
    """Decodes one scale byte, given as an int64, as the factor of `elements`."""
    return f.load(f.address(_scale_table(fmt, dtype)) + dtype.itemsize * scale, type_for(dtype))


def scales(f: Function, stored: Value, fmt: MXFormat, dtype: np.dtype) -> Value:
    """Likewise for a vector of bytes. In float32 they must be ordinary or NaN."""
    gain = _gain(fmt)
    if scale := fmt.scale_format:
        return (elements(f, stored, scale) * (gain * _gain(scale))).convert(type_for(dtype))
    if dtype == F64:
        powers = ((stored.convert(I64, unsigned=True) + (1023 - SCALE_BIAS)) << 52).bitcast(DOUBLE)
        return stored.equals(NAN_SCALE).select(np.nan, powers * gain)
    powers = (stored.convert(I32, unsigned=True) << 23).bitcast(FLOAT)
    # Byte 255 has become Inf, which the subtraction turns into NaN.
    return f.multiply_add(powers, gain + 1, -powers)


def tensor_scales(
    f: Function, pointer: Value, dtype: np.dtype, lanes: int, count: Value | None = None
) -> Value:
    """Loads float32 numbers. Subnormal ones reach float64, where a conversion would flush them."""
    x = load_dense(f, pointer, F32, dtype, lanes, count)
    if dtype != F64:
        return x
    bits = f.load(pointer, vector(I32, lanes), count)
    magnitudes = bits & 0x7FFFFFFF
    subnormal = (bits < 0).select(-magnitudes, magnitudes).convert(DOUBLE) * 2.0**-149
    return (magnitudes < 1 << 23).select(subnormal, x)


@functools.cache
def _scale_table(fmt: MXFormat, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.arange(256, dtype=np.uint8).view(fmt.scale_dtype).astype(F64)
        return (values * _gain(fmt)).astype(dtype)


@functools.cache
def _float4_tables(lanes: int) -> np.ndarray:
    """For each scale byte, the values of the first `lanes` codes."""
    codes = np.arange(lanes, dtype=np.uint8)
    elements = codes.view(_FP4.element).astype(np.float64)
    with np.errstate(over="ignore"):
        tables = np.outer(_scale_table(_FP4, F64), elements).astype(F32).view(np.uint32)
    if lanes == 8:
        # XOR with the code in the top four bits will undo this, and add the sign.
        tables ^= codes.astype(np.uint32) << 28
    padded = np.empty(tables.size + CACHE_LINE // 4, np.uint32)
    aligned = padded[-padded.ctypes.data % CACHE_LINE // 4 :][: tables.size]
    aligned[:] = tables.ravel()
    return aligned
