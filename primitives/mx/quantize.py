"""Quantisation to MX. It works on the bits, because XLA may flush subnormals in arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import F32, bits_dtype, compute_dtype
from jblas.primitives.mx.formats import NAN_SCALE, SCALE_BIAS, MXFormat
from jblas.primitives.mx.storage import BlockScaled, split_blocks

SCALE_RULES = ("rceil", "floor")


class _FloatBits:
    """The bit layout of float32 or float64."""

    def __init__(self, dtype: np.dtype) -> None:
        info = np.finfo(dtype)
        self.float, self.int = dtype, bits_dtype(dtype)
        self.mantissa_bits, self.bias = info.nmant, info.maxexp - 1
        self.magnitude_mask = np.iinfo(self.int).max
        self.fraction_mask = (1 << info.nmant) - 1

    def of(self, value: float) -> int:
        return int(np.array(value, self.float).view(self.int))


def quantize(x: Array, fmt: MXFormat, axis: int, scale_rule: str, key: Array | None) -> BlockScaled:
    """Quantises a real floating array along `axis`, from 0. A key rounds stochastically."""
    layout = _FloatBits(compute_dtype(x.dtype))
    blocks, padding = split_blocks(_to_bits(x, layout), axis)
    magnitudes = blocks & layout.magnitude_mask
    largest = magnitudes.max(axis + 1, keepdims=True)
    exponents = _scale_exponents(largest, layout, fmt, scale_rule)

    codes = _round_to_codes(magnitudes, exponents, layout, fmt, key)
    # Rounding up must not carry a value past the range of x's own type, or of float32.
    top_exponent = min(jnp.finfo(x.dtype).maxexp, np.finfo(F32).maxexp)
    first_overflow = (top_exponent - exponents + fmt.bias) << fmt.mantissa_bits
    codes = jnp.minimum(codes, jnp.minimum(first_overflow - 1, fmt.largest_code))
    codes = jnp.where(blocks < 0, codes | fmt.sign_mask, codes)

    finite = largest < layout.of(np.inf)
    codes = jnp.where(finite, codes, 0).astype(jnp.uint8)
    scales = jnp.where(finite, exponents + SCALE_BIAS, NAN_SCALE).astype(jnp.uint8)
    return BlockScaled.from_blocks(codes, scales, fmt, axis, padding)


def _to_bits(x: Array, layout: _FloatBits) -> Array:
    if x.dtype == jnp.bfloat16:  # The only narrow type whose subnormals are subnormal in float32.
        return lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32) << 16
    return lax.bitcast_convert_type(x.astype(layout.float), layout.int)


def _scale_exponents(largest: Array, layout: _FloatBits, fmt: MXFormat, scale_rule: str) -> Array:
    exponents = (largest >> layout.mantissa_bits) - layout.bias - fmt.max_exponent
    if scale_rule == "rceil":
        top_fraction = fmt.largest_code % (1 << fmt.mantissa_bits)
        top_fraction <<= layout.mantissa_bits - fmt.mantissa_bits
        exponents += ((largest & layout.fraction_mask) > top_fraction).astype(layout.int)
    return jnp.clip(exponents, -SCALE_BIAS, SCALE_BIAS)


def _round_to_codes(
    magnitudes: Array, exponents: Array, layout: _FloatBits, fmt: MXFormat, key: Array | None
) -> Array:
    """Returns the codes of `magnitudes / 2^exponents`, not yet saturated."""
    # An integer conversion normalises a subnormal exactly.
    is_subnormal = magnitudes <= layout.fraction_mask
    converted = lax.bitcast_convert_type(magnitudes.astype(layout.float), layout.int)
    normal = jnp.where(is_subnormal, converted, magnitudes)
    offset = jnp.where(is_subnormal, 1 - layout.mantissa_bits - 2 * layout.bias, -layout.bias)
    biased = (normal >> layout.mantissa_bits) + offset - exponents + fmt.bias
    significand = (normal & layout.fraction_mask) + layout.fraction_mask + 1

    # Below the format's normal range, each binade keeps one bit fewer.
    lost = jnp.clip(1 - biased, 0, fmt.mantissa_bits + 2)
    dropped = layout.mantissa_bits - fmt.mantissa_bits + lost
    if key is None:
        increment = (1 << (dropped - 1)) - 1 + ((significand >> dropped) & 1)
    else:
        significand >>= jnp.clip(1 - biased - lost, 0, layout.mantissa_bits + 1)
        noise = jax.random.bits(key, significand.shape, f"u{layout.int}").astype(layout.int)
        increment = noise & ((1 << dropped) - 1)
    return ((significand + increment) >> dropped) + (
        jnp.maximum(biased - 1, 0) << fmt.mantissa_bits
    )
