"""Checks this device's kernels, times those that pass beside XLA, and saves the winners."""

import dataclasses
import functools
import os
import pathlib
import re
import tempfile
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from jblas.check.command import ALL_CASES, pool_for, verify
from jblas.check.kernels import Case
from jblas.console import console, table, with_progress
from jblas.device import Device
from jblas.isolation import Failure, Pool, Worker
from jblas.lowering import tuning
from jblas.lowering.choice import REFERENCE, kernel_backend
from jblas.tune.contest import Field, Times, contest, field_of, prepare, warm_up
from jblas.tune.trials import TRIALS, Trial

# How much faster than XLA a winner is: more than noise, and for elementwise work enough to make
# up for XLA's fusing it with its neighbours.
_MARGIN, _ELEMENTWISE_MARGIN = 1.02, 1.25


@dataclasses.dataclass
class _Findings:
    """What has been learnt of the kernels so far."""

    seconds: float
    passed: set[str] = dataclasses.field(default_factory=set)
    rejected: set[str] = dataclasses.field(default_factory=set)
    times: dict[Trial, dict[str, Times]] = dataclasses.field(default_factory=dict)

    def contenders(self, field: Field) -> list[str]:
        return [name for name in field.kernels if name in self.passed - self.rejected]

    def run(self, worker: Worker, step: functools.partial[Any], kernel: str) -> bool:
        """Runs one step of a trial, and returns whether it went well."""
        outcome, trial = worker.run(step, self.seconds), step.args[0]
        if isinstance(outcome, Times):
            self.times.setdefault(trial, {})[kernel] = outcome
        elif outcome is not None:
            reason = outcome.reason if isinstance(outcome, Failure) else outcome
            console().print(f"FAILED {kernel}, {trial}: {reason}", style="red")
            self.rejected |= {kernel} - {REFERENCE}
            return False
        return True

    def ranking(self, trial: Trial) -> list[tuple[str, Times]]:
        right = [item for item in self.times[trial].items() if item[0] not in self.rejected]
        return sorted(right, key=lambda item: -item[1].speedup)

    def winners(self, trial: Trial, field: Field) -> tuple[str, ...]:
        margin = _ELEMENTWISE_MARGIN if field.family == "map" else _MARGIN
        return tuple(name for name, times in self.ranking(trial) if times.speedup >= margin)


def tune(
    device: Device,
    pattern: str,
    seconds: float,
    trials: Sequence[Trial] = TRIALS,
    cases: Sequence[Case] = ALL_CASES,
) -> bool:
    """Writes the device's table, and returns whether every kernel was right, however slow."""
    out, path = console(), tuning.user_file()
    if kernel_backend(device.platform) == "native":
        out.print("There is nothing to tune: on a CPU, `auto` follows fixed rules.")
        return True
    if isinstance(device.kernels, str):
        raise SystemExit(f"there are no kernels to tune: {device.kernels}")
    if not (trials := [trial for trial in trials if re.search(pattern, str(trial))]):
        raise SystemExit(f"no trial matches {pattern!r}")
    _check_writable(path)

    findings = _Findings(seconds)
    with pool_for(device) as pool:
        fields = _fields(pool, trials, seconds)
        entered = list({name: None for field in fields.values() for name in field.kernels})
        verdicts = verify(pool, cases, lambda _: entered, seconds, stop_at_failure=True)
        findings.passed = {name for name, verdict in verdicts.items() if verdict.errors}
        findings.rejected = {
            name for name in entered if name in verdicts and verdicts[name].failures
        }
        _time(pool, fields, findings)

    entries = [
        tuning.Entry(
            fields[trial].kind, fields[trial].sizes, findings.winners(trial, fields[trial])
        )
        for trial in findings.times
    ]
    stamp, rejected = tuning.stamp(device.platform), tuple(sorted(findings.rejected))
    _save(path, tuning.Table(device.kind, stamp, tuple(entries), rejected), add=bool(pattern))
    _report(fields, findings)
    wins = sum(bool(entry.winners) for entry in entries)
    out.print(f"Kernels won {wins} of {len(entries)} trials. `auto` will follow {path}.")
    return not rejected and REFERENCE not in verdicts


def _fields(pool: Pool, trials: Sequence[Trial], seconds: float) -> dict[Trial, Field]:
    found = pool.map(lambda worker, t: worker.run(functools.partial(field_of, t), seconds), trials)
    fields = {}
    for trial, field in zip(trials, found, strict=True):
        if isinstance(field, Failure):
            console().print(f"Left out {trial}: {field.reason}", style="yellow")
        elif field:
            fields[trial] = field
    return fields


def _time(pool: Pool, fields: dict[Trial, Field], findings: _Findings) -> None:
    """All workers compile at once. Then each has the device to itself, to time what it compiled."""

    def compile_all(worker: Worker, trial: Trial) -> Worker | None:
        if not findings.run(worker, functools.partial(prepare, trial, REFERENCE), REFERENCE):
            return None
        for name in findings.contenders(fields[trial]):
            findings.run(worker, functools.partial(prepare, trial, name), name)
        return worker

    trials = [trial for trial, field in fields.items() if findings.contenders(field)]
    workers = list(with_progress(pool.map(compile_all, trials), len(trials), "compiling"))
    for trial, worker in with_progress(zip(trials, workers, strict=True), len(trials), "timing"):
        for name in findings.contenders(fields[trial]) if worker else ():
            if not findings.run(worker, functools.partial(warm_up, trial), REFERENCE):
                break
            findings.run(worker, functools.partial(contest, trial, name), name)


def _check_writable(path: pathlib.Path) -> None:
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise SystemExit(f"cannot write the tuning file {path}: {error}") from None


def _save(path: pathlib.Path, new: tuning.Table, *, add: bool) -> None:
    """Keeps the tables of other devices and versions, and with `add` this one's other entries."""
    try:
        tables = tuning.read(path)
    except ValueError as error:
        handle, kept = tempfile.mkstemp(".unreadable", f"{path.name}.", path.resolve().parent)
        os.close(handle)
        path.resolve().replace(kept)
        console().print(f"{error}. It is now {kept}.", style="yellow")
        tables = []
    by_owner = {(table.device_kind, table.stamp): table for table in tables}
    old = by_owner.get((new.device_kind, new.stamp))
    by_owner[new.device_kind, new.stamp] = old.updated(new) if old and add else new
    tuning.write(path, list(by_owner.values()))


def _report(fields: dict[Trial, Field], findings: _Findings) -> None:
    report = table("call", "fastest kernel", "ms", "XLA, ms", "speed-up", "auto runs")
    for trial in findings.times:
        for name, times in findings.ranking(trial)[:1]:
            figures = (f"{x:.3g}" for x in (1e3 * times.kernel, 1e3 * times.xla, times.speedup))
            chosen = (*findings.winners(trial, fields[trial]), REFERENCE)[0]
            report.add_row(Text(str(trial)), name, *figures, chosen)
    console().print(report)
    if findings.rejected:
        names = ", ".join(sorted(findings.rejected))
        console().print(f"These failed, so `auto` never runs them: {names}", style="red")
