"""From the blocks in VMEM to tiles of numbers: widening, MX decoding and the ragged edge."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import F16, compute_dtype
from jblas.primitives.mx.formats import MXFormat, decode_elements, decode_scales
from jblas.primitives.mx.storage import BlockScaled, Matrix

_FLOAT16 = MXFormat("float16", F16, 5, 10, largest_code=0x7BFF, has_infinity=True)


def load_factor(
    x: Matrix, refs: Sequence[Any], axes: str, dtype: np.dtype, valid_k: int | None
) -> tuple[Array, int]:
    """Returns a tile of `a` or `b` as `dtype`, and which of its axes is contracted.

    Args:
      x: the whole operand, for its type alone.
      refs: its blocks, from `operand_windows`.
      axes: the names of its stored axes.
      dtype: a type that holds its entries exactly.
      valid_k: how much of the tile lies within the contraction, or None for all of it.
    """
    k_axis = axes.index("k")
    if isinstance(x, BlockScaled):
        data, scales = (ref[...].astype(jnp.int32) for ref in refs)
        if x.matrix_axis == -1:
            data, k_axis = data.T, 1 - k_axis
        tile = _decode_down_rows(data, scales, x.format)
    elif x.dtype == dtype and valid_k is None:
        return refs[0][...], k_axis
    else:
        tile = load_widened(refs[0], x.dtype).astype(compute_dtype(dtype))
    if valid_k is not None:
        # What hangs over the edge is arbitrary and may be NaN, which multiplying by 0 would keep.
        inside = lax.broadcasted_iota(jnp.int32, tile.shape, k_axis) < valid_k
        tile = lax.select(inside, tile, jnp.zeros_like(tile))
    return tile.astype(dtype), k_axis


def load_widened(ref: Any, dtype: np.dtype) -> Array:
    """Reads a block of a dense `dtype` array as 32 bits or more, where Mosaic has every op."""
    if dtype == F16:
        return decode_elements(ref[...].astype(jnp.int32), _FLOAT16)
    return ref[...].astype(compute_dtype(dtype))


def _decode_down_rows(data: Array, scales: Array, fmt: MXFormat) -> Array:
    """Returns the float32 values of a tile whose MX blocks run down its rows.

    A block then covers whole registers, so the reshapes and the concatenation move no data.
    """
    blocks, columns = scales.shape
    codes = data.reshape(blocks, fmt.block_bytes, columns)
    if fmt.bits == 4:
        codes = jnp.concatenate([codes, codes >> 4], axis=1)
    values = decode_elements(codes, fmt) * decode_scales(scales)[:, None, :]
    return values.reshape(-1, columns)
