"""The jobs that the benchmark times, each spelled for jblas and for its peers."""

import dataclasses
import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg.blas
from jax import Array, lax

import jblas
from jblas import mx
from jblas.bench import gpt2
from jblas.bench.timing import Contender, Workload
from jblas.check.problem import ACTIVATIONS_IN_FLOAT64, mx_values
from jblas.primitives.dtypes import compute_dtype, real_dtype
from jblas.primitives.mx.formats import BLOCK, FORMATS

JAX, OPENBLAS, SCALED_DOT, DENSE = "JAX", "OpenBLAS", "scaled_dot", "dense"
PYTORCH = "PyTorch"
_BEYOND_CACHE_BYTES = 192 << 20
_seeds = itertools.count()


def random(*shape: int, dtype: Any = "float32") -> Array:
    x = np.random.default_rng(next(_seeds)).standard_normal(shape, np.float32)
    return jnp.asarray(x * 20 if dtype == "int8" else x).astype(dtype)


def rotating(*arguments: Any) -> list[tuple[Any, ...]]:
    """So many copies of a call's arguments that they cannot stay in cache."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments))
    copies = _BEYOND_CACHE_BYTES // size
    return [arguments, *(jax.tree.map(jnp.copy, arguments) for _ in range(copies))]


def tolerance_for(dtype: Any) -> float:
    return {8: 1e-13, 4: 1e-5}.get(real_dtype(np.dtype(dtype)).itemsize, 1e-2)


def _exact(*arrays: Any) -> list[np.ndarray]:
    return [np.asarray(x, np.float64) for x in arrays]


def _spellings(trans: str, m: int, **options: Any) -> list[Callable[[Array, Array], Array]]:
    """The ways to write a product in plain JAX, which at one row differ widely in speed."""
    a_axes, b_axes = "mk" if trans[0] == "N" else "km", "kn" if trans[1] == "N" else "nk"
    einsum = functools.partial(jnp.einsum, **options)
    spellings: list[Any] = [lambda a, b: einsum(f"...{a_axes},...{b_axes}->...mn", a, b)]
    if m == 1:
        spellings.append(lambda a, b: einsum(f"{b_axes},k->n", b, a.ravel())[None])
    return spellings


def dense(
    m: int, n: int, k: int, dtype: str = "float32", trans: str = "NN", batch: tuple[int, ...] = ()
) -> Workload:
    a = random(*batch, *((m, k) if trans[0] == "N" else (k, m)), dtype=dtype)
    b = random(*batch, *((k, n) if trans[1] == "N" else (n, k)), dtype=dtype)
    out = a.dtype if a.dtype.itemsize > 1 else compute_dtype(a.dtype)
    spellings = _spellings(trans, m, preferred_element_type=out)[: 1 if batch else None]
    peers = {JAX: [Contender(f, [(a, b)]) for f in spellings]}
    if a.dtype.itemsize >= 4 and not batch and jax.default_backend() == "cpu":
        routine = scipy.linalg.blas.get_blas_funcs("gemm", dtype=a.dtype)
        flags = {"trans_a": trans[1] == "T", "trans_b": trans[0] == "T"}
        on_host = [(np.asarray(a), np.asarray(b))]
        peers[OPENBLAS] = [
            Contender(lambda a, b: routine(1, b.T, a.T, **flags), on_host, jit=False)
        ]
    own = Contender(functools.partial(jblas.gemm, trans_a=trans[0], trans_b=trans[1]), [(a, b)])
    flops = 2 * m * n * k * int(np.prod(batch)) * (a.dtype.kind not in "ic")
    return Workload(own, peers, tolerance_for(a.dtype), flops=flops, unit=dtype)


def beside_pytorch(m: int, n: int, k: int, dtype: str, trans: str = "NN", **batch: Any) -> Workload:
    """`dense`, with PyTorch as one more peer if it is installed."""
    workload = dense(m, n, k, dtype, trans, **batch)
    if not importlib.util.find_spec("torch"):
        return workload
    torch = importlib.import_module("torch")
    tensors = map(torch.from_dlpack, workload.jblas.arguments[0])
    factors = tuple(x.mT if flag == "T" else x for x, flag in zip(tensors, trans, strict=True))
    peer = Contender(torch.matmul, [factors], jit=False)
    return dataclasses.replace(workload, peers={**workload.peers, PYTORCH: [peer]})


def fused(m: int, n: int, k: int, dtype: str = "float32") -> Workload:
    """`gelu(alpha * a @ b + beta * c + bias)`."""
    arguments = (*(random(*shape, dtype=dtype) for shape in ((m, k), (k, n), (m, n), (n,))),)
    alpha, beta = k**-0.5, 0.5

    def own(a: Array, b: Array, c: Array, bias: Array) -> Array:
        return jblas.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, activation="gelu")

    def plain(a: Array, b: Array, c: Array, bias: Array) -> Array:
        return jax.nn.gelu(alpha * (a @ b) + beta * c + bias)

    def exact() -> np.ndarray:
        a, b, c, bias = _exact(*arguments)
        return ACTIVATIONS_IN_FLOAT64["gelu"](alpha * a @ b + beta * c + bias)

    peers = {JAX: [Contender(plain, [arguments])]}
    own_call = Contender(own, [arguments])
    return Workload(own_call, peers, tolerance_for(dtype), exact, 2 * m * n * k, unit=dtype)


def mx_weight(
    m: int, n: int, k: int, format: str, rows: str, trans_b: str = "T", rotate: bool = False
) -> Workload:
    """An MX weight times `m` rows, whose type `rows` is a dtype or an MX format.

    Dense rows hold MX values, so that `lax.scaled_dot` can compute the same product. With
    `rotate`, each call reads a copy of the weight that is not in cache.
    """
    axis = 1 if trans_b == "T" else 0
    w = mx.quantize(random(*(n, k)[:: 1 if axis else -1]), format, axis)
    x_mx = mx.quantize(random(m, k), rows if rows in FORMATS else format)
    # The peers are free to work in bf16 wherever that loses nothing.
    dtype = np.dtype("bfloat16" if rows in FORMATS else rows)
    x_dense = mx.dequantize(x_mx, dtype)
    out = np.dtype("float32") if rows in FORMATS else dtype

    def calls(*arguments: Any) -> list[tuple[Any, ...]]:
        return rotating(*arguments) if rotate else [arguments]

    def typed(x: mx.MXArray) -> tuple[Array, Array]:
        codes = np.asarray(x.codes).view(FORMATS[x.format].element)
        return jnp.asarray(codes), lax.bitcast_convert_type(x.scales, jnp.float8_e8m0fnu)

    def scaled_dot(x: Array, x_scales: Array, w: Array, w_scales: Array) -> Array:
        return lax.scaled_dot(
            x,
            w,
            lhs_scale=x_scales,
            rhs_scale=w_scales,
            dimension_numbers=(((1,), (axis,)), ((), ())),
            preferred_element_type=out,
        )

    def expanding(product: Callable[[Array, Array], Array]) -> Callable[..., Array]:
        return lambda x, w, scales: product(
            x, w.astype(dtype) * jnp.repeat(scales.astype(dtype), BLOCK, axis)
        )

    def exact() -> np.ndarray:
        values = mx_values(np.asarray(w.codes), np.asarray(w.scales), format, axis)
        return np.asarray(x_dense, np.float64) @ (values.T if axis else values)

    products, typed_w = _spellings("N" + trans_b, m, preferred_element_type=out), typed(w)
    peers = {
        JAX: [Contender(expanding(f), calls(x_dense, *typed_w)) for f in products],
        SCALED_DOT: [Contender(scaled_dot, calls(*typed(x_mx), *typed_w))],
        DENSE: [Contender(f, calls(x_dense, mx.dequantize(w, dtype))) for f in products],
    }
    own = functools.partial(jblas.gemm, trans_b=trans_b)
    return Workload(
        Contender(own, calls(x_mx if rows in FORMATS else x_dense, w)),
        peers,
        tolerance_for(out),
        exact if n * k < 1 << 26 else None,
        flops=2 * m * n * k,
        bytes=w.nbytes * rotate,
        unit=dtype.name,
    )


def gradient(m: int, n: int, k: int, dtype: str = "float32") -> Workload:
    """The gradients of a layer with bias and ReLU."""
    arguments = (*(random(*shape, dtype=dtype) for shape in ((m, k), (k, n), (n,))),)

    def gradient_of(layer: Callable[..., Array]) -> Contender:
        return Contender(jax.grad(lambda *xs: (layer(*xs) ** 2).sum(), (0, 1, 2)), [arguments])

    def exact() -> tuple[np.ndarray, ...]:
        x, w, bias = _exact(*arguments)
        cotangent = 2 * np.maximum(x @ w + bias, 0)
        return cotangent @ w.T, x.T @ cotangent, cotangent.sum(0)

    own = gradient_of(lambda x, w, bias: jblas.gemm(x, w, bias=bias, activation="relu"))
    plain = gradient_of(lambda x, w, bias: jax.nn.relu(x @ w + bias))
    return Workload(own, {JAX: [plain]}, tolerance_for(dtype), exact, 6 * m * n * k, unit=dtype)


def training_step(
    rows: int, width: int, own: gpt2.Linear = gpt2.jblas_linear, tolerance: float = 1e-4
) -> Workload:
    """One step of gradient descent on a four-layer perceptron, in one jitted program."""
    layers = [(random(width, width) / width**0.5, random(width)) for _ in range(4)]
    arguments = [(layers, random(rows, width), random(rows, width))]

    def step_with(linear: gpt2.Linear) -> Contender:
        def loss(layers: Any, x: Array, y: Array) -> Array:
            for w, bias in layers:
                x = linear(x, w, bias, gelu=True)
            return ((x - y) ** 2).mean()

        def step(layers: Any, x: Array, y: Array) -> Any:
            return jax.tree.map(lambda p, g: p - 10 * g, layers, jax.grad(loss)(layers, x, y))

        return Contender(step, arguments)

    return Workload(step_with(own), {JAX: [step_with(gpt2.jax_linear)]}, tolerance)


def mapped_rows(m: int, n: int, k: int) -> Workload:
    """`vmap` over single rows, with a shared weight."""
    arguments = [(random(m, 1, k), random(k, n))]
    own, peer = (Contender(jax.vmap(f, (0, None)), arguments) for f in (jblas.gemm, jnp.matmul))
    return Workload(own, {JAX: [peer]}, 1e-5, flops=2 * m * n * k)


def tiny_eager_call() -> Workload:
    arguments = [(random(8, 8), random(8, 8))]
    peer = Contender(jnp.matmul, arguments)
    return Workload(Contender(jblas.gemm, arguments, jit=False), {JAX: [peer]}, 1e-5)


def gpt2_decoding(format: str, count: int) -> Workload:
    """Generates `count` tokens with random weights of DistilGPT2's shapes."""
    weights = gpt2.quantize(gpt2.random_weights(), format)
    prompt = jnp.zeros(1, jnp.int32)

    def generating(linear: gpt2.Linear, weights: gpt2.Weights) -> Contender:
        return Contender(lambda w: gpt2.generate(linear, w, prompt, count)[1], [(weights,)])

    peers = {DENSE: [generating(gpt2.jax_linear, gpt2.dequantize(weights))]}
    return Workload(generating(gpt2.jblas_linear, weights), peers, 1e-2)
