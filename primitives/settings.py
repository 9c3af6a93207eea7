"""The settings that choose kernels. They are part of `jax.jit`'s cache key."""

import os
from contextlib import AbstractContextManager
from typing import NamedTuple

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


class Limits(NamedTuple):
    """What a handle asks of kernels. XLA serves a call that no kernel may take.

    Attributes:
      kernel: the only kernel to consider, even if `auto` would not choose it.
      workspace: the most bytes of scratch memory that a kernel may use.
    """

    kernel: str | None = None
    workspace: int | None = None


NO_LIMITS = Limits()
_limits = jax.make_user_context(NO_LIMITS)


def current_limits() -> Limits:
    return _limits.value


def within(limits: Limits) -> AbstractContextManager[None]:
    return _limits(limits)
