import json
import pathlib
import subprocess
import sys

import jax.numpy as jnp
import pytest

from jblas.bench.rows import benchmark_rows
from jblas.bench.timing import Contender, Workload, measure


def jblas_command(*arguments):
    command = [sys.executable, "-m", "jblas", *arguments]
    return subprocess.run(
        command, cwd=pathlib.Path(__file__).parents[1], capture_output=True, text=True
    )


def test_without_a_command():
    done = jblas_command()
    assert done.returncode == 0, done.stdout + done.stderr
    for text in ("jblas on cpu", "GELU", "MXFP4", "gradient", "error vs float64"):
        assert text in done.stdout


def test_check():
    done = jblas_command("check", "--filter", "3x261x77 float32")
    assert done.returncode == 0, done.stdout + done.stderr
    for text in ("jblas on cpu", "skinny", "openblas", "blocked", "xla", "All checks passed"):
        assert text in done.stdout
    assert "checking: 1 of 1" in done.stderr


def test_bench_saves_json(tmp_path):
    done = jblas_command("bench", "--filter", "97x131", "--json", str(tmp_path / "out.json"))
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["name"] in done.stdout
    assert row["peers"].keys() == {"JAX", "OpenBLAS"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--filter", "("], "not a regular expression"),
        (["tune", "--timeout", "nan"], "expected over 0"),
        (["bench", "--filter", "nothing"], "no row matches"),
        (["bench", "--json", "missing/out.json"], "existing folder"),
    ],
)
def test_bad_arguments(arguments, message):
    done = jblas_command(*arguments)
    assert done.returncode != 0
    assert message in done.stderr


def test_a_cpu_needs_no_tuning():
    done = jblas_command("tune")
    assert done.returncode == 0
    assert "nothing to tune" in done.stdout


def test_bench_does_not_time_a_wrong_result():
    arguments = [(jnp.ones(3),)]
    workload = Workload(
        Contender(jnp.sin, arguments), {"JAX": [Contender(jnp.cos, arguments)]}, 1e-5
    )
    with pytest.raises(ArithmeticError, match="the error is"):
        measure(workload)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_rows_have_distinct_names(platform):
    names = [row.name for row in benchmark_rows(platform)]
    assert len(set(names)) == len(names) > 10
