"""`Handle.matmul` on NumPy and JAX arrays."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jblas

LAYOUTS = {
    "rows": lambda x: x.copy(),
    "columns": np.asfortranarray,
    "padded": lambda x: np.pad(x, 2)[2:-2, 2:-2],
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
}


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 4, 5), (1, 4, 1), (3, 1, 2), (2, 3, 0), (0, 2, 2)])
def test_any_layout(h, m, n, k):
    a, b = integers(m, k), integers(k, n)
    for first, second, third, transa, transb in itertools.product(
        *[LAYOUTS.values()] * 3, (0, 1), (0, 1)
    ):
        out = third(np.full((m, n), np.nan, np.float32))
        h.matmul(first(a.T if transa else a), second(b.T if transb else b), out, transa, transb)
        assert_array_equal(out, a @ b)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        ("float64", "float64"),
        ("complex64", "complex64"),
        ("bfloat16", "float32"),
        ("int8", "int32"),
    ],
)
def test_dtypes(h, dtype, out_dtype):
    a, b, whole = (
        integers(3, 5, dtype=dtype),
        integers(5, 4, dtype=dtype),
        np.zeros((3, 6), out_dtype),
    )
    h.matmul(jblas.Buffer(a).array().reshape(3, 5), b, whole[:, 1:5])
    assert_array_equal(whole, np.pad(a.astype(out_dtype) @ b.astype(out_dtype), ((0, 0), (1, 1))))


def test_out_may_be_an_input(h):
    a = integers(20, 20)
    expected = a @ a.T
    h.matmul(a, a, a, transb=True)
    assert_array_equal(a, expected)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("a", integers(6)),
        ("a", [[1.0]]),
        ("b", integers(4, 2)),
        ("b", integers(3, 2, dtype=float)),
        ("out", integers(2, 3)),
        ("out", integers(2, 2, dtype=np.float16)),
        ("out", jnp.zeros((2, 2))),
        ("out", np.broadcast_to(np.float32(0), (2, 2))),
        ("transa", "N"),
    ],
)
def test_bad_arguments(h, argument, value):
    arguments = {"a": integers(2, 3), "b": integers(3, 2), "out": integers(2, 2), argument: value}
    with pytest.raises(jblas.BlasError, match=f"matmul: {argument} "):
        h.matmul(**arguments)
