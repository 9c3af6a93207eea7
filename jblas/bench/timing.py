"""Checks and times the contenders of one workload."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import jblas

_ROUNDS = 5
_TURN_SECONDS = 0.08
# OpenBLAS's idle threads spin for a while, into the next contender's turn.
_SETTLE_SECONDS = 0.1
_QUEUED_CALLS = 16


@dataclasses.dataclass(frozen=True)
class Contender:
    """A function, with the sets of arguments through which its calls rotate."""

    fn: Callable[..., Any]
    arguments: Sequence[tuple[Any, ...]]
    jit: bool = True


@dataclasses.dataclass(frozen=True)
class Workload:
    """One job, as jblas and as each peer would do it.

    Attributes:
      peers: each with its spellings, of which the fastest counts.
      tolerance: for the error of jblas, relative to the norm of the answer.
      exact: returns the answer in float64. Without it, the first peer's result is the answer.
      flops: with `bytes`, the least work that the job takes, in arithmetic of type `unit`.
    """

    jblas: Contender
    peers: Mapping[str, Sequence[Contender]]
    tolerance: float
    exact: Callable[[], Any] | None = None
    flops: float = 0
    bytes: float = 0
    unit: str = "float32"


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median time of a call, and the interquartile range as a share of it."""

    seconds: float
    spread: float


@dataclasses.dataclass(frozen=True)
class Measurement:
    jblas: Timing
    peers: dict[str, Timing]
    kernels: list[str]
    error: float
    first_call_seconds: float
    scratch_bytes: int


def measure(workload: Workload) -> Measurement:
    """Raises `ArithmeticError` if the result of jblas is wrong."""
    own = workload.jblas
    contenders = [own, *itertools.chain(*workload.peers.values())]
    calls = [jax.jit(c.fn) if c.jit else c.fn for c in contenders]
    jax.block_until_ready([c.arguments for c in contenders])

    start = time.perf_counter()
    result = jax.block_until_ready(calls[0](*own.arguments[0]))
    first_call = time.perf_counter() - start
    answer = workload.exact() if workload.exact else calls[1](*contenders[1].arguments[0])
    error = _relative_error(result, answer)
    if not error <= workload.tolerance:
        raise ArithmeticError(f"the error is {error:.2g}, above {workload.tolerance:.2g}")

    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(_ROUNDS):
        for contender, call, found in zip(contenders, calls, samples, strict=True):
            found += time_turn(call, contender.arguments)
            time.sleep(0 if contender.jit else _SETTLE_SECONDS)
    own_timing, *others = map(_summarise, samples)
    remaining = iter(others)
    peers = {
        name: min(itertools.islice(remaining, len(spellings)), key=lambda timing: timing.seconds)
        for name, spellings in workload.peers.items()
    }
    choices = jblas.explain(own.fn, *own.arguments[0]).choices
    kernels = sorted({choice.kernel for choice in choices if choice.call.startswith("gemm")})
    program = calls[0] if own.jit else jax.jit(own.fn)
    memory = program.lower(*own.arguments[0]).compile().memory_analysis()  # type: ignore[attr-defined]
    return Measurement(own_timing, peers, kernels, error, first_call, memory.temp_size_in_bytes)


def time_turn(call: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[float]:
    """Returns the seconds of each call in one short turn, after a call to warm up."""
    # An accelerator's launch latency would hide a short kernel unless calls are queued.
    queued = 1 if jax.default_backend() == "cpu" else _QUEUED_CALLS
    rotation = itertools.cycle(arguments)
    jax.block_until_ready(call(*arguments[-1]))
    samples: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(queued):
            result = call(*next(rotation))
        jax.block_until_ready(result)
        samples.append((time.perf_counter() - start) / queued)
        del result
    return samples


def _summarise(samples: list[float]) -> Timing:
    low, median, high = np.percentile(samples, [25, 50, 75])
    return Timing(float(median), float((high - low) / median))


def _relative_error(result: Any, answer: Any) -> float:
    got, wanted = (
        np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])
        for tree in (result, answer)
    )
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
