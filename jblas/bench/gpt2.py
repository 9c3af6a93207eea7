"""GPT-2 with a key-value cache, on any linear layer. The benchmark and the notebook both run it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jblas
from jblas import mx

# Named as in Hugging Face's checkpoints, but every matrix is stored [outputs, inputs].
Weights = dict[str, Any]
Linear = Callable[..., Array]
Cache = list[tuple[Array, Array]]

HEAD_SIZE = 64


def jblas_linear(x: Array, w: Any, bias: Array | None = None, gelu: bool = False) -> Array:
    return jblas.gemm(x, w, trans_b="T", bias=bias, activation="gelu" if gelu else None)


def jax_linear(x: Array, w: Array, bias: Array | None = None, gelu: bool = False) -> Array:
    # At one row, XLA runs the matrix-vector form fastest.
    y = (w @ x[0])[None] if len(x) == 1 else jnp.einsum("mk,nk->mn", x, w)
    y = y if bias is None else y + bias
    return jax.nn.gelu(y) if gelu else y


def quantize(weights: Weights, format: str) -> Weights:
    """Quantises the matrix of every linear layer, the output layer included."""
    return {
        name: mx.quantize(x, format) if x.ndim == 2 and name != "wpe.weight" else x
        for name, x in weights.items()
    }


def dequantize(weights: Weights) -> Weights:
    return {n: mx.dequantize(x) if isinstance(x, mx.MXArray) else x for n, x in weights.items()}


def empty_cache(weights: Weights, length: int) -> Cache:
    layers = sum(name.endswith("ln_1.weight") for name in weights)
    heads = weights["wpe.weight"].shape[1] // HEAD_SIZE
    zeros = jnp.zeros((heads, length, HEAD_SIZE), jnp.float32)
    return [(zeros, zeros)] * layers


def forward(
    linear: Linear, weights: Weights, tokens: Array, cache: Cache, start: Array | int = 0
) -> tuple[Array, Cache]:
    """Returns the logits after each of `tokens`, the first of which is at position `start`."""

    def norm(x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def layer(x: Array, name: str, gelu: bool = False) -> Array:
        return linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"], gelu)

    positions = start + jnp.arange(len(tokens))
    # The output layer shares this matrix. Rows of an MXArray are rows of its leaves.
    x = jax.tree.map(lambda leaf: leaf[tokens], weights["wte.weight"])
    x = (mx.dequantize(x) if isinstance(x, mx.MXArray) else x) + weights["wpe.weight"][positions]
    new_cache = []
    for i, (keys, values) in enumerate(cache):
        qkv = layer(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
        q, k, v = qkv.reshape(len(x), 3, -1, HEAD_SIZE).transpose(1, 2, 0, 3)
        keys = lax.dynamic_update_slice_in_dim(keys, k, start, 1)
        values = lax.dynamic_update_slice_in_dim(values, v, start, 1)
        new_cache.append((keys, values))
        scores = jnp.einsum("hqd,hkd->hqk", q, keys) / HEAD_SIZE**0.5
        visible = jnp.arange(keys.shape[1]) <= positions[:, None]
        mixed = jnp.einsum("hqk,hkd->qhd", jax.nn.softmax(scores, where=visible), values)
        x += layer(mixed.reshape(x.shape), f"h.{i}.attn.c_proj")
        hidden = layer(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc", gelu=True)
        x += layer(hidden, f"h.{i}.mlp.c_proj")
    return linear(norm(x, "ln_f"), weights["wte.weight"]), new_cache


def generate(
    linear: Linear,
    weights: Weights,
    prompt: Array,
    count: int,
    choose: Callable[[Array, Array], Array] = lambda logits, position: logits.argmax(),
) -> tuple[Array, Array]:
    """Returns the `count` tokens that follow `prompt`, and the logit of each."""
    logits, cache = forward(linear, weights, prompt, empty_cache(weights, len(prompt) + count))

    def pick(logits: Array, position: Array) -> tuple[Array, Array]:
        token = choose(logits[-1], position).astype(prompt.dtype)
        return token, logits[-1, token]

    def step(state: Any, position: Array) -> tuple[Any, Any]:
        picked, cache = state
        logits, cache = forward(linear, weights, picked[0][None], cache, position)
        return (pick(logits, position + 1), cache), picked

    positions = len(prompt) + jnp.arange(count)
    (last, _), picked = lax.scan(step, (pick(logits, positions[0]), cache), positions[:-1])
    return jnp.append(picked[0], last[0]), jnp.append(picked[1], last[1])


def random_weights(layers: int = 6, width: int = 768, vocabulary: int = 50257) -> Weights:
    """By default, weights with the shapes of DistilGPT2."""
    shapes = {"wte": (vocabulary, width), "wpe": (1024, width), "ln_f": (width,)}
    for i in range(layers):
        shapes |= {f"h.{i}.ln_1": (width,), f"h.{i}.ln_2": (width,)}
        shapes |= {f"h.{i}.attn.c_attn": (3 * width, width), f"h.{i}.attn.c_proj": (width, width)}
        shapes |= {f"h.{i}.mlp.c_fc": (4 * width, width), f"h.{i}.mlp.c_proj": (width, 4 * width)}
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        noise = 0.02 * rng.standard_normal(shape, np.float32)
        weights[f"{name}.weight"] = jnp.asarray(noise + (len(shape) == 1))
        if name not in ("wte", "wpe"):
            weights[f"{name}.bias"] = jnp.asarray(0.02 * rng.standard_normal(shape[0], np.float32))
    return weights
