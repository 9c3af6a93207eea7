"""Type promotion, and the errors that bad arguments raise at trace time."""

import functools

import jax
import numpy as np
import pytest
from small_problems import small

import jblas
from jblas.check.oracles import REAL_FACTORS, REAL_ONLY, ROUTINES


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def trace(routine, *arguments, **options):
    return jax.eval_shape(functools.partial(getattr(jblas, routine), *arguments, **options))


def naming(*words):
    return "(?s)" + "".join(rf"(?=.*\b{word}\b)" for word in words)


@pytest.mark.parametrize(
    ("routine", "shapes", "options", "argument"),
    [
        ("dot", [(3,), (4,)], {}, "y"),
        ("dot", [(2, 3), (4, 3)], {}, "y"),
        ("dot", [(1,), (4,)], {}, "y"),
        ("nrm2", [()], {}, "x"),
        ("iamax", [(0,)], {}, "x"),
        ("iamin", [(2, 0)], {}, "x"),
        ("axpy", [(), (3,), (4,)], {}, "y"),
        ("rotm", [(3,), (3,), (4,)], {}, "param"),
        ("gemv", [(3,), (3,)], {}, "a"),
        ("gemv", [(3, 4), (3,)], {}, "x"),
        ("gemv", [(3, 4), (3,), (3,)], {"trans": "T"}, "y"),
        ("gbmv", [(3, 4), (4,)], {"m": 4, "kl": 2, "ku": 1}, "ab"),
        ("gbmv", [(3, 4), (4,)], {"m": 4, "kl": -1, "ku": 3}, "kl"),
        ("gbmv", [(3, 4), (4,)], {"m": -1, "kl": 1, "ku": 1}, "m"),
        ("symv", [(3, 4), (4,)], {}, "a"),
        ("sbmv", [(2, 4), (3,)], {}, "x"),
        ("tbsv", [(0, 4), (4,)], {}, "ab?"),
        ("spmv", [(5,), (3,)], {}, "ap?"),
        ("tpsv", [(6,), (4,)], {}, "(ap?|x)"),
        ("ger", [(3,), (4,), (4, 3)], {}, "a"),
        ("spr", [(3,), (5,)], {}, "ap"),
        ("spr", [(3,)], {"uplo": None}, "uplo"),
        ("symm", [(3, 3), (3, 4)], {"side": "R"}, "b"),
        ("syrk", [(3, 4), (4, 4)], {}, "c"),
        ("syr2k", [(3, 4), (3, 5)], {}, "b"),
        ("syrkx", [(3, 4), (3, 4)], {"uplo": None}, "uplo"),
        ("trsm", [(3, 4), (4, 4)], {}, "a"),
        ("trmm", [(3, 3), (3, 4)], {"precision": "exact"}, "precision"),
        ("geam", [(3, 4), (3, 4)], {"trans_b": "T"}, "b"),
        ("dgmm", [(3, 4), (4,)], {}, "x"),
        ("tpttr", [(5,)], {}, "ap"),
        ("trttp", [(3, 4)], {}, "a"),
    ],
)
def test_bad_shapes_and_options(routine, shapes, options, argument):
    with pytest.raises((ValueError, TypeError), match=naming(routine, argument)):
        trace(routine, *(ones(*shape) for shape in shapes), **options)


@pytest.mark.parametrize("routine", [name for name in ROUTINES if ROUTINES[name].flags])
def test_bad_letters(routine):
    problem = small(routine, "float32", terms="")
    operands = problem.inputs().values()
    sizes = {"m": 3, "kl": 1, "ku": 2} if routine == "gbmv" else {}
    for flag in ROUTINES[routine].flags:
        for value in ("X", "", 1):
            with pytest.raises(ValueError, match=naming(routine, flag, "[NL]")):
                trace(routine, *operands, **sizes, **{flag: value})


@pytest.mark.parametrize("routine", ["syrk", "syr2k", "syrkx", "herk", "her2k", "herkx"])
def test_complex_updates_refuse_the_other_transpose(routine):
    operands = small(routine, "complex64", terms="").inputs().values()
    with pytest.raises(ValueError, match=naming(routine, "trans")):
        trace(routine, *operands, trans="T" if routine[0] == "h" else "C")


@pytest.mark.parametrize(
    ("routine", "factor"), [(name, f) for f, names in REAL_FACTORS.items() for name in names]
)
def test_hermitian_updates_need_real_factors(routine, factor):
    problem = small(routine, "complex64")
    with pytest.raises(TypeError, match=naming(routine, factor, "real")):
        jax.eval_shape(problem.compute, problem.inputs() | {factor: np.complex64(1j)})


@pytest.mark.parametrize("routine", REAL_ONLY)
def test_modified_rotations_are_real(routine):
    problem = small(routine, "complex64")
    with pytest.raises(TypeError, match=naming(routine, "real")):
        jax.eval_shape(problem.compute, problem.inputs())


@pytest.mark.parametrize("routine", ROUTINES)
def test_integer_operands_are_refused(routine):
    problem = small(routine, "float32", terms="")
    inputs = {name: np.ones(x.shape, np.int32) for name, x in problem.inputs().items()}
    with pytest.raises(TypeError, match=naming(routine)):
        jax.eval_shape(problem.compute, inputs)


def test_lists_are_refused():
    with pytest.raises(TypeError, match=naming("symv", "x", "list")):
        jblas.symv(ones(2, 2), [1.0, 2.0])


@pytest.mark.parametrize(
    "routine", ["axpy", "gemv", "spmv", "ger", "symm", "syr2k", "trsm", "geam"]
)
@pytest.mark.parametrize(
    ("first", "others", "alpha", "wanted"),
    [
        ("bfloat16", "bfloat16", "float64", "bfloat16"),
        ("bfloat16", "float16", "float32", "float32"),
        ("int32", "float32", "int32", "float32"),
        ("float64", "complex64", "float32", "complex128"),
        ("float32", "float32", "complex128", "complex64"),
        ("float64", "float32", "complex64", "complex128"),
    ],
)
def test_promotion(x64, routine, first, others, alpha, wanted):
    problem = small(routine, terms="alpha c")
    shapes = {name: x.shape for name, x in problem.inputs().items()}
    dtypes = dict.fromkeys(shapes, others) | {next(iter(shapes)): first, "alpha": alpha}
    inputs = {name: np.ones(shape, dtypes[name]) for name, shape in shapes.items()}
    assert jax.eval_shape(problem.compute, inputs).dtype == wanted


@pytest.mark.parametrize("routine", ["dotc", "gemv", "hemv", "tbsv", "her2", "hemm", "trsm"])
def test_a_real_operand_with_complex_ones(routine):
    problem = small(routine, "complex64")
    inputs = problem.inputs()
    first = next(iter(inputs))
    inputs[first] = inputs[first].real.copy()
    assert problem.error(jax.jit(problem.compute)(inputs), inputs) <= 1


@pytest.mark.parametrize("routine", ["symm", "syrk", "her2k", "syrkx", "trmm", "trsm"])
def test_level_3_takes_a_precision(routine):
    problem = small(routine, "float32", terms="")
    inputs = problem.inputs()
    options = {"uplo": "L", "precision": "highest"}
    assert problem.error(getattr(jblas, routine)(*inputs.values(), **options), inputs) <= 1
