"""Runs generated code on each part of each batch entry."""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array

from jblas.lowering.batches import batch_strides
from jblas.lowering.cpu import machine, runtime
from jblas.lowering.cpu.builder import Function
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.values import I64, POINTER, Value

_BATCH_TASKS_PER_WORKER = 8
# The memory traffic that repays waking one more thread.
_BYTES_PER_THREAD = 1 << 19
# Code holds the addresses of cached tables and is registered by name, so each is made only once.
_generating = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Task:
    """What a generator works with. `pointers` has one entry of each operand and result."""

    f: Function
    pointers: list[Value]
    part: Value
    parts: Value
    scratch: Value
    _sizes: Value

    def size(self, index: Any) -> Value:
        return self.f.load(self._sizes + 8 * index, I64)

    def sizes(self, count: int) -> list[Value]:
        return [self.size(index) for index in range(count)]


# Takes a `Task` and its settings.
Generator = Callable[..., None]


def workers_for(traffic_bytes: int) -> int:
    return max(1, min(machine.core_count(), traffic_bytes // _BYTES_PER_THREAD))


def run(
    generate: Generator,
    settings: tuple[Hashable, ...],
    operands: Sequence[Array],
    result: Any,
    *,
    batch_rank: int,
    sizes: Sequence[int],
    workers: int,
    parts: int = 1,
    scratch_bytes: int = 0,
    in_place: bool = False,
) -> Any:
    """Runs the code that `generate(task, *settings)` makes, over the result's batch.

    Code is generated once for each value of `settings`. `sizes` reach it at run time.
    `result` is as in `runtime.launch`.
    """
    buffers = [*operands, *jax.tree.leaves(result)]
    batch = buffers[-1].shape[:batch_rank]
    entries = math.prod(batch)
    per_task = max(1, entries // (workers * _BATCH_TASKS_PER_WORKER))
    plan = [parts, entries, per_task, *batch]
    for x in buffers:
        entry_bytes = math.prod(x.shape[batch_rank:]) * x.dtype.itemsize
        plan += [stride * entry_bytes for stride in batch_strides(x.shape[:batch_rank])]
    with _generating:
        target = _target(machine.host(), generate, settings, len(buffers), batch_rank)
    return runtime.launch(
        target,
        operands,
        result,
        [*plan, *sizes],
        tasks=parts * -(-entries // per_task),
        workers=workers,
        scratch_bytes=scratch_bytes,
        in_place=in_place,
    )


@functools.cache
def _target(
    host: Machine,
    generate: Generator,
    settings: tuple[Hashable, ...],
    buffer_count: int,
    batch_rank: int,
) -> str:
    name = generate.__name__.strip("_")
    f = Function(host, name, runtime.KERNEL_PARAMETERS)
    buffers, plan, task, scratch = f.arguments
    length = 3 + (1 + buffer_count) * batch_rank
    numbers = iter([f.load(plan + 8 * i, I64) for i in range(length)])
    parts, entries, per_task = itertools.islice(numbers, 3)
    batch = list(itertools.islice(numbers, batch_rank))

    first = task // parts * per_task
    with f.range(first, (first + per_task).min(entries)) as entry:
        indices: list[Value] = []
        for size in reversed(batch[1:]):
            indices.insert(0, entry % size)
            entry //= size
        indices = [entry, *indices] if batch else []
        pointers = [
            f.load(buffers + 8 * i, POINTER) + sum(index * next(numbers) for index in indices)
            for i in range(buffer_count)
        ]
        generate(Task(f, pointers, task % parts, parts, scratch, plan + 8 * length), *settings)
    return runtime.register(
        host, f.compile(), name, repr((host, settings, buffer_count, batch_rank))
    )
