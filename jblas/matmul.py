"""`gemm` and `epilogue`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jblas.arguments import (
    FLOAT_DTYPES,
    check_dtype,
    check_is_array,
    letter,
    promote,
    result_dtype,
    widen_kind,
)
from jblas.mx.array import MXArray
from jblas.primitives.activations import ACTIVATIONS
from jblas.primitives.dtypes import F32, INT8, INT32, compute_dtype, is_complex, is_integer
from jblas.primitives.epilogue import Epilogue, WithEpilogue
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.storage import BlockScaled
from jblas.primitives.precision import PrecisionLike, precision_level
from jblas.primitives.routine import Form

Activation = str | Callable[[Array], Array] | None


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
    return apply_epilogue(
        "gemm", gemm_call, flags, (a, b), c, alpha, beta, bias, activation, out_dtype, out_sharding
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
    return apply_epilogue(
        "epilogue", _epilogue_call, (), (raw,), c, alpha, beta, bias, activation, out_dtype
    )


def dots_saveable(primitive: Any, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves JAX's dots, and jblas's products, solves and sums."""
    if isinstance(form := params.get("form"), Form):
        return form.flags.family not in (None, "map", "repack")
    return jax.checkpoint_policies.dots_saveable(primitive, *args, **params)


def stored_matrix(routine: str, name: str, x: Any, trans: str) -> tuple[Any, str]:
    """Returns an operand as it lies in memory, and the flag that then applies to it."""
    trans = letter(routine, f"trans_{name}", trans, "NTC")
    if not isinstance(x, MXArray):
        check_is_array(routine, name, x)
        return x, trans
    storage, transposed = x.as_stored()
    return storage, "T" if transposed == (trans == "N") else "N"


def gemm_call(
    a: Any, b: Any, trans_a: str, trans_b: str, precision: str, routine: str = "gemm"
) -> Gemm:
    """Returns the plain product, with its natural result type."""
    matrices = {"a": a, "b": b}
    for name, x in matrices.items():
        if not isinstance(x, BlockScaled):
            check_dtype(routine, name, x)
        elif x.matrix_axis < -2:
            raise ValueError(
                f"{routine}: {name} of shape {x.shape} has its MX blocks along batch axis "
                f"{x.axis}; quantise it along one of its last two axes"
            )
    dtype = INT32 if a.dtype == b.dtype == INT8 else promote(a, b)
    if dtype not in FLOAT_DTYPES and not a.dtype == b.dtype == INT8:
        raise TypeError(
            f"{routine}: a and b must be floating, or both int8, got {a.dtype} and {b.dtype}"
        )

    def typed(x: Any) -> Any:
        # A floating operand stays as it is: widening a weight would copy it.
        if isinstance(x, BlockScaled) or (x.dtype in (*FLOAT_DTYPES, INT8) and not x.weak_type):
            return x
        return x.astype(dtype)

    a, b = typed(a), typed(b)
    trans_a, trans_b = (
        "T" if trans == "C" and not is_complex(x.dtype) else trans
        for x, trans in ((a, trans_a), (b, trans_b))
    )
    return Gemm(a=a, b=b, trans_a=trans_a, trans_b=trans_b, precision=precision, out_dtype=dtype)


def _epilogue_call(raw: Array) -> Epilogue:
    check_dtype("epilogue", "raw", raw)
    dtype = promote(raw)
    if dtype not in FLOAT_DTYPES and not np.can_cast(dtype, INT32):
        raise TypeError(f"epilogue: raw must be floating or fit int32, got {raw.dtype}")
    dtype = dtype if dtype in FLOAT_DTYPES else INT32
    return Epilogue(raw=raw.astype(dtype), out_dtype=dtype)


def apply_epilogue(
    routine: str,
    make_call: Callable[..., WithEpilogue],
    flags: tuple[Any, ...],
    matrices: tuple[Any, ...],
    c: Any,
    alpha: Any,
    beta: Any,
    bias: Any,
    activation: Activation,
    out_dtype: DTypeLike | None,
    out_sharding: Any = None,
) -> Array:
    """Runs `make_call(*matrices, *flags)` under `jit`, with the epilogue's terms added."""
    terms = {}
    for name, x in (("alpha", alpha), ("c", c), ("beta", beta), ("bias", bias)):
        is_default_factor = name in ("alpha", "beta") and type(x) is int and x == 1
        if x is not None and not is_default_factor:
            check_is_array(routine, name, x)
            terms[name] = x
    if c is None and np.ndim(beta) == 0:
        terms.pop("beta", None)
    out_dtype = None if out_dtype is None else np.dtype(out_dtype)
    if callable(activation):
        # It may close over tracers or change between calls, so it stays outside the cached jit.
        total, like = _jitted(make_call, flags, "external", out_dtype, out_sharding)(
            matrices, terms
        )
        result = jnp.asarray(activation(total))
        if result.shape != total.shape:
            raise ValueError(
                f"{routine}: activation must be elementwise, but it turned shape {total.shape} "
                f"into {result.shape}"
            )
        dtype = widen_kind(like.dtype, result)
        return result.astype(result_dtype(routine, dtype, out_dtype))
    if activation is not None and activation not in tuple(ACTIVATIONS):
        expected = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(
            f"{routine}: activation must be {expected}, a function or None, got {activation!r}"
        )
    return _jitted(make_call, flags, activation, out_dtype, out_sharding)(matrices, terms)


@functools.cache
def _jitted(
    make_call: Callable[..., WithEpilogue],
    flags: tuple[Any, ...],
    activation: str | None,
    out_dtype: DTypeLike | None,
    out_sharding: Any,
) -> Callable[..., Any]:
    """One jitted function for each set of flags, which dispatches faster than static arguments."""

    def jblas(matrices: tuple[Any, ...], terms: dict[str, Any]) -> Any:
        call = make_call(*jax.tree.map(jnp.asarray, matrices), *flags)
        terms = jax.tree.map(jnp.asarray, terms)
        natural = _natural_dtype(call, terms, activation)
        dtype = result_dtype(call.routine, natural, out_dtype)
        wide = compute_dtype(call.raw_dtype, natural, dtype)
        for name, x in terms.items():
            if name in ("alpha", "beta") or x.weak_type or x.dtype not in FLOAT_DTYPES:
                terms[name] = x.astype(wide)
        call = call.replace(**terms)
        call = call if out_sharding is None else _placed(call, out_sharding)
        if activation == "external":
            return call.replace(out_dtype=wide).bind(), jnp.zeros((0,), natural)
        return call.replace(activation=activation, out_dtype=dtype).bind()

    return jax.jit(jblas)


def _placed(call: WithEpilogue, out_sharding: NamedSharding | PartitionSpec) -> WithEpilogue:
    shape = call.with_one_batch_rank().shape
    try:
        # JAX checks the sharding against the mesh and the shape.
        [like] = jax.make_jaxpr(
            lambda: jax.sharding.reshard(jnp.zeros(shape), out_sharding)
        )().out_avals
    except ValueError as error:
        raise ValueError(f"gemm: out_sharding does not fit a result of {shape}: {error}") from error
    if like.sharding.spec.unreduced or like.sharding.spec.reduced:
        raise ValueError("gemm: out_sharding cannot have unreduced or reduced axes")
    return call.placed_like(like)


def _natural_dtype(call: WithEpilogue, terms: dict[str, Array], activation: str | None) -> np.dtype:
    for name, x in terms.items():
        check_dtype(call.routine, name, x)
    addends = [terms[name] for name in ("c", "bias") if name in terms]
    dtype = promote(np.zeros((), call.out_dtype), *addends)
    dtype = INT32 if is_integer(dtype) else dtype
    for name in terms.keys() & {"alpha", "beta"}:
        dtype = widen_kind(dtype, terms[name])
    if activation in ACTIVATIONS and is_complex(dtype):
        raise TypeError(
            f"{call.routine}: activation {activation!r} needs a real result, got {dtype}"
        )
    return F32 if is_integer(dtype) and activation in ACTIVATIONS.keys() - {"relu"} else dtype
