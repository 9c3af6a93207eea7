"""A few seeds of the differential test, and proof that it notices a fault."""

import itertools

import jax
import pytest
from sturdy.differential import BACKENDS, FAMILIES, judge

from jblas.primitives import epilogue

# So many seeds pair each family with each backend.
SEEDS = len(FAMILIES) * len(BACKENDS)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(x, marks=[pytest.mark.thorough] * (x >= len(FAMILIES))) for x in range(SEEDS)],
)
def test_against_float64(seed):
    # A backend may decline a program. The next with the same family and backend then stands in.
    outcomes = (judge(x) for x in itertools.count(seed, SEEDS))
    _, cases, failures = next(x for x in itertools.islice(outcomes, 9) if x[1])
    assert cases and not failures


@pytest.mark.thorough
def test_a_zero_factor_that_reads_its_operand_is_noticed(monkeypatch):
    monkeypatch.setattr(epilogue, "_scaled", lambda factor, x: x if factor is None else factor * x)
    jax.clear_caches()
    try:
        seeds = range(1, 8 * len(FAMILIES), len(FAMILIES))
        assert any(judge(seed, backend="xla")[2] for seed in seeds)
    finally:
        jax.clear_caches()
