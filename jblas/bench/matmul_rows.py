"""The matmul rows for an accelerator. The targets are those for an H100."""

import dataclasses
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jblas
from jblas.bench import dense_routines
from jblas.bench import workloads as w
from jblas.bench.case import direct
from jblas.bench.row import Row
from jblas.bench.timing import Contender, Workload
from jblas.bench.workloads import DENSE, JAX, PYTORCH, SCALED_DOT

_TWICE = {JAX: 2, PYTORCH: 2}
_SPLITTING_ALGORITHMS = {
    "X6": lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
    "X9": lax.DotAlgorithmPreset.BF16_BF16_F32_X9,
}


def matmul_rows() -> list[Row]:
    accurate = partial(as_accurate_as_sgemm, 4096)
    return [
        Row("f32 gemm 4096, within SGEMM's error", accurate, _TWICE),
        *with_auto_rows([*_dense_rows(), *_structured_rows(), *_mx_rows()]),
    ]


def with_auto_rows(rows: list[Row]) -> list[Row]:
    """Adds each row again as `auto` runs it, whatever the benchmark's backend."""
    return rows + [
        Row(f"auto: {row.name}", partial(_under_auto, row.make), {JAX: 0.97}, row.x64)
        for row in rows
    ]


def _under_auto(make: Callable[[], Workload]) -> Workload:
    workload = make()

    def own(*arguments: Any) -> Any:
        with jblas.use_backend("auto"):
            return workload.jblas.fn(*arguments)

    peers = {JAX: workload.peers[JAX]}
    return dataclasses.replace(
        workload, jblas=Contender(own, workload.jblas.arguments), peers=peers
    )


def _dense_rows() -> list[Row]:
    rows, level = [], {JAX: 1, PYTORCH: 1}
    for size in (4096, 8192):
        for dtype in ("bfloat16", "float16", "float8_e4m3fn", "int8"):
            rows.append(Row(f"{dtype} gemm {size}", partial(square, size, dtype), level))
        fp8 = partial(square, size, "float8_e4m3fn", precision="tf32")
        rows.append(Row(f"float8_e4m3fn gemm {size}, fp8 instructions", fp8, level))
    for k in (512, 1024, 2048):
        fused = partial(w.fused, 8192, 8192, k, "bfloat16")
        rows.append(Row(f"bf16 epilogue, k={k}", fused, {JAX: 1.2}))
    return [
        *rows,
        Row("f32 gemm 8192", partial(square, 8192, "float32"), _TWICE),
        Row("f64 gemm 4096", partial(square, 4096, "float64"), x64=True),
        Row("bf16 gemm 4000x5000x3000", partial(w.dense, 4000, 5000, 3000, "bfloat16")),
        Row("bf16 gemm 256x256x262144", partial(w.dense, 256, 256, 2**18, "bfloat16", "TN")),
        Row("bf16 gradient 2048", partial(w.gradient, 2048, 2048, 2048, "bfloat16")),
    ]


def _structured_rows() -> list[Row]:
    def row(title: str, family: Any, targets: dict[str, float], **flags: str) -> Row:
        make = partial(direct, family, title.partition(",")[0], 8192, "bfloat16", **flags)
        return Row(f"bf16 8192 {title}", make, targets)

    return [
        row("syrk", dense_routines.rank_k, {JAX: 1.8}),
        row("syrk, triangle", dense_routines.rank_k, {JAX: 1.8}, uplo="L"),
        row("trmm", dense_routines.triangular_matrix, {JAX: 1.8}),
        row("symm", dense_routines.symm, {}),
    ]


def _mx_rows() -> list[Row]:
    rows = []
    for format, targets in (("mxfp4", {DENSE: 3, SCALED_DOT: 2}), ("mxfp8_e4m3", {DENSE: 1.7})):
        for m, trans_b, layout in ((1, "T", "[n,k]"), (16, "T", "[n,k]"), (16, "N", "[k,n]")):
            make = partial(w.mx_weight, m, 28672, 8192, format, "bfloat16", trans_b, rotate=True)
            rows.append(Row(f"{format} {layout}, m={m}", make, targets))
        make = partial(w.mx_weight, 16, 8192, 28672, format, "bfloat16", rotate=True)
        rows.append(Row(f"{format} [n,k], m=16, k=28672", make, targets))
        make = partial(w.mx_weight, 8192, 8192, 8192, format, format)
        rows.append(Row(f"{format} x MX 8192", make, {DENSE: 0.9, SCALED_DOT: 1.5}))
    return rows


def square(size: int, dtype: str, precision: str | None = None) -> Workload:
    """`a @ b.T`, beside PyTorch where that is installed for the GPU."""
    workload = w.dense(size, size, size, dtype, "NT")
    arguments, peers = workload.jblas.arguments, dict(workload.peers)
    is_gpu = jax.default_backend() == "gpu"
    if is_gpu and np.dtype(dtype).itemsize > 1 and _has_torch_for_cuda():
        peers[PYTORCH] = [_in_torch(*arguments[0])]
    if is_gpu and dtype == "float32":
        for name, algorithm in _SPLITTING_ALGORITHMS.items():
            product = partial(jnp.einsum, "mk,nk->mn", precision=algorithm)
            peers[name] = [Contender(product, arguments)]
    own = Contender(partial(jblas.gemm, trans_b="T", precision=precision), arguments)
    return dataclasses.replace(workload, jblas=own, peers=peers)


def as_accurate_as_sgemm(size: int) -> Workload:
    """Fails its check if the error against float64 is larger than that of plain JAX."""
    workload = square(size, "float32")
    a, b = workload.jblas.arguments[0]
    exact = np.asarray(a, np.float64) @ np.asarray(b, np.float64).T
    error = np.asarray(jnp.matmul(a, b.T, precision="highest")) - exact
    tolerance = float(np.linalg.norm(error) / np.linalg.norm(exact))
    return dataclasses.replace(workload, exact=lambda: exact, tolerance=tolerance)


def _has_torch_for_cuda() -> bool:
    return bool(importlib.util.find_spec("torch")) and _torch().cuda.is_available()


def _torch() -> Any:
    return importlib.import_module("torch")


class _OnTorchStream:
    """A result that `jax.block_until_ready` can wait for."""

    def block_until_ready(self) -> None:
        _torch().cuda.synchronize()


def _in_torch(a: jax.Array, b: jax.Array) -> Contender:
    def product(a: Any, b: Any) -> _OnTorchStream:
        a.matmul(b.T)
        return _OnTorchStream()

    return Contender(product, [tuple(map(_torch().from_dlpack, (a, b)))], jit=False)
