"""The CPU kernels of grouped_gemm and of its gradient, on the tile functions of gemm."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jblas.lowering.complex import from_real_products
from jblas.lowering.cpu import batched, crossovers, tasks
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.blocked import Blocked
from jblas.lowering.cpu.builder import Function, Variable, libc
from jblas.lowering.cpu.finish import Finish
from jblas.lowering.cpu.gemm import method_fields, skinny_method
from jblas.lowering.cpu.skinny import Skinny
from jblas.lowering.cpu.tiles import SCRATCH_AREAS, Method, Span, Tile, pieces, round_up
from jblas.lowering.cpu.values import I32, I64, Value
from jblas.lowering.kernel import Kernel
from jblas.primitives.gemm import Gemm
from jblas.primitives.grouped import GroupedGemm, GroupedOuter

# Where a task's columns start: on the edge of an MX block, and of every method's panels.
_COLUMNS = 128
_TASKS_PER_WORKER = 4
# Rows are shared out only if there are too few columns, and no finer than this.
_LEAST_HEIGHT = 96


def _methods(gemm: Gemm) -> list[Method]:
    """Returns the methods that a group can need, from that for the fewest rows on."""
    fields, m = method_fields(gemm), gemm.sizes["m"]
    ladder = [skinny_method(gemm, few, mirrored=False) for few in (1, 2, 4, 8, 16)]
    needed: list[Method] = []
    for method in ladder:
        needed.append(method)
        if m <= method.few:
            return needed
    return [*needed, Blocked(**fields, paired=crossovers.can_pair(gemm))]


def _run_gemm(call: GroupedGemm) -> Array:
    finish = Finish.of(call)
    if not Finish.can_fuse(call) and not finish.does_nothing:
        return call.finish(_run_gemm(call.without_epilogue()))
    (m, n, k), groups, entries = call.mnk, call.sizes["g"], math.prod(call.batch_shape)
    methods = _methods(jax.eval_shape(GroupedGemm.one_group, call))
    # The sizes are not known yet: all rows may be in one group, or spread over this many.
    spread = min(m, groups)
    workers = tasks.workers_for(entries * spread, -(-m // spread), n, k)
    across = max(workers, -(-workers * _TASKS_PER_WORKER // (entries * spread)))
    width = round_up(-(-n // (across if workers > 1 else 1)), _COLUMNS)
    across = -(-n // width)
    down = -(-workers // across)
    height = min(m, methods[-1].limits(m, n, k).largest[0], round_up(-(-m // down), _LEAST_HEIGHT))
    widths = [method.limits(m, n, k).largest[1] for method in methods]
    areas = tasks.scratch_areas(
        variant.scratch_bytes(height, min(most, width, n), k)
        for method, most in zip(methods, widths, strict=True)
        for variant in tasks.variants(method)
    )

    # The rows past the last group make one more, which is filled with zeros.
    offsets = jnp.insert(call.offsets(), groups + 1, m, -1)
    strip_ends = jnp.cumsum((jnp.diff(offsets) - 1) // height + 1, -1, jnp.int32)
    by_group = jax.tree.leaves([call.b, call.bias])
    strides = [math.prod(x.shape[len(call.batch_shape) + 1 :]) * x.dtype.itemsize for x in by_group]
    if call.bias is not None and not call.bias_per_group:
        strides[-1] = 0
    starts = itertools.accumulate(areas[:-1], initial=0)
    return batched.run(
        _gemm_task,
        (tuple(methods), finish),
        [offsets, strip_ends, call.a, *by_group],
        jax.ShapeDtypeStruct(call.shape, call.out_dtype),
        batch_rank=len(call.batch_shape),
        sizes=[groups, n, k, height, width, *starts, *widths, *strides],
        parts=across * min(m, spread + 1 + m // height),
        workers=workers,
        scratch_bytes=sum(areas),
    )


def _gemm_task(task: Task, methods: tuple[Method, ...], finish: Finish) -> None:
    f, (offsets, strip_ends, a, *by_group, result) = task.f, task.pointers
    numbers = iter(task.sizes(5 + SCRATCH_AREAS + len(methods) + len(by_group)))
    groups, n, k, height, width = itertools.islice(numbers, 5)
    areas = tuple(task.scratch + offset for offset in itertools.islice(numbers, SCRATCH_AREAS))
    widths = list(itertools.islice(numbers, len(methods)))

    strip, column = task.part // n.ceil_div(width), task.part % n.ceil_div(width) * width
    columns = Span(column, (n - column).min(width))
    group = _count_at_most(f, strip_ends, groups + 1, strip)
    with f.when(group <= groups):
        # A group's strips are equally high, and counted from its last.
        start, end = _entry(f, offsets, group), _entry(f, offsets, group + 1)
        count = (end - start).ceil_div(height)
        index = _entry(f, strip_ends, group) - 1 - strip
        first, last = (start + (end - start) * i // count for i in (index, index + 1))
        rows, result = (
            Span(f.constant(0), last - first),
            result + first * n * finish.out_dtype.itemsize,
        )
        with f.when(group.equals(groups)):
            _fill_with_zeros(f, result, n, rows, columns, finish)
        with f.when(group < groups):
            pointers = iter([pointer + group * next(numbers) for pointer in by_group])
            a += first * methods[0].a.bytes_of(k)
            matrices = (
                tasks.stored(methods[0].a, iter([a]), rows.size, k),
                tasks.stored(methods[0].b, pointers, n, k),
            )
            output = finish.output(f, result, n, {name: next(pointers) for name, _ in finish.terms})
            tile = Tile(*matrices, rows, columns, k, areas, f.address(0), output)
            _multiply(f, methods, widths, finish, tile)


def _multiply(
    f: Function, methods: tuple[Method, ...], widths: list[Value], finish: Finish, tile: Tile
) -> None:
    """Runs the first method that takes the tile's rows, or the last one's twin."""
    rank = sum((tile.rows.size > x.few).select(1, 0) for x in methods[:-1] if isinstance(x, Skinny))
    rank = tasks.has_extreme_scales(f, methods[0], tile).select(len(methods), rank)
    choices = [*methods, *tasks.variants(methods[-1])[1:]]
    for index, (method, width) in enumerate(zip(choices, [*widths, widths[-1]], strict=False)):
        with f.when(rank.equals(index)):
            for columns in pieces(f, tile.columns, width):
                tasks.multiply(f, method, finish, tile._replace(columns=columns))


def _run_outer(call: GroupedOuter) -> Array:
    finish = Finish.of(call)
    if not Finish.can_fuse(call) and not finish.does_nothing:
        return call.finish(_run_outer(call.without_epilogue()))
    (m, n, k), groups, gemm = call.mnk, call.sizes["g"], call.one_group()
    method = Blocked(**method_fields(gemm), paired=crossovers.can_pair(gemm))
    entries = math.prod(call.batch_shape) * groups
    # Writing the result takes as long as a few rows would.
    workers = tasks.workers_for(entries, k, n, max(8, m // groups))
    height, width = tasks.tile_shape(k, n, 1, workers, method.limits(k, n, m))
    areas = tasks.scratch_areas([method.scratch_bytes(min(height, k), min(width, n), m)])
    offsets = call.offsets()
    # The groups are the last batch axis.
    return batched.run(
        _outer_task,
        (method, finish),
        [offsets[..., :-1], offsets[..., 1:], call.a[..., None, :, :], call.b[..., None, :, :]],
        jax.ShapeDtypeStruct(call.shape, call.out_dtype),
        batch_rank=len(call.batch_shape) + 1,
        sizes=[k, n, height, width, *itertools.accumulate(areas[:-1], initial=0)],
        parts=-(-k // height) * -(-n // width),
        workers=workers,
        scratch_bytes=sum(areas),
    )


def _outer_task(task: Task, method: Method, finish: Finish) -> None:
    f, (start, end, a, b, result) = task.f, task.pointers
    k, n, height, width, *offsets = task.sizes(4 + SCRATCH_AREAS)
    start, end = _entry(f, start, 0), _entry(f, end, 0)
    rows, columns = tasks.tile_spans(task.part, k, n, height, width)
    with f.when(start.equals(end)):
        _fill_with_zeros(f, result, n, rows, columns, finish)
    with f.when(start < end):
        a_rows, b_rows = (
            tasks.stored(encoding, iter([x + start * encoding.bytes_of(size)]), size, end - start)
            for encoding, x, size in ((method.a, a, k), (method.b, b, n))
        )
        areas = tuple(task.scratch + offset for offset in offsets)
        output = finish.output(f, result, n, {})
        tile = Tile(a_rows, b_rows, rows, columns, end - start, areas, f.address(0), output)
        tasks.multiply(f, method, finish, tile)


def _entry(f: Function, table: Value, index: Value | int) -> Value:
    return f.load(table + 4 * index, I32).convert(I64)


def _count_at_most(f: Function, ascending: Value, length: Value, limit: Value) -> Value:
    low, high = Variable(f, f.constant(0)), Variable(f, length)
    with f.while_(lambda: low.value < high.value):
        middle = (low.value + high.value) // 2
        counts = _entry(f, ascending, middle) <= limit
        low.value, high.value = (
            counts.select(middle + 1, low.value),
            counts.select(high.value, middle),
        )
    return low.value


def _fill_with_zeros(
    f: Function, result: Value, n: Value, rows: Span, columns: Span, finish: Finish
) -> None:
    with f.range(rows.start, rows.start + rows.size) as row:
        start = result + (row * n + columns.start) * finish.out_dtype.itemsize
        f.call(libc("memset"), start, f.constant(0, I32), columns.size * finish.out_dtype.itemsize)


def _kernel(name: str, run: Callable[[Any], Array]) -> Kernel[Any]:
    return Kernel(name, "native", lambda call, _: from_real_products(call, run), lambda *_: None)


GROUPED_KERNELS = {
    "grouped": [_kernel("grouped", _run_gemm)],
    "grouped_outer": [_kernel("grouped_outer", _run_outer)],
}
