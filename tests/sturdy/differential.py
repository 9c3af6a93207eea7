"""Compares every backend that runs here with float64, on seeded random calls.

Run `python -m sturdy.differential --help` in `tests/`.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import sys
import time
import traceback

import jax
import numpy as np
from sturdy import random_handle_calls
from sturdy.random_products import dense_gemm, grouped_gemm, mx_gemm
from sturdy.random_programs import pick
from sturdy.random_quantize import quantize
from sturdy.random_routines import routine

import jblas
from jblas.check.kernels import only, takers, visit_calls
from jblas.console import with_progress
from jblas.isolation import Failure, Worker
from jblas.lowering.choice import default_target, kernel_backend

DRAWS = 10
# Seeds take these in turn; None is the handle. Their number is prime to that of the backends.
FAMILIES = (routine, dense_gemm, None, routine, mx_gemm, routine, quantize, routine, None)
FAMILIES += (mx_gemm, routine, grouped_gemm, routine)
BACKENDS = ("auto", "kernel", "xla", "kernel", "auto", "kernel", "xla", "kernel", "kernel")
BACKENDS += ("interpret",)
# A few are large enough for several blocks and threads.
_LARGEST, _LARGEST_INTERPRETED, _LARGEST_IN_HANDLE = (1000,) * 9 + (5000,), 300, (20, 20, 90)
_SECONDS = 300
# JAX keeps every program, so a long run starts afresh now and then.
_PROGRAMS_PER_PROCESS = 200


def able_kernels(program, inputs):
    """Each kernel of this device that can take one of the program's calls, with its family."""
    found = []

    def visit(call):
        found.extend((call.family, kernel.name) for kernel in takers(call))

    visit_calls(visit, program.compute, inputs)
    return found


def judge(seed, draws=DRAWS, backend=None):
    """Runs the program of a seed. Returns its backend, how many cases ran, and what failed."""
    rng = np.random.default_rng(seed)
    family, backend = FAMILIES[seed % len(FAMILIES)], backend or BACKENDS[seed % len(BACKENDS)]
    if family is None:
        return _judge_handle(rng, "xla" if backend == "xla" else "auto", draws)
    program = family(rng, _LARGEST_INTERPRETED if backend == "interpret" else pick(rng, _LARGEST))
    with jax.enable_x64(program.needs_x64):
        first, scope = program.draw(rng), contextlib.nullcontext()
        if backend == "kernel":
            # Any that is able, and not only the one that `auto` prefers at this size.
            able = able_kernels(program, first[1])
            backend = kernel_backend(default_target().platform) if able else "xla"
            scope = only(pick(rng, able)[1], backend) if able else scope
        try:
            with jblas.use_backend(backend), scope:
                compiled = jax.jit(program.compute).lower(first[1]).compile()
        except NotImplementedError as error:
            if backend != "interpret" or "cannot run" not in str(error):
                raise
            return backend, 0, []
        rest = (program.draw(rng) for _ in range(draws - 1))
        failures = [
            f"{program} on {backend}: the error is {error:.3g} times the bound for {case}"
            for case, inputs, error_of in itertools.chain([first], rest)
            if not (error := error_of(compiled(inputs))) <= 1
        ]
    return backend, draws, failures


def _judge_handle(rng, backend, draws):
    name, settings_seed = pick(rng, random_handle_calls.NAMES), rng.integers(1 << 31)
    failures, largest = [], pick(rng, _LARGEST_IN_HANDLE)
    for _ in range(draws):
        call = random_handle_calls.draw(name, settings_seed, rng, largest)
        try:
            with jblas.use_backend(backend):
                call.run()
        except AssertionError:
            failures.append(f"{name} {call.values} on {backend}: {traceback.format_exc(0)}")
    return f"handle ({backend})", draws, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=20_000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=int(time.time()), help="default: the time")
    arguments = parser.parse_args()
    print(f"From seed {arguments.seed}, with {DRAWS} cases for each seed", flush=True)
    counts, failed, seeds = collections.Counter(), 0, itertools.count(arguments.seed)
    programs = -(-arguments.cases // DRAWS)
    with contextlib.closing(Worker()) as worker:
        for index in with_progress(range(programs), programs, "comparing"):
            count = 0
            # A backend may decline a program, which then does not count.
            while not count:
                seed = next(seeds)
                outcome = worker.run(functools.partial(judge, seed), _SECONDS)
                is_failure = isinstance(outcome, Failure)
                backend, count, failures = (
                    ("none", DRAWS, [outcome.reason]) if is_failure else outcome
                )
            counts[backend] += count
            failed += len(failures)
            if failures:
                print(f"FAILED --seed {seed} --cases {DRAWS}: {failures[0]}", flush=True)
            if (index + 1) % _PROGRAMS_PER_PROCESS == 0:
                worker.close()
    print(f"{failed} of {counts.total()} cases failed. By backend: {dict(counts)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
