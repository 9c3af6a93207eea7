"""Level 2 on a stored triangle, by lines.

A line is a contiguous run that ends or starts at the diagonal: a row in full storage, and a column
in packed storage or in band storage that has been transposed. It gives a dot product or a scaled
addition, or in a symmetric matrix both, so each entry is read once.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jblas.lowering.cpu import batched
from jblas.lowering.cpu.arithmetic import DotProduct, Numbers
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.builder import CACHE_LINE, Variable
from jblas.lowering.cpu.values import Value
from jblas.primitives.dtypes import is_complex
from jblas.primitives.on_vectors import OnVectors
from jblas.primitives.product import Update
from jblas.primitives.structure import BAND, FULL, HERMITIAN, PACKED, Structure

_PREFETCH_BYTES = 2048
_GROUP_PREFETCH_BYTES = 512


class Line(NamedTuple):
    """Entry `j` of a line is entry `base + j` of storage. `start:stop` leaves out the diagonal."""

    base: Value
    start: Value
    stop: Value


def _ends_at_diagonal(structure: Structure) -> bool:
    return (structure.uplo == "L") == (structure.storage == FULL)


def line_of(structure: Structure, index: Value, n: Value, reach: Value) -> Line:
    """`reach` is how far from the diagonal the triangle extends."""
    before = _ends_at_diagonal(structure)
    if structure.storage == FULL:
        base = index * n
    elif structure.storage == PACKED:
        base = index * (index + 1 if before else 2 * n - index - 1) // 2
    else:
        base = (index + 1 if before else index) * reach
    if before:
        return Line(base, (index - reach).max(0), index)
    return Line(base, index + 1, (index + reach + 1).min(n))


def _even_parts(structure: Structure, n: int, parts: int) -> list[int]:
    """The lines at which to cut a triangle into parts of equal area."""
    cuts = [round(n * math.sqrt(part / parts)) for part in range(parts + 1)]
    return cuts if _ends_at_diagonal(structure) else [n - cut for cut in reversed(cuts)]


def matrix_and_rows(call: OnVectors) -> tuple[Array, Array, tuple[int, ...]]:
    """Returns operands in which each vector is a batch entry, and the shape of that batch."""
    a = call.a.astype(call.raw_dtype) if is_complex(call.raw_dtype) else call.a
    rows = call.as_rows(call.x).astype(call.raw_dtype)
    batch = jnp.broadcast_shapes(a.shape[: rows.ndim - 2], rows.shape[:-2])
    return jnp.expand_dims(a, len(batch)), rows, (*batch, rows.shape[-2])


def true_diagonal(numbers: Numbers, structure: Structure, stored: Value) -> Value:
    if structure.unit:
        return numbers.one(stored)
    return numbers.real_part(stored) if structure.kind == HERMITIAN else stored


def multiply(call: OnVectors) -> Array:
    """For full and packed storage. Each part of the triangle adds into a vector of its own."""
    (a, x, batch), n = matrix_and_rows(call), call.sizes["n"]
    entries = math.prod(batch)
    workers = batched.workers_for(entries * n * n // 2 * a.dtype.itemsize)
    parts = 1 if workers == 1 else -(-2 * workers // entries)
    partial = batched.run(
        _multiply_lines,
        (call.structure, call.transposed, a.dtype, x.dtype),
        [a, x],
        jax.ShapeDtypeStruct((*batch, parts, n), x.dtype),
        batch_rank=len(batch),
        sizes=[n, *_even_parts(call.structure, n, parts)],
        workers=workers,
        parts=parts,
    )
    if parts > 1:
        # With a sum of its own, XLA would hand the program to another thread, for tens of µs.
        total = jax.ShapeDtypeStruct((*batch, 1, n), x.dtype)
        partial = batched.run(
            _add_parts,
            (x.dtype,),
            [partial],
            total,
            batch_rank=len(batch),
            sizes=[n, parts],
            workers=1,
        )
    return call.finish(call.from_rows(partial.squeeze(-2)))


def _add_parts(task: Task, dtype: np.dtype) -> None:
    f, numbers, (partial, result), (n, parts) = (
        task.f,
        Numbers(task.f, dtype),
        task.pointers,
        task.sizes(2),
    )
    for j, count in f.chunks(n, numbers.per_vector):
        total = Variable(f, numbers.zeros(numbers.per_vector))
        with f.range(0, parts) as part:
            total.value += numbers.load(partial, part * n + j, numbers.per_vector, count)
        numbers.store(result, j, total.value, count)


def solve(call: OnVectors) -> Array:
    (a, x, batch), n, structure = matrix_and_rows(call), call.sizes["n"], call.structure
    is_band = structure.storage == BAND
    solved = batched.run(
        _solve_lines,
        (structure.replace(bands=(0, 0)), call.transposed, a.dtype, x.dtype),
        [jnp.broadcast_to(x, (*batch, n)), a.mT if is_band else a],
        jax.ShapeDtypeStruct((*batch, n), x.dtype),
        batch_rank=len(batch),
        sizes=[n, sum(structure.bands) if is_band else n],
        workers=batched.workers_for(math.prod((*batch, *a.shape[len(batch) :])) * a.dtype.itemsize),
        in_place=True,
    )
    return call.finish(call.from_rows(solved))


def _takes_dots(structure: Structure, transposed: bool) -> bool:
    return (structure.storage == FULL) != transposed


class Walker:
    """Generates passes over some neighbouring lines, which add to or read the same vectors.

    Several lines at once load and store the vectors less often, and keep more reads in flight.
    """

    def __init__(
        self,
        numbers: Numbers,
        structure: Structure,
        stored: np.dtype,
        a: Value,
        ahead: Any = _GROUP_PREFETCH_BYTES,
    ) -> None:
        """`ahead` is how many bytes on to prefetch."""
        self.numbers, self.structure, self.stored = numbers, structure, stored
        self.a, self.ahead = a, ahead
        is_hermitian, is_row = structure.kind == HERMITIAN, structure.storage == FULL
        self.conjugate_in_dots = is_hermitian and not is_row
        self.conjugate_in_sums = is_hermitian and is_row

    def entry(self, line: Line, j: Value) -> Value:
        return self.numbers.load(self.a, line.base + j, stored=self.stored)

    def in_groups(self, take: Callable[[Value, int], None], start: Value, stop: Value) -> None:
        """Generates `take(first, count)` for as many lines as fit the registers, then for one."""
        f = self.numbers.f
        together = f.machine.registers // (4 * self.numbers.lanes_per_entry)
        rest = stop - (stop - start) % together
        with f.range(start, rest, together) as i:
            take(i, together)
        with f.range(rest, stop) as i:
            take(i, 1)

    def walk(
        self, lines: list[Line], dotted: Value | None, added: tuple[Value, list[Value]] | None
    ) -> list[Value]:
        """Returns dot products with `dotted`, and adds multiples of the lines to a vector.

        It leaves out the corner by the diagonal, which not all of the lines reach.

        Args:
          added: that vector, and a factor for each line.
        """
        numbers, itemsize = self.numbers, self.stored.itemsize
        dots = [DotProduct(numbers) for _ in lines]
        for j, entries, count in numbers.steps(lines[-1].start, lines[0].stop, len(lines) == 1):
            total = None if added is None else numbers.load(added[0], j, entries, count)
            for index, (line, dot) in enumerate(zip(lines, dots, strict=True)):
                for offset in range(0, entries * itemsize, CACHE_LINE):
                    numbers.f.prefetch(self.a + (line.base + j) * itemsize + self.ahead + offset)
                values = numbers.load(self.a, line.base + j, entries, count, self.stored)
                if dotted is not None:
                    dot.add(values, numbers.load(dotted, j, entries, count), self.conjugate_in_dots)
                if added is not None and total is not None:
                    factor = numbers.repeat(added[1][index], entries)
                    total = numbers.multiply_add(values, factor, total, self.conjugate_in_sums)
            if added is not None and total is not None:
                numbers.store(added[0], j, total, count)
        return [dot.result() for dot in dots]


def _multiply_lines(
    task: Task, structure: Structure, transposed: bool, stored: np.dtype, dtype: np.dtype
) -> None:
    f, numbers, (a, x, partial), n = task.f, Numbers(task.f, dtype), task.pointers, task.size(0)
    y = partial + task.part * n * dtype.itemsize
    numbers.clear(y, f.constant(0), n)
    dots = structure.is_mirrored or _takes_dots(structure, transposed)
    adds = structure.is_mirrored or not dots
    walker = Walker(numbers, structure, stored, a)

    def add_lines(first: Value, count: int) -> None:
        lines = [line_of(structure, first + r, n, n) for r in range(count)]
        xs = [numbers.load(x, first + r) for r in range(count)]
        sums = walker.walk(lines, x if dots else None, (y, xs) if adds else None)
        for pair in itertools.combinations(range(count), 2):
            r, j = pair[::-1] if _ends_at_diagonal(structure) else pair
            entry = walker.entry(lines[r], first + j)
            if dots:
                sums[r] = numbers.multiply_add(entry, xs[j], sums[r], walker.conjugate_in_dots)
            if adds:
                sums[j] = numbers.multiply_add(entry, xs[r], sums[j], walker.conjugate_in_sums)
        for r, line in enumerate(lines):
            diagonal = true_diagonal(numbers, structure, walker.entry(line, first + r))
            own = (
                xs[r] + sums[r]
                if structure.unit
                else numbers.multiply_add(diagonal, xs[r], sums[r])
            )
            numbers.store(y, first + r, numbers.load(y, first + r) + own)

    walker.in_groups(add_lines, task.size(task.part + 1), task.size(task.part + 2))


def _solve_lines(
    task: Task, structure: Structure, transposed: bool, stored: np.dtype, dtype: np.dtype
) -> None:
    f, numbers, (_, a, x), (n, reach) = task.f, Numbers(task.f, dtype), task.pointers, task.sizes(2)
    dots, backward = _takes_dots(structure, transposed), (structure.uplo == "U") != transposed
    next_line = n * (-stored.itemsize if backward else stored.itemsize)
    walker = Walker(
        numbers, structure, stored, a, next_line if structure.storage == FULL else _PREFETCH_BYTES
    )
    with f.range(0, n) as step:
        i = n - 1 - step if backward else step
        line, x_i = line_of(structure, i, n, reach), numbers.load(x, i)
        if dots:
            x_i -= walker.walk([line], x, None)[0]
        if not structure.unit:
            x_i = numbers.divide(x_i, walker.entry(line, i))
        numbers.store(x, i, x_i)
        if not dots:
            walker.walk([line], None, (x, [-x_i]))


def update(call: Update) -> Array:
    """For a packed triangle, or for one of full storage if there is no `beta`."""
    call = call.with_real_alpha()
    dtype, n, batch = call.epilogue_dtype, call.sizes["n"], call.batch_shape
    u, v = (
        jnp.concatenate(jnp.broadcast_arrays(*map(call.as_rows, side)), -2).astype(dtype)
        for side in zip(*call.pairs(), strict=True)
    )
    if call.alpha is not None:
        alpha = call.alpha[..., None, None]
        u, v = jnp.where(alpha == 0, 0, alpha * u), jnp.where(alpha == 0, 0, v)
    u, v = (v, u) if call.structure.storage == FULL else (u, v)
    old = [] if call.c is None else [call.scale(call.beta, call.c).astype(dtype)]
    is_idle = jnp.array(call.returns_at_once() & bool(old), ndmin=len(call.shape))
    workers = batched.workers_for(math.prod(call.shape) * dtype.itemsize * u.shape[-2])
    parts = -(-2 * workers // math.prod(batch))
    total = batched.run(
        _update_lines,
        (call.structure, dtype),
        [u, v, is_idle, *old],
        jax.ShapeDtypeStruct(call.shape, dtype),
        batch_rank=len(batch),
        sizes=[n, u.shape[-2], *_even_parts(call.structure, n, parts)],
        workers=workers,
        parts=parts,
    )
    return total.astype(call.out_dtype)


def _update_lines(task: Task, structure: Structure, dtype: np.dtype) -> None:
    f, numbers, (u, v, is_idle, *old, result) = task.f, Numbers(task.f, dtype), task.pointers
    n, terms = task.sizes(2)
    with f.range(task.size(task.part + 2), task.size(task.part + 3)) as j, f.range(0, terms) as t:
        line, factor = line_of(structure, j, n, n), numbers.load(v, t * n + j)
        source = (t > 0).select(result, old[0]) if old else result
        start, stop = line.start.min(j), line.stop.max(j + 1)
        if structure.storage == FULL:
            rest = (stop, n) if _ends_at_diagonal(structure) else (f.constant(0), start)
            with f.when(t.equals(0)):
                for i, entries, count in numbers.steps(*rest):
                    kept = numbers.load(source, line.base + i, entries, count)
                    numbers.store(result, line.base + i, kept if old else kept.like(0), count)
        for i, entries, count in numbers.steps(start, stop):
            total = numbers.load(source, line.base + i, entries, count)
            total = total if old else (t > 0).select(total, 0)
            column = numbers.load(u, t * n + i, entries, count)
            total = numbers.multiply_add(numbers.repeat(factor, entries), column, total)
            numbers.store(result, line.base + i, total, count)
        if structure.kind == HERMITIAN:
            with f.when(f.byte(is_idle).equals(0)):
                diagonal = numbers.load(result, line.base + j)
                numbers.store(result, line.base + j, numbers.real_part(diagonal))
