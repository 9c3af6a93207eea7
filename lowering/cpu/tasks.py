"""Runs a gemm as tasks, each of which multiplies one tile of some batch entries."""

import itertools
import math
from collections.abc import Iterable, Iterator

import jax
from jax import Array

from jblas.lowering.cpu import batched, machine
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.builder import CACHE_LINE, Function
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
_SMALL_RESULT, _DEEP = 128 * 128, 16


def run(call: Gemm, method: Method) -> Array:
    """Computes a call with `method`, and with its epilogue fused where the dtypes allow."""
    (m, n, k), entries = call.mnk, math.prod(call.batch_shape)
    # A small result has too few tiles for the threads, so they share the contraction.
    is_deep = entries * m * n <= _SMALL_RESULT and k >= _DEEP * max(m, n) and not call.mx_operands
    pieces = workers_for(entries, m, n, k) if is_deep else 1
    if pieces > 1:
        sums = _run_tiles(call.without_epilogue(), method, -(-k // pieces))
        return call.finish(sums.reshape(*sums.shape[:-2], -1, m, n).sum(-3))
    if not Finish.can_fuse(call) and not Finish.of(call).does_nothing:
        return call.finish(_run_tiles(call.without_epilogue(), method, k))
    return _run_tiles(call, method, k)


def _run_tiles(call: Gemm, method: Method, depth: int) -> Array:
    """The sums over each `depth` terms of the contraction follow one another down the result."""
    (m, n, k), entries = call.mnk, math.prod(call.batch_shape)
    workers, pieces = workers_for(entries, m, n, k), -(-k // depth)
    rows, columns = tile_shape(m, n, entries, 1 if pieces > 1 else workers, method.limits(m, n, k))
    tiles = -(-m // rows) * -(-n // columns)

    areas = scratch_areas(
        x.scratch_bytes(min(rows, m), min(columns, n), k) for x in variants(method)
    )
    finish = Finish.of(call)
    operands = jax.tree.leaves([call.a, call.b, *(getattr(call, name) for name, _ in finish.terms)])
    return batched.run(
        _tile_task,
        (method, finish),
        operands,
        jax.ShapeDtypeStruct((*call.batch_shape, pieces * m, n), call.out_dtype),
        batch_rank=len(call.batch_shape),
        sizes=[m, n, k, depth, rows, columns, *itertools.accumulate(areas[:-1], initial=0)],
        parts=tiles * pieces,
        workers=workers,
        scratch_bytes=sum(areas),
    )


def workers_for(entries: int, m: int, n: int, k: int) -> int:
    work = entries * max(m, _LEAST_ROWS) * max(n, _LEAST_ROWS) * k
    return max(1, min(machine.core_count(), work // _WORK_PER_THREAD))


def scratch_areas(needs: Iterable[tuple[int, ...]]) -> list[int]:
    """The sizes of scratch areas that meet the needs of several methods."""
    return [round_up(max(area), CACHE_LINE) for area in zip(*needs, strict=True)]


def variants(method: Method) -> list[Method]:
    """The method, and its twin for extreme MX scales: in float64 every scale is ordinary."""
    needs_twin = (method.a.format or method.b.format) and method.dtype != F64
    return [method, method.in_dtype(F64)] if needs_twin else [method]


def tile_shape(m: int, n: int, entries: int, workers: int, limits: TileLimits) -> tuple[int, int]:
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
        counts[max(divisible, key=lambda i: shape[i] * limits.aspect**i)] += 1


def _tile_task(task: Task, method: Method, finish: Finish) -> None:
    f, pointers = task.f, iter(task.pointers)
    m, n, k, depth, tile_rows, tile_columns, *offsets = task.sizes(6 + SCRATCH_AREAS)
    areas = tuple(task.scratch + offset for offset in offsets)

    index = task.parts - 1 - task.part if method.last_tile_first else task.part
    pieces = k.ceil_div(depth)
    rows, columns = tile_spans(index // pieces, m, n, tile_rows, tile_columns)
    piece = index % pieces

    a, b = (
        _from_term(x, stored(x, pointers, free, k), piece * depth)
        for x, free in ((method.a, m), (method.b, n))
    )
    terms = {name: next(pointers) for name, _ in finish.terms}
    output = finish.output(f, next(pointers) + piece * m * n * finish.out_dtype.itemsize, n, terms)

    tile = Tile(a, b, rows, columns, (k - piece * depth).min(depth), areas, f.address(0), output)
    extreme = has_extreme_scales(f, method, tile)
    for twin in variants(method)[1:]:
        with f.when(extreme):
            multiply(f, twin, finish, tile)
    with f.when(~extreme):
        multiply(f, method, finish, tile)


def _from_term(encoding: Encoding, matrix: Stored, term: Value) -> Stored:
    """Skips the start of the contraction. For an MX matrix, `term` must be 0."""
    step = encoding.dtype.itemsize * (1 if encoding.k_is_columns else matrix.columns)
    return matrix._replace(data=matrix.data + term * step)


def tile_spans(index: Value, m: Value, n: Value, height: Value, width: Value) -> tuple[Span, Span]:
    # Neighbouring tasks share their columns of `b`, which is usually the larger operand.
    down = m.ceil_div(height)
    row, column = index % down * height, index // down * width
    return Span(row, (m - row).min(height)), Span(column, (n - column).min(width))


def multiply(f: Function, method: Method, finish: Finish, tile: Tile) -> None:
    """Generates the call that computes a tile, and fills in its epilogue."""
    is_real = method.dtype.kind != "c"
    epilogue = f.address(finisher(method.machine, finish, method.dtype) if is_real else 0)
    f.call(method.compile(), *tile._replace(epilogue=epilogue).flatten())


def has_extreme_scales(f: Function, method: Method, tile: Tile) -> Value:
    """Whether a tile needs the method's twin."""
    extreme = f.constant(0, I1)
    for encoding, matrix, span in ((method.a, tile.a, tile.rows), (method.b, tile.b, tile.columns)):
        if encoding.format and len(variants(method)) > 1:
            bounds = method.ordinary_scales(encoding.format)
            extreme |= f.call(
                extreme_scale_finder(method.machine, encoding, *bounds), *matrix, *span
            )
    return extreme


def stored(encoding: Encoding, pointers: Iterator[Value], free: Value, k: Value) -> Stored:
    data = next(pointers)
    scales = next(pointers) if encoding.format else data
    tensor_scales = next(pointers) if encoding.has_tensor_scales else data
    return Stored(data, scales, tensor_scales, *((free, k) if encoding.k_is_columns else (k, free)))
