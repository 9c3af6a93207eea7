"""The paths that only certain shapes take: complex vectors, deep products and large results."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas.check.kernels import kernel_error, only
from jblas.check.problem import Problem
from jblas.check.routine_problem import RoutineProblem
from jblas.lowering.cpu import huge_pages, machine

FLAGS = ["".join(flags) for flags in itertools.product("NTC", repeat=2)]


def complex_problems(*sizes):
    dtypes = itertools.cycle(["complex64", "complex128"])
    return [
        Problem(*size, dtype, dtype, trans, "alpha c" * (i % 4 == 0), batch_a=(2,), batch_b=(2,))
        for i, (trans, size, dtype) in enumerate(zip(FLAGS, itertools.cycle(sizes), dtypes))
    ]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "problem", complex_problems((9, 4, 5), (5, 17, 16), (3, 1, 1), (23, 65, 33)), ids=str
)
def test_small_complex_matrices(each_machine, problem):
    assert kernel_error("small", problem) <= 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    "problem", complex_problems((1, 37, 50), (4101, 1, 43), (1, 2300, 9), (7, 1, 3)), ids=str
)
def test_complex_vectors(each_machine, problem):
    assert kernel_error("complex_vector", problem) <= 1


@pytest.mark.parametrize("cores", [3, pytest.param(16, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        ("skinny", Problem(19, 17, 30011, trans="NT", terms="c bias", activation="relu")),
        ("blocked", Problem(45, 70, 9001, "bfloat16", "bfloat16", "TN", batch_b=(2,))),
        ("blocked", Problem(45, 70, 9001, "int8", "int8", "NT", "bias")),
        ("openblas", Problem(40, 33, 9001, terms="alpha bias", special="nonfinite")),
        ("openblas", Problem(20, 33, 19001, "complex64", "complex64", "CT", "c beta")),
    ],
    ids=str,
)
def test_threads_share_a_long_contraction(monkeypatch, cores, kernel, problem):
    monkeypatch.setattr(machine, "core_count", lambda: cores)
    assert kernel_error(kernel, problem) <= 1


@pytest.mark.parametrize(
    "problem",
    [
        RoutineProblem("her", (67,), "complex64", "L"),
        RoutineProblem("her", (67,), "complex64", "U", "alpha=0 c"),
        RoutineProblem("her2", (411,), "complex128", "U", "alpha"),
        RoutineProblem("her2", (67,), "complex64", "L", batches=((2, 1), (3,), (), (3,))),
        RoutineProblem("syr2", (70,), "complex64", "U"),
    ],
    ids=str,
)
def test_updates_of_a_complex_triangle(problem):
    assert kernel_error("lines", problem) <= 1


def test_half_of_a_deep_product():
    a = np.random.default_rng(0).standard_normal((100, 5003)).astype("float32")
    assert_allclose(jblas.syrk(a), np.float64(a) @ a.T, atol=0.02)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_advising_huge_pages_changes_no_bit(monkeypatch, dtype):
    x, y = jnp.array([[-0.0, 1.5, np.nan, np.inf], [2, -3, 4, 0]], dtype)

    def work(x, y):
        return jblas.axpy(2, x, y), jblas.swap(x, y), jblas.rot(x, y, 0.6, 0.8), jblas.syr(y)

    with jblas.use_backend("xla"):
        wanted = jax.jit(lambda x, y: work(x, y))(x, y)
    monkeypatch.setattr(huge_pages, "_LEAST_BYTES", 0)
    assert {choice.kernel for choice in jblas.explain(work, x, y).choices} == {"huge_pages"}
    for got, same in zip(*map(jax.tree.leaves, (jax.jit(work)(x, y), wanted)), strict=True):
        assert_array_equal(np.asarray(got).view(np.uint8), np.asarray(same).view(np.uint8))


@pytest.mark.parametrize("routine", [jblas.swap, lambda x, y: jblas.axpy(2, x, y)])
def test_a_large_result_takes_the_advised_buffer(routine):
    x = jax.ShapeDtypeStruct((1 << 24,), np.float32)
    compiled = jax.jit(routine).lower(x, x).compile()
    assert "jblas_advise" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 10


@pytest.mark.parametrize("k", [5, 16, 17, 31, 32, 53])
@pytest.mark.parametrize("trans", ["N", "T"])
def test_pairing_lends_no_infinity_to_a_neighbour(k, trans):
    x, w = np.ones((9, k), jnp.bfloat16), np.ones((k, 70), jnp.bfloat16)
    x[np.arange(9), np.arange(9) * 7 % k] = w[np.arange(35) % k, np.arange(35)] = np.inf
    x[-1] = 1
    with only("skinny"):
        got = jblas.gemm(x, w if trans == "N" else w.T, trans_b=trans)
    assert_array_equal(np.float32(got), (np.float32(x)[..., None] * np.float32(w)).sum(1))
