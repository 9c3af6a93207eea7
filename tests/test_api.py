"""Result types, edge rules and errors of `gemm` and `epilogue`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import mx

BACKENDS = ["auto", "xla", "native", "interpret"]
rng = np.random.default_rng(0)


def ones(*shape, dtype="float32"):
    return mx.quantize(jnp.ones(shape), dtype) if dtype == "mxfp4" else jnp.ones(shape, dtype)


@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        ("bfloat16", "bfloat16", {}, "bfloat16"),
        ("bfloat16", "float16", {}, "float32"),
        ("float32", "complex64", {}, "complex64"),
        ("int32", "bfloat16", {}, "bfloat16"),
        ("int8", "int8", {}, "int32"),
        ("int8", "int8", {"alpha": 1, "activation": "relu"}, "int32"),
        ("int8", "int8", {"alpha": 1.0}, "float32"),
        ("int8", "int8", {"out_dtype": "bfloat16"}, "bfloat16"),
        ("int8", "float16", {}, "float16"),
        ("float8_e4m3fn", "float8_e5m2", {}, "float32"),
        ("float8_e4m3fn", "int8", {}, "float32"),
        ("float8_e4m3fn", "bfloat16", {}, "bfloat16"),
        ("float32", "float32", {"out_dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
        ("float16", "mxfp4", {}, "float16"),
        ("mxfp4", "mxfp4", {}, "float32"),
        ("bfloat16", "bfloat16", {"alpha": np.float32(1)}, "bfloat16"),
        ("bfloat16", "bfloat16", {"bias": np.zeros(2, "float32")}, "float32"),
        ("float32", "float32", {"alpha": 1 + 0j}, "complex64"),
        ("bfloat16", "bfloat16", {"activation": jnp.abs}, "bfloat16"),
    ],
)
@pytest.mark.parametrize("backend", ["xla", "native"])
def test_result_dtype(backend, a, b, options, expected):
    with jblas.use_backend(backend):
        result = jblas.gemm(ones(2, 3, dtype=a), ones(3, 2, dtype=b), **options)
    assert result.dtype == expected
    assert_array_equal(result.astype("complex64"), np.full((2, 2), 3))


def test_python_scalars_do_not_widen_under_x64(x64):
    a = ones(2, 2)
    assert jblas.gemm(a, a, a, alpha=0.5, beta=2.0).dtype == "float32"
    assert jblas.gemm(a, np.ones((2, 2))).dtype == "float64"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("traced", [False, True])
def test_zero_factors_do_not_read(backend, traced):
    nan, one = jnp.full((1, 1), jnp.nan), ones(1, 1)
    call = jax.jit(jblas.gemm) if traced else jblas.gemm
    with jblas.use_backend(backend):
        assert call(one, one, nan, beta=0.0) == 1
        assert call(nan, one, one, alpha=0.0, beta=3.0) == 3
        assert jnp.isnan(call(one, one, nan, beta=1e-30))


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_sizes(backend):
    with jblas.use_backend(backend):
        assert jblas.gemm(ones(0, 3), ones(3, 2)).shape == (0, 2)
        assert jblas.gemm(ones(0, 4, 3), ones(3, 2)).shape == (0, 4, 2)
        assert jblas.gemm(ones(0, 3), ones(3, 2, dtype="mxfp4")).shape == (0, 2)
        for b in (ones(3, 0), ones(3, 0, dtype="mxfp4")):
            result = jblas.gemm(ones(2, 0), b, ones(2, 3), beta=2.0, trans_b="T")
            assert_array_equal(result, np.full((2, 3), 2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_16_bit_input_rounds_once(backend):
    # 257 is not a bf16 number, so any rounding before the last step loses the 1.
    a, b = ones(1, 257, dtype="bfloat16"), ones(257, 1, dtype="bfloat16")
    with jblas.use_backend(backend):
        assert jblas.gemm(a, b, bias=jnp.array([-256], "bfloat16")) == 1
        assert jblas.gemm(a, b, activation=lambda x: x - 256) == 1


def test_callable_activation_may_change_and_close_over_tracers():
    a, state = ones(2, 2), {"gain": 1.0}

    def activation(x):
        return state["gain"] * x

    assert jblas.gemm(a, a, activation=activation)[0, 0] == 2
    state["gain"] = 3.0
    assert jblas.gemm(a, a, activation=activation)[0, 0] == 6
    assert jax.grad(lambda s: jblas.gemm(a, a, activation=lambda x: s * x).sum())(1.0) == 8


@pytest.mark.parametrize("name", ["relu", "gelu", "silu", "sigmoid"])
def test_epilogue(name):
    raw, c, bias = (rng.standard_normal(s, np.float32) for s in ((2, 3, 4), (3, 4), (4,)))
    result = jblas.epilogue(raw, c, alpha=2.0, beta=-0.5, bias=bias, activation=name)
    assert_allclose(result, getattr(jax.nn, name)(2 * raw - 0.5 * c + bias), atol=1e-6)


def test_beta_without_c_still_has_its_batch():
    beta = jnp.array([1, jnp.nan, 3])
    assert_array_equal(jblas.gemm(ones(2, 2), ones(2, 2), beta=beta), np.full((3, 2, 2), 2))
    assert_array_equal(jblas.syrk(ones(2, 2), beta=beta), np.full((3, 2, 2), 2))


def test_gelu_is_the_tanh_form():
    assert_allclose(jblas.epilogue(ones(1, 1), activation="gelu"), 0.841192, rtol=1e-6)


def test_flags_in_lower_case_and_conjugation_of_real_input():
    a = rng.standard_normal((3, 3), np.float32)
    assert_allclose(jblas.gemm(a, a, trans_a="c", trans_b="t"), a.T @ a.T, atol=1e-6)


@pytest.mark.parametrize(
    ("precision", "in_xla"),
    [
        (None, "HIGHEST"),
        ("highest", "HIGHEST"),
        ("bf16x3", "HIGHEST"),
        (lax.DotAlgorithmPreset.F32_F32_F32, "HIGHEST"),
        ((lax.Precision.DEFAULT, lax.Precision.HIGH), "HIGH,"),
        ("tf32", "HIGH,"),
        ("bf16", "DEFAULT"),
        (lax.Precision.DEFAULT, "DEFAULT"),
    ],
)
def test_precision_reaches_xla_whatever_jax_defaults_to(precision, in_xla):
    with jax.default_matmul_precision("bfloat16"):
        traced = jax.jit(lambda a: jblas.gemm(a, a, precision=precision)).trace(ones(2, 2))
        assert f"precision = [{in_xla}" in traced.lower(lowering_platforms=("cuda",)).as_text()


A = np.ones((2, 3), "float32")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": A}, ValueError, r"gemm: size k is 3 in a \(shape \(2, 3\).* but 2 in b"),
        ({"a": A[0]}, ValueError, r"gemm: a must have shape \[\.\.\., m, k\], got \(3,\)"),
        ({"a": mx.quantize(A[0], "mxfp4")}, ValueError, "gemm: a must have shape"),
        ({"c": A}, ValueError, "size n is 2 in b .* but 3 in c"),
        ({"bias": A[0]}, ValueError, "size n .* in bias"),
        ({"a": np.ones((4, 2, 3)), "alpha": np.ones(5)}, ValueError, "batch axis 0 .* in alpha"),
        ({"trans_a": True}, ValueError, "trans_a must be one of 'N', 'T', 'C', got True"),
        ({"trans_b": ""}, ValueError, "trans_b must be one of"),
        ({"activation": "tanh"}, ValueError, "activation must be 'relu'"),
        ({"activation": jnp.sum}, ValueError, "activation must be elementwise"),
        ({"precision": "best"}, ValueError, "precision must be"),
        ({"a": [[1.0] * 3] * 2}, TypeError, "a must be a JAX or NumPy array, got list"),
        ({"alpha": "2"}, TypeError, "alpha must be a JAX or NumPy array, got str"),
        ({"a": A.astype(int), "b": A.T.astype(int)}, TypeError, "floating, or both int8"),
        ({"a": A.astype(jnp.float8_e3m4)}, TypeError, "a has dtype float8_e3m4"),
        ({"out_dtype": "int32"}, TypeError, "out_dtype for a result of float32"),
        ({"a": A * 1j, "out_dtype": "float32"}, TypeError, "out_dtype for a result of complex64"),
        ({"a": A * 1j, "activation": "relu"}, TypeError, "needs a real result"),
        ({"a": mx.quantize(A[None], "mxfp4", 0)}, ValueError, "blocks along batch axis 0"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        jblas.gemm(**{"a": A, "b": A.T, **arguments})
