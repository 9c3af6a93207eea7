"""Flax NNX models on jblas. Flax 0.12.12's NNX cannot be imported with JAX 0.12.2."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from quantized_oracle import assert_close, normal, rounded

import jblas
from jblas import mx

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def model(dot_general=None, einsum=None, **options):
    hook = {"dot_general": dot_general} if dot_general else {}
    options["rngs"] = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(40, 12, **hook, **options),
        nnx.LinearGeneral(12, (2, 5), **hook, **options),
        nnx.Einsum("bthd,hdn->btn", (2, 5, 7), einsum_op=einsum or jnp.einsum, **options),
    )


def test_a_model_switches_with_one_argument():
    (x,) = normal((2, 3, 40))
    step = nnx.jit(nnx.value_and_grad(lambda model: (model(x) ** 2).sum()))
    own = model(jblas.dot_general, jblas.einsum)
    assert len(jblas.explain(lambda x: own(x), x).choices) == 3
    (loss, gradients), (wanted_loss, wanted) = step(own), step(model())
    assert_close(loss, wanted_loss)
    for i in range(3):
        assert_close(*(tree["layers"][i]["kernel"][...] for tree in (gradients, wanted)), 1e-5)


def test_layers_keep_their_dtype():
    hooks = (
        functools.partial(f, recipe=mx.MXFP4_RECIPE) for f in (jblas.dot_general, jblas.einsum)
    )
    own = model(*hooks, dtype=jnp.bfloat16)
    assert nnx.eval_shape(lambda model: model(jnp.ones((2, 3, 40))), own).dtype == jnp.bfloat16


def test_a_layer_with_a_recipe():
    (x,) = normal((5, 40))
    hook = functools.partial(jblas.dot_general, recipe=mx.MXFP8_RECIPE)
    layer = nnx.Linear(40, 7, dot_general=hook, rngs=nnx.Rngs(0))
    format = "mxfp8_e4m3"
    assert_close(layer(x), rounded(x, format, 1) @ rounded(layer.kernel[...], format, 0))
    gradients = nnx.grad(lambda layer: layer(x).sum())(layer)
    assert_close(gradients["kernel"][...], rounded(x, format, 0).T @ np.ones((5, 7)))


def test_mx_weights():
    (x,) = normal((2, 3, 40))
    own = model(jblas.dot_general, jblas.einsum, promote_dtype=mx.promote_dtype)
    own, dense = mx.quantize_tree(own, "mxfp4", "*.kernel*", axis=-2), model()
    for layer, twin in zip(own.layers, dense.layers, strict=True):
        twin.kernel[...] = mx.dequantize(layer.kernel[...])
    step = nnx.jit(nnx.value_and_grad(lambda model, x: (model(x) ** 2).sum(), argnums=1))
    for got, wanted in zip(step(own, x), step(dense, x), strict=True):
        assert_close(got, wanted, 1e-5)
