"""`tune` with planted kernels, and what `auto` makes of good and bad tables."""

import dataclasses
import functools
import json
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import planted
import pytest

import jblas
from jblas.check.command import ALL_CASES
from jblas.check.kernels import visit_calls
from jblas.device import Device
from jblas.lowering import tuning
from jblas.lowering.choice import kernel_backend, kernels_by_family
from jblas.lowering.kernel import Target
from jblas.lowering.tuning import Entry, Table
from jblas.tune.command import tune
from jblas.tune.trials import TRIALS

KIND = "gemm float32 float32 N N full"
ROOT = pathlib.Path(__file__).parents[1]


def run_planted(command, kernels, file, pattern="", seconds=60):
    settings = {"PLANTED": kernels, "JBLAS_TUNING_FILE": str(file), "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, planted.__file__, command, pattern, str(seconds)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )


def current(*entries, rejected=()):
    return Table("cpu", tuning.stamp("cpu"), entries, rejected)


def square(size, *winners):
    return Entry(KIND, (1, size, size, size), winners)


@pytest.fixture
def file(monkeypatch, tmp_path):
    """The user's tuning file, on a CPU that poses as an accelerator."""
    planted.plant(["good", "best", "unchecked"], monkeypatch.setitem)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JBLAS_TUNING_FILE", raising=False)
    monkeypatch.setattr(tuning, "table_for", functools.cache(tuning.table_for.__wrapped__))
    (tmp_path / "jblas").mkdir()
    return tmp_path / "jblas" / "tuning.json"


def chosen(m, n=None, k=None, dtype="float32", **options):
    a, b = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((m, k or m), (k or m, n or m)))
    (choice,) = jblas.explain(jblas.gemm, a, b, **options).choices
    return choice.kernel


@pytest.mark.thorough
def test_every_faulty_kernel_loses_to_the_reference(tmp_path):
    faults = {
        "wrong_when_ragged": "wrong: the error is",
        "wrong_when_large": "wrong: it differs from XLA",
        "unrepeatable": "wrong: two runs",
        "uncompilable": "No FFI handler",
        "crashing": "crashed: Segmentation fault",
        "hanging": "hung for 10 s",
    }
    file = tmp_path / "new" / "tuning.json"
    done = run_planted("tune", " ".join([*faults, "slow", "unchecked"]), file, seconds=10)
    assert done.returncode == 1, done.stdout + done.stderr
    reports = " ".join(done.stdout.split()).split("FAILED ")
    for name, text in faults.items():
        assert any(report.startswith(name) and text in report for report in reports), name
    assert "runs on cpu: xla" in done.stdout
    assert tuning.read(file) == [current(square(128), rejected=tuple(sorted(faults)))]


def test_the_fastest_right_kernel_becomes_the_default(tmp_path):
    file = tmp_path / "tuning.json"
    file.write_text("notes")
    done = run_planted("tune", "slow good best", file)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "runs on cpu: best" in done.stdout
    assert tuning.read(file) == [current(square(128, "best", "good"))]
    assert [path.read_text() for path in tmp_path.glob("*.unreadable")] == ["notes"]


@pytest.mark.thorough
def test_a_filtered_run_adds_to_the_file(tmp_path):
    file, other = tmp_path / "tuning.json", Table("another device", "stamp", (square(8, "x"),))
    tuning.write(file, [other, current(square(512, "good"), square(128), rejected=("old",))])
    assert run_planted("tune", "best", file, "gemm").returncode == 0
    merged = current(square(512, "good"), square(128, "best"), rejected=("old",))
    assert tuning.read(file) == [other, merged]


@pytest.mark.thorough
def test_check_survives_kernels_that_crash_hang_raise_or_err(tmp_path):
    faulty = ["crashing", "hanging", "uncompilable", "wrong_when_ragged"]
    done = run_planted("check", " ".join([*faulty, "good", "unchecked"]), tmp_path, seconds=10)
    assert done.returncode == 1
    assert [line.split()[1] for line in done.stdout.splitlines() if "FAILED" in line] == [
        f"{name}," for name in faulty
    ]
    assert "never runs them: unchecked" in done.stdout
    assert "4 checks failed" in done.stdout


def test_a_call_follows_the_nearest_trial_that_it_reaches(file):
    few_rows = Entry(KIND, (1, 4096, 1, 4096), ("unchecked", "good"))
    tuning.write(file, [current(square(1024), square(4096, "gone", "best"), few_rows)])
    assert [chosen(size) for size in (64, 1024, 2560, 16384)] == ["xla", "xla", "best", "best"]
    assert chosen(3, 8192, 2048) == "unchecked"
    assert chosen(4096, activation="relu") == "best"
    assert chosen(4096, n=64) == chosen(4099) == chosen(4096, trans_b="T") == "xla"
    assert chosen(4096, dtype="bfloat16") == chosen(4096, precision="tf32") == "xla"


def test_fp8_at_a_lower_precision_is_another_kind(file):
    fp8 = "float8_e4m3fn"
    tuning.write(file, [current(Entry(f"gemm {fp8} {fp8} N N full", (1, 64, 64, 64), ("best",)))])
    assert (chosen(64, dtype=fp8), chosen(64, dtype=fp8, precision="tf32")) == ("best", "xla")


def test_a_winner_that_declines_gives_way_to_the_next(file):
    tuning.write(file, [current(square(64, "unchecked", "good"))])
    assert (chosen(64), chosen(128)) == ("good", "unchecked")


def test_the_users_findings_outrank_the_shipped_ones(file, monkeypatch):
    monkeypatch.setattr(tuning, "SHIPPED_FILE", file.with_name("shipped.json"))
    tuning.write(tuning.SHIPPED_FILE, [current(square(64, "good"), square(512, "best", "good"))])
    tuning.write(file, [current(square(64), rejected=("best",))])
    assert (chosen(64), chosen(512)) == ("xla", "good")


@pytest.mark.parametrize("is_named", [False, True])
def test_several_processes_read_only_a_file_that_is_named(file, monkeypatch, is_named):
    tuning.write(file, [current(square(64, "best"))])
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setenv("JBLAS_TUNING_FILE", str(file) * is_named)
    assert chosen(64) == ("best" if is_named else "xla")


def with_entry(**changes):
    entry = {"kind": KIND, "sizes": [1, 64, 64, 64], "winners": ["best"]} | changes
    table = {"device_kind": "cpu", "stamp": tuning.stamp("cpu"), "rejected": [], "entries": [entry]}
    return json.dumps({"format": 1, "tables": [table]})


BAD_FILES = {
    "missing": None,
    "empty": "",
    "truncated": with_entry()[:-9],
    "binary": "\xff\x00\xfe",
    "nested": "[" * 100_000,
    "a list": "[]",
    "a later format": with_entry().replace('"format": 1', '"format": 2'),
    "other kernels": with_entry().replace("kernels ", "kernels 0"),
    "another JAX": with_entry().replace("jax ", "jax 0"),
    "another device": with_entry().replace('"cpu"', '"NVIDIA H100"'),
    "a size of 0": with_entry(sizes=[0, 64, 64, 64]),
    "a huge size": with_entry(sizes=[1, 10**400, 64, 64]),
    "sizes as text": with_entry(sizes=["1"] * 4),
    "winners as text": with_entry(winners="best"),
    "an unknown field": with_entry(colour="red"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_table_costs_one_log_line_and_fails_no_call(file, caplog, name):
    if BAD_FILES[name] is not None:
        file.write_text(BAD_FILES[name], "latin-1")
    assert chosen(64) == chosen(128) == "xla"
    np.testing.assert_array_equal(jblas.gemm(*[jnp.ones((64, 64))] * 2), 64)
    (record,) = caplog.records
    assert "python -m jblas tune" in record.getMessage()


def test_the_table_that_those_are_made_from_is_good(file, caplog):
    file.write_text(with_entry())
    assert chosen(64) == "best"
    assert not caplog.records


def test_a_file_that_cannot_be_written_is_refused_at_once(file):
    file.mkdir()
    assert chosen(64) == "xla"
    with pytest.raises(SystemExit, match="cannot write the tuning file"):
        tune(Device("cpu", "", ("good",), "cpu", None), "", 1)


def test_the_shipped_file_is_readable():
    assert tuning.SHIPPED_FILE.is_file()
    assert all(table.entries for table in tuning.read(tuning.SHIPPED_FILE))


@pytest.mark.thorough
def test_each_trial_has_its_own_place_in_the_table():
    places = []
    for trial in TRIALS:
        found = set()
        with jax.enable_x64(trial.needs_x64):
            visit_calls(
                lambda call, found=found: found.add((tuning.kind_of(call), tuning.sizes_of(call))),
                trial.compute,
                jax.eval_shape(trial.inputs),
            )
        assert len(found) <= 1, trial
        places += found
    assert len(set(places)) == len(places) > 100


@pytest.mark.thorough
@pytest.mark.parametrize(
    "target", [Target("cpu"), Target("tpu", "TPU v5"), Target("cuda")], ids=str
)
def test_every_kernel_of_every_family_takes_a_case_of_check(target, calls_of_check):
    if target.platform == "cuda" and jax.__version_info__ < (0, 12, 2):
        pytest.skip("some GPU kernels need JAX 0.12.2")
    families = kernels_by_family(target.platform, kernel_backend(target.platform))
    for family, kernels in families.items():
        calls = [call for call in calls_of_check if call.family == family]
        # With no GPU at hand, kernels answer for an H100.
        for kernel in (kernel for kernel in kernels if "blackwell" not in kernel.name):
            assert any(takes(kernel, call, target) for call in calls), (family, kernel.name)


def takes(kernel, call, target):
    reasons = []
    with jax.enable_x64(True):
        jax.eval_shape(lambda call: reasons.append(kernel.declines(call, target)), call)
    return reasons == [None]


@pytest.fixture(scope="module")
def calls_of_check():
    calls = []

    def keep(call):
        calls.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), call))

    for case in ALL_CASES:
        with jax.enable_x64(case.needs_x64):
            visit_calls(keep, case.compute, jax.eval_shape(dataclasses.replace(case).inputs))
    return calls
