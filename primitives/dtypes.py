"""The types in which routines compute."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

INT8, UINT8, INT32 = np.dtype("int8"), np.dtype("uint8"), np.dtype("int32")
BF16, F16 = np.dtype(jnp.bfloat16), np.dtype("float16")
F32, F64 = np.dtype("float32"), np.dtype("float64")
C64, C128 = np.dtype("complex64"), np.dtype("complex128")
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_integer(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def real_dtype(dtype: np.dtype) -> np.dtype:
    """The type of each part of a complex number; any other type is its own."""
    return np.finfo(dtype).dtype if is_complex(dtype) else dtype


def bits_dtype(dtype: np.dtype) -> np.dtype:
    """The signed integer type of the same width."""
    return np.dtype(f"int{8 * dtype.itemsize}")


def check_indices_fit(what: str, size: Any, margin: Any) -> None:
    """For references whose int32 indices pass the end of an axis by `margin`. Skips symbols."""
    if isinstance(size + margin, int) and size + margin > np.iinfo(INT32).max:
        raise ValueError(f"{what} of {size} is too long for the 32-bit indices of the XLA backend")


def compute_dtype(*dtypes: np.dtype) -> np.dtype:
    """Returns int32 if all of `dtypes` are integers, or else their promotion with float32."""
    if all(map(is_integer, dtypes)):
        return INT32
    wide = [d for d in dtypes if d.itemsize >= 4 and not is_integer(d)]
    return functools.reduce(np.promote_types, wide, F32)
