"""The rows of the benchmark, with their targets."""

from collections.abc import Mapping
from functools import partial

from jblas.bench import workloads as w
from jblas.bench.bandwidth_rows import bandwidth_rows
from jblas.bench.blas_rows import blas_rows, blas_sweep
from jblas.bench.expert_rows import expert_rows
from jblas.bench.handle_rows import handle_rows
from jblas.bench.matmul_rows import matmul_rows
from jblas.bench.mx_rows import mx_rows
from jblas.bench.program_rows import program_rows
from jblas.bench.row import Row
from jblas.bench.sharded_rows import sharded_rows
from jblas.bench.training_rows import training_rows
from jblas.bench.workloads import DENSE, JAX, OPENBLAS, PYTORCH, SCALED_DOT


def demonstration_rows(platform: str) -> list[Row]:
    size, dtype = (1024, "float32") if platform == "cpu" else (2048, "bfloat16")
    return [
        Row(f"gemm with C, bias and GELU, {size}", partial(w.fused, size, size, size, dtype)),
        Row("MXFP4 weight 4096 x 4096, 1 row", partial(w.mx_weight, 1, 4096, 4096, "mxfp4", dtype)),
        Row(f"gradient of a layer, {size}", partial(w.gradient, size, size, size, dtype)),
    ]


def benchmark_rows(platform: str) -> list[Row]:
    if platform != "cpu":
        return matmul_rows() + bandwidth_rows() + _decoding_rows({})[:1] + expert_rows(platform)
    return (
        _cpu_rows()
        + mx_rows()
        + expert_rows(platform)
        + blas_rows()
        + handle_rows()
        + sharded_rows()
        + _cpu_sweep()
        + blas_sweep()
    )


def _decoding_rows(targets: Mapping[str, float]) -> list[Row]:
    return [
        Row(f"GPT-2, 32 tokens, {format}", partial(w.gpt2_decoding, format, 32), targets)
        for format in ("mxfp4", "mxfp8_e4m3")
    ]


def _cpu_rows() -> list[Row]:
    square = partial(w.dense, 2048, 2048, 2048)
    rows = [
        Row("f32 gemm 2048", square, {JAX: 1.15, OPENBLAS: 0.95}),
        Row("f32 gemm 2048, epilogue", partial(w.fused, 2048, 2048, 2048), {JAX: 1.15}),
        Row("f64 gemm 2048", partial(square, "float64"), {JAX: 1.5}, x64=True),
        Row("bf16 gemm 2048", partial(square, "bfloat16"), {JAX: 1.3}),
    ]
    for n in (8, 16, 32):
        batch = partial(w.beside_pytorch, n, n, n, "float32", batch=(2**19 // n**2,))
        rows.append(Row(f"batched gemm {n}", batch, {JAX: 2}))
    for dtype, m in (("bfloat16", 1), ("bfloat16", 16), ("float16", 4)):
        for trans, layout in (("NT", "[n,k]"), ("NN", "[k,n]")):
            rows.append(
                Row(
                    f"{dtype} {layout}, m={m}",
                    partial(w.beside_pytorch, m, 4096, 4096, dtype, trans),
                    {JAX: 2, PYTORCH: 2},
                )
            )
    few_rows: dict[tuple[str, int], dict[str, float]] = {
        ("mxfp4", 1): {SCALED_DOT: 30, DENSE: 2.5},
        ("mxfp4", 16): {SCALED_DOT: 7},
        ("mxfp8_e4m3", 1): {SCALED_DOT: 20},
        ("mxfp8_e4m3", 16): {SCALED_DOT: 6},
    }
    for (format, m), targets in few_rows.items():
        make = partial(w.mx_weight, m, 4096, 4096, format, "float32")
        rows += [
            Row(f"{format} [n,k], m={m}", make, targets),
            Row(f"{format} [k,n], m={m}", partial(make, trans_b="N"), targets),
            Row(f"{format} [n,k], m={m}, uncached", partial(make, rotate=True), targets),
        ]
    for format in ("mxfp4", "mxfp8_e4m3"):
        few, make = (partial(w.mx_weight, m, 4096, 4096, format) for m in (16, 512))
        rows += [
            Row(f"{format} x MX, m=16", partial(few, format), few_rows[format, 16]),
            Row(f"{format} x f32, m=512", partial(make, "float32"), {JAX: 1.25}),
            Row(f"{format} x MX, m=512", partial(make, format), {JAX: 1.25, SCALED_DOT: 1.25}),
        ]
    return [
        *rows,
        *_decoding_rows({DENSE: 2.5}),
        *program_rows(),
        *training_rows(),
        Row("tiny eager call", w.tiny_eager_call, {JAX: 1 / 3}),
    ]


def _cpu_sweep() -> list[Row]:
    """Shapes and interfaces that no kernel was tuned for."""
    level = {JAX: 0.9, OPENBLAS: 0.9, PYTORCH: 0.9}
    shapes = [(701, 333, 1999, "float32", trans) for trans in ("NN", "NT", "TN", "TT")]
    shapes += [(97, 131, 75, "float32", "NN"), (30011, 45, 301, "float32", "NN")]
    shapes += [(7, 3001, 1501, "float32", "NT"), (40, 40, 50000, "float32", "TN")]
    shapes += [(701, 333, 1999, dtype, "NT") for dtype in ("float16", "bfloat16", "int8")]
    shapes += [(3, 3001, 1501, "bfloat16", "NN"), (2003, 2011, 9, "bfloat16", "NN")]
    shapes += [(19, 17, 100003, "float32", "NT"), (45, 3001, 1501, "float32", "NN")]
    shapes += [(3001, 1, 1501, "complex64", "NN"), (211, 199, 203, "complex64", "NT")]
    batches = [(500, 24, "float32"), (4000, 12, "complex64"), (20000, 3, "bfloat16")]
    return [
        *(
            Row(
                f"sweep {m}x{n}x{k} {dtype} {trans}",
                partial(w.dense if dtype == "int8" else w.beside_pytorch, m, n, k, dtype, trans),
                level,
            )
            for m, n, k, dtype, trans in shapes
        ),
        *(
            Row(
                f"sweep {count} of {n}x{n}x{n} {dtype}",
                partial(w.beside_pytorch, n, n, n, dtype, batch=(count,)),
                level,
            )
            for count, n, dtype in batches
        ),
        Row("sweep mxfp4 5x3001x1504", partial(w.mx_weight, 5, 3001, 1504, "mxfp4", "bfloat16")),
        Row("sweep grad 300x700x500", partial(w.gradient, 300, 700, 500), level),
        Row("sweep vmap 100x700x500", partial(w.mapped_rows, 100, 700, 500), level),
    ]
