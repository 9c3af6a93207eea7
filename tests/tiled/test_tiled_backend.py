"""The map, reduce, matvec and solve kernels through the public backends, and their manual."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiled_problems import SPECIAL_VALUES, TILED_CASES

import jblas
from jblas.check.kernels import visit_calls
from jblas.check.oracles import REAL_ONLY, ROUTINES
from jblas.check.routine_cases import flag_choices
from jblas.check.routine_problem import RoutineProblem
from jblas.lowering.choice import candidates
from jblas.lowering.gpu.support import OLDEST_JAX
from jblas.lowering.kernel import Target

DTYPES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
}


def error_when_interpreted(problem):
    with jax.enable_x64(problem.needs_x64), jblas.use_backend("interpret"):
        inputs = problem.inputs()
        result = jax.jit(lambda inputs: problem.compute(inputs))(inputs)
        return problem.error(result, *[inputs] * isinstance(problem, RoutineProblem))


@pytest.mark.parametrize("problem", TILED_CASES[::2], ids=str)
@pytest.mark.thorough
def test_case(problem):
    assert error_when_interpreted(problem) <= 1


@pytest.mark.parametrize("name", SPECIAL_VALUES)
def test_special_values(name):
    function, operands, expected = SPECIAL_VALUES[name]
    with jblas.use_backend("interpret"):
        np.testing.assert_allclose(function(*operands), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "problem",
    [
        RoutineProblem("trsv", (2100,), flags="UNN"),
        RoutineProblem("trsm", (2100, 5), flags="LLNU"),
        RoutineProblem("tbsv", (400, 150), flags="LTN"),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_solves_of_several_stages_or_a_wide_band(problem):
    assert error_when_interpreted(problem) <= 1


@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("complex64", marks=pytest.mark.thorough)]
)
def test_transformations(dtype):
    def loss(a, x):
        y = jblas.trsv(a, jblas.hemv(a, x), uplo="U", trans="C")
        return jblas.nrm2(jblas.axpy(0.5, y, jblas.ger(x, y, a)[0]))

    rng = np.random.default_rng(0)
    a, x = (rng.normal(size=(3, *shape, 2)) @ [1, 1j] for shape in ((9, 9), (9,)))
    a, x = (v if dtype == "complex64" else v.real for v in (a + 9 * np.eye(9), x))
    results = []
    for backend in ("interpret", "xla"):
        with jblas.use_backend(backend):
            gradient = jax.vmap(jax.grad(jax.checkpoint(loss), (0, 1)))
            results.append(jax.jit(gradient)(a.astype(dtype), x.astype(dtype)))
    for own, expected in zip(*results, strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [("auto", "xla"), ("native", "xla"), ("pallas", "xla"), ("interpret", "tpu_map_interpreted")],
)
def test_elementwise_work_runs_under_every_backend(backend, kernel):
    x = jnp.arange(5.0)
    with jblas.use_backend(backend):
        np.testing.assert_array_equal(jblas.axpy(2.0, x, x), 3 * x)
        assert [c.kernel for c in jblas.explain(jblas.axpy, 2.0, x, x).choices] == [kernel]


def test_copy_and_swap_keep_every_bit():
    bits = np.arange(2**16, dtype=np.uint16)
    x = bits.view(np.float16)
    with jblas.use_backend("interpret"):
        for result in (jblas.copy(x), *jblas.swap(x, x)):
            np.testing.assert_array_equal(np.asarray(result).view(np.uint16), bits)


def reasons(platform, function, *operands):
    """Why each kernel declines the first call that the function makes. None is acceptance."""
    calls = []

    def visit(call):
        kernels = candidates(call.family, platform, "pallas")
        calls.append([kernel.declines(call, Target(platform)) for kernel in kernels])

    visit_calls(visit, function, *operands)
    return calls[0] if calls else []


def has_kernel(routine, dtype, platform):
    if routine == "quantize":
        function, inputs = lambda x: jblas.mx.quantize(x, "mxfp4"), np.ones(32, dtype)
    elif routine == "gemm":
        function, inputs = lambda x: jblas.gemm(x, x), np.ones((2, 2), dtype)
    elif routine == "epilogue":
        function, inputs = jblas.epilogue, np.ones((2, 2), dtype)
    else:
        sizes = tuple(-1 if name == "flag" else 3 for name in ROUTINES[routine].sizes)
        problem = RoutineProblem(routine, sizes, dtype, flag_choices(routine)[0], terms="")
        function, inputs = problem.compute, problem.inputs()
    return None in reasons(platform, function, inputs)


def documented():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "kernels.md").read_text()
    rows = re.findall(r"^\|(.*)\|$", page.split("## ")[1], re.MULTILINE)[2:]
    cells = [row.split("|") for row in rows]
    return {name.strip(): (gpu, tpu) for names, _, gpu, tpu in cells for name in names.split(",")}


@pytest.mark.parametrize("routine", documented())
@pytest.mark.thorough
def test_the_table_of_types_is_true(routine, x64):
    is_real = routine in (*REAL_ONLY, "quantize")
    names = [name for name in DTYPES if not (is_real and name.startswith("c"))]
    for platform, cell in zip(("cuda", "tpu"), documented()[routine], strict=True):
        if platform == "tpu" or jax.__version_info__ >= OLDEST_JAX:
            taken = {name for name in names if has_kernel(routine, DTYPES[name], platform)}
            assert taken == set(cell.split()), platform


def test_the_table_has_every_routine():
    assert ROUTINES.keys() <= documented().keys()


@pytest.mark.parametrize(
    ("operand", "reason"),
    [
        (jax.ShapeDtypeStruct((9,), "float16"), "not float16"),
        (jax.ShapeDtypeStruct((2, 2**30), "float32"), "at most 2146435072 entries"),
    ],
)
def test_a_declined_call_is_told_why(operand, reason):
    assert all(reason in text for text in reasons("tpu", jblas.nrm2, operand))
