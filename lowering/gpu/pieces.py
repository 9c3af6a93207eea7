"""Writes float32 and float16 values as sums of bfloat16, inside a kernel or outside."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import BF16, E4M3, E5M2, F32

# Below this, the last of a float32's 24 bits would be subnormal in its piece.
_SMALLEST_SPLIT = 2.0 ** (-126 + 23)


def as_pieces(x: Array, dtype: np.dtype, count: int) -> list[Array]:
    """Returns `count` arrays of `dtype`, the largest first, whose sum is `x` or near it.

    More than one must be bfloat16: three hold a float32 exactly, and two a float16. Where that
    fails, for infinite, nearly infinite and tiny values, the last piece is NaN.
    """
    if count == 1:
        return [converted(x, dtype)]
    rest = x.astype(F32)
    if x.dtype == F32:
        rest = jnp.where((jnp.abs(rest) < _SMALLEST_SPLIT) & (rest != 0), jnp.nan, rest)
    pieces = []
    for _ in range(count - 1):
        # In integers, since XLA may drop a conversion to bfloat16 and back.
        rounded = (lax.bitcast_convert_type(rest, jnp.int32) + 0x8000) & -0x10000
        pieces.append(lax.bitcast_convert_type(rounded, F32))
        rest = rest - pieces[-1]
    return [piece.astype(dtype) for piece in (*pieces, rest)]


def converted(x: Array, dtype: np.dtype) -> Array:
    # Hopper has no instruction from fp8 to bfloat16.
    return (x.astype(F32) if x.dtype in (E4M3, E5M2) and dtype == BF16 else x).astype(dtype)
