"""How an MX array is stored, and its exact values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import F32, F64
from jblas.primitives.mx.formats import (
    BLOCK,
    F32_INF_BITS,
    F32_MANTISSA_BITS,
    NAN_SCALE,
    SCALE_BIAS,
    MXFormat,
    decode_elements,
    decode_scales,
)
from jblas.primitives.routine import flag

# All-zero blocks are common, and their scale byte 0 is not ordinary. In such blocks, where the
# scale cannot change a value, bytes 0 and this one trade places. A product can then tell from the
# stored scales alone whether the fast kernels apply.
_ZERO_BLOCK_SCALE = 61


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockScaled:
    """An MX array. Both leaves keep the axis order of the array that they stand for.

    Attributes:
      data: uint8. Along the block axis, `format.block_bytes` bytes for each block. In a 4-bit
        format, byte j of a block holds element j in its low half and element j + 16 in its high.
      stored_scales: uint8, one for each block. They give the same values as the true scale bytes.
      padding: how many elements the last block lacks. Their codes are 0.
    """

    data: Array
    stored_scales: Array
    format: MXFormat = flag()
    padding: int = flag()

    @staticmethod
    def from_blocks(
        codes: Array, scales: Array, fmt: MXFormat, axis: int, padding: int
    ) -> "BlockScaled":
        """Packs uint8 codes as `split_blocks` shapes them, and scales with size 1 at `axis + 1`."""
        stored = _swap_zero_block_scales(codes, scales, fmt, axis).squeeze(axis + 1)
        if fmt.bits == 4:
            low, high = jnp.split(codes, 2, axis + 1)
            codes = low | (high << 4)
        return BlockScaled(_merge_axes(codes, axis), stored, fmt, padding)

    @property
    def axis(self) -> int:
        """The block axis, from 0. The leaves tell it, so it stays right under any `vmap`."""
        sizes = list(zip(self.data.shape, self.stored_scales.shape, strict=True))
        # The leaves agree on every axis only if the block axis is empty.
        return max(range(len(sizes)), key=lambda i: (sizes[i][0] != sizes[i][1], sizes[i][0] == 0))

    @property
    def matrix_axis(self) -> int:
        """The block axis, from the end: -1 or -2 in an operand of a product."""
        return self.axis - self.ndim

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.stored_scales.shape)
        shape[self.axis] = shape[self.axis] * BLOCK - self.padding
        return tuple(shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of an element, before scaling."""
        return self.format.element

    def map(self, fn: Callable[[Array], Array]) -> "BlockScaled":
        return jax.tree.map(fn, self)

    def codes(self) -> Array:
        return self._join(self._block_codes())

    def scales(self) -> Array:
        scales = _swap_zero_block_scales(
            self._block_codes(), self._block_scales(), self.format, self.axis
        )
        return scales.squeeze(self.axis + 1)

    def values(self, dtype: np.dtype = F32, *, shift: Any = 0) -> Array:
        """Returns the values times 2^shift as float32 or float64, subnormal results included."""
        elements = decode_elements(self._block_codes().astype(jnp.int32), self.format)
        scales = self._block_scales().astype(jnp.int32)
        exponents = scales - SCALE_BIAS + shift
        if dtype == F64:
            powers = lax.bitcast_convert_type((exponents + 1023).astype(jnp.int64) << 52, F64)
            values = elements.astype(F64) * powers
        else:
            values = _ldexp(elements, exponents)
        return self._join(jnp.where(scales == NAN_SCALE, jnp.nan, values))

    def ordinary_values(self) -> Array:
        """Returns the float32 values more cheaply, provided that the scales are ordinary."""
        elements = decode_elements(self._block_codes().astype(jnp.int32), self.format)
        return self._join(elements * decode_scales(self._block_scales().astype(jnp.int32)))

    def _block_scales(self) -> Array:
        return jnp.expand_dims(self.stored_scales, self.axis + 1)

    def _block_codes(self) -> Array:
        data = _split_axis(self.data, self.axis, self.format.block_bytes)
        if self.format.bits == 8:
            return data
        shifts = np.array([0, 4], np.uint8).reshape(2, *[1] * (self.ndim - self.axis))
        halves = jnp.expand_dims(data, self.axis + 1) >> jnp.expand_dims(
            shifts, range(self.axis + 1)
        )
        return _merge_axes(halves & 15, self.axis + 1)

    def _join(self, blocks: Array) -> Array:
        return _resize(_merge_axes(blocks, self.axis), self.axis, -self.padding)


Matrix = Array | BlockScaled


def split_blocks(x: Array, axis: int) -> tuple[Array, int]:
    """Returns `x` with `axis` zero-padded and split into (blocks, 32), and the padding."""
    padding = int(-x.shape[axis] % BLOCK)
    return _split_axis(_resize(x, axis, padding), axis, BLOCK), padding


def _resize(x: Array, axis: int, change: int) -> Array:
    """Pads or cuts the end of an axis."""
    if not change:
        return x
    widths = [(0, change if i == axis else 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _split_axis(x: Array, axis: int, inner: int) -> Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] // inner, inner, *x.shape[axis + 1 :])


def _merge_axes(x: Array, axis: int) -> Array:
    return lax.collapse(x, axis, axis + 2)


def _swap_zero_block_scales(codes: Array, scales: Array, fmt: MXFormat, axis: int) -> Array:
    is_zero = (codes & (fmt.sign_mask - 1)).max(axis + 1, keepdims=True) == 0
    swaps = is_zero & ((scales == 0) | (scales == _ZERO_BLOCK_SCALE))
    return jnp.where(swaps, scales ^ _ZERO_BLOCK_SCALE, scales)


def _ldexp(x: Array, exponents: Array) -> Array:
    """Scales normal float32 values by integer arithmetic, since XLA may flush subnormals."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    magnitude = bits & 0x7FFFFFFF
    leading_one = 1 << F32_MANTISSA_BITS
    fraction = magnitude & (leading_one - 1)
    biased = (magnitude >> F32_MANTISSA_BITS) + exponents
    scaled = jnp.where(
        biased > 0,
        jnp.where(biased < 255, (biased << F32_MANTISSA_BITS) | fraction, F32_INF_BITS),
        (fraction | leading_one) >> jnp.clip(1 - biased, 0, 31),
    )
    unchanged = (magnitude == 0) | (magnitude >= F32_INF_BITS)
    return lax.bitcast_convert_type(jnp.where(unchanged, bits, scaled | (bits ^ magnitude)), F32)
