"""Level 2 on band storage, in which each diagonal is contiguous."""

import math

import jax
import numpy as np
from jax import Array

from jblas.lowering.cpu import batched, lines
from jblas.lowering.cpu.arithmetic import Numbers
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.builder import Variable
from jblas.lowering.cpu.values import Value
from jblas.primitives.on_vectors import OnVectors
from jblas.primitives.structure import HERMITIAN, Structure

# So much of the result stays in the first-level cache while every diagonal passes.
_CHUNK = 2048
# With more diagonals than this, it pays to transpose them into lines.
_NARROW = 24


def multiply(call: OnVectors) -> Array:
    length = call.sizes["n" if call.transposed else "m"]
    return _run(call, _multiply_diagonals, length, -(-length // _CHUNK))


def solve(call: OnVectors) -> Array:
    if sum(call.structure.bands) > _NARROW:
        return lines.solve(call)
    return _run(call, _solve_narrow, call.sizes["n"], 1)


def _run(call: OnVectors, generate: batched.Generator, length: int, parts: int) -> Array:
    (ab, x, batch), structure = lines.matrix_and_rows(call), call.structure
    rows = batched.run(
        generate,
        (structure.replace(bands=(0, 0), rows=None), call.transposed, ab.dtype, x.dtype),
        [ab, x],
        jax.ShapeDtypeStruct((*batch, length), x.dtype),
        batch_rank=len(batch),
        sizes=[call.sizes["m"], call.sizes["n"], *structure.bands],
        workers=batched.workers_for(math.prod((*batch, *ab.shape[-2:])) * ab.dtype.itemsize),
        parts=parts,
    )
    return call.finish(call.from_rows(rows))


def _multiply_diagonals(
    task: Task, structure: Structure, transposed: bool, stored: np.dtype, dtype: np.dtype
) -> None:
    f, numbers = task.f, Numbers(task.f, dtype)
    ab, x, y = task.pointers
    m, n, kl, ku = task.sizes(4)
    first = task.part * _CHUNK
    end = (first + _CHUNK).min(n if transposed else m)
    numbers.clear(y, first, end)

    def add(offset: Value, flipped: bool) -> None:
        """Adds the diagonal that holds A[j + offset, j], or its transpose."""
        to, source = (0, offset) if flipped else (offset, 0)
        start = (first - to).max(0).max(-offset)
        stop = (end - to).min(n).min(m - offset)
        for j, entries, count in numbers.steps(start, stop.max(start)):
            values = numbers.load(ab, (offset + ku) * n + j, entries, count, stored)
            values = offset.equals(0).select(
                lines.true_diagonal(numbers, structure, values), values
            )
            terms = (
                values,
                numbers.load(x, j + source, entries, count),
                numbers.load(y, j + to, entries, count),
            )
            total = numbers.multiply_add(*terms, flipped and structure.kind == HERMITIAN)
            numbers.store(y, j + to, total, count)

    with f.range(-ku, kl + 1) as offset:
        add(offset, transposed)
        if structure.is_mirrored:
            with f.when(~offset.equals(0)):
                add(offset, True)


def _solve_narrow(
    task: Task, structure: Structure, transposed: bool, stored: np.dtype, dtype: np.dtype
) -> None:
    f, numbers = task.f, Numbers(task.f, dtype)
    ab, b, x = task.pointers
    _, n, kl, ku = task.sizes(4)
    backward = (structure.uplo == "U") != transposed
    with f.range(0, n) as step:
        i = n - 1 - step if backward else step
        rest = Variable(f, numbers.load(b, i))
        # The newest unknown comes last, so that only one addition waits for it.
        with f.range(-step.min(kl + ku), 0) as back:
            j = i - back if backward else i + back
            place = (ku + j - i) * n + i if transposed else (ku + i - j) * n + j
            entry = numbers.load(ab, place, stored=stored)
            rest.value = numbers.multiply_add(-entry, numbers.load(x, j), rest.value)
        if not structure.unit:
            rest.value = numbers.divide(rest.value, numbers.load(ab, ku * n + i, stored=stored))
        numbers.store(x, i, rest.value)
