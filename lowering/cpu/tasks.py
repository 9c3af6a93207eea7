"""Runs a gemm as tasks, each of which multiplies one tile of some batch entries."""

import functools
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

from jblas.lowering.batches import batch_strides
from jblas.lowering.cpu import machine, runtime
from jblas.lowering.cpu.builder import CACHE_LINE, Function, Variable
from jblas.lowering.cpu.finish import Finish, finisher
from jblas.lowering.cpu.matrices import Encoding, Stored
from jblas.lowering.cpu.scale_check import extreme_scale_finder
from jblas.lowering.cpu.tiles import SCRATCH_AREAS, Method, Span, Tile, TileLimits, round_up
from jblas.lowering.cpu.values import I1, I64, POINTER, Value
from jblas.primitives.dtypes import F64
from jblas.primitives.gemm import Gemm

# Multiply-adds that repay waking one more thread. A few rows take as long as about eight.
_WORK_PER_THREAD = 2_000_000
_LEAST_ROWS = 8
_BATCH_TASKS_PER_WORKER = 8
# Code holds the addresses of cached tables and is registered by name, so each is made only once.
_generating = threading.Lock()


def run(call: Gemm, method: Method) -> Array:
    """Computes a call with `method`, and with its epilogue fused where the dtypes allow."""
    if not Finish.can_fuse(call) and not Finish.of(call).does_nothing:
        return call.finish(run(call.without_epilogue(), method))
    m, n, k = call.mnk
    entries = math.prod(call.batch_shape)
    work = entries * max(m, _LEAST_ROWS) * max(n, _LEAST_ROWS) * k
    workers = max(1, min(machine.core_count(), work // _WORK_PER_THREAD))
    rows, columns = _tile_shape(m, n, entries, workers, method.limits(m, n, k))
    tiles = -(-m // rows) * -(-n // columns)
    per_task = max(1, entries // (workers * _BATCH_TASKS_PER_WORKER))

    sizes = [x.scratch_bytes(min(rows, m), min(columns, n), k) for x in _variants(method)]
    areas = [round_up(max(area), CACHE_LINE) for area in zip(*sizes, strict=True)]
    finish = Finish.of(call)
    operands = jax.tree.leaves([call.a, call.b, *(getattr(call, name) for name, _ in finish.terms)])
    result = jax.ShapeDtypeStruct(call.shape, call.out_dtype)

    # `_target` reads the plan in this order.
    plan = [m, n, k, rows, columns, entries, per_task, *itertools.accumulate(areas[:-1], initial=0)]
    rank = len(call.batch_shape)
    plan += call.batch_shape
    for x in (*operands, result):
        entry_bytes = math.prod(x.shape[rank:]) * x.dtype.itemsize
        plan += [stride * entry_bytes for stride in batch_strides(x.shape[:rank])]
    with _generating:
        target = _target(method, finish, rank)
    return runtime.launch(
        target,
        operands,
        result,
        plan,
        tasks=tiles * -(-entries // per_task),
        workers=workers,
        scratch_bytes=sum(areas),
    )


def _variants(method: Method) -> list[Method]:
    """The method, and its twin for extreme MX scales: in float64 every scale is ordinary."""
    needs_twin = (method.a.format or method.b.format) and method.dtype != F64
    return [method, method.in_dtype(F64)] if needs_twin else [method]


def _tile_shape(m: int, n: int, entries: int, workers: int, limits: TileLimits) -> tuple[int, int]:
    """Divides the result evenly, into enough tiles to keep the threads equally busy."""
    sizes = m, n
    counts = [-(-size // largest) for size, largest in zip(sizes, limits.largest, strict=True)]
    while True:
        shape = [round_up(-(-sizes[i] // counts[i]), limits.multiple[i]) for i in (0, 1)]
        tasks = entries * math.prod(-(-sizes[i] // shape[i]) for i in (0, 1))
        is_even = tasks % workers == 0 or tasks >= 8 * workers
        enough = workers == 1 or (tasks >= workers * limits.tasks_per_worker and is_even)
        divisible = [i for i in (0, 1) if shape[i] > limits.multiple[i]]
        if enough or not divisible:
            return shape[0], shape[1]
        counts[max(divisible, key=shape.__getitem__)] += 1


@functools.cache
def _target(method: Method, finish: Finish, batch_rank: int) -> str:
    f = Function(method.machine, "task", runtime.KERNEL_PARAMETERS)
    buffers, plan, task, scratch = f.arguments
    numbers = (f.load(plan + 8 * i, I64) for i in itertools.count())
    m, n, k, tile_rows, tile_columns, entries, per_task = itertools.islice(numbers, 7)
    areas = tuple(scratch + offset for offset in itertools.islice(numbers, SCRATCH_AREAS))
    batch_shape = list(itertools.islice(numbers, batch_rank))

    # Neighbouring tasks share their columns of `b`, which is usually the larger operand.
    down, across = m.ceil_div(tile_rows), n.ceil_div(tile_columns)
    row, column = task % down * tile_rows, task // down % across * tile_columns
    rows = Span(row, (m - row).min(tile_rows))
    columns = Span(column, (n - column).min(tile_columns))
    first = task // (down * across) * per_task

    with f.range(first, (first + per_task).min(entries)) as entry:
        pointers = _entry_pointers(f, buffers, entry, batch_shape, numbers)
        a, b = _stored(method.a, pointers, m, k), _stored(method.b, pointers, n, k)
        terms = {name: next(pointers) for name, _ in finish.terms}
        output = finish.output(f, next(pointers), n, terms)

        def multiply(variant: Method) -> None:
            is_real = variant.dtype.kind != "c"
            epilogue = f.address(finisher(method.machine, finish, variant.dtype) if is_real else 0)
            f.call(
                variant.compile(), *Tile(a, b, rows, columns, k, areas, epilogue, output).flatten()
            )

        extreme = Variable(f, f.constant(0, I1))
        for twin in _variants(method)[1:]:
            for encoding, stored, span in ((method.a, a, rows), (method.b, b, columns)):
                if encoding.format:
                    finder = extreme_scale_finder(method.machine, encoding)
                    extreme.value |= f.call(finder, *stored, *span)
            with f.when(extreme.value):
                multiply(twin)
        with f.when(~extreme.value):
            multiply(method)
    variant = repr((method, finish, batch_rank))
    return runtime.register(method.machine, f.compile(), type(method).__name__.lower(), variant)


def _entry_pointers(
    f: Function, buffers: Value, entry: Value, batch_shape: list[Value], strides: Iterator[Value]
) -> Iterator[Value]:
    """Yields where each buffer in turn holds one batch entry."""
    indices: list[Value] = []
    for size in reversed(batch_shape[1:]):
        indices.insert(0, entry % size)
        entry //= size
    indices = [entry, *indices] if batch_shape else []
    for i in itertools.count():
        offset: Any = sum(index * next(strides) for index in indices)
        yield f.load(buffers + 8 * i, POINTER) + offset


def _stored(encoding: Encoding, pointers: Iterator[Value], free: Value, k: Value) -> Stored:
    data = next(pointers)
    scales = next(pointers) if encoding.format else data
    return Stored(data, scales, *((free, k) if encoding.k_is_columns else (k, free)))
