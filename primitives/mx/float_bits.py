"""Floating-point numbers as integers, in which subnormals survive XLA's flush to zero."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import bits_dtype


class FloatBits:
    """The bit layout of float32 or float64."""

    def __init__(self, dtype: np.dtype) -> None:
        info = np.finfo(dtype)
        self.float, self.int = dtype, bits_dtype(dtype)
        self.mantissa_bits, self.bias = info.nmant, info.maxexp - 1
        self.magnitude_mask = np.iinfo(self.int).max
        self.fraction_mask = (1 << info.nmant) - 1

    def of(self, value: float) -> int:
        return int(np.array(value, self.float).view(self.int))

    def bits(self, x: Array) -> Array:
        """Returns the bits of `x`, widened to this type exactly."""
        if x.dtype == jnp.bfloat16:  # The only narrow type with subnormals that stay so.
            return lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32) << 16
        return lax.bitcast_convert_type(x.astype(self.float), self.int)

    def value(self, bits: Array) -> Array:
        return lax.bitcast_convert_type(bits, self.float)

    def power_of_two(self, exponent: Array) -> Array:
        return self.value((exponent + self.bias) << self.mantissa_bits)

    def normalized(self, magnitudes: Array) -> Array:
        """Gives subnormals a leading one, and so an exponent field of 0 or below."""
        lowered = (self.bias - 1 + self.mantissa_bits) << self.mantissa_bits
        converted = self.bits(magnitudes.astype(self.float)) - lowered
        return jnp.where(magnitudes <= self.fraction_mask, converted, magnitudes)

    def split(self, x: Array) -> tuple[Array, Array]:
        """Returns f and e with x = f 2^e and 1 <= |f| < 2, or f = x if that is 0, Inf or NaN."""
        bits = self.bits(x)
        magnitudes = bits & self.magnitude_mask
        normal = self.normalized(magnitudes)
        fraction = (normal & self.fraction_mask) | self.of(1) | (bits ^ magnitudes)
        is_special = (magnitudes == 0) | (magnitudes >= self.of(np.inf))
        exponents = (normal >> self.mantissa_bits) - self.bias
        return jnp.where(is_special, x, self.value(fraction)), jnp.where(is_special, 0, exponents)
