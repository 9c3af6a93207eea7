"""Every routine against float64, on each way that a call can run."""

import zlib

import jax
import numpy as np
import pytest
from handle_oracle import LAPACK, SCALAR, Problem

import jblas
from jblas.handle.planner import planner_of
from jblas.handle.table import ROUTINES

NAMES = [
    name
    for name, routine in ROUTINES.items()
    if routine.operation.name not in LAPACK + SCALAR and routine.batching != "grouped"
]
# Each operation and each form of batching once, in a complex type where there is one.
SAMPLE = {(ROUTINES[x].operation.name, ROUTINES[x].batching): x for x in NAMES[::-1] if x[0] != "s"}
COMPILED = [
    x if x in SAMPLE.values() else pytest.param(x, marks=pytest.mark.thorough) for x in NAMES
]


def problem_for(name, seed=0, **options):
    return Problem(
        ROUTINES[name], np.random.default_rng([zlib.crc32(name.encode()), seed]), **options
    )


def run(problem, memory):
    routine = problem.routine.returning()
    buffers = {name: jblas.Buffer(x) for name, x in memory.items()}
    result = getattr(jblas.Handle(), routine.name)(*problem.arguments(routine.parameters, buffers))
    return {name: buffer.array() for name, buffer in buffers.items()}, result


@pytest.mark.parametrize("name", NAMES)
def test_on_the_host(name):
    for seed in range(6):
        problem = problem_for(name, seed)
        problem.check(*run(problem, problem.memory))
        routine = problem.routine
        arguments = problem.arguments(routine.parameters, problem.offsets)
        if not planner_of(routine)("full", arguments).library:
            break


@pytest.mark.parametrize("name", COMPILED)
def test_in_device_memory(name, as_on_an_accelerator):
    problem = problem_for(name, 6)
    with jblas.use_backend("xla"):
        problem.check(*run(problem, problem.memory))


@pytest.mark.thorough
@pytest.mark.parametrize("name", SAMPLE.values())
def test_under_jit(name):
    problem = problem_for(name, 7, largest=40)
    buffers = {name: jblas.Buffer(x).array() for name, x in problem.memory.items()}
    with jax.enable_x64(True):
        problem.check(*jax.jit(lambda memory: run(problem, memory))(buffers))


@pytest.mark.parametrize("name", ["gemm_ex", "sgemm_ex", "cgemm_ex", "csyrk_ex", "cherk_ex"])
def test_every_combination_of_types(name):
    rows = {
        (str(x["*"]), str(x["B"]), str(x["C"]), str(x["factor"])): x for x in ROUTINES[name].rows
    }
    for seed, row in enumerate(rows.values()):
        problem = problem_for(name, seed, row=row)
        problem.check(*run(problem, problem.memory))


@pytest.mark.thorough
@pytest.mark.parametrize("name", [x for x in NAMES if x.endswith("_ex") and "m" not in x[:6]])
def test_every_combination_of_vector_types(name):
    for row in ROUTINES[name].rows:
        problem = problem_for(name, row=row)
        problem.check(*run(problem, problem.memory))
