"""The way from a public function to its primitive: checks, promotion and a cached `jit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jblas.arguments import (
    FACTORS,
    FLOAT_DTYPES,
    check_dtype,
    check_is_array,
    given,
    promote,
    widen_kind,
)
from jblas.primitives.dtypes import compute_dtype, is_complex, real_dtype


@functools.lru_cache(maxsize=1024)
def jitted(function: Callable[..., Any], *flags: Any) -> Callable[..., Any]:
    """Returns `function(*flags, *operands)` as a jitted function of its operands.

    One for each set of flags dispatches faster than static arguments do.
    """

    def jblas(*operands: Any) -> Any:
        return function(*flags, *jax.tree.map(jnp.asarray, operands))

    return jax.jit(jblas)


def dispatch(
    routine: str,
    build: Callable[..., Any],
    flags: tuple[Any, ...] = (),
    *,
    scalars: dict[str, Any] | None = None,
    optional: dict[str, Any] | None = None,
    **arrays: Any,
) -> Any:
    """Returns `build(dtype, *flags, **arguments)`, with the arrays in the promoted `dtype`.

    Args:
      scalars: they arrive in the real or complex type that `dtype` computes in.
      optional: arrays and factors that are left out if None, or for a factor the default 1.
    """
    scalars = dict(scalars or {})
    for name, x in (arrays | scalars).items():
        check_is_array(routine, name, x)
    for name, x in given(routine, optional or {}).items():
        (scalars if name in FACTORS else arrays)[name] = x
    return jitted(_promoted, routine, build, flags)(arrays, scalars)


def _promoted(
    routine: str,
    build: Callable[..., Any],
    flags: tuple[Any, ...],
    arrays: dict[str, Any],
    scalars: dict[str, Any],
) -> Any:
    for name, x in (arrays | scalars).items():
        check_dtype(routine, name, x)
    dtype = promote(*arrays.values())
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{routine}: {' or '.join(arrays)} must be floating, got {dtype}")
    # Scalars can make a result complex, but do not widen it.
    out_dtype = functools.reduce(widen_kind, scalars.values(), dtype)
    wide = compute_dtype(out_dtype)
    arrays = {name: x.astype(out_dtype) for name, x in arrays.items()}
    for name, x in scalars.items():
        scalars[name] = x.astype(wide if is_complex(x.dtype) else real_dtype(wide))
    return build(out_dtype, *flags, **arrays, **scalars)
