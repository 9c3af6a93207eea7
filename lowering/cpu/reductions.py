"""Reductions in one pass: a kernel reduces each chunk of a vector, and XLA combines the chunks."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.lowering.cpu import batched
from jblas.lowering.cpu.arithmetic import DotProduct, Numbers, Total, swap_parts
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.builder import CACHE_LINE, Variable
from jblas.lowering.cpu.elementwise import emit
from jblas.lowering.cpu.values import Value, type_for
from jblas.lowering.kernel import Kernel, Target
from jblas.primitives.dtypes import bits_dtype, compute_dtype, real_dtype
from jblas.primitives.reductions import (
    Asum,
    Dot,
    Extremum,
    Nrm2,
    Reduction,
    complex_size,
    norm_scale,
    size_key,
)

# A chunk stays in the first-level cache, where a second pass costs little.
_CHUNK = 4096
_CHUNKS_PER_PART = 16

# Each call walks one chunk, and yields the count of a short step and a vector of each operand.
Walk = Callable[[], Iterator[tuple[Any, ...]]]


def _dot(numbers: Numbers, walk: Walk, conjugates: bool) -> Value:
    total = DotProduct(numbers)
    for _, x, y in walk():
        total.add(x, y, conjugates)
    return total.result()


def _asum(numbers: Numbers, walk: Walk) -> Value:
    total = Total(numbers, numbers.zeros(1).lane(0), 1)
    for _, x in walk():
        total.include(abs(x))
    return total.result()


def _nrm2(numbers: Numbers, walk: Walk) -> Value:
    f, zero, info = numbers.f, numbers.zeros(1).lane(0), np.finfo(numbers.real)

    def sum_of_squares(scale: Value | None) -> Value:
        squares = Total(numbers, zero, 1)
        for _, x in walk():
            scaled = x if scale is None else x * scale.lane(0).splat(x.lanes)
            squares.include(scaled * scaled)
        return squares.result()

    plain = sum_of_squares(None)
    norm = Variable(f, f.square_root(plain))
    # From this sum up, the squares that underflow are far below its rounding error.
    least = math.sqrt(info.smallest_normal)
    with f.when(~((plain.lane(0) >= least) & (plain.lane(0) < math.inf))):
        largest = Total(numbers, zero, 1, Value.max)
        for _, x in walk():
            largest.include(abs(x))
        scale = emit(f, norm_scale, largest.result())
        norm.value = f.square_root(sum_of_squares(scale)) / scale
    return norm.value


def _greatest_key(numbers: Numbers, walk: Walk, greatest: bool) -> Value:
    f, integer = numbers.f, bits_dtype(numbers.real)
    least = np.iinfo(integer).min
    best = Total(numbers, f.constant(least, type_for(integer)), 1, Value.max)
    for count, x in walk():
        if numbers.lanes_per_entry == 2:
            x = emit(f, complex_size, x, swap_parts(x))
        keys = emit(f, functools.partial(size_key, greatest=greatest), x)
        if count is not None:
            keys = f.first_lanes(keys.type, count * numbers.lanes_per_entry).select(keys, least)
        best.include(keys)
    return best.result()


_REDUCERS: dict[str, Callable[[Numbers, Walk], Value]] = {
    "dot": functools.partial(_dot, conjugates=False),
    "dotc": functools.partial(_dot, conjugates=True),
    "asum": _asum,
    "nrm2": _nrm2,
    "iamax": functools.partial(_greatest_key, greatest=True),
    "iamin": functools.partial(_greatest_key, greatest=False),
}


def _reduce_chunks(task: Task, routine: str, stored: np.dtype, result_dtype: np.dtype) -> None:
    f, numbers, n = task.f, Numbers(task.f, compute_dtype(stored)), task.size(0)
    *vectors, result = task.pointers
    first = task.part * _CHUNKS_PER_PART
    with f.range(first, (first + _CHUNKS_PER_PART).min(n.ceil_div(_CHUNK))) as chunk:

        def walk() -> Iterator[tuple[Any, ...]]:
            start = chunk * _CHUNK
            for i, entries, count in numbers.steps(start, (start + _CHUNK).min(n)):
                ahead = (i + _CHUNK) * stored.itemsize
                for offset in range(0, entries * stored.itemsize, CACHE_LINE):
                    for x in vectors:
                        f.prefetch(x + ahead + offset, into_first_level=False)
                yield count, *(numbers.load(x, i, entries, count, stored) for x in vectors)

        f.store(result + chunk * result_dtype.itemsize, _REDUCERS[routine](numbers, walk))


def _run(call: Reduction, target: Target) -> Array:
    n, wide = call.sizes["n"], compute_dtype(call.x.dtype)
    real = real_dtype(wide)
    dtype = {Dot: wide, Asum: real, Nrm2: real, Extremum: bits_dtype(real)}[type(call)]
    chunks, vectors = -(-n // _CHUNK), list(call.operands.values())
    partial = batched.run(
        _reduce_chunks,
        (call.routine, call.x.dtype, dtype),
        vectors,
        jax.ShapeDtypeStruct((*call.batch_shape, chunks), dtype),
        batch_rank=len(call.batch_shape),
        sizes=[n],
        workers=batched.workers_for(
            math.prod(call.batch_shape) * n * len(vectors) * call.x.dtype.itemsize
        ),
        parts=-(-chunks // _CHUNKS_PER_PART),
    )
    if isinstance(call, Nrm2) and chunks > 1:
        return _run(call.replace(x=partial), target)
    if not isinstance(call, Extremum):
        return partial.sum(-1).astype(call.out_dtype)
    # The first chunk with the greatest key holds the answer.
    start = partial.argmax(-1).astype(call.out_dtype) * _CHUNK
    offsets = lax.broadcasted_iota(call.out_dtype, (*start.shape, min(n, _CHUNK)), start.ndim)
    places = start[..., None] + offsets
    chunk = jnp.take_along_axis(call.x, places, -1, mode="clip")
    return start + call.replace(x=chunk).reference()


def _declines_auto(call: Reduction, _: Target) -> str | None:
    n = call.sizes["n"]
    # XLA reads each vector twice for a norm, however short it is.
    if isinstance(call, Nrm2) and n >= 8:
        n *= math.prod(call.batch_shape)
    # A search ends with XLA's search of one chunk, so it needs several to gain.
    if n < (4 if isinstance(call, Extremum) else 1) * _CHUNK:
        return "XLA can fuse a short reduction with its neighbours"
    return None


REDUCTION_KERNELS = [Kernel("chunks", "native", _run, lambda *_: None, _declines_auto)]
