"""Batches of small matrices, at each kind of edge of the register tile."""

import itertools

import pytest

from jblas.check.kernels import kernel_error
from jblas.check.problem import Problem

SIZES = [(1, 3, 1), (9, 4, 5), (5, 17, 16), (23, 65, 33), (7, 1, 128), (16, 128, 9), (2, 48, 2)]
DTYPES = ["float32", "bfloat16", "float64", "int8", "float16"]
PROBLEMS = [
    Problem(*sizes, dtype, dtype, trans, terms, batch_a=(3,), batch_b=(3,), special="nonfinite")
    for _, sizes, dtype, trans, terms in zip(
        range(14),
        *map(itertools.cycle, (SIZES, DTYPES, ("NN", "NT", "TN", "TT"), ("", "", "c beta bias*"))),
        strict=False,
    )
]


@pytest.mark.parametrize(
    "each_machine",
    [
        "host",
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("no AVX-512", "portable")),
    ],
    indirect=True,
)
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_edges(each_machine, problem):
    assert kernel_error("small", problem) <= 1
