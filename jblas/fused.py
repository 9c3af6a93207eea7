"""What the products share: the types of their operands, and the way to a fused epilogue."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jblas.arguments import (
    FACTORS,
    FLOAT_DTYPES,
    check_dtype,
    check_is_array,
    given,
    letter,
    promote,
    result_dtype,
    widen_kind,
)
from jblas.dispatch import jitted
from jblas.mx.array import MXArray
from jblas.primitives.activations import ACTIVATIONS
from jblas.primitives.dtypes import F32, INT8, INT32, compute_dtype, is_complex, is_integer
from jblas.primitives.epilogue import WithEpilogue
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.storage import BlockScaled

Activation = str | Callable[[Array], Array] | None
# Asks for the unrounded sum, and an empty array of the type that the result would have.
_EXTERNAL = "external"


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
            continue
        x.check(routine)
        if x.matrix_axis < -2:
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


def apply_epilogue(
    routine: str,
    make_call: Callable[..., WithEpilogue],
    matrices: tuple[Any, ...],
    flags: tuple[Any, ...],
    terms: dict[str, Any],
    activation: Activation,
    out_dtype: DTypeLike | None,
    out_sharding: Any = None,
) -> Array:
    """Runs `make_call(*matrices, *flags)` under `jit`, with an epilogue.

    `terms` has any of alpha, c, beta and bias.
    """
    terms = given(routine, terms)
    if "beta" in terms and "c" not in terms and np.ndim(terms["beta"]) == 0:
        del terms["beta"]
    out_dtype = None if out_dtype is None else np.dtype(out_dtype)
    if not callable(activation):
        if activation is not None and activation not in tuple(ACTIVATIONS):
            expected = ", ".join(map(repr, ACTIVATIONS))
            raise ValueError(
                f"{routine}: activation must be {expected}, a function or None, got {activation!r}"
            )
        return jitted(_fused, make_call, flags, activation, out_dtype, out_sharding)(
            matrices, terms
        )

    # A function may close over tracers or change between calls, so it stays outside the cache.
    total, like = jitted(_fused, make_call, flags, _EXTERNAL, out_dtype, out_sharding)(
        matrices, terms
    )
    result = jnp.asarray(activation(total))
    if result.shape != total.shape:
        raise ValueError(
            f"{routine}: activation must be elementwise, but it turned shape {total.shape} "
            f"into {result.shape}"
        )
    return result.astype(result_dtype(routine, widen_kind(like.dtype, result), out_dtype))


def _fused(
    make_call: Callable[..., WithEpilogue],
    flags: tuple[Any, ...],
    activation: str | None,
    out_dtype: np.dtype | None,
    out_sharding: Any,
    matrices: tuple[Any, ...],
    terms: dict[str, Any],
) -> Any:
    call = make_call(*matrices, *flags)
    natural = _natural_dtype(call, terms, activation)
    dtype = result_dtype(call.routine, natural, out_dtype)
    wide = compute_dtype(call.raw_dtype, natural, dtype)
    for name, x in terms.items():
        if name in FACTORS or x.weak_type or x.dtype not in FLOAT_DTYPES:
            terms[name] = x.astype(wide)
    call = call.replace(**terms)
    call = call if out_sharding is None else _placed(call, out_sharding)
    if activation == _EXTERNAL:
        return call.replace(out_dtype=wide).bind(), jnp.zeros((0,), natural)
    return call.replace(activation=activation, out_dtype=dtype).bind()


def _placed(call: WithEpilogue, out_sharding: NamedSharding | PartitionSpec) -> WithEpilogue:
    shape = call.with_one_batch_rank().shape
    try:
        # JAX checks the sharding against the mesh and the shape.
        [like] = jax.make_jaxpr(
            lambda: jax.sharding.reshard(jnp.zeros(shape), out_sharding)
        )().out_avals
    # JAX 0.10 only asserts that it has no more axes than the shape.
    except (AssertionError, ValueError) as error:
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
    for name in terms.keys() & FACTORS:
        dtype = widen_kind(dtype, terms[name])
    if activation in ACTIVATIONS and is_complex(dtype):
        raise TypeError(
            f"{call.routine}: activation {activation!r} needs a real result, got {dtype}"
        )
    return F32 if is_integer(dtype) and activation in ACTIVATIONS.keys() - {"relu"} else dtype
