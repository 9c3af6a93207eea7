"""The map, reduce, matvec and solve kernels on a TPU: interpreted strictly, and lowered."""

import dataclasses

import pytest
from jax.experimental.pallas import tpu as pltpu
from tiled_problems import LARGE, LAYOUTS, TILED_CASES, XLA_MATMUL, error_on, in_dtype
from tpu_interpreter import STRICT, RaceError, watching_for_races
from tpu_lowering import kernels_in, lower, mesh_of
from tpu_problems import CHIPS

import jblas
from jblas.check.kernels import only
from jblas.check.routine_problem import RoutineProblem
from jblas.lowering.choice import record_choices
from jblas.lowering.kernel import Target
from jblas.lowering.tiled.kernels import tiled_kernels
from jblas.lowering.tpu import sweep, sweep_blocks
from jblas.lowering.tpu.sweep_kernels import PLATFORMS, SWEEP_KERNELS

DTYPES = "float32", "bfloat16"


def strict_error(problem, platform):
    platforms = {"": dataclasses.replace(platform, interpret=STRICT)}
    kernels = tiled_kernels("tpu", "pallas", platforms, [XLA_MATMUL], lambda call, target: None)
    with watching_for_races():
        return error_on(kernels, Target("tpu"), problem)


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of 32 x 128 or so, of which a small problem has many."""
    monkeypatch.setattr(sweep_blocks, "_WIDTH", 128)
    return sweep.Tpu(1 << 14)


@pytest.mark.parametrize("problem", LAYOUTS, ids=str)
@pytest.mark.thorough
def test_many_tiles_with_ragged_edges(problem, small_tiles):
    assert strict_error(problem, small_tiles) <= 1


@pytest.mark.parametrize("suffix", PLATFORMS)
@pytest.mark.parametrize(
    "problem",
    [
        RoutineProblem("axpy", (128 * 2100,), "bfloat16"),
        RoutineProblem("iamax", (128 * 4200,)),
        RoutineProblem("gemv", (300, 2100), "bfloat16", "N"),
        RoutineProblem("symv", (1100,), flags="U"),
        RoutineProblem("syr", (1100,), flags="L"),
        RoutineProblem("tbmv", (4200, 2), flags="UNN"),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_shipped_tiles_with_ragged_edges(problem, suffix):
    assert strict_error(problem, PLATFORMS[suffix]) <= 1


def test_the_interpreter_finds_a_planted_race(monkeypatch, small_tiles):
    monkeypatch.setattr(sweep.pltpu, "ARBITRARY", pltpu.PARALLEL)
    with pytest.raises(RaceError):
        strict_error(RoutineProblem("trttp", (20,), flags="L"), small_tiles)


def lowered_kernels(problem, chip, kernel=None):
    with only(kernel, "pallas"), record_choices() as choices:
        lowered = lower(lambda x: problem.compute(x), problem.types(), mesh=mesh_of(chip, x=1))
    assert choices
    assert all(choice.kernel.startswith("tpu_") for choice in choices)
    return kernels_in(lowered)


def assert_within_vmem(kernels):
    assert kernels
    for kernel in kernels:
        # The rest is for the values that a step computes.
        assert kernel.buffer_bytes <= kernel.vmem_limit // 4 or "matmul" in kernel.mosaic


@pytest.mark.parametrize(("chip", "dtype"), list(zip(CHIPS, 2 * DTYPES, strict=True)))
@pytest.mark.thorough
def test_large_calls_lower_within_vmem(chip, dtype):
    for call in LARGE:
        assert_within_vmem(lowered_kernels(in_dtype(call, dtype), chip))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.thorough
def test_every_configuration_lowers(chip):
    lowered = set()
    for call in LARGE:
        for kernel in SWEEP_KERNELS[call.family]:
            if kernel.backend == "pallas" and kernel.name not in lowered:
                assert_within_vmem(lowered_kernels(call, chip, kernel.name))
                lowered.add(kernel.name)
    assert lowered == {k.name for ks in SWEEP_KERNELS.values() for k in ks if k.backend == "pallas"}


@pytest.mark.thorough
def test_small_and_ragged_cases_lower():
    for index, problem in enumerate(TILED_CASES[1::2]):
        if not problem.needs_x64 and " float16" not in str(problem):
            with jblas.use_backend("pallas"):
                mesh = mesh_of(list(CHIPS)[index % len(CHIPS)], x=1)
                lowered = lower(lambda x, p=problem: p.compute(x), problem.inputs(), mesh=mesh)
            assert_within_vmem(kernels_in(lowered))


def test_lowers_with_64_bit_types_enabled(x64):
    for call in LARGE:
        for kernel in lowered_kernels(call, "v5e"):
            assert "xi64" not in kernel.mosaic and "f64" not in kernel.mosaic
