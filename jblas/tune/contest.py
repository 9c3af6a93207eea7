"""What a child process does with a trial. It keeps what it compiles, to time it later alone."""

import dataclasses
import functools
import logging
import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jblas.bench.timing import time_turn
from jblas.check.kernels import only, takers, visit_calls
from jblas.isolation import Failure
from jblas.lowering import tuning
from jblas.lowering.choice import REFERENCE
from jblas.primitives.routine import Call
from jblas.tune.trials import Trial

_ROUNDS = 3
_TURN_SECONDS = 0.01
# Calls rotate through copies of their operands, since a weight is seldom in cache in real use.
_BEYOND_CACHE_BYTES = 128 << 20
_MOST_COPIES = 16


@dataclasses.dataclass(frozen=True)
class Field:
    """The kernels that enter a trial, and its place in the table."""

    kernels: tuple[str, ...]
    family: str | None
    kind: str
    sizes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Times:
    kernel: float
    xla: float

    @property
    def speedup(self) -> float:
        return self.xla / self.kernel


def field_of(trial: Trial) -> Field | None:
    fields = []

    def visit(call: Call) -> None:
        if names := tuple(kernel.name for kernel in takers(call, by_default=True)):
            fields.append(Field(names, call.family, tuning.kind_of(call), tuning.sizes_of(call)))

    with jax.enable_x64(trial.needs_x64):
        visit_calls(visit, trial.compute, jax.eval_shape(trial.inputs))
    return fields[0] if fields else None


def prepare(trial: Trial, kernel: str) -> str | None:
    """Compiles all that `contest` runs. Returns an error, since raising would end the process."""
    try:
        _tools(trial), _compiled(trial, kernel)
    except Exception as error:
        return Failure.of(error).reason
    return None


@functools.cache
def _compiled(trial: Trial, kernel: str) -> Any:
    # Calls that a kernel makes choose as they will later, and would advise running `tune`.
    logging.getLogger("jblas").setLevel(logging.ERROR)
    with jax.enable_x64(trial.needs_x64):
        inputs = jax.eval_shape(trial.inputs)
        with only(kernel, "auto"):
            return jax.jit(lambda inputs: trial.compute(inputs)).lower(inputs).compile()


@functools.cache
def _tools(trial: Trial) -> tuple[Any, Any]:
    """Compiles the making of the operands, and the comparison of results."""
    with jax.enable_x64(trial.needs_x64), only(REFERENCE):
        result = jax.eval_shape(lambda: trial.compute(trial.inputs()))
        make, compare = jax.jit(trial.inputs).lower(), jax.jit(_compare).lower(*[result] * 3)
        return make.compile(), compare.compile()


def _compare(first: Any, second: Any, expected: Any) -> tuple[Array, Array]:
    """Returns the greatest relative error of `first`, and whether `second` is the same."""

    def error(x: Array, y: Array) -> Array:
        if not jnp.issubdtype(y.dtype, jnp.inexact):
            return jnp.where((x == y).all(), 0, jnp.inf)
        x, y = (z.astype(jnp.promote_types(y.dtype, "float32")) for z in (x, y))
        return jnp.where(jnp.isfinite(x).all(), jnp.abs(x - y).max() / jnp.abs(y).max(), jnp.inf)

    errors = jax.tree.leaves(jax.tree.map(error, first, expected))
    same = jax.tree.leaves(jax.tree.map(jnp.array_equal, first, second))
    return jnp.stack(errors).max(), jnp.stack(same).all()


@functools.lru_cache(maxsize=1)
def _operands_and_answer(trial: Trial) -> tuple[list[tuple[Any]], Any]:
    make, _ = _tools(trial)
    inputs = make()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(inputs))
    count = min(_MOST_COPIES, math.ceil(_BEYOND_CACHE_BYTES / size))
    copies = [(inputs,), *((make(),) for _ in range(count - 1))]
    return copies, jax.block_until_ready(_compiled(trial, REFERENCE)(inputs))


def warm_up(trial: Trial) -> None:
    """Runs XLA alone, so that no kernel is blamed if the trial is too large for the device."""
    with jax.enable_x64(trial.needs_x64):
        _operands_and_answer(trial)


def contest(trial: Trial, kernel: str) -> Times | str:
    """Returns the kernel's time beside that of XLA, or how its result is wrong."""
    with jax.enable_x64(trial.needs_x64):
        copies, answer = _operands_and_answer(trial)
        own, xla = _compiled(trial, kernel), _compiled(trial, REFERENCE)
        error, is_repeatable = _tools(trial)[1](own(*copies[0]), own(*copies[0]), answer)
        if not float(error) <= trial.tolerance:
            return f"wrong: it differs from XLA by {float(error):.3g}"
        if not is_repeatable:
            return "wrong: two runs gave different results"
        samples: tuple[list[float], list[float]] = [], []
        for _ in range(_ROUNDS):
            for call, found in zip((own, xla), samples, strict=True):
                found += time_turn(call, copies, _TURN_SECONDS, warm_up=False)
    return Times(*map(statistics.median, samples))
