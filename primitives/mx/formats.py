"""The MX formats, and the decoding of elements and scales that every backend shares.

The decoders take int32 and use only operations that lower inside GPU and TPU kernels.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

BLOCK = 32
SCALE_BIAS = 127
NAN_SCALE = 255

F32_MANTISSA_BITS = 23
F32_INF_BITS = 0x7F800000
F32_NAN_BITS = 0x7FC00000


@dataclasses.dataclass(frozen=True)
class MXFormat:
    """Blocks of 32 small floats that share one E8M0 scale, 2^(byte - 127)."""

    name: str
    element: np.dtype
    exponent_bits: int
    mantissa_bits: int
    # The code of the largest finite magnitude. Larger ones are NaN, but for one that may be Inf.
    largest_code: int
    has_infinity: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def block_bytes(self) -> int:
        return BLOCK * self.bits // 8

    @property
    def sign_mask(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def max_exponent(self) -> int:
        return (self.largest_code >> self.mantissa_bits) - self.bias

    @property
    def ordinary_scales(self) -> tuple[int, int]:
        """The least and greatest scale byte at which every element is a normal f32 and bf16."""
        return self.bias + self.mantissa_bits, 254 - self.max_exponent


FORMATS = {
    f.name: f
    for f in (
        MXFormat("mxfp8_e4m3", np.dtype(jnp.float8_e4m3fn), 4, 3, 0x7E),
        MXFormat("mxfp8_e5m2", np.dtype(jnp.float8_e5m2), 5, 2, 0x7B, has_infinity=True),
        MXFormat("mxfp4", np.dtype(jnp.float4_e2m1fn), 2, 1, 0x7),
    )
}


def decode_elements(codes: Array, fmt: MXFormat) -> Array:
    """Returns the float32 values of int32 element codes. Bits above the code are ignored."""
    magnitude = codes & (fmt.sign_mask - 1)
    rebias = (SCALE_BIAS - fmt.bias) << F32_MANTISSA_BITS
    normal = (magnitude << (F32_MANTISSA_BITS - fmt.mantissa_bits)) + rebias
    subnormal = magnitude.astype(jnp.float32) * 2.0 ** (1 - fmt.bias - fmt.mantissa_bits)
    bits = jnp.where(
        magnitude < 1 << fmt.mantissa_bits, lax.bitcast_convert_type(subnormal, jnp.int32), normal
    )
    if fmt.largest_code < fmt.sign_mask - 1:
        bits = jnp.where(magnitude > fmt.largest_code, F32_NAN_BITS, bits)
    if fmt.has_infinity:
        bits = jnp.where(magnitude == fmt.largest_code + 1, F32_INF_BITS, bits)
    sign = (codes & fmt.sign_mask) << (32 - fmt.bits)
    return lax.bitcast_convert_type(bits | sign, jnp.float32)


def decode_scales(scales: Array) -> Array:
    """Returns the float32 values of int32 scale bytes. Byte 0, never ordinary, gives 0."""
    bits = jnp.where(scales == NAN_SCALE, F32_NAN_BITS, scales << F32_MANTISSA_BITS)
    return lax.bitcast_convert_type(bits, jnp.float32)
