"""Runs every case on every kernel of the present device, and on the reference."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence

import jax

from jblas.check.cases import CASES
from jblas.check.problem import Problem
from jblas.check.routine_cases import ROUTINE_CASES
from jblas.check.routine_problem import RoutineProblem
from jblas.console import console, table, with_progress
from jblas.device import Device
from jblas.isolation import Failure, Worker, map_on_workers
from jblas.lowering.choice import REFERENCE, candidates, default_target, kernel_backend
from jblas.primitives.gemm import Gemm

# A kernel that keeps hanging has failed, and must not use up the time of the others.
_MOST_HANGS = 3


@dataclasses.dataclass(frozen=True)
class Job:
    """`run` returns an error as `Problem.error` does, or None if the kernel declines the case."""

    kernel: str
    case: str
    run: Callable[[], float | None]


def kernel_error(name: str, problem: Problem) -> float | None:
    """Runs one named kernel on the present device, whether or not `auto` would choose it."""
    with jax.enable_x64(problem.needs_x64):
        call, target = problem.call(), default_target()
        if name == REFERENCE:
            return problem.error(jax.jit(Gemm.reference)(call))
        kernels = candidates(call.routine, target.platform, kernel_backend(target.platform))
        assert not isinstance(kernels, str)
        kernel = next(kernel for kernel in kernels if kernel.name == name)
        if kernel.declines(call, target):
            return None
        return problem.error(jax.jit(lambda call: kernel.run(call, target))(call))


def backend_error(backend: str, problem: RoutineProblem) -> float | None:
    try:
        return problem.error_on(backend)
    except NotImplementedError:
        if backend == REFERENCE:
            raise
        return None


def routine_jobs(platform: str) -> list[Job]:
    """The routines other than gemm, on the platform's kernels and on the reference."""
    # Compiling for an accelerator is slow, and the reference is the same code everywhere.
    one_of_each = {problem.routine: problem for problem in reversed(ROUTINE_CASES)}
    cases = {
        kernel_backend(platform): ROUTINE_CASES,
        REFERENCE: ROUTINE_CASES if platform == "cpu" else tuple(one_of_each.values()),
    }
    return [
        Job(backend, str(problem), functools.partial(backend_error, backend, problem))
        for backend, problems in cases.items()
        for problem in problems
    ]


def check(device: Device, pattern: str, seconds: float) -> bool:
    """Prints the verdicts, and returns whether all is well."""
    kernels = () if isinstance(device.kernels, str) else device.kernels
    if not kernels:
        console().print(f"Only the reference can be checked: {device.kernels}")
    jobs = [
        Job(kernel, str(problem), functools.partial(kernel_error, kernel, problem))
        for kernel in (*kernels, REFERENCE)
        for problem in CASES
    ]
    jobs += routine_jobs(device.platform)
    jobs = [job for job in jobs if re.search(pattern, f"{job.kernel} {job.case}")]
    if not jobs:
        raise SystemExit(f"no kernel or case matches {pattern!r}")
    # Most of the time goes into compiling. A TPU serves only one process.
    workers = 1 if device.platform == "tpu" else min(8, os.cpu_count() or 1)
    return run_jobs(jobs, seconds, workers)


def run_jobs(jobs: Sequence[Job], seconds: float, workers: int) -> bool:
    hangs: collections.Counter[str] = collections.Counter()

    def run(worker: Worker, job: Job) -> float | Failure | None:
        if hangs[job.kernel] >= _MOST_HANGS:
            return Failure(f"not run, after {_MOST_HANGS} hangs of this kernel")
        outcome = worker.run(job.run, seconds)
        hangs[job.kernel] += isinstance(outcome, Failure) and outcome.hung
        if isinstance(outcome, float) and not outcome <= 1:
            return Failure(f"wrong: the error is {outcome:.3g} times the bound")
        return outcome

    out, outcomes = console(), collections.defaultdict(list)
    results = with_progress(map_on_workers(run, jobs, workers), len(jobs), "checking")
    for outcome, job in zip(results, jobs, strict=True):
        outcomes[job.kernel].append(outcome)
        if isinstance(outcome, Failure):
            out.print(f"FAILED {job.kernel}, {job.case}: {outcome.reason}", style="red")

    summary, failures = table("kernel", "passed", "failed", "declined", "worst error / bound"), 0
    for kernel, found in outcomes.items():
        errors = [outcome for outcome in found if isinstance(outcome, float)]
        failed = sum(isinstance(outcome, Failure) for outcome in found)
        counts = len(errors), failed, found.count(None)
        summary.add_row(kernel, *map(str, counts), f"{max(errors):.3f}" if errors else "-")
        failures += failed
    out.print(summary)
    out.print(f"{failures} checks failed." if failures else "All checks passed.")
    return not failures
