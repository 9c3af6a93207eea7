"""Checks and times the contenders of one workload."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import jblas

_ROUNDS = 5
_TURN_SECONDS = 0.08
_BRIEF_ROUNDS = 3
_BRIEF_TURN_SECONDS = 0.04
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
      is_imperative: whether jblas works through a handle, so that there is no program to inspect.
      brief: whether to take fewer and shorter turns.
    """

    jblas: Contender
    peers: Mapping[str, Sequence[Contender]]
    tolerance: float
    exact: Callable[[], Any] | None = None
    flops: float = 0
    bytes: float = 0
    unit: str = "float32"
    brief: bool = False
    is_imperative: bool = False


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
    del result, answer

    own_timing, *others = map(_summarise, _take_turns(contenders, calls, workload.brief))
    remaining = iter(others)
    peers = {
        name: min(itertools.islice(remaining, len(spellings)), key=lambda timing: timing.seconds)
        for name, spellings in workload.peers.items()
    }
    if workload.is_imperative:
        return Measurement(own_timing, peers, ["handle"], error, first_call, 0)
    choices = jblas.explain(own.fn, *own.arguments[0]).choices
    kernels = sorted({c.kernel for c in choices if not c.call.startswith("epilogue")})
    program = calls[0] if own.jit else jax.jit(own.fn)
    memory = program.lower(*own.arguments[0]).compile().memory_analysis()  # type: ignore[attr-defined]
    return Measurement(own_timing, peers, kernels, error, first_call, memory.temp_size_in_bytes)


def _take_turns(
    contenders: Sequence[Contender], calls: Sequence[Callable[..., Any]], brief: bool
) -> list[list[float]]:
    rounds, seconds = (_BRIEF_ROUNDS, _BRIEF_TURN_SECONDS) if brief else (_ROUNDS, _TURN_SECONDS)
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, call, found in zip(contenders, calls, samples, strict=True):
            # A call that outlasts a turn gains little from warming up again.
            warm_up = not brief or min(found, default=0) < seconds
            found += time_turn(call, contender.arguments, seconds, warm_up)
            time.sleep(0 if contender.jit else _SETTLE_SECONDS)
    return samples


def time_turn(
    call: Callable[..., Any],
    arguments: Sequence[tuple[Any, ...]],
    seconds: float = _TURN_SECONDS,
    warm_up: bool = True,
) -> list[float]:
    """Returns the seconds of each call in one short turn."""
    # An accelerator's launch latency would hide a short kernel unless calls are queued.
    queued = 1 if jax.default_backend() == "cpu" else _QUEUED_CALLS
    rotation = itertools.cycle(arguments)
    if warm_up:
        jax.block_until_ready(call(*arguments[-1]))
    samples: list[float] = []
    end = time.perf_counter() + seconds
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
    """Infinite if a shape or an integer differs: an index that is nearly right is wrong."""
    errors, sizes = [], []
    for leaves in zip(jax.tree.leaves(result), jax.tree.leaves(answer), strict=True):
        got, wanted = map(np.asarray, leaves)
        if got.shape != wanted.shape or (wanted.dtype.kind in "iu" and (got != wanted).any()):
            return math.inf
        wanted = wanted.astype(np.result_type(wanted, np.float32), copy=False)
        errors.append(_norm(got - wanted))
        sizes.append(_norm(wanted))
    error, size = math.hypot(*errors), math.hypot(*sizes)
    return error / size if size else error


def _norm(x: np.ndarray) -> float:
    # `np.linalg.norm` would set OpenBLAS's threads spinning just before the first turn.
    return math.sqrt(np.square(np.abs(x)).sum())
