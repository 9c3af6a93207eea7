"""Checks and type promotion for the arguments of the public functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jblas.primitives.dtypes import (
    BF16,
    C64,
    C128,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    INT32,
    is_complex,
    is_integer,
)

FLOAT_DTYPES = (F32, F64, C64, C128, BF16, F16, E4M3, E5M2)
FACTORS = ("alpha", "beta")
_ARRAY_TYPES = (jax.Array, np.ndarray, np.number, np.bool_, int, float, complex)


def check_is_array(routine: str, name: str, x: Any) -> None:
    """Refuses lists and other objects, which `jax.jit` would take apart or report obscurely."""
    if not isinstance(x, _ARRAY_TYPES) and not (hasattr(x, "__array__") and hasattr(x, "dtype")):
        raise TypeError(f"{routine}: {name} must be a JAX or NumPy array, got {type(x).__name__}")


def given(routine: str, optional: dict[str, Any]) -> dict[str, Any]:
    """Checks optional arrays, and leaves out those that are None or a factor's default, 1."""
    found = {}
    for name, x in optional.items():
        if x is not None and not (type(x) is int and x == 1 and name in FACTORS):
            check_is_array(routine, name, x)
            found[name] = x
    return found


def check_key(routine: str, key: Any) -> None:
    if key is None:
        return
    dtype, shape = getattr(key, "dtype", None), np.shape(key)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == np.uint32 and len(shape) == 1):
        found = repr(key) if dtype is None else f"{dtype} of shape {shape}"
        raise TypeError(f"{routine}: key must be one key, as from jax.random.key, got {found}")


def check_dtype(routine: str, name: str, x: Array) -> None:
    if x.dtype not in FLOAT_DTYPES and x.dtype.kind not in "biu":
        expected = ", ".join(map(str, FLOAT_DTYPES))
        raise TypeError(f"{routine}: {name} has dtype {x.dtype}; expected {expected} or an integer")


def require_real(routine: str, **arguments: Array | None) -> None:
    for name, x in arguments.items():
        if x is not None and is_complex(x.dtype):
            raise TypeError(f"{routine}: {name} must be real, got {x.dtype}")


def letter(routine: str, name: str, value: Any, allowed: str) -> str:
    """Returns a BLAS flag in upper case."""
    if not isinstance(value, str) or value.upper() not in tuple(allowed):
        expected = ", ".join(map(repr, allowed))
        raise ValueError(f"{routine}: {name} must be one of {expected}, got {value!r}")
    return value.upper()


def promote(*arrays: Any) -> np.dtype:
    """Promotes as `jax.numpy` does. 8-bit floats, which it refuses to mix, defer to the others."""
    wider = [x for x in arrays if x.dtype.itemsize > 1 or x.dtype.kind in "biu"]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*wider) if wider else F32
    return F32 if len(wider) < len(arrays) and dtype not in FLOAT_DTYPES else dtype


def widen_kind(dtype: np.dtype, factor: Array) -> np.dtype:
    """Returns the type of `factor * x`. A factor can change the kind of type, not its width."""
    if is_complex(factor.dtype):
        return C128 if dtype in (F64, C128) else C64
    return F32 if is_integer(dtype) and factor.dtype in FLOAT_DTYPES else dtype


def result_dtype(routine: str, natural: np.dtype, out_dtype: DTypeLike | None) -> np.dtype:
    """Returns `out_dtype`, provided that it can hold the kind of number that `natural` holds."""
    if out_dtype is None:
        return natural
    dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    allowed = [d for d in FLOAT_DTYPES if is_complex(d) or not is_complex(natural)]
    allowed += [INT32] if is_integer(natural) else []
    if dtype not in allowed:
        raise TypeError(
            f"{routine}: out_dtype for a result of {natural} must be one of "
            f"{', '.join(map(str, allowed))}, got {dtype}"
        )
    return dtype
