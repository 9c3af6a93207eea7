"""The product of two tiles on the matrix unit."""

import numpy as np
from jax import Array, lax

from jblas.lowering.kernel import Target
from jblas.primitives.dtypes import BF16, E4M3, E5M2, F16, F32, INT8, compute_dtype
from jblas.primitives.gemm import Gemm
from jblas.primitives.precision import XLA_PRECISION

# The 8-bit types that each chip multiplies at twice its bfloat16 rate.
_FAST_BYTE_TYPES: dict[str | None, tuple[np.dtype, ...]] = {
    **dict.fromkeys(("TPU v5 lite", "TPU v5e", "TPU v5", "TPU v5p"), (INT8,)),
    **dict.fromkeys(("TPU v6 lite", "TPU v6e"), (INT8,)),
    "TPU7x": (E4M3, E5M2),
}

# This many products of int8 values, each at most 2^14, have an exact sum in float32.
_EXACT_INT8_TERMS = 1 << 10


def factor_dtype(call: Gemm, target: Target) -> np.dtype:
    """Returns the fastest type of the chip's matrix unit that holds both operands exactly."""
    dtype = call.factor_dtype
    if dtype.itemsize == 1 and dtype not in _FAST_BYTE_TYPES.get(target.device_kind, ()):
        return BF16
    return F32 if dtype == F16 else dtype


def is_one_pass(call: Gemm, dtype: np.dtype) -> bool:
    """Returns whether one pass over factors of `dtype` is accurate enough. If not, it takes six."""
    return dtype.itemsize < 4 or XLA_PRECISION[call.precision] == lax.Precision.DEFAULT


def multiply(call: Gemm, a: Array, b: Array, k_axes: tuple[int, int]) -> Array:
    """Contracts two tiles of one dtype over `k_axes`, each 0 or 1, into `call.raw_dtype`."""
    sum_dtype = compute_dtype(a.dtype)
    # Mosaic has nothing between these two before JAX 0.12.
    precision = lax.Precision.DEFAULT if is_one_pass(call, a.dtype) else lax.Precision.HIGHEST

    def dot(a: Array, b: Array) -> Array:
        return lax.dot_general(
            a,
            b,
            (((k_axes[0],), (k_axes[1],)), ((), ())),
            precision=precision,
            preferred_element_type=sum_dtype,
        )

    if sum_dtype == call.raw_dtype:
        return dot(a, b)

    def integer_dot(start: int) -> Array:
        stop = min(start + _EXACT_INT8_TERMS, a.shape[k_axes[0]])
        return dot(
            lax.slice_in_dim(a, start, stop, axis=k_axes[0]),
            lax.slice_in_dim(b, start, stop, axis=k_axes[1]),
        ).astype(call.raw_dtype)

    first, *rest = map(integer_dot, range(0, a.shape[k_axes[0]], _EXACT_INT8_TERMS))
    return sum(rest, first)
