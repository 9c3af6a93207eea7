"""Runs every case on every kernel of the present device that takes it, and on the reference."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence

from jblas.check.cases import CASES
from jblas.check.epilogue import EPILOGUE_CASES
from jblas.check.grouped import GROUPED_CASES
from jblas.check.kernels import Case, able_kernels, kernel_error
from jblas.check.quantize import QUANTIZE_CASES
from jblas.check.routine_cases import ROUTINE_CASES
from jblas.check.routine_problem import RoutineProblem
from jblas.console import console, table, with_progress
from jblas.device import Device
from jblas.isolation import Failure, Pool, Worker
from jblas.lowering.choice import REFERENCE

ALL_CASES: tuple[Case, ...] = (
    *CASES,
    *EPILOGUE_CASES,
    *GROUPED_CASES,
    *QUANTIZE_CASES,
    *ROUTINE_CASES,
    # Large enough for huge pages, and so too large for the interpreters, which share the rest.
    RoutineProblem("scal", (2**23 + 3,)),
)

# A kernel that keeps hanging has failed, and must not use up the time of the others.
_MOST_HANGS = 3
# Where `auto` has no use for an accelerator's kernel, that mostly repeats another one's code.
_SAMPLE_EVERY = 5
_MOST_WORKERS = 16
_DEVICE_BYTES_PER_WORKER = 6 << 30


@dataclasses.dataclass
class Verdict:
    """How one kernel did: its error, as a share of the bound, or its failure on each case."""

    errors: list[float] = dataclasses.field(default_factory=list)
    failures: list[Failure] = dataclasses.field(default_factory=list)


def pool_for(device: Device) -> Pool:
    """Most of the time goes into compiling, which workers share. A TPU serves only one process."""
    by_memory = (device.memory_bytes or 8 * _DEVICE_BYTES_PER_WORKER) // _DEVICE_BYTES_PER_WORKER
    count = max(1, min(_MOST_WORKERS, os.cpu_count() or 1, by_memory))
    return Pool(1 if device.platform == "tpu" else count)


def check(device: Device, pattern: str, seconds: float, cases: Sequence[Case] = ALL_CASES) -> bool:
    """Prints the verdicts, and returns whether all is well."""
    out, kernels = console(), () if isinstance(device.kernels, str) else device.kernels
    if not kernels:
        out.print(f"Only the reference can be checked: {device.kernels}")
    # Compiling for an accelerator is slow, and the reference is the same code everywhere.
    one_of_each = {problem.routine: problem for problem in reversed(ROUTINE_CASES)}
    left_out = set() if device.platform == "cpu" else {*ROUTINE_CASES} - {*one_of_each.values()}

    def wanted(case: Case) -> list[str]:
        names = kernels if case in left_out else (*kernels, REFERENCE)
        return [name for name in names if re.search(pattern, f"{name} {case}")]

    if not any(map(wanted, cases)):
        raise SystemExit(f"no kernel or case matches {pattern!r}")
    with pool_for(device) as pool:
        verdicts = verify(
            pool, cases, wanted, seconds, in_full=bool(pattern) or device.platform == "cpu"
        )

    summary = table("kernel", "passed", "failed", "worst error / bound")
    for name in sorted(verdicts, key=(*kernels, REFERENCE).index):
        errors, failures = verdicts[name].errors, verdicts[name].failures
        worst = f"{max(errors):.3f}" if errors else "-"
        summary.add_row(name, str(len(errors)), str(len(failures)), worst)
    out.print(summary)
    if not pattern and (idle := [name for name in kernels if name not in verdicts]):
        out.print(
            f"These take no case on this device, so `auto` never runs them: {', '.join(idle)}"
        )
    if not verdicts:
        raise SystemExit(f"no kernel that matches {pattern!r} takes a case that does")
    failed = sum(len(verdict.failures) for verdict in verdicts.values())
    out.print(f"{failed} checks failed." if failed else "All checks passed.")
    return not failed


def verify(
    pool: Pool,
    cases: Sequence[Case],
    wanted: Callable[[Case], Sequence[str]],
    seconds: float,
    *,
    in_full: bool = False,
    stop_at_failure: bool = False,
) -> dict[str, Verdict]:
    """Runs each case on those `wanted` kernels that take it, and prints what fails.

    Args:
      seconds: the limit for one kernel on one case.
      in_full: whether a kernel gets all the cases that `auto` would not give it, or only a share.
      stop_at_failure: whether a kernel that has failed is spared its other cases.
    """
    verdicts: dict[str, Verdict] = collections.defaultdict(Verdict)
    out = console()

    def record(name: str, case: Case, outcome: float | Failure | None) -> None:
        if isinstance(outcome, float) and not outcome <= 1:
            outcome = Failure(f"wrong: the error is {outcome:.3g} times the bound")
        if isinstance(outcome, Failure):
            verdicts[name].failures.append(outcome)
            out.print(f"FAILED {name}, {case}: {outcome.reason}", style="red")
        elif outcome is not None:
            verdicts[name].errors.append(outcome)

    def run(worker: Worker, numbered: tuple[int, Case]) -> None:
        index, case = numbered
        is_sampled = in_full or index % _SAMPLE_EVERY == 0
        able = worker.run(functools.partial(able_kernels, case, is_sampled), seconds)
        if isinstance(able, Failure):
            # No kernel has run yet.
            return record(REFERENCE, case, able)
        for name in (name for name in wanted(case) if name in (*able, REFERENCE)):
            failures = verdicts[name].failures
            if stop_at_failure and failures:
                continue
            if sum(failure.hung for failure in failures) >= _MOST_HANGS:
                record(name, case, Failure(f"not run, after {_MOST_HANGS} hangs of this kernel"))
            else:
                record(name, case, worker.run(functools.partial(kernel_error, name, case), seconds))

    cases = [case for case in cases if wanted(case)]
    list(with_progress(pool.map(run, enumerate(cases)), len(cases), "checking"))
    return dict(verdicts)
