"""Every backend against float64, on the shared table and on seeded random problems."""

import dataclasses
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from small_problems import small

import jblas
from jblas.check.oracles import REAL_ONLY, ROUTINES
from jblas.check.routine_cases import ROUTINE_CASES, flag_choices
from jblas.check.routine_problem import RoutineProblem


def errors_by_backend(problem, backends=("native", "xla", "auto")):
    """Backends that lower to the same program share one run of it."""
    inputs, by_program, errors = problem.inputs(), {}, {}
    for backend in backends:
        with jax.enable_x64(problem.needs_x64), jblas.use_backend(backend):
            lowered = jax.jit(problem.compute).lower(inputs)
            if (text := lowered.as_text()) not in by_program:
                by_program[text] = problem.error(lowered.compile()(inputs), inputs)
        errors[backend] = by_program[text]
    return errors


@pytest.mark.parametrize("problem", ROUTINE_CASES, ids=str)
def test_every_backend(problem):
    errors = errors_by_backend(problem)
    assert all(error <= 1 for error in errors.values()), errors


def test_the_table_has_every_routine_and_every_letter():
    for routine, signature in ROUTINES.items():
        flags = [problem.flags for problem in ROUTINE_CASES if problem.routine == routine]
        assert flags, routine
        for position, letters in enumerate(signature.flags.values()):
            assert {chosen[position] for chosen in flags} == set(letters), routine


DTYPES = ["float32", "float64", "bfloat16", "float16", "complex64", "complex128"]
LENGTHS = st.one_of(st.integers(0, 9), st.sampled_from([1, 13, 16, 17, 33, 65, 97]))
BANDS = st.one_of(st.integers(0, 4), st.sampled_from([23, 24, 30]))
BATCHES = [(), (), ((2,),), ((), (9,)), ((2, 1), (3,), (2, 3)), ((), (), (), (2,)), ((1,), (1,))]
TERMS = ["alpha c beta", "", "c", "alpha c beta=0", "alpha=0 c beta", "alpha=0 c", "alpha beta"]


@st.composite
def problems(draw, routine):
    def size(name):
        if name == "flag":
            return st.integers(-2, 1)
        if routine[1] == "b" and name[0] == "k":
            return BANDS
        return LENGTHS.filter(bool) if routine in ("iamax", "iamin") else LENGTHS

    return RoutineProblem(
        routine,
        tuple(draw(size(name)) for name in ROUTINES[routine].sizes),
        draw(st.sampled_from(DTYPES[:4] if routine in REAL_ONLY else DTYPES)),
        draw(st.sampled_from(flag_choices(routine))),
        draw(st.sampled_from(TERMS)),
        () if routine == "swap" else draw(st.sampled_from(BATCHES)),
    )


@pytest.mark.parametrize(("backend", "count"), [("native", 120), ("xla", 60)])
def test_random_problems(backend, count):
    @hypothesis.settings(max_examples=count, derandomize=True, deadline=None, database=None)
    @hypothesis.given(st.sampled_from(list(ROUTINES)).flatmap(problems))
    def check(problem):
        assert problem.error_on(backend) <= 1

    check()


@pytest.mark.parametrize("routine", [name for name in ROUTINES if "n" in ROUTINES[name].sizes])
def test_sizes_of_zero_and_one(routine):
    names = [name for name in ROUTINES[routine].sizes if name in ("m", "n", "k")]
    lengths = (1,) if routine in ("iamax", "iamin") else (0, 1)
    cases = [
        small(routine, "float32", **dict(zip(names, sizes, strict=True)))
        for sizes in itertools.product(lengths, repeat=len(names))
    ]
    cases.append(dataclasses.replace(small(routine, "float32"), batches=((0,), (0,))))
    inputs = [problem.inputs() for problem in cases]
    results = jax.jit(lambda inputs: list(map(RoutineProblem.compute, cases, inputs)))(inputs)
    for problem, result, given in zip(cases, results, inputs, strict=True):
        assert problem.error(result, given) <= 1, problem


@pytest.mark.parametrize("routine", ["symv", "trsm", "syrk", "tbsv", "dot"])
def test_the_oracle_rejects_one_slightly_wrong_entry(routine):
    problem = small(routine, "float32", terms="alpha")
    inputs = problem.inputs()
    result = np.array(problem.answers(inputs)[0].value, np.float32)
    assert problem.error(result, inputs) <= 1
    result.flat[-1] += 1e-4
    assert problem.error(result, inputs) > 1
    result.flat[-1] = np.nan
    assert problem.error(result, inputs) > 1
    with pytest.raises(TypeError, match="float64"):
        problem.error(result.astype(np.float64), inputs)
