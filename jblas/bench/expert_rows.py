"""The benchmark's rows for mixture-of-experts layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jblas
from jblas import mx
from jblas.bench.row import Row
from jblas.bench.timing import Contender, Workload
from jblas.bench.workloads import JAX, tolerance_for
from jblas.primitives.mx.formats import BLOCK, FORMATS

RAGGED_DOT, LOOP = "ragged_dot", "static loop"


def _random(seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.uniform(jax.random.key(seed), shape, dtype, -1, 1)


def _experts(seed: int, groups: int, shape: tuple[int, int], format: str) -> mx.MXArray:
    """Quantises one expert at a time, as all of them would be large in float32."""
    one = jax.jit(lambda seed: mx.quantize(_random(seed, shape, "float32"), format))
    return lax.map(one, seed + jnp.arange(groups))


def one_token(n: int, k: int, groups: int, used: int, format: str, dtype: str) -> Workload:
    """Each call picks other experts, so they are not in cache. The peers expand only those."""
    w, x = _experts(1, groups, (n, k), format), _random(0, (used, k), dtype)
    picks = np.sort(np.random.default_rng(0).permutation(groups).reshape(-1, used))
    elements = jnp.asarray(np.asarray(w.codes).view(FORMATS[format].element))
    scales = lax.bitcast_convert_type(w.scales, jnp.float8_e8m0fnu)

    def expanding(product: Callable[[Array, Array], Array]) -> Contender:
        def layer(x: Array, elements: Array, scales: Array, pick: Array) -> Array:
            blocks = elements[pick].astype(dtype).reshape(used, n, -1, BLOCK)
            return product(x, (blocks * scales[pick].astype(dtype)[..., None]).reshape(used, n, k))

        return Contender(layer, [(x, elements, scales, jnp.asarray(pick)) for pick in picks])

    sizes = [jnp.asarray(np.bincount(pick, minlength=groups), "int32") for pick in picks]
    peers = {
        RAGGED_DOT: [expanding(lambda x, w: lax.ragged_dot(x, w.mT, jnp.ones(used, "int32")))],
        JAX: [
            expanding(functools.partial(jnp.einsum, "gk,gnk->gn")),
            expanding(lambda x, w: (x[:, None] * w).sum(-1)),
        ],
    }
    own = Contender(functools.partial(jblas.grouped_gemm, trans_b="T"), [(x, w, s) for s in sizes])
    traffic = w.nbytes * used / groups
    return Workload(own, peers, tolerance_for(dtype), None, 2 * used * n * k, traffic, dtype)


def many_tokens(
    m: int, n: int, k: int, groups: int, weights: str, dtype: str, gradient: bool = False
) -> Workload:
    """Uneven groups. The static loop is a bound: it is compiled for these very sizes."""
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(m, rng.dirichlet(np.full(groups, 4.0))).astype(np.int32)
    x, trans = _random(0, (m, k), dtype), "T" if weights in FORMATS else "N"
    w: Any
    if weights in FORMATS:
        w = _experts(1, groups, (n, k), weights)
        dense = mx.dequantize(w, dtype).mT
    else:
        w = dense = _random(1, (groups, k, n), weights)

    def loop(x: Array, w: list[Array], _: Array) -> Array:
        parts = jnp.split(x, np.cumsum(sizes)[:-1])
        return jnp.concatenate([rows @ expert for rows, expert in zip(parts, w, strict=True)])

    def contender(layer: Callable[..., Array], w: Any) -> Contender:
        by_both = jax.grad(lambda *xs: (layer(*xs) ** 2).sum(), (0, 1))
        return Contender(by_both if gradient else layer, [(x, w, jnp.asarray(sizes))])

    own = contender(functools.partial(jblas.grouped_gemm, trans_b=trans), w)
    peers = {RAGGED_DOT: [contender(lax.ragged_dot, dense)], LOOP: [contender(loop, list(dense))]}
    flops = (6 if gradient else 2) * m * n * k
    return Workload(own, peers, tolerance_for(dtype), flops=flops, unit=dtype, brief=True)


def expert_rows(platform: str) -> list[Row]:
    dtype, scale = ("float32", 1) if platform == "cpu" else ("bfloat16", 4)
    layer = functools.partial(one_token, 5760, 2880, 32, 4, "mxfp4", dtype)
    rows = [Row("experts mxfp4 2880 x 5760, 4 of 32, one token", layer, {RAGGED_DOT: 10})]
    for m, groups, weights, gradient in (
        (8, 16, dtype, False),
        (64, 16, dtype, False),
        (64, 16, "mxfp4", False),
        (1024, 8, dtype, False),
        (1024, 8, "mxfp4", False),
        (1024, 8, dtype, True),
    ):
        m, n, k = m * scale ** (m > 64), 1536 * scale, 768 * scale
        name = f"experts {weights} {k} x {n}, {groups} groups, {m} rows" + ", gradient" * gradient
        make = functools.partial(many_tokens, m, n, k, groups, weights, dtype, gradient)
        rows.append(Row(name, make, {RAGGED_DOT: 1}))
    return rows
