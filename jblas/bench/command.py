"""Runs rows of the benchmark in a child process, and prints them."""

import dataclasses
import functools
import gc
import importlib.util
import json
import pathlib
import re
from collections.abc import Sequence

import jax
from rich.text import Text

import jblas
from jblas.bench import chart
from jblas.bench.limits import least_seconds
from jblas.bench.row import Row
from jblas.bench.rows import benchmark_rows, demonstration_rows
from jblas.bench.timing import Measurement, measure
from jblas.console import console, table, with_progress
from jblas.device import Device
from jblas.isolation import Failure, map_on_workers
from jblas.primitives.settings import current_backend

Outcome = tuple[Measurement, float | None] | Failure


def demonstrate(device: Device) -> bool:
    """Prints three checked products beside plain JAX, and returns whether they were right."""
    rows = demonstration_rows(device.platform)
    outcomes = _run(rows, current_backend(), seconds=180, with_limit=False)
    report = table("", "kernel", "error vs float64", "jblas, ms", "plain JAX, ms", "speed-up")
    for row, outcome in zip(rows, outcomes, strict=True):
        if not isinstance(outcome, Failure):
            found = outcome[0]
            own = found.jblas.seconds
            plain = min(t.seconds for name, t in found.peers.items() if name != "dense")
            figures = f"{found.error:.1e}", _ms(own), _ms(plain), f"{plain / own:.2f}x"
            report.add_row(Text(row.name), ", ".join(found.kernels), *figures)
    console().print(report)
    return _report_failures(rows, outcomes)


def bench(
    device: Device,
    pattern: str,
    seconds: float,
    json_path: pathlib.Path | None,
    chart_path: pathlib.Path | None,
) -> bool:
    """Prints the benchmark, and returns whether every row ran and was right, however fast."""
    rows = [row for row in benchmark_rows(device.platform) if re.search(pattern, row.name)]
    if not rows:
        raise SystemExit(f"no row matches {pattern!r}")
    if chart_path and not importlib.util.find_spec("matplotlib"):
        raise SystemExit("--chart needs matplotlib, which the extra jblas[bench] installs")
    if chart_path and not any(row.name in chart.HEADLINES for row in rows):
        raise SystemExit(f"--chart needs one of these CPU rows: {'; '.join(chart.HEADLINES)}")
    backend = current_backend()
    # On an accelerator, `auto` would compare XLA with itself until the kernels are verified.
    if backend == "auto" and device.platform != "cpu":
        backend = "pallas"
    outcomes = _run(rows, backend, seconds, with_limit=True)

    columns = "kernel", "ms", "±%", "% of limit", "first call, s", "scratch, MB"
    report = table(f"backend {backend}", *columns, "times faster than (target)")
    for row, outcome in zip(rows, outcomes, strict=True):
        if not isinstance(outcome, Failure):
            found, floor = outcome
            report.add_row(
                Text(row.name),
                ", ".join(found.kernels),
                _ms(found.jblas.seconds),
                f"{50 * found.jblas.spread:.0f}",
                f"{100 * floor / found.jblas.seconds:.0f}" if floor else "-",
                f"{found.first_call_seconds:.2f}",
                f"{found.scratch_bytes / 1e6:.1f}",
                _ratios(row, found),
            )
    console().print(report)
    if json_path:
        records = [_record(row, outcome) for row, outcome in zip(rows, outcomes, strict=True)]
        document = {"device": device.description, "backend": backend, "rows": records}
        json_path.write_text(json.dumps(document, indent=1) + "\n")
    timed = {r.name: o[0] for r, o in zip(rows, outcomes, strict=True) if isinstance(o, tuple)}
    if chart_path and timed.keys() & chart.HEADLINES:
        chart.draw(timed, device.description, chart_path)
    return _report_failures(rows, outcomes)


def _run(rows: Sequence[Row], backend: str, seconds: float, with_limit: bool) -> list[Outcome]:
    jobs = [functools.partial(_measure_row, row, backend, with_limit) for row in rows]
    outcomes = map_on_workers(lambda worker, job: worker.run(job, seconds), jobs, workers=1)
    return list(with_progress(outcomes, len(rows), "timing"))


def _measure_row(row: Row, backend: str, with_limit: bool) -> Outcome:
    # Cycles through traced closures keep the operands of earlier rows alive.
    gc.collect()
    # Peers work at full accuracy. A CPU has it by default, and asking for it can slow XLA down.
    precision = None if jax.default_backend() == "cpu" else "highest"
    with jax.enable_x64(row.x64), jax.default_matmul_precision(precision):
        workload = row.make()
        with jblas.use_backend(backend):
            found = measure(workload)
    with jblas.use_backend("auto"):
        return found, least_seconds(workload) if with_limit else None


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def _ratios(row: Row, found: Measurement) -> Text:
    parts = []
    for name, timing in found.peers.items():
        ratio, target = timing.seconds / found.jblas.seconds, row.targets.get(name)
        text = f"{name} {ratio:.3g}"
        if target is None:
            parts.append(Text(text))
        elif ratio >= target:
            parts.append(Text(f"{text} ({target:.3g})", "green"))
        else:
            parts.append(Text(f"{text} ({target:.3g}, missed)", "yellow"))
    return Text(", ").join(parts)


def _record(row: Row, outcome: Outcome) -> dict[str, object]:
    if isinstance(outcome, Failure):
        return {"name": row.name, "failure": outcome.reason}
    figures = dataclasses.asdict(outcome[0]) | {"least_seconds": outcome[1]}
    return {"name": row.name, "targets": dict(row.targets), **figures}


def _report_failures(rows: Sequence[Row], outcomes: Sequence[Outcome]) -> bool:
    failures = [(r, o) for r, o in zip(rows, outcomes, strict=True) if isinstance(o, Failure)]
    for row, failure in failures:
        console().print(f"FAILED {row.name}: {failure.reason}", style="red")
    return not failures
