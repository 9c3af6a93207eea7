"""Vector code that converts between stored number types and the types that kernels compute in."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jblas.lowering.cpu.builder import CACHE_LINE, Function
from jblas.lowering.cpu.values import (
    DOUBLE,
    FLOAT,
    HALF,
    I8,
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
_AVX2_BYTES = 32
# The lane that each byte's bfloat16 reaches, once bytes are paired up and the pairs are widened.
_LANES_OF_BYTES = [16 * b + 8 * (c % 2) + 4 * a + c // 2 for a, b, c in np.ndindex(2, 2, 8)]
# LLVM would turn a shuffle by constants into one that crosses the halves, which is slower.
_BYTES_OF_BLOCK = np.array(_LANES_OF_BYTES, np.uint8) % 16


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


def shuffles_bytes(f: Function, lanes: int) -> bool:
    """Whether to decode so many codes as bytes. AVX2 is slow to widen them across its halves."""
    return f.machine.vector_bytes == _AVX2_BYTES and lanes % _AVX2_BYTES == 0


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


def float4_from_bytes(
    f: Function, packed: Value, first_bits: Sequence[Any], scale: Value | None = None
) -> Value:
    """Decodes the nibble at each of `first_bits` in turn, which must give 32 values in all.

    Two look-ups give the bytes of a bfloat16. The codes are so placed that it ends in its own lane.
    """

    def in_both_halves(x: Value) -> Value:
        return x.shuffle([*range(16)] * 2)

    def look_up(table: Value, indices: Value) -> Value:
        return f.intrinsic("x86.avx2.pshuf.b", indices.type, in_both_halves(table), indices)

    if packed.lanes == _AVX2_BYTES:
        placed = packed.shuffle(_LANES_OF_BYTES)
    else:
        placed = look_up(packed, f.load(f.address(_BYTES_OF_BLOCK), vector(I8, _AVX2_BYTES)))
    bits = (f.constant(first_bits[lane // packed.lanes]) for lane in _LANES_OF_BYTES[::4])
    shifts = concatenate([x.convert(I32).splat(1) for x in bits])
    codes = (placed.bitcast(I32) >> shifts).bitcast(I8) & 15
    row = f.address(_float4_byte_tables()) + (SCALE_BIAS if scale is None else scale) * 32
    low, high = (look_up(f.load(row + at, vector(I8, 16)), codes) for at in (0, 16))
    parts = []
    for eight in (range(8), range(8, 16)):
        order = [half + i + source for half in (0, 16) for i in eight for source in (0, 32)]
        pairs = low.shuffle(order, high).bitcast(I32)
        parts += [pairs << 16, pairs & 0xFFFF0000]
    return concatenate(parts).bitcast(FLOAT)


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


@functools.cache
def _float4_byte_tables() -> np.ndarray:
    """For each scale byte, the low and then the high bytes of the 16 codes' bfloat16 values."""
    return _float4_tables(16).view(np.uint8).reshape(256, 16, 4)[..., 2:].mT.copy()
