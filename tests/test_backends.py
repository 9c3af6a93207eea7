"""`use_backend`, `explain`, export and the fallback to XLA."""

import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jblas
from jblas import mx

X, W = jnp.ones((2, 256)), jnp.ones((256, 256))


def kernels(fn, *args):
    return [choice.kernel for choice in jblas.explain(fn, *args).choices]


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=pathlib.Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_the_backend_is_part_of_the_jit_cache_key():
    f = jax.jit(jblas.gemm)
    for backend in ("native", "xla", "native"):
        with jblas.use_backend(backend):
            assert ("custom_call @jblas_" in f.lower(X, W).as_text()) == (backend == "native")


def test_a_block_inside_jit_also_sets_the_backward_pass():
    def loss(x):
        with jblas.use_backend("xla"):
            return (jblas.gemm(x, W) ** 2).sum()

    assert kernels(jax.grad(loss), X) == ["xla", "xla"]
    assert kernels(jax.grad(lambda x: (jblas.gemm(x, W) ** 2).sum()), X) == ["skinny", "skinny"]


def test_explain_names_the_call_the_kernel_and_the_reasons():
    w = mx.quantize(W, "mxfp4")
    for _ in range(2):
        report = str(
            jblas.explain(jblas.gemm, jax.ShapeDtypeStruct(W.shape, W.dtype), w, trans_b="T")
        )
        assert "gemm(a=float32[256,256], b=mxfp4[256,256]" in report
        assert "runs on cpu: blocked" in report
        assert "not skinny: the result has more than 32 rows" in report
        assert "not openblas: it takes dense" in report
    assert str(jblas.explain(jnp.sin, X)) == "no jblas calls"


def test_vmap_over_rows_is_one_product():
    assert kernels(jax.vmap(jblas.gemm, (0, None)), W[:, None], mx.quantize(W, "mxfp4")) == [
        "blocked"
    ]


def test_a_named_backend_does_not_fall_back():
    with jblas.use_backend("pallas"), pytest.raises(NotImplementedError, match="cpu platform"):
        jblas.gemm(X, W)
    with pytest.raises(ValueError, match="expected one of auto, xla, native, pallas, interpret"):
        jblas.use_backend("cuda")


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_auto_runs_no_unverified_kernel(platform):
    x = W.astype(jnp.bfloat16)
    text = jax.jit(jblas.gemm).trace(x, x).lower(lowering_platforms=(platform,)).as_text()
    assert "dot_general" in text
    assert "custom_call" not in text


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_allclose(X @ mx.quantize(W, "mxfp4"), X @ W)


@pytest.mark.parametrize("rows", ["2", "m"])
def test_export_uses_the_reference(rows):
    w = mx.quantize(W, "mxfp4", 0)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 256"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: x @ w), platforms=["cpu", "cuda", "tpu"])(spec)
    assert_allclose(jax.export.deserialize(exported.serialize()).call(X), X @ W)


def test_environment_variable():
    code = "import jblas, numpy; a = numpy.eye(256); print(jblas.explain(jblas.gemm, a, a))"
    assert "runs on cpu: xla" in run_python(code, JBLAS_BACKEND="xla").stdout
    assert "JBLAS_BACKEND: expected one of" in run_python(code, JBLAS_BACKEND="fast").stderr


def test_import_loads_no_compiler():
    code = "import jblas, sys; "
    code += "print([*sys.modules.keys() & {'llvmlite', 'jax.experimental.pallas'}])"
    assert run_python(code).stdout.strip() == "[]"


def test_the_compilation_cache_hits_in_another_process(tmp_path):
    code = (
        "import jblas, numpy; a = numpy.ones((256, 256)); print(jblas.gemm(a, a, bias=a[0])[0, 0])"
    )
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    entries = []
    for _ in range(2):
        assert run_python(code, **settings).stdout.strip() == "257.0"
        entries.append(sorted(tmp_path.glob("*-cache")))
    assert entries[0] == entries[1] != []


@pytest.mark.parametrize("backend", ["xla", "native"])
def test_64_bits_enabled_only_inside_jit(backend):
    @jax.jit
    def f(x):
        with jax.enable_x64(True), jblas.use_backend(backend):
            wide = x.astype("float64") + 2.0**-40
            excess = jblas.gemm(wide, wide, trans_b="T", alpha=2.0) - 512, jblas.asum(wide) - 256
            return [part.astype("float32") for part in excess]

    product, total = f(X)
    assert_allclose(product, 2.0**-30, rtol=1e-3)
    assert_allclose(total, 2.0**-32, rtol=1e-3)


@pytest.mark.parametrize("trans", ["N", "T"])
def test_vmap_over_columns_is_one_product(trans):
    rng = np.random.default_rng(0)
    w = mx.quantize(rng.standard_normal((64, 64), np.float32), "mxfp4")
    x, c = rng.standard_normal((2, 100, 64, 1), np.float32)
    layer = jax.vmap(lambda x, c: jblas.gemm(w, x, c, beta=2.0, trans_a=trans))
    assert kernels(layer, x, c) == ["blocked"]
    dense = np.asarray(mx.dequantize(w), float)
    assert_allclose(layer(x, c), (dense if trans == "N" else dense.T) @ x + 2 * c, atol=1e-4)
