"""Lets Flax's own layers hold an `MXArray`, which they would convert to a dense array."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jblas
from jblas.mx.array import MXArray


def promote_dtype(
    arrays: Sequence[Any], /, *, dtype: DTypeLike | None = None, inexact: bool = True
) -> tuple[Any, ...]:
    """A `promote_dtype` for NNX layers: `x.astype(dtype)` for each dense array, of any shape.

    By default `dtype` is the promotion of the dense arrays, and floating if `inexact`. An
    `MXArray` stays as it is, so the layer also needs `dot_general=jblas.dot_general`.
    """
    is_dense = [x is not None and not isinstance(x, MXArray) for x in arrays]
    if dtype is None:
        dense = [x for x, chosen in zip(arrays, is_dense, strict=True) if chosen]
        dtype = jnp.result_type(*dense, float if inexact else bool)
    return tuple(
        jnp.asarray(x, dtype) if chosen else x for x, chosen in zip(arrays, is_dense, strict=True)
    )


def linen_interceptor(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Computes `x @ kernel + bias` for each Linen `Dense` or `DenseGeneral` that has an MX kernel.

    Run the model inside `flax.linen.intercept_methods(mx.linen_interceptor)`. Shapes are the
    layer's own, and other layers run as they are.
    """
    import flax.linen as nn

    layer = context.module
    if context.method_name == "__call__" and type(layer) in (nn.Dense, nn.DenseGeneral):
        kernel, bias = (nn.unbox(layer.get_variable("params", x)) for x in ("kernel", "bias"))
        if isinstance(kernel, MXArray):
            return _dense(layer, kernel, bias, *args, **kwargs)
    return call(*args, **kwargs)


def _dense(layer: Any, kernel: MXArray, bias: Array | None, inputs: Array) -> Array:
    contracted, batch = (
        sorted(int(axis) % inputs.ndim for axis in np.ravel(getattr(layer, name, default)))
        for name, default in (("axis", -1), ("batch_dims", ()))
    )
    features = tuple(np.ravel(layer.features).tolist())
    expected = (*(inputs.shape[axis] for axis in (*batch, *contracted)), *features)
    if kernel.shape != expected or (bias is not None) != layer.use_bias:
        raise ValueError(
            f"mx.linen_interceptor: layer {'/'.join(layer.path)!r} needs a kernel of shape "
            f"{expected} and {'a' if layer.use_bias else 'no'} bias, but has {kernel} and "
            f"{'no' if bias is None else 'a'} bias"
        )
    inputs, bias = promote_dtype((inputs, bias), dtype=layer.dtype)
    numbers = (contracted, range(len(batch), len(batch) + len(contracted))), (batch, batch)
    dot_general = layer.dot_general or jblas.dot_general
    result = dot_general(inputs, kernel, numbers, precision=layer.precision)
    if bias is None:
        return result
    return result + jnp.expand_dims(bias, range(len(batch), result.ndim - len(features)))
