"""The benchmark's rows for quantising, and for the MX formats beyond FP4 and FP8."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jblas
from jblas import mx
from jblas.bench import ggml
from jblas.bench.row import Row
from jblas.bench.timing import Contender, Workload
from jblas.bench.workloads import DENSE, JAX, random, rotating
from jblas.primitives.mx.formats import FORMATS, SCALE_BIAS

LLAMA_CPP = "llama.cpp"


def quantizing(rows: int, columns: int, format: str, axis: int) -> Workload:
    """Plain JAX takes the floor rule and casts, so it neither packs nor reads subnormals."""
    fmt, x = FORMATS[format], random(rows, columns)

    def plain(x: Array) -> tuple[Array, Array]:
        blocks = x.reshape(*x.shape[:axis], -1, fmt.block, *x.shape[axis + 1 :])
        _, exponents = jnp.frexp(jnp.abs(blocks).max(axis + 1, keepdims=True))
        exponents = jnp.clip(exponents - 1 - fmt.max_exponent, -SCALE_BIAS, SCALE_BIAS)
        scaled = jnp.clip(blocks * jnp.ldexp(1.0, -exponents), -fmt.largest, fmt.largest)
        scales = (exponents + SCALE_BIAS).astype(jnp.uint8).squeeze(axis + 1)
        return scaled.astype(fmt.element).reshape(x.shape), scales

    def exact() -> mx.MXArray:
        codes, scales = jax.jit(plain)(x)
        return mx.from_codes(codes, scales, format, axis)

    own = partial(mx.quantize, format=format, axis=axis, scale_rule="floor")

    def on_xla(x: Array) -> mx.MXArray:
        with jblas.use_backend("xla"):
            return own(x)

    peers = {JAX: [Contender(plain, [(x,)])], "reference": [Contender(on_xla, [(x,)])]}
    return Workload(Contender(own, [(x,)]), peers, 0, exact)


def weight_only(m: int, n: int, k: int, format: str) -> Workload:
    x, w = random(m, k), mx.quantize(random(n, k), format)
    dense = Contender(partial(jnp.einsum, "mk,nk->mn"), [(x, mx.dequantize(w))])
    own = Contender(partial(jblas.gemm, trans_b="T"), [(x, w)])
    return Workload(own, {DENSE: [dense]}, 1e-5, flops=2 * m * n * k, brief=True)


def integer_rows(m: int, n: int, k: int, format: str, rotate: bool = False) -> Workload:
    """Float32 rows that each contender rounds to 8 bits within its time."""
    x, w = random(m, k), mx.quantize(random(n, k), format)
    calls = rotating(x, w) if rotate else [(x, w)]
    dense_x, dense_w = (
        np.asarray(mx.dequantize(v), np.float64) for v in (mx.quantize(x, "mxint8"), w)
    )
    exact = dense_x @ dense_w.T
    peers = {"f32 rows": [Contender(lambda x, w: x @ w.T, calls)]}
    if ggml.is_available():
        peers[LLAMA_CPP] = []
        # ggml interleaves no 8-bit weights on x86.
        for repack in (False, True) if format == "mxfp4" and n % 8 == 0 else (False,):
            products = [(ggml.product(np.asarray(x), w, _cores(), repack),) for _ in calls]
            if not np.linalg.norm(products[0][0]() - exact) < 0.03 * np.linalg.norm(exact):
                raise ArithmeticError("llama.cpp computes another product")
            peers[LLAMA_CPP].append(Contender(lambda compute: compute(), products, jit=False))
    own = Contender(lambda x, w: mx.quantize(x, "mxint8") @ w.T, calls)
    return Workload(own, peers, 1e-5, lambda: exact, bytes=w.nbytes * rotate)


def _cores() -> int:
    # Importing the CPU kernels loads LLVM, which an accelerator's rows do not need.
    from jblas.lowering.cpu.machine import core_count

    return core_count()


def mx_rows() -> list[Row]:
    rows = [
        Row(
            f"quantise {format} 512 x 4096, axis {axis}",
            partial(quantizing, 512, 4096, format, axis),
            targets,
        )
        for format, axis, targets in (
            ("mxfp4", 1, {JAX: 7}),
            ("mxfp4", 0, {}),
            ("mxfp8_e4m3", 1, {}),
        )
    ]
    targets = {LLAMA_CPP: 1.25} if ggml.is_available() else {}
    for format in ("mxfp4", "mxint8"):
        for m in (1, 16):
            rows.append(
                Row(
                    f"mxint8 x {format}, m={m}",
                    partial(integer_rows, m, 4096, 4096, format),
                    targets,
                )
            )
    return [
        *rows,
        Row(
            "mxint8 x mxfp4, m=1, uncached",
            partial(integer_rows, 1, 4096, 4096, "mxfp4", True),
            targets,
        ),
        Row("sweep mxint8 x mxfp4 5x3001x1504", partial(integer_rows, 5, 3001, 1504, "mxfp4")),
        Row("sweep mxint8 x mxfp4 200x5760x2880", partial(integer_rows, 200, 5760, 2880, "mxfp4")),
        *(
            Row(f"{format} [n,k], m={m}", partial(weight_only, m, 4096, 4096, format))
            for format in ("mxfp6_e2m3", "mxint8", "nvfp4")
            for m in (1, 16)
        ),
    ]
