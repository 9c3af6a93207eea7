"""Keeps JAX's settings from narrowing a handle's types or moving its work elsewhere."""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jblas.primitives.wide import in_64_bits

UNCHANGED = contextlib.nullcontext()

with jax.core.eval_context():
    EAGER = get_opaque_trace_state()


def keeping_64_bits(needed: bool) -> AbstractContextManager[Any]:
    return jax.enable_x64(True) if needed else UNCHANGED


def apply_whole(function: Callable[..., Any], *arguments: Any, is_wide: bool) -> Any:
    """Applies a JAX function. If `is_wide`, neither it nor its derivatives are ever narrowed."""
    if get_opaque_trace_state() == EAGER:
        with keeping_64_bits(is_wide), off_the_mesh():
            return function(*arguments)
    if is_wide and not jax.config.jax_enable_x64:
        return in_64_bits(function, *arguments)
    return function(*arguments)


def is_64_bit(dtype: np.dtype) -> bool:
    return dtype.itemsize >= (16 if dtype.kind == "c" else 8)


def computing_on(device: Any) -> AbstractContextManager[Any]:
    """`jax.default_device`, which is skipped for its cost where it would change nothing."""
    current = jax.config.jax_default_device or _first_device()
    return UNCHANGED if device is current else jax.default_device(device)


@functools.cache
def _first_device() -> Any:
    return jax.local_devices()[0]


def off_the_mesh() -> AbstractContextManager[Any]:
    """An eager call runs on its stream's device, whatever `jax.set_mesh` says."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if has_mesh else UNCHANGED
