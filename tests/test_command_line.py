import ctypes
import functools
import json
import pathlib
import subprocess
import sys
import time

import jax.numpy as jnp
import pytest

from jblas.bench.rows import benchmark_rows
from jblas.bench.timing import Contender, Workload, measure
from jblas.check.command import Job, run_jobs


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
    assert "checking: 4 of 4" in done.stderr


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
        (["bench", "--filter", "nothing"], "no row matches"),
        (["bench", "--json", "missing/out.json"], "existing folder"),
    ],
)
def test_bad_arguments(arguments, message):
    done = jblas_command(*arguments)
    assert done.returncode != 0
    assert message in done.stderr


def test_check_survives_kernels_that_crash_hang_raise_or_err(capsys):
    jobs = [
        Job("crashing", "case", functools.partial(ctypes.string_at, 0)),
        Job("hanging", "case", functools.partial(time.sleep, 1000)),
        Job("raising", "case", functools.partial(float, "x")),
        Job("erring", "case", functools.partial(float, "nan")),
        Job("good", "case", functools.partial(float, "0.25")),
    ]
    assert not run_jobs(jobs, seconds=8, workers=2)
    report = capsys.readouterr().out
    assert "FAILED crashing, case: crashed: Segmentation fault" in report
    assert "FAILED hanging, case: hung" in report
    assert "FAILED raising, case: ValueError" in report
    assert "FAILED erring, case: wrong" in report
    assert "0.250" in report
    assert "4 checks failed" in report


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
