"""The activations that kernels fuse. They use only operations that every kernel can lower."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def relu(x: Array) -> Array:
    # This way round, NaN passes and the derivative at 0 is 0.
    return jnp.where(x <= 0, 0, x)


def gelu(x: Array) -> Array:
    # (1 + tanh(u)) / 2 is logistic(2u), which does not cancel where x is negative.
    return x * lax.logistic(x * (_GELU_LINEAR + _GELU_CUBIC * (x * x)))


def silu(x: Array) -> Array:
    return x * lax.logistic(x)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "gelu": gelu,
    "silu": silu,
    "sigmoid": lax.logistic,
}
