"""The MX formats, and the decoding of elements and scales that every backend shares.

The decoders take int32 and use only operations that lower inside GPU and TPU kernels.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The block of the OCP formats, and a multiple of every other.
BLOCK = 32
SCALE_BIAS = 127
NAN_SCALE = 255

F32_MANTISSA_BITS = 23
F32_INF_BITS = 0x7F800000
F32_NAN_BITS = 0x7FC00000


@dataclasses.dataclass(frozen=True)
class MXFormat:
    """Blocks of small numbers that share one scale byte.

    Attributes:
      is_integer: codes are in two's complement. Their magnitudes are those of the float with
        these exponent and mantissa bits.
      scale_format: how to read a scale byte, which a float32 tensor scale then multiplies. None
        stands for E8M0, 2^(byte - 127), with no tensor scale.
    """

    name: str
    element: np.dtype
    exponent_bits: int
    mantissa_bits: int
    # The code of the largest finite magnitude. Larger ones are NaN, but for one that may be Inf.
    largest_code: int
    has_infinity: bool = False
    is_integer: bool = False
    block: int = BLOCK
    scale_format: "MXFormat | None" = None

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def block_bytes(self) -> int:
        return self.block * self.bits // 8

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the fields into which storage cuts a code, from its low bits up."""
        return (4, 2) if self.bits == 6 else (self.bits,)

    @property
    def scale_dtype(self) -> np.dtype:
        return self.scale_format.element if self.scale_format else np.dtype(jnp.float8_e8m0fnu)

    @property
    def nan_scale(self) -> int:
        return self.scale_format.largest_code + 1 if self.scale_format else NAN_SCALE

    @property
    def sign_mask(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def bias(self) -> int:
        return max(1, (1 << (self.exponent_bits - 1)) - 1)

    @property
    def max_exponent(self) -> int:
        return (self.largest_code >> self.mantissa_bits) - self.bias

    @property
    def largest(self) -> float:
        fraction = self.largest_code % (1 << self.mantissa_bits) / (1 << self.mantissa_bits)
        return (1 + fraction) * 2.0**self.max_exponent

    @property
    def ordinary_scales(self) -> tuple[int, int]:
        """The least and greatest E8M0 byte at which every element is a normal f32 and bf16.

        With a tensor scale, every byte is ordinary, and these bound that scale's exponent field.
        """
        least = self.bias + self.mantissa_bits
        greatest = 254 - self.max_exponent - self.is_integer
        if scale := self.scale_format:
            return least + scale.bias + scale.mantissa_bits - 1, greatest - scale.max_exponent - 2
        return least, greatest


_E4M3 = MXFormat("mxfp8_e4m3", np.dtype(jnp.float8_e4m3fn), 4, 3, 0x7E)
_E2M1 = MXFormat("mxfp4", np.dtype(jnp.float4_e2m1fn), 2, 1, 0x7)

FORMATS = {
    f.name: f
    for f in (
        _E4M3,
        MXFormat("mxfp8_e5m2", np.dtype(jnp.float8_e5m2), 5, 2, 0x7B, has_infinity=True),
        MXFormat("mxfp6_e2m3", np.dtype(jnp.float6_e2m3fn), 2, 3, 0x1F),
        MXFormat("mxfp6_e3m2", np.dtype(jnp.float6_e3m2fn), 3, 2, 0x1F),
        _E2M1,
        MXFormat("mxint8", np.dtype(jnp.int8), 1, 6, 0x7F, is_integer=True),
        dataclasses.replace(_E2M1, name="nvfp4", block=16, scale_format=_E4M3),
    )
}


def decode_elements(codes: Array, fmt: MXFormat) -> Array:
    """Returns the float32 values of int32 element codes. Bits above the code are ignored."""
    if fmt.is_integer:
        signed = (codes << (32 - fmt.bits)) >> (32 - fmt.bits)
        return signed.astype(jnp.float32) * 2.0**-fmt.mantissa_bits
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
    """Returns the float32 values of int32 E8M0 bytes. Byte 0, never ordinary, gives 0."""
    bits = jnp.where(scales == NAN_SCALE, F32_NAN_BITS, scales << F32_MANTISSA_BITS)
    return lax.bitcast_convert_type(bits, jnp.float32)


def decode_block_scales(scales: Array, fmt: MXFormat, tensor_scale: Array | None) -> Array:
    """Returns the float32 factor of each block's elements, in any format, at ordinary scales."""
    if fmt.scale_format is None:
        return decode_scales(scales)
    assert tensor_scale is not None
    return decode_elements(scales, fmt.scale_format) * tensor_scale
