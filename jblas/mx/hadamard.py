"""The random Hadamard rotation of a product's contraction."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.mx.placement import on_any_mesh
from jblas.primitives.dtypes import F32, compute_dtype
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.formats import BLOCK
from jblas.primitives.mx.storage import split_blocks

_INDICES = np.arange(BLOCK, dtype=np.uint32)
_HADAMARD = ((-1.0) ** np.bitwise_count(_INDICES[:, None] & _INDICES)).astype(F32)
# Their product is 1 / BLOCK, as that of two factors 1 / sqrt(BLOCK) would be, and they are exact.
_FACTORS = 1 / 4, 1 / 8


def rotate(operands: list[Array], k_axes: list[int], sign_bits: Array) -> list[Array]:
    """Rotates two operands so that their product stays the same.

    The contraction grows to a multiple of 32. `sign_bits` is a uint32, with one bit for each row
    of the Hadamard matrix.
    """
    is_negated = ((sign_bits >> _INDICES[:, None]) & 1) == 1
    rotation = jnp.where(is_negated, -_HADAMARD, _HADAMARD)
    return [
        on_any_mesh(functools.partial(_rotate_blocks, k_axis=axis), x, factor * rotation)
        for x, axis, factor in zip(operands, k_axes, _FACTORS, strict=True)
    ]


def _rotate_blocks(x: Array, rotation: Array, k_axis: int) -> Array:
    axis, dtype = x.ndim + k_axis, compute_dtype(x.dtype)
    blocks, _ = split_blocks(x, axis, BLOCK)
    if k_axis == -1:
        call = Gemm(a=blocks, b=rotation, out_dtype=dtype)
    else:
        call = Gemm(a=rotation.T, b=blocks, out_dtype=dtype)
    return lax.collapse(call.bind(), axis, axis + 2)
