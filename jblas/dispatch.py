"""The way from a public BLAS function to its primitive: checks, promotion and a cached `jit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jblas.arguments import FLOAT_DTYPES, check_dtype, check_is_array, letter, promote, widen_kind
from jblas.primitives.dtypes import compute_dtype, is_complex, real_dtype
from jblas.primitives.structure import (
    BAND,
    LARGEST_PACKED_ORDER,
    PACKED,
    Structure,
    packed_order,
)

_FACTORS = {"alpha", "beta"}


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
    for name, x in (optional or {}).items():
        if x is not None and not (name in _FACTORS and type(x) is int and x == 1):
            (scalars if name in _FACTORS else arrays)[name] = x
    for name, x in (arrays | scalars).items():
        check_is_array(routine, name, x)
    return _jitted(routine, build, flags)(arrays, scalars)


@functools.cache
def _jitted(routine: str, build: Callable[..., Any], flags: tuple[Any, ...]) -> Callable[..., Any]:
    def jblas(arrays: dict[str, Any], scalars: dict[str, Any]) -> Any:
        arrays, scalars = jax.tree.map(jnp.asarray, (arrays, scalars))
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

    return jax.jit(jblas)


def require_real(routine: str, **arguments: Array | None) -> None:
    for name, x in arguments.items():
        if x is not None and is_complex(x.dtype):
            raise TypeError(f"{routine}: {name} must be real, got {x.dtype}")


def triangle(routine: str, kind: str, storage: str, uplo: Any, diag: Any = "N") -> Structure:
    """The structure that a routine's flags describe. `fitted` completes it."""
    unit = letter(routine, "diag", diag, "NU") == "U"
    return Structure(kind, storage, letter(routine, "uplo", uplo, "LU"), unit)


def fitted(routine: str, structure: Structure, stored: Array) -> Structure:
    """Adds what the shape of a stored triangle tells."""
    if structure.storage == BAND and structure.uplo:
        if stored.ndim < 2 or not stored.shape[-2]:
            raise ValueError(f"{routine}: a must have shape [..., k + 1, n], got {stored.shape}")
        k = stored.shape[-2] - 1
        return structure.replace(bands=(k, 0) if structure.uplo == "L" else (0, k))
    if structure.storage == PACKED and stored.ndim:
        check_packed_order(routine, packed_order(stored.shape[-1]))
    return structure


def check_packed_order(routine: str, n: int) -> None:
    if n > LARGEST_PACKED_ORDER:
        raise ValueError(
            f"{routine}: a packed matrix can have order {LARGEST_PACKED_ORDER} at most, got {n}"
        )
