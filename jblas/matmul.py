"""`gemm` and `epilogue`."""

import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jblas.arguments import (
    FLOAT_DTYPES,
    check_dtype,
    check_is_array,
    promote,
)
from jblas.fused import Activation, apply_epilogue, gemm_call, stored_matrix
from jblas.mx.array import MXArray
from jblas.primitives.dtypes import INT32
from jblas.primitives.epilogue import Epilogue
from jblas.primitives.precision import PrecisionLike, precision_level


def gemm(
    a: ArrayLike | MXArray,
    b: ArrayLike | MXArray,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans_a: str = "N",
    trans_b: str = "N",
    bias: ArrayLike | None = None,
    activation: Activation = None,
    out_dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> Array:
    """Returns `activation(alpha * op(a) @ op(b) + beta * c + bias)`, of shape `[..., m, n]`.

    Leading axes are a batch that broadcasts. Inputs of 16 bits or fewer accumulate in float32 and
    the result is rounded once.

    Args:
      a: `[..., m, k]`, or `[..., k, m]` if transposed. Not read where `alpha` is 0.
      b: `[..., k, n]`, or `[..., n, k]` if transposed. Either operand may be an `MXArray`.
      c: `[..., m, n]`, or None for zero. Not read where `beta` is 0.
      alpha: a scalar, or one for each batch entry. It may be traced.
      beta: likewise.
      trans_a: "N" for `a`, "T" for its transpose or "C" for its conjugate transpose.
      trans_b: likewise.
      bias: `[..., n]`, added to each row.
      activation: "relu", "gelu" (the tanh form), "silu" or "sigmoid", which are fused; or any
        elementwise JAX function, which is applied before the final rounding.
      out_dtype: by default the promotion of `a`, `b`, `c` and `bias`. int8 operands give int32,
        and 8-bit float or MX operands take the other operand's dtype or else float32.
      precision: None for the full accuracy of the dtype. "tf32", "bf16x3", "bf16" and JAX's
        precision values permit less.
      out_sharding: how to shard the result over explicit mesh axes. By default, each axis is
        sharded as in the first operand that shards it.
    """
    a, trans_a = stored_matrix("gemm", "a", a, trans_a)
    b, trans_b = stored_matrix("gemm", "b", b, trans_b)
    if not isinstance(out_sharding, NamedSharding | PartitionSpec | None):
        found = type(out_sharding).__name__
        raise TypeError(f"gemm: out_sharding must be a NamedSharding or PartitionSpec, got {found}")
    flags = trans_a, trans_b, precision_level("gemm", precision)
    terms = {"alpha": alpha, "c": c, "beta": beta, "bias": bias}
    return apply_epilogue(
        "gemm", gemm_call, (a, b), flags, terms, activation, out_dtype, out_sharding
    )


def epilogue(
    raw: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Returns `activation(alpha * raw + beta * c + bias)` for `raw` of shape `[..., m, n]`.

    This is the last step of `gemm`, and the other arguments are as there.
    """
    check_is_array("epilogue", "raw", raw)
    terms = {"alpha": alpha, "c": c, "beta": beta, "bias": bias}
    return apply_epilogue("epilogue", _epilogue_call, (raw,), (), terms, activation, out_dtype)


def _epilogue_call(raw: Array) -> Epilogue:
    check_dtype("epilogue", "raw", raw)
    dtype = promote(raw)
    if dtype not in FLOAT_DTYPES and not np.can_cast(dtype, INT32):
        raise TypeError(f"epilogue: raw must be floating or fit int32, got {raw.dtype}")
    dtype = dtype if dtype in FLOAT_DTYPES else INT32
    return Epilogue(raw=raw.astype(dtype), out_dtype=dtype)
