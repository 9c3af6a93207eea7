"""Each routine under vmap and differentiation, and the primitives that it turns into."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from small_problems import (
    DIFFERENTIABLE,
    SMALL,
    primitives_of,
    random_like,
    small,
    with_gradients,
)

import jblas
from jblas.check.oracles import ROUTINES
from jblas.check.routine_cases import flag_choices
from jblas.check.routine_problem import RoutineProblem

pytestmark = pytest.mark.usefixtures("x64", "quick_compilation")


@pytest.fixture
def quick_compilation():
    """These tests compile thousands of tiny programs, and are about JAX's rules, not XLA's."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.parametrize("problem", SMALL, ids=str)
@pytest.mark.thorough
def test_vmap_in_each_operand(problem):
    inputs = problem.inputs()
    many = dataclasses.replace(problem, batches=((2,),) * len(inputs)).inputs()

    def map_each(inputs, many):
        def along(name):
            return jax.vmap(lambda x: problem.compute(inputs | {name: x}), -1)(many[name])

        return {name: along(name) for name in inputs}

    batch_last = {name: np.moveaxis(x, 0, -1) for name, x in many.items()}
    for name, results in jax.device_get(jax.jit(map_each)(inputs, batch_last)).items():
        for index, x in enumerate(many[name]):
            result = [stack[index] for stack in jax.tree.leaves(results)]
            assert problem.error(result, inputs | {name: np.asarray(x)}) <= 1, name


@pytest.mark.parametrize("problem", DIFFERENTIABLE, ids=str)
@pytest.mark.thorough
def test_derivatives_to_second_order(problem):
    @jax.jit
    def f(inputs):
        if problem.routine == "rotm":
            inputs = inputs | {"param": inputs["param"].at[0].set(problem.sizes[1])}
        if problem.routine in ("her", "hpr", "her2", "hpr2"):
            # The quick return keeps an imaginary diagonal, so the result would jump at alpha = 0.
            c, (_, diagonal) = inputs["c"], problem.unread()["c"]
            inputs = inputs | {"c": jnp.where(diagonal, c.real, c)}
        return problem.compute(inputs)

    inputs = problem.inputs(poisoned=False)
    check_grads(f, [inputs], 2)
    for name in ROUTINES[problem.routine].factors:
        check_grads(f, [inputs | {name: np.zeros_like(inputs[name])}], 2)


def assert_gradients_match_the_oracle(problem):
    """Compares each input's gradient with differences of the NumPy answer."""
    clean = problem.inputs(poisoned=False)
    result, gradients = jax.device_get(jax.jit(with_gradients(problem))(problem.inputs()))
    cotangents = jax.tree.leaves(random_like(result))

    def loss(inputs):
        pairs = zip(problem.answers(inputs), cotangents, strict=True)
        return sum(np.sum(answer.value * cotangent).real for answer, cotangent in pairs)

    for name, step in random_like(clean, 1).items():
        up, down = (loss(clean | {name: clean[name] + h * step}) for h in (1e-6, -1e-6))
        slope = np.sum(gradients[name] * step).real
        assert_allclose(slope, (up - down) / 2e-6, 1e-6, 1e-6, err_msg=name)
    for name, (real, imaginary) in problem.unread().items():
        assert_array_equal(gradients[name].real[..., real], 0, name)
        assert_array_equal(gradients[name].imag[..., imaginary], 0, name)


STRUCTURED = [
    name
    for name, signature in ROUTINES.items()
    if "uplo" in signature.flags or name in ("gemv", "gbmv", "geam", "dgmm")
]


def _flags_to_differentiate():
    """Every choice in full storage. Band and packed routines take a share of their twin's."""
    for turn, routine in enumerate(STRUCTURED):
        choices = flag_choices(routine)
        for flags in (
            choices[turn % 3 :: 3] if routine[:2] in ("tb", "tp") and len(choices) > 2 else choices
        ):
            yield small(routine, "complex128", flags)


@pytest.mark.parametrize("problem", list(_flags_to_differentiate()), ids=str)
def test_gradients_with_nan_in_unread_entries(problem):
    assert_gradients_match_the_oracle(problem)


@pytest.mark.parametrize(
    "routine", ["axpy", "dot", "rot", "gbmv", "symv", "tbsv", "spr2", "symm", "syrk", "trsm"]
)
def test_gradients_of_broadcast_batches(routine):
    problem = dataclasses.replace(small(routine), batches=((2, 1), (3,), (), (2, 3)))
    assert_gradients_match_the_oracle(problem)


@pytest.mark.parametrize("routine", ["gemv", "symv", "trmv", "trsv"])
def test_gradients_of_one_matrix_with_many_vectors(routine):
    assert_gradients_match_the_oracle(dataclasses.replace(small(routine), batches=((), (9,))))


@pytest.mark.parametrize("flag", [-2, 0, 1])
def test_rotm_has_no_gradient_in_implied_entries(flag):
    problem = small("rotm", flag=flag)
    _, gradients = jax.device_get(jax.jit(with_gradients(problem))(problem.inputs()))
    assert_array_equal(gradients["param"][problem.unread()["param"][0]], 0)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.parametrize(
    ("routine", "factor"),
    [
        (name, "alpha")
        for name in ("axpy", "gemv", "sbmv", "ger", "spr2", "symm", "syrk", "trmm", "trsm", "geam")
    ]
    + [(name, "beta") for name in ("gemv", "spmv", "symm", "syr2k", "geam")],
)
def test_operands_behind_a_zero_factor_have_gradient_zero(routine, factor):
    problem = small(routine, terms="alpha c beta".replace(factor, f"{factor}=0"))
    _, gradients = jax.device_get(jax.jit(with_gradients(problem))(problem.inputs()))
    for name, (unread, _) in problem.unread().items():
        assert_array_equal(gradients[name][unread], 0, name)
    assert all(np.isfinite(x).all() for name, x in gradients.items() if name != factor)


@pytest.mark.parametrize("routine", ["axpy", "gemv", "symm", "syrk", "trsm"])
def test_a_zero_factor_for_one_entry_of_a_batch(routine):
    sizes, flags = small(routine).sizes, small(routine).flags
    problem = RoutineProblem(routine, sizes, "float64", flags, batches=((2,),) * 5)
    inputs = problem.inputs()
    for name, x in inputs.items():
        x[0] = 0 if name in ("alpha", "beta") else np.nan
    assert problem.error(jax.jit(jax.vmap(problem.compute))(inputs), inputs) <= 1


@pytest.mark.parametrize("routine", ROUTINES)
def test_each_routine_is_one_primitive(routine):
    problem = small(routine)
    names = primitives_of(problem.compute, problem.inputs())
    assert [name for name in names if name.startswith("jblas_")] == [f"jblas_{routine}"]


@pytest.mark.parametrize(
    ("routine", "flags", "most_full_products", "structured"),
    [
        ("syrk", "NL", 1, {"symm"}),
        ("syrk", "T-", 1, set()),
        ("symm", "LL", 0, {"symm", "syr2k"}),
        ("symm", "RU", 0, {"symm", "syr2k"}),
        ("trmm", "LLNN", 0, {"trmm"}),
        ("trmm", "RUTU", 0, {"trmm"}),
        ("trsm", "LLNN", 0, {"trsm"}),
        ("trsm", "RUTU", 0, {"trsm"}),
    ],
)
def test_backward_passes_keep_the_structure(routine, flags, most_full_products, structured):
    problem = small(routine, flags=flags, terms="")
    inputs = problem.inputs()
    result, pull_back = jax.vjp(problem.compute, inputs)
    names = primitives_of(pull_back, result)
    assert sum(name in ("jblas_gemm", "dot_general") for name in names) <= most_full_products
    assert {f"jblas_{name}" for name in structured} <= set(names)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_norms_have_gradient_zero_at_zero(dtype):
    def gradients(x):
        norms = jblas.nrm2, lambda x: jblas.nrm2(x) ** 2, jblas.asum
        return [jax.grad(norm)(x) for norm in norms]

    assert_array_equal(jax.jit(gradients)(np.zeros(2, dtype)), 0)
