"""Past 2^31 entries, or past OpenBLAS's 32-bit integers, a call is right or is refused."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sturdy.huge_problems import LONG, PROBLEMS, sparse, vector

import jblas
from jblas import mx
from jblas.check.kernels import only

ONES = np.ones(4, np.float32)


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    "name",
    [
        "grouped_gemm",
        *(pytest.param(x, marks=pytest.mark.thorough) for x in ("dot", "gemv", "trsv")),
    ],
)
def test_the_answer_is_right(name):
    PROBLEMS[name].check("auto")


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_the_handle_reaches_past_32_bits(backend):
    a = sparse((LONG,), "float32", {0: 1, 1: 2, LONG - 2: 3, LONG - 1: 4})
    c = np.zeros(4, np.float32)
    with jblas.Handle() as handle, jblas.use_backend(backend):
        handle.sgemm("N", "N", 2, 2, 2, 1, a, LONG - 2, ONES, 2, 0, c, 2)
        assert_array_equal(c, [4, 6, 4, 6])
        # This increment fits 32 bits, and twice it does not.
        assert handle.sasum(3, a, LONG // 2) == 5
        handle.saxpy(2, 10, ONES, 1, a, 1 - LONG)
        assert (a[0], a[-1]) == (11, 14)
        buffer = jblas.Buffer.zeros(LONG)
        handle.scopy(4, c, 1, buffer + (LONG - 4), 1)
        assert_array_equal(buffer[-5:], [0, *c])


@pytest.mark.thorough
def test_the_handle_takes_a_length_past_32_bits():
    x = vector()
    with jblas.Handle() as handle:
        assert handle.sdot(LONG, x, 1, x, 1) == 25


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (jblas.gemm, [like(2, LONG, dtype="complex64"), like(LONG, 2, dtype="complex64")]),
        (jblas.trsm, [like(2, 2, dtype="complex64"), like(2, LONG, dtype="complex64")]),
    ],
)
def test_openblas_declines_a_size_past_32_bits(function, operands):
    with only("openblas"):
        [choice] = jblas.explain(function, *operands).choices
    assert choice.kernel == "xla" and "32-bit" in choice.declined["openblas"]


def _mx_product(a):
    return a @ mx.quantize(a, "mxfp4").T


@pytest.mark.parametrize(
    ("function", "operands", "message"),
    [
        (jblas.iamax, [like(2**31)], "too long for an int32 index"),
        (jblas.trttp, [like(65536, 65536)], "order 65535 at most"),
        (
            jblas.grouped_gemm,
            [like(LONG, 1), like(2, 1, 1), like(2, dtype="int32")],
            "2147483647 rows at most",
        ),
        (jblas.sbmv, [like(2, LONG), like(LONG)], "band matrix's side .* 32-bit"),
        (jblas.tbsv, [like(2, LONG), like(LONG)], "band matrix's side .* 32-bit"),
        (
            functools.partial(jblas.gbmv, m=5, kl=0, ku=1, trans="T"),
            [like(2, LONG), like(5)],
            "band matrix's side .* 32-bit",
        ),
        (_mx_product, [like(1, LONG)], "MX contraction .* 32-bit"),
    ],
)
def test_a_refusal_comes_before_any_work(function, operands, message):
    with jblas.use_backend("xla"), pytest.raises(ValueError, match=message):
        jax.jit(function).lower(*operands)


def test_the_handle_refuses_an_index_past_32_bits():
    with jblas.Handle() as handle, pytest.raises(jblas.BlasError, match="too long for an int32"):
        handle.isamax(2**31, vector(), 1)
