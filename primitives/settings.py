"""The backend setting. It is part of `jax.jit`'s cache key."""

import os
from contextlib import AbstractContextManager

import jax

BACKENDS = ("auto", "xla", "native", "pallas", "interpret")


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source}: expected one of {', '.join(BACKENDS)}, got {name!r}")
    return name


_backend = jax.make_user_context(
    _checked(os.environ.get("JBLAS_BACKEND") or "auto", "JBLAS_BACKEND")
)


def current_backend() -> str:
    return _backend.value


def use_backend(name: str) -> AbstractContextManager[None]:
    """Returns a context in which jblas calls, and their derivatives, use the named backend.

    - `"auto"`: the fastest kernel that is known to be right on the device, or else XLA.
    - `"xla"`: the plain-JAX reference.
    - `"native"`: the CPU kernels.
    - `"pallas"`: the GPU and TPU kernels.
    - `"interpret"`: the tiled Pallas kernel in Pallas's interpreter, slowly.

    A named backend never falls back: a call that it cannot run raises `NotImplementedError` with
    the reason. The environment variable `JBLAS_BACKEND` sets the default.
    """
    return _backend(_checked(name, "use_backend"))
