"""How an MX array is stored, and its exact values."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import E4M3, F32, F64, INT32, UINT8
from jblas.primitives.mx.float_bits import FloatBits
from jblas.primitives.mx.formats import (
    F32_INF_BITS,
    F32_MANTISSA_BITS,
    NAN_SCALE,
    SCALE_BIAS,
    MXFormat,
    decode_block_scales,
    decode_elements,
)
from jblas.primitives.routine import flag

# All-zero blocks are common, and their scale byte 0 is not ordinary. In such blocks, where the
# scale cannot change a value, bytes 0 and this one trade places. A product can then tell from the
# stored scales alone whether the fast kernels apply.
_ZERO_BLOCK_SCALE = 61
_F32 = FloatBits(F32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockScaled:
    """An MX array. Every leaf keeps the axis order of the array that it stands for.

    Attributes:
      data: uint8. Along the block axis, `format.block_bytes` bytes for each block; see `pack`.
      stored_scales: uint8, one for each block. They give the same values as the true scale bytes.
      padding: how many elements the last block lacks. Their codes are 0.
      tensor_scale_bits: if the format has a tensor scale, its float32 as an int32, which no
        optimiser will train. It has size 1 along the block axis, and is repeated along the others
        so that they can be mapped, cut and sharded. Entries may differ, as in a stack of arrays.
    """

    data: Array
    stored_scales: Array
    format: MXFormat = flag()
    padding: int = flag()
    tensor_scale_bits: Array | None = None

    @staticmethod
    def from_blocks(
        codes: Array, scales: Array, fmt: MXFormat, axis: int, padding: int
    ) -> "BlockScaled":
        """Packs uint8 codes as `split_blocks` shapes them, and scales with size 1 at `axis + 1`."""
        stored = _swap_zero_block_scales(codes, scales, fmt, axis)
        return BlockScaled.from_packed(pack(codes, fmt, axis + 1), stored, fmt, axis, padding)

    @staticmethod
    def from_packed(
        data: Array, stored_scales: Array, fmt: MXFormat, axis: int, padding: int
    ) -> "BlockScaled":
        """Takes the leaves with their block axis split in two."""
        return BlockScaled(_merge_axes(data, axis), stored_scales.squeeze(axis + 1), fmt, padding)

    def with_tensor_scales(self, scales: Array | None) -> "BlockScaled":
        return dataclasses.replace(self, tensor_scale_bits=jax.tree.map(_F32.bits, scales))

    @property
    def tensor_scales(self) -> Array | None:
        return jax.tree.map(_F32.value, self.tensor_scale_bits)

    @property
    def axis(self) -> int:
        """The block axis, from 0. The leaves tell it, so it stays right under any `vmap`."""
        sizes = list(zip(self.data.shape, self.stored_scales.shape, strict=True))
        # The leaves agree on every axis only if the block axis is empty.
        axis = max(range(len(sizes)), key=lambda i: (sizes[i][0] != sizes[i][1], sizes[i][0] == 0))
        if self.tensor_scale_bits is not None and self.tensor_scale_bits.shape[axis] > 1:
            raise ValueError(
                f"{self.format} arrays cannot be joined along their block axis, {axis}, as each "
                "has its own tensor scale; quantise the whole array instead"
            )
        return axis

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
        shape[self.axis] = shape[self.axis] * self.format.block - self.padding
        return tuple(shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of an element before scaling. Integers have fractions, so promote as floats."""
        return E4M3 if self.format.is_integer else self.format.element

    def check(self, routine: str) -> None:
        """Refuses leaves that a `jax.tree.map` has cast or cut, which kernels would misread."""
        scales, axis = self.stored_scales.shape, self.axis

        def along_axis(size: int) -> tuple[int, ...]:
            return (*scales[:axis], size, *scales[axis + 1 :])

        data = along_axis(scales[axis] * self.format.block_bytes)
        expected: list[Any] = [(UINT8, data), (UINT8, scales)]
        expected += [(INT32, along_axis(1))] if self.format.scale_format else []
        found = [(leaf.dtype, leaf.shape) for leaf in jax.tree.leaves(self)]
        if found != expected:
            leaves = ", ".join(f"{dtype}{list(shape)}" for dtype, shape in found)
            raise ValueError(
                f"{routine}: the leaves of this {self.format} array, {leaves}, have been cast, or "
                "cut along its blocks. To skip MX arrays in jax.tree.map, pass "
                "is_leaf=lambda x: isinstance(x, mx.MXArray)"
            )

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
        if self.format.scale_format:
            return self._join(self._scaled_twice(elements, scales, dtype, shift))
        exponents = scales - SCALE_BIAS + shift
        values = _ldexp(elements, exponents, dtype)
        return self._join(jnp.where(scales == NAN_SCALE, jnp.nan, values))

    def _scaled_twice(self, elements: Array, scales: Array, dtype: np.dtype, shift: Any) -> Array:
        assert self.format.scale_format and self.tensor_scales is not None
        fraction, exponents = _F32.split(self._per_line(self.tensor_scales))
        factors = decode_elements(scales, self.format.scale_format).astype(dtype)
        factors *= fraction.astype(dtype)
        return _ldexp(elements.astype(dtype) * factors, exponents + shift, dtype)

    def ordinary_values(self) -> Array:
        """Returns the float32 values more cheaply, provided that the scales are ordinary."""
        elements = decode_elements(self._block_codes().astype(jnp.int32), self.format)
        scales = self._block_scales().astype(jnp.int32)
        tensor_scales = jax.tree.map(self._per_line, self.tensor_scales)
        return self._join(elements * decode_block_scales(scales, self.format, tensor_scales))

    def _per_line(self, x: Array) -> Array:
        return jnp.expand_dims(x, self.axis)

    def _block_scales(self) -> Array:
        return jnp.expand_dims(self.stored_scales, self.axis + 1)

    def _block_codes(self) -> Array:
        data = _split_axis(self.data, self.axis, self.format.block_bytes)
        return unpack(data, self.format, self.axis + 1)

    def _join(self, blocks: Array) -> Array:
        return _resize(_merge_axes(blocks, self.axis), self.axis, -self.padding)


Matrix = Array | BlockScaled


def split_blocks(x: Array, axis: int, block: int) -> tuple[Array, int]:
    """Returns `x` with `axis` zero-padded and split into (blocks, `block`), and the padding."""
    padding = -x.shape[axis] % block
    if jax.export.is_symbolic_dim(padding):
        raise ValueError(
            f"the length of an MX array's last block must be known, but its blocks run along an "
            f"axis of size {x.shape[axis]}; declare that as a multiple, such as '{block} * k'"
        )
    return _split_axis(_resize(x, axis, padding), axis, block), padding


def pack(codes: Array, fmt: MXFormat, axis: int) -> Array:
    """Returns the stored bytes of the block whose codes lie along `axis`.

    Each of `fmt.planes` takes a run of bytes. If it has n bytes, its byte j holds the fields of
    elements j, j + n, j + 2n and so on, from the low bits up, so decoding interleaves nothing.
    """
    parts = jnp.split(codes, 8 // min(fmt.planes), axis)
    return jnp.concatenate(pack_parts(parts, fmt), axis)


def pack_parts(parts: Sequence[Any], fmt: MXFormat) -> list[Any]:
    """`pack`, elementwise: from a block's codes in `8 // min(fmt.planes)` equal runs, to the runs
    of its bytes."""
    runs, first_bit = [], 0
    for width in fmt.planes:
        fields = (
            parts if width == fmt.bits else [(x >> first_bit) & (1 << width) - 1 for x in parts]
        )
        count = width * len(parts) // 8
        for run in range(count):
            placed = (x << i * width for i, x in enumerate(fields[run::count]))
            runs.append(functools.reduce(operator.or_, placed))
        first_bit += width
    return runs


def unpack(data: Array, fmt: MXFormat, axis: int) -> Array:
    """Undoes `pack`."""
    if fmt.bits == 8:
        return data
    planes, first_bit = [], 0
    for width in fmt.planes:
        start, stop = (fmt.block * bits // 8 for bits in (first_bit, first_bit + width))
        plane = jnp.expand_dims(lax.slice_in_dim(data, start, stop, axis=axis), axis)
        # XLA fuses this broadcast into its consumer, as it would not a concatenation.
        shifts = np.arange(0, 8, width, dtype=np.uint8).reshape(-1, *[1] * (data.ndim - axis))
        fields = (plane >> jnp.expand_dims(shifts, range(axis))) & ((1 << width) - 1)
        planes.append(_merge_axes(fields, axis) << first_bit)
        first_bit += width
    return functools.reduce(operator.or_, planes)


def stored_scale(scales: Array, is_zero_block: Array, fmt: MXFormat) -> Array:
    """Turns scale bytes into stored ones, and back."""
    if fmt.scale_format:
        return scales
    swaps = is_zero_block & ((scales == 0) | (scales == _ZERO_BLOCK_SCALE))
    return jnp.where(swaps, scales ^ _ZERO_BLOCK_SCALE, scales)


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
    nonzero_bits = codes if fmt.is_integer else codes & (fmt.sign_mask - 1)
    return stored_scale(scales, nonzero_bits.max(axis + 1, keepdims=True) == 0, fmt)


def _ldexp(x: Array, exponents: Array, dtype: np.dtype) -> Array:
    """Scales normal values. In float32 that takes integers, since XLA may flush subnormals."""
    if dtype == F64:
        powers = lax.bitcast_convert_type((exponents + 1023).astype(jnp.int64) << 52, F64)
        return x.astype(F64) * powers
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
