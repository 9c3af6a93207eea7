"""From the blocks in VMEM to tiles of numbers: widening, MX decoding, triangles and edges."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import F16, compute_dtype
from jblas.primitives.mx.formats import MXFormat, decode_block_scales, decode_elements
from jblas.primitives.mx.storage import BlockScaled, Matrix
from jblas.primitives.structure import Structure

_FLOAT16 = MXFormat("float16", F16, 5, 10, largest_code=0x7BFF, has_infinity=True)


def load_factor(
    x: Matrix,
    refs: Sequence[Any],
    k_axis: int,
    dtype: np.dtype,
    diagonal: Structure | None,
    inside: tuple[Any, Any] | None,
) -> tuple[Array, int]:
    """Returns a tile of `a` or `b` as `dtype`, and which of its axes is contracted.

    Args:
      x: the whole operand, for its type alone.
      refs: its blocks, from `operand_windows`.
      k_axis: which axis of the stored block is contracted, 0 or 1.
      dtype: a type that holds its entries exactly.
      diagonal: the operand's structure, if the block lies on its diagonal.
      inside: the start and end of the part that is summed, or None for all of it.
    """
    if isinstance(x, BlockScaled):
        data = refs[0][...].astype(jnp.int32)
        if x.matrix_axis == -1:
            data, k_axis = data.T, 1 - k_axis
        tile = _decode_down_rows(x.format, data, *(ref[...] for ref in refs[1:]))
    elif x.dtype == dtype and inside is None and diagonal is None:
        return refs[0][...], k_axis
    else:
        tile = load_widened(refs[0], x.dtype).astype(compute_dtype(dtype))
    if diagonal is not None:
        tile = diagonal_tile(tile, diagonal)
    if inside is not None:
        # What lies outside is arbitrary and may be NaN, which multiplying by 0 would keep.
        tile = keep(is_between(tile.shape, k_axis, *inside), tile)
    return tile.astype(dtype), k_axis


def load_widened(ref: Any, dtype: np.dtype) -> Array:
    """Reads a block of a dense `dtype` array as 32 bits or more, where Mosaic has every op."""
    if dtype == F16:
        return decode_elements(ref[...].astype(jnp.int32), _FLOAT16)
    return ref[...].astype(compute_dtype(dtype))


def keep(mask: Array, tile: Array) -> Array:
    return lax.select(mask, tile, jnp.zeros_like(tile))


def is_between(shape: tuple[int, ...], axis: int, start: Any, end: Any) -> Array:
    index = lax.broadcasted_iota(jnp.int32, shape, axis)
    return (
        index < end if isinstance(start, int) and start == 0 else (start <= index) & (index < end)
    )


def depth_in_triangle(shape: tuple[int, ...], uplo: str | None) -> Array:
    """For a tile on the diagonal: 0 on it, positive in the triangle and negative in the other."""
    rows, columns = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    return columns - rows if uplo == "U" else rows - columns


def diagonal_tile(stored: Array, structure: Structure) -> Array:
    """Returns the tile that a stored one on the diagonal stands for."""
    depth = depth_in_triangle(stored.shape, structure.uplo)
    triangle = keep(depth >= 0, stored)
    if structure.is_mirrored:
        return triangle + keep(depth > 0, stored).T
    return lax.select(depth == 0, jnp.ones_like(stored), triangle) if structure.unit else triangle


def _decode_down_rows(
    fmt: MXFormat, data: Array, scales: Array, tensor_scales: Array | None = None
) -> Array:
    """Returns the float32 values of a tile whose MX blocks run down its rows.

    Each plane of a block then covers whole registers, so the reshapes, the slices and the
    concatenations move no data. `storage.unpack` broadcasts in a way that Mosaic cannot.
    """
    blocks, columns = scales.shape
    data = data.reshape(blocks, fmt.block_bytes, columns)
    planes, first_bit = [], 0
    for width in fmt.planes:
        start, stop = (fmt.block * bits // 8 for bits in (first_bit, first_bit + width))
        plane = lax.slice_in_dim(data, start, stop, axis=1)
        fields = jnp.concatenate([plane, *(plane >> bit for bit in range(width, 8, width))], 1)
        # The decoder ignores the bits above a code.
        fields = fields if first_bit + width == fmt.bits else fields & (1 << width) - 1
        planes.append(fields << first_bit if first_bit else fields)
        first_bit += width
    elements = decode_elements(functools.reduce(operator.or_, planes), fmt)
    factors = decode_block_scales(scales.astype(jnp.int32), fmt, tensor_scales)
    return (elements * factors[:, None, :]).reshape(-1, columns)
