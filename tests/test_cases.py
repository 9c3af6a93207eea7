"""Every backend against float64, on the shared table and on seeded random problems."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jblas
from jblas.check.cases import CASES
from jblas.check.command import kernel_error
from jblas.check.problem import Problem
from jblas.lowering.cpu import GEMM_KERNELS
from jblas.primitives.mx.formats import FORMATS


def error_on(backend, problem):
    with jax.enable_x64(problem.needs_x64), jblas.use_backend(backend):
        return problem.error(problem.compute(problem.inputs()))


@pytest.mark.parametrize("problem", CASES, ids=str)
@pytest.mark.parametrize(
    "backend", ["auto", "xla", pytest.param("interpret", marks=pytest.mark.thorough)]
)
def test_backend(backend, problem):
    assert error_on(backend, problem) <= 1


@pytest.mark.thorough
@pytest.mark.parametrize("problem", CASES, ids=str)
def test_every_cpu_kernel_that_takes_it(problem):
    errors = [kernel_error(kernel.name, problem) for kernel in GEMM_KERNELS]
    assert max(error for error in errors if error is not None) <= 1


KINDS = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
KINDS += [name + axis for name in FORMATS for axis in ("", "/free")]
SIZES = st.one_of(st.integers(1, 34), st.sampled_from([63, 64, 65, 97, 129, 257, 530]))
BATCHES = [((), ()), ((), ()), ((2,), ()), ((), (3,)), ((2, 1), (1, 2))]


@st.composite
def problems(draw):
    batch_a, batch_b = draw(st.sampled_from(BATCHES))
    return Problem(
        *(draw(SIZES) for _ in range(3)),
        a=draw(st.sampled_from(KINDS)),
        b=draw(st.sampled_from(KINDS)),
        trans=draw(st.sampled_from(["NN", "NT", "TN", "TT"])),
        terms=draw(st.sampled_from(["", "bias", "alpha* c beta bias*", "c beta=0", "alpha=0 c"])),
        activation=draw(st.sampled_from([None, "relu", "gelu", "silu", "sigmoid"])),
        out=draw(st.sampled_from([None, "float32", "bfloat16"])),
        batch_a=batch_a,
        batch_b=batch_b,
        special=draw(st.sampled_from(["", "zeros", "nonfinite"])),
    )


@pytest.mark.parametrize(("backend", "count"), [("native", 60), ("xla", 25), ("interpret", 12)])
@pytest.mark.thorough
def test_random_problems(backend, count):
    @hypothesis.settings(max_examples=count, derandomize=True, deadline=None, database=None)
    @hypothesis.given(problems())
    def check(problem):
        assert error_on(backend, problem) <= 1

    check()


def test_the_oracle_rejects_one_slightly_wrong_entry():
    problem = Problem(40, 50, 60)
    result = np.array(problem.compute(problem.inputs()))
    result[39, 49] += 1e-4
    assert problem.error(result) > 1
    result[39, 49] = np.nan
    assert problem.error(result) > 1
