"""Values worked out by hand, faults reported in other libraries, and non-finite input."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from small_problems import small

import jblas
from jblas.check.oracles import ROUTINES
from jblas.check.routine_cases import flag_choices

NAN, INF = np.nan, np.inf


@pytest.fixture(params=["native", "xla"])
def backend(request):
    with jblas.use_backend(request.param):
        yield


def array(values):
    return np.asarray(values, "complex64" if np.iscomplexobj(values) else "float32")


def flat(results):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(results)])


@pytest.mark.parametrize(
    ("routine", "arguments", "options", "wanted"),
    [
        ("scal", (0, [NAN, INF, 1]), {}, [NAN, NAN, 0]),
        ("axpy", (0, [NAN, INF], [1, 2]), {}, [1, 2]),
        ("iamax", ([5, 3 + 3j],), {}, 1),
        ("iamin", ([3 + 3j, 5],), {}, 1),
        ("iamax", ([1, -4, 4],), {}, 1),
        ("iamin", ([4, -1, 1],), {}, 1),
        ("iamax", ([1, NAN, 3],), {}, 1),
        ("iamax", ([5, NAN, INF, 8, 9],), {}, 1),
        ("iamin", ([5, 0, NAN, NAN],), {}, 2),
        ("asum", ([5, 3 - 3j],), {}, 11),
        ("nrm2", ([3e20, 4e20],), {}, 5e20),
        ("nrm2", ([3e-30, 4e-30],), {}, 5e-30),
        ("nrm2", ([1e-20],), {}, 1e-20),
        ("nrm2", ([2.4e38, 1.8e38],), {}, 3e38),
        ("nrm2", ([0, 0],), {}, 0),
        ("nrm2", ([1, -INF],), {}, INF),
        ("nrm2", ([INF, NAN],), {}, NAN),
        ("rotg", (3, 4), {}, [5, 5 / 3, 0.6, 0.8]),
        ("rotg", (3, -4), {}, [-5, -5 / 3, -0.6, 0.8]),
        ("rotg", (-4, 3), {}, [-5, -0.6, 0.8, -0.6]),
        ("rotg", (1, -1), {}, [-(2**0.5), -(2**0.5), -(0.5**0.5), 0.5**0.5]),
        ("rotg", (0, 0), {}, [0, 0, 1, 0]),
        ("rotg", (0, -2), {}, [-2, 1, 0, 1]),
        ("rotg", (-2, 0), {}, [-2, 0, 1, 0]),
        ("rotg", (3j, 4 + 0j), {}, [5j, 4, 0.6, 0.8j]),
        ("rotg", (0j, 2j), {}, [2, 2j, 0, -1j]),
        ("rotg", (2j, 0j), {}, [2j, 0, 1, 0]),
        ("rotmg", (-1, 2, 3, 4), {}, [0, 0, 0, -1, 0, 0, 0, 0]),
        ("rotmg", (1, -2, 3, 4), {}, [0, 0, 0, -1, 0, 0, 0, 0]),
        ("rotmg", (1, 2, 3, 0), {}, [1, 2, 3, -2, 0, 0, 0, 0]),
        ("rotmg", (1, 1, 2, 1), {}, [0.8, 0.8, 2.5, 0, 0, -0.5, 0.5, 0]),
        ("rotmg", (1, 1, 1, 2), {}, [0.8, 0.8, 2.5, 1, 0.5, 0, 0, 0.5]),
        ("gemv", (np.zeros((2, 0)), [], [7, 7]), {"beta": 0}, [7, 7]),
        ("gemv", ([[1]], [1], [NAN]), {"beta": 0}, [1]),
        ("ger", ([NAN], [INF], [[2]]), {"alpha": 0}, [2]),
        ("tbsv", ([[2, 2, 2], [1, 1, NAN]], [2, 3, 3]), {"uplo": "L"}, [1, 1, 1]),
        ("symv", ([[1, NAN], [2, 3]], [1, 1]), {}, [3, 5]),
        ("trmv", ([[1, NAN], [2, 3]], [1, 1]), {}, [1, 5]),
        (
            "trsv",
            ([[NAN, 2], [NAN, NAN]], [1, 3]),
            {"uplo": "u", "trans": "t", "diag": "u"},
            [1, 1],
        ),
        ("spr", ([1, 2, 3],), {}, [1, 2, 3, 4, 6, 9]),
        ("syr", ([1, 2],), {}, [1, 2, 2, 4]),
        ("syrk", ([[1, 2], [3, 4]],), {}, [5, 11, 11, 25]),
        ("syrk", ([[1, 2], [3, 4]],), {"uplo": "L"}, [5, 0, 11, 25]),
        ("syrk", ([[1, 2], [3, 4]],), {"trans": "C"}, [10, 14, 14, 20]),
        ("herk", ([[1, 2], [3, 4]],), {"trans": "T"}, [10, 14, 14, 20]),
        ("syrk", ([[1j]],), {}, [-1]),
        ("herk", ([[1j]], [[1 + 2j]]), {}, [2]),
        ("herk", ([[1j]], [[1 + 2j]]), {"alpha": 0}, [1 + 2j]),
        ("symm", ([[1, NAN], [2, 3]], [[1], [1]]), {}, [3, 5]),
        ("trsm", ([[0]], [[NAN]]), {"alpha": 0}, [0]),
        ("dgmm", ([[1, 2], [3, 4]], [1, 10]), {}, [1, 2, 30, 40]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_worked_values(backend, routine, arguments, options, wanted):
    result = getattr(jblas, routine)(*map(array, arguments), **options)
    assert_allclose(flat(result), np.ravel(wanted), rtol=1e-6)


def test_rotmg_rescales_twice_and_rotm_then_zeroes_y(x64):
    *_, x1, param = jblas.rotmg(1.6e9, 8e8, 8.0, 7.0)
    assert_allclose(param, [-1, 4096, -3584, 1792, 4096], rtol=1e-14)
    assert_allclose(flat(jblas.rotm(np.array([8.0]), np.array([7.0]), param)), [x1, 0], atol=1e-9)


def test_rotmg_ends_on_non_finite_weights():
    d1, d2, *_ = jblas.rotmg(array([INF, NAN, 1]), array([1, 1, INF]), array(2), array(1))
    assert not np.isfinite(np.add(d1, d2)).any()


def test_gradient_of_a_lower_gram_matrix(backend):
    gradient = jax.jit(jax.grad(lambda a: jblas.syrk(a, uplo="L").sum()))(array([[1, 2], [3, 4]]))
    assert_array_equal(gradient, [[5, 8], [7, 10]])


def test_the_tangent_of_a_solve_ignores_the_other_triangle(backend):
    def solve(a):
        return jblas.trsv(a, array([1, 1]), uplo="U")

    x, dx = jax.jvp(solve, [array([[1, -1], [0, 2]])], [array([[0, 0], [1, 0]])])
    assert_array_equal([x, dx], [[1.5, 0.5], [0, 0]])


def test_the_gradient_of_nrm2_stays_in_range(backend):
    x = array([[3e20, 4e20], [3e-30, 4e-30]])
    assert_allclose(jax.jit(jax.vmap(jax.grad(jblas.nrm2)))(x), [[0.6, 0.8]] * 2, rtol=1e-6)


@pytest.mark.parametrize(("routine", "extreme"), [("iamax", INF), ("iamin", 0)])
def test_the_first_extreme_wins_across_chunks(backend, routine, extreme):
    firsts = [0, 15, 16, 4095, 4096, 8191, 70_000]
    x = np.ones((2, len(firsts), 70_002), np.float32)
    for row, first in enumerate(firsts):
        x[0, row, [first, first + 1, -1]] = extreme
        x[1, row, ::1000] = extreme
        x[1, row, [first, first + 1, -1]] = NAN
    assert_array_equal(getattr(jblas, routine)(x), [firsts, firsts])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_sums_round_once(backend, dtype):
    x = np.ones(8192, dtype)
    sums = jax.jit(lambda x: (jblas.dot(x, x), jblas.asum(x), jblas.gemv(x[None], x)))(x)
    assert_array_equal(flat(sums).astype(float), 8192)
    assert float(jblas.nrm2(np.full(16, 512, dtype))) == 2048


PRODUCTS = (
    "dot gemv gbmv symv sbmv spmv hemv trmv tbmv tpmv ger syr2 spr2 symm syr2k syrkx trmm dgmm"
)


@pytest.mark.parametrize("routine", [*PRODUCTS.split(), "trsv", "tbsv", "tpsv", "trsm"])
def test_non_finite_entries_reach_the_result_through_zeros(backend, routine):
    """Netlib skips a column where x is 0, and so hides them."""
    choices = flag_choices(routine)
    problem = small(routine, "float32", choices[len(choices) // 2 - 1], "", m=18, n=18)
    inputs = problem.inputs(poisoned=False)
    first, second = list(inputs)[:2]
    inputs[second][...] = 0
    read = np.flatnonzero(~problem.unread()[first][0])
    compute = jax.jit(problem.compute)
    # An infinite diagonal divides to 0.
    for value in (NAN,) if routine[2] == "s" else (NAN, INF):
        for position in read[[0, 1, len(read) // 2, -2, -1]]:
            spoiled = inputs | {first: inputs[first].copy()}
            spoiled[first].flat[position] = value
            assert np.isnan(compute(spoiled)).any(), (value, position)


@pytest.mark.parametrize("routine", ["gbmv", "sbmv"])
def test_nan_in_x_stays_within_the_band(backend, routine):
    problem = small(routine, "float32", terms="", m=40, n=40, kl=2, ku=2, k=2)
    inputs = problem.inputs()
    inputs["x"][20] = NAN
    assert_array_equal(np.flatnonzero(np.isnan(jax.jit(problem.compute)(inputs))), range(18, 23))


@pytest.mark.parametrize("routine", ["trmm", "trsm"])
@pytest.mark.parametrize("side", "LR")
def test_nan_in_the_dense_operand_stays_in_its_line(backend, routine, side):
    problem = small(routine, "float32", side + "LNN", m=20, n=20)
    inputs = problem.inputs()
    inputs["b"][9, 9] = NAN
    spoiled = np.isnan(jax.jit(problem.compute)(inputs))
    assert spoiled[9, 9]
    assert not np.delete(spoiled, 9, axis=1 if side == "L" else 0).any()


@pytest.mark.parametrize("routine", [name for name in ROUTINES if "beta" in ROUTINES[name].factors])
def test_constant_zero_factors_hide_nan(routine):
    cases = [
        small(routine, "float32", terms=f"{terms} c constant")
        for terms in ("alpha=0 beta=2", "alpha=2 beta=0", "alpha=0 beta=0")
    ]
    inputs = [problem.inputs() for problem in cases]
    results = jax.jit(lambda inputs: [p.compute(x) for p, x in zip(cases, inputs, strict=True)])(
        inputs
    )
    for problem, result, given in zip(cases, results, inputs, strict=True):
        assert problem.error(result, given) <= 1, problem


def test_rotmg_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        *_, param = jblas.rotmg(1.0, 1.0, 2.0, 1.0)
    assert param.tolist() == [0, 0, -0.5, 0.5, 0]
