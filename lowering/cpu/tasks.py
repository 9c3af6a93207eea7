"""Runs a gemm as tasks, each of which multiplies one tile of some batch entries."""

import itertools
import math
from collections.abc import Iterator

import jax
from jax import Array

from jblas.lowering.cpu import batched, machine
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.builder import CACHE_LINE, Variable
from jblas.lowering.cpu.finish import Finish, finisher
from jblas.lowering.cpu.matrices import Encoding, Stored
from jblas.lowering.cpu.scale_check import extreme_scale_finder
from jblas.lowering.cpu.tiles import SCRATCH_AREAS, Method, Span, Tile, TileLimits, round_up
from jblas.lowering.cpu.values import I1, Value
from jblas.primitives.dtypes import F64
from jblas.primitives.gemm import Gemm

# Multiply-adds that repay waking one more thread. A few rows take as long as about eight.
_WORK_PER_THREAD = 2_000_000
_LEAST_ROWS = 8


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

    sizes = [x.scratch_bytes(min(rows, m), min(columns, n), k) for x in _variants(method)]
    areas = [round_up(max(area), CACHE_LINE) for area in zip(*sizes, strict=True)]
    finish = Finish.of(call)
    operands = jax.tree.leaves([call.a, call.b, *(getattr(call, name) for name, _ in finish.terms)])
    return batched.run(
        _tile_task,
        (method, finish),
        operands,
        jax.ShapeDtypeStruct(call.shape, call.out_dtype),
        batch_rank=len(call.batch_shape),
        sizes=[m, n, k, rows, columns, *itertools.accumulate(areas[:-1], initial=0)],
        parts=tiles,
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


def _tile_task(task: Task, method: Method, finish: Finish) -> None:
    f, pointers = task.f, iter(task.pointers)
    m, n, k, tile_rows, tile_columns, *offsets = task.sizes(5 + SCRATCH_AREAS)
    areas = tuple(task.scratch + offset for offset in offsets)

    # Neighbouring tasks share their columns of `b`, which is usually the larger operand.
    down = m.ceil_div(tile_rows)
    tile = task.parts - 1 - task.part if method.last_tile_first else task.part
    row, column = tile % down * tile_rows, tile // down * tile_columns
    rows = Span(row, (m - row).min(tile_rows))
    columns = Span(column, (n - column).min(tile_columns))

    a, b = _stored(method.a, pointers, m, k), _stored(method.b, pointers, n, k)
    terms = {name: next(pointers) for name, _ in finish.terms}
    output = finish.output(f, next(pointers), n, terms)

    def multiply(variant: Method) -> None:
        is_real = variant.dtype.kind != "c"
        epilogue = f.address(finisher(method.machine, finish, variant.dtype) if is_real else 0)
        f.call(variant.compile(), *Tile(a, b, rows, columns, k, areas, epilogue, output).flatten())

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


def _stored(encoding: Encoding, pointers: Iterator[Value], free: Value, k: Value) -> Stored:
    data = next(pointers)
    scales = next(pointers) if encoding.format else data
    return Stored(data, scales, *((free, k) if encoding.k_is_columns else (k, free)))
