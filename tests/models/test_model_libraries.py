"""Flax Linen and Equinox models on jblas, and `mx.quantize_tree`."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantized_oracle import assert_close, normal, primitives_of, rounded

import jblas
from jblas import mx


def random_like(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(x / 4 for x in normal(*(leaf.shape for leaf in leaves)))


class Block(nn.Module):
    dot_general: object = None
    dtype: object = None

    @nn.compact
    def __call__(self, x):
        hooks = {"qkv_dot_general": self.dot_general, "out_dot_general": self.dot_general}
        x = nn.MultiHeadDotProductAttention(2, dtype=self.dtype, **hooks)(x)
        return nn.Dense(7, dtype=self.dtype, dot_general=self.dot_general)(x)


def test_a_linen_model_switches_with_one_argument():
    (x,) = normal((2, 5, 12))
    params = random_like(jax.eval_shape(Block().init, jax.random.key(0), x))

    def step(model):
        return jax.jit(jax.value_and_grad(lambda p: (model.apply(p, x) ** 2).sum()))

    own = step(Block(jblas.dot_general))
    assert "jblas_gemm" in primitives_of(jax.make_jaxpr(own)(params))
    got, wanted = (
        np.hstack([np.ravel(x) for x in jax.tree.leaves(f(params))]) for f in (own, step(Block()))
    )
    assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize("recipe", [None, mx.MXFP8_RECIPE, mx.MXFP4_RECIPE])
def test_a_linen_layer_keeps_its_dtype(recipe):
    (x,) = normal((2, 5, 12))
    model = Block(functools.partial(jblas.dot_general, recipe=recipe), jnp.bfloat16)
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    assert jax.eval_shape(model.apply, params, x).dtype == jnp.bfloat16
    gradients = jax.eval_shape(jax.grad(lambda p: model.apply(p, x).sum()), params)
    assert gradients == params


def test_a_linen_layer_with_a_recipe():
    x, kernel, bias = normal((2, 5, 40), (40, 7), (7,))
    layer = nn.Dense(7, dot_general=functools.partial(jblas.dot_general, recipe=mx.Recipe()))
    out, pull = jax.vjp(lambda p: layer.apply({"params": p}, x), {"kernel": kernel, "bias": bias})
    inputs = rounded(x, "mxfp8_e4m3", -1)
    assert_close(out, inputs @ rounded(kernel, "mxfp4", 0) + bias)
    assert_close(pull(out)[0]["kernel"], np.einsum("btk,btn->kn", inputs, out))


def is_mx(x):
    return isinstance(x, mx.MXArray)


@pytest.mark.parametrize("format", ["mxfp4", pytest.param("nvfp4", marks=pytest.mark.thorough)])
def test_mx_weights_in_equinox(format):
    (x,) = normal((6, 40))
    model = mx.quantize_tree(eqx.nn.MLP(40, 3, 40, 1, key=jax.random.key(0)), format, "*.weight")
    assert all(is_mx(layer.weight) and not is_mx(layer.bias) for layer in model.layers)
    dense = jax.tree.map(lambda x: mx.dequantize(x) if is_mx(x) else x, model, is_leaf=is_mx)

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def step(model):
        return (jax.vmap(model)(x) ** 2).sum()

    (loss, gradients), (wanted_loss, wanted) = step(model), step(dense)
    assert_close(loss, wanted_loss)
    for got, layer in zip(gradients.layers, wanted.layers, strict=True):
        assert_close(got.bias, layer.bias)
        assert not jax.tree.leaves(got.weight)
    updated = eqx.apply_updates(model, gradients)
    np.testing.assert_array_equal(updated.layers[0].weight.codes, model.layers[0].weight.codes)


class Layers(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.remat(Block)()(x)
        boxed = nn.with_partitioning(nn.initializers.zeros, (None, None))
        x = nn.Dense(4, use_bias=False, kernel_init=boxed)(x)
        return nn.DenseGeneral((3, 2), axis=(-1, 1), batch_dims=0)(x)


def test_mx_weights_in_linen():
    (x,) = normal((2, 5, 12))
    params = random_like(jax.eval_shape(Layers().init, jax.random.key(0), x))
    quantize = functools.partial(mx.quantize_tree, format="mxfp4", where="*.kernel*", axis=-2)
    params = jax.jit(quantize)(params)
    assert sum(map(is_mx, jax.tree.leaves(params, is_mx))) == 7

    @jax.jit
    def both(params, x):
        dense = jax.tree.map(lambda x: mx.dequantize(x) if is_mx(x) else x, params, is_leaf=is_mx)
        with nn.intercept_methods(mx.linen_interceptor):
            return [
                jax.jvp(lambda x, p=p: Layers().apply(p, x), (x,), (x,)) for p in (params, dense)
            ]

    with jblas.use_backend("xla"):
        for got, wanted in zip(*both(params, x), strict=True):
            assert_close(got, wanted, 1e-5)


def test_an_mx_kernel_in_linen_keeps_the_layers_dtype_and_checks():
    x, kernel = normal((5, 40), (40, 7))
    params = {"params": {"kernel": mx.quantize(kernel, "mxfp4", 0)}}
    with nn.intercept_methods(mx.linen_interceptor):
        layer = nn.Dense(7, use_bias=False, dtype=jnp.bfloat16)
        assert jax.eval_shape(layer.apply, params, x).dtype == jnp.bfloat16
        with pytest.raises(ValueError, match=r"needs a kernel of shape \(40, 8\)"):
            nn.Dense(8, use_bias=False).apply(params, x)
        with pytest.raises(ValueError, match=r"and a bias, but has .* and no bias"):
            nn.Dense(7).apply(params, x)


def test_quantize_tree_takes_only_the_chosen_matrices():
    w, bias = normal((40, 7), (7,))
    layer = {"kernel": w, "bias": bias, "steps": np.ones((2, 2), int), "name": "first"}
    tree = {"layers": [layer], "head": {"kernel": w}, "done": mx.quantize(w, "mxfp8_e4m3")}

    def formats(where):
        result = mx.quantize_tree(tree, "mxfp4", where, axis=-2)
        leaves = jax.tree.leaves_with_path(result, is_mx)
        return {jax.tree_util.keystr(path): x.format for path, x in leaves if is_mx(x)}

    in_layer = {"['done']": "mxfp8_e4m3", "['layers'][0]['kernel']": "mxfp4"}
    assert formats("layers.*") == formats(lambda name: name != "head.kernel") == in_layer
    assert formats(["head.kernel", "*.0.*"]) == in_layer | {"['head']['kernel']": "mxfp4"}
    head = mx.quantize_tree(tree, "mxfp4", "*", axis=-2)["head"]["kernel"]
    assert_close(mx.dequantize(head), rounded(w, "mxfp4", 0))
    with pytest.raises(ValueError, match=r"'\*.weight' matches none of 'head.kernel'"):
        formats("*.weight")
    with pytest.raises(TypeError, match="by a pattern, several, or a function, got None"):
        formats(None)
