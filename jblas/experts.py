"""`grouped_gemm`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jblas.arguments import check_is_array
from jblas.dispatch import jitted
from jblas.fused import Activation, apply_epilogue, gemm_call, stored_matrix
from jblas.mx.array import MXArray
from jblas.primitives.grouped import MOST_ROWS, GroupedGemm, group_offsets
from jblas.primitives.precision import PrecisionLike, precision_level

_ROUTINE = "grouped_gemm"


def grouped_gemm(
    a: ArrayLike,
    b: ArrayLike | MXArray,
    group_sizes: ArrayLike,
    *,
    trans_b: str = "N",
    bias: ArrayLike | None = None,
    activation: Activation = None,
    out_dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """Returns `activation(a[rows] @ op(b[i]) + bias[i])` for the rows of each group i.

    The first `group_sizes[0]` rows are group 0, the next are group 1, and so on, as in
    `lax.ragged_dot`. The result is `[..., m, n]`, and zero in rows past the last group. Those rows
    of `a` are not read, nor are the matrix and the bias of an empty group.

    Args:
      a: `[..., m, k]`, dense.
      b: `[..., groups, k, n]`, or `[..., groups, n, k]` if transposed. It may be an `MXArray`.
      group_sizes: `[..., groups]` integers, which may be traced. In a JAX array a negative size
        counts as 0, and groups are cut at row m. In a NumPy array either is an error.
      trans_b: "N" for each matrix, "T" for its transpose or "C" for its conjugate transpose.
      bias: `[n]` for all groups, or `[..., groups, n]`.
      activation: as in `gemm`.
      out_dtype: likewise.
      precision: likewise.
    """
    check_is_array(_ROUTINE, "a", a)
    check_is_array(_ROUTINE, "group_sizes", group_sizes)
    if isinstance(group_sizes, np.ndarray) and np.ndim(a) >= 2:
        _check_sizes(group_sizes, np.shape(a)[-2])
    b, trans_b = stored_matrix(_ROUTINE, "b", b, trans_b)
    flags = trans_b, precision_level(_ROUTINE, precision), getattr(bias, "ndim", 0) > 1
    operands = a, b, group_sizes
    result = apply_epilogue(_ROUTINE, _call, operands, flags, {"bias": bias}, activation, out_dtype)
    if not callable(activation):
        return result
    return jitted(_zero_past_last_group)(result, group_sizes)


def _zero_past_last_group(result: Array, sizes: Array) -> Array:
    m = result.shape[-2]
    end = group_offsets(_as_int32(sizes), m)[..., -1:, None]
    return jnp.where(jnp.arange(m)[:, None] < end, result, 0)


def _check_sizes(sizes: np.ndarray, rows: Any) -> None:
    if sizes.dtype.kind not in "iu" or not sizes.ndim or not isinstance(rows, int):
        return
    if (sizes < 0).any():
        raise ValueError(f"{_ROUTINE}: group_sizes must not be negative, got {sizes.min()}")
    if (total := sizes.sum(-1, np.float64).max(initial=0)) > rows:
        raise ValueError(f"{_ROUTINE}: group_sizes add up to {total:.0f}, but a has {rows} rows")


def _as_int32(sizes: Array) -> Array:
    if sizes.dtype.kind not in "iu":
        raise TypeError(f"{_ROUTINE}: group_sizes must be integers, got {sizes.dtype}")
    return jnp.clip(sizes, 0, min(MOST_ROWS, jnp.iinfo(sizes.dtype).max)).astype(jnp.int32)


def _call(
    a: Array, b: Any, sizes: Array, trans_b: str, precision: str, bias_per_group: bool
) -> GroupedGemm:
    if a.ndim >= 2 and isinstance(a.shape[-2], int) and a.shape[-2] > MOST_ROWS:
        raise ValueError(f"{_ROUTINE}: a can have {MOST_ROWS} rows at most, got {a.shape[-2]}")
    typed = gemm_call(a, b, "N", trans_b, precision, _ROUTINE)
    a, b = typed.operands.values()
    return GroupedGemm(
        a=a,
        b=jnp.conj(b) if typed.trans_b == "C" else b,
        group_sizes=_as_int32(sizes),
        trans_b=typed.trans_b.replace("C", "T"),
        bias_per_group=bias_per_group,
        precision=precision,
        out_dtype=typed.out_dtype,
    )
