"""Multiplies a batch of small matrices, each where it lies or from one copy in cache."""

import dataclasses
import math

import jax
import numpy as np
from jax import Array

from jblas.lowering.cpu import batched, machine, tasks
from jblas.lowering.cpu.arithmetic import conjugate, times_i
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.builder import CACHE_LINE, Function, Variable
from jblas.lowering.cpu.codecs import load_dense, round_to
from jblas.lowering.cpu.finish import Finish, finisher
from jblas.lowering.cpu.packing import transposed
from jblas.lowering.cpu.tiles import round_up
from jblas.lowering.cpu.values import Value, type_for, vector
from jblas.primitives.dtypes import is_complex, real_dtype
from jblas.primitives.gemm import Gemm

LARGEST = 128
_MOST_ROWS = 8


@dataclasses.dataclass(frozen=True)
class _Plan:
    """What the code is specialised to. The register tile is `rows` by `vectors` of `lanes`.

    Complex matrices are multiplied as real ones: each row of `b` is followed by i times itself,
    for the imaginary parts of `a`. Types and columns then refer to the parts.

    Attributes:
      conjugates: for a complex product, whether `a` and `b` are conjugated.
      is_ragged: whether the last tile of a row hangs over the edge, and must be masked. Else
        vectors that would are moved back, to overlap those before them.
    """

    dtype: np.dtype
    a: np.dtype
    b: np.dtype
    b_is_transposed: bool
    rows: int
    vectors: int
    lanes: int
    is_ragged: bool
    conjugates: tuple[bool, ...]

    @property
    def parts(self) -> int:
        return 2 if self.conjugates else 1

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def _plan(call: Gemm) -> _Plan:
    host, (m, n, _) = machine.host(), call.mnk
    conjugates: tuple[bool, ...] = ()
    dtype, a, b = map(real_dtype, (call.raw_dtype, call.a.dtype, call.b.dtype))
    if is_complex(call.raw_dtype):
        n, conjugates = 2 * n, (call.trans_a == "C", call.trans_b == "C")
    lanes = min(host.vector_bytes // dtype.itemsize, max(4, 1 << (n - 1).bit_length()))
    vectors = _even_share(-(-n // lanes), max(3, host.registers // 8))
    rows = _even_share(m, min(_MOST_ROWS, host.registers * 3 // 4 // vectors))
    # Only AVX-512 has cheap masks.
    is_ragged = n % (vectors * lanes) != 0 and (host.has_avx512 or n < lanes)
    return _Plan(dtype, a, b, call.trans_b != "N", rows, vectors, lanes, is_ragged, conjugates)


def _even_share(total: int, most: int) -> int:
    return -(-total // -(-total // most))


def _transposed(call: Gemm) -> Gemm:
    """The call for the transposed result, which for one column fills the lanes better."""
    trans_a, trans_b = ("T" if flag == "N" else "N" for flag in (call.trans_b, call.trans_a))
    c = None if call.c is None else call.c.mT
    return call.replace(a=call.b, b=call.a, c=c, trans_a=trans_a, trans_b=trans_b)


def run(call: Gemm) -> Array:
    finish = Finish.of(call)
    if not Finish.can_fuse(call) and not finish.does_nothing:
        return call.finish(run(call.without_epilogue()))
    if (
        call.sizes["n"] == 1 < call.sizes["m"]
        and call.bias is None
        and not is_complex(call.raw_dtype)
    ):
        return run(_transposed(call)).mT
    (m, n, k), plan, entries = call.mnk, _plan(call), math.prod(call.batch_shape)
    width = round_up(n * plan.parts, plan.width)
    counts = m * k + plan.lanes, round_up(k * plan.parts, plan.lanes) * width, m * width
    a_bytes, b_bytes, sums_bytes = (round_up(x * plan.dtype.itemsize, CACHE_LINE) for x in counts)
    traffic = entries * (m * k + k * n + m * n) * call.raw_dtype.itemsize
    return batched.run(
        _multiply_small,
        (plan, finish),
        jax.tree.leaves([call.a, call.b, *(getattr(call, name) for name, _ in finish.terms)]),
        jax.ShapeDtypeStruct(call.shape, call.out_dtype),
        batch_rank=len(call.batch_shape),
        sizes=[m, n, k, *((k, 1) if call.trans_a == "N" else (1, m)), a_bytes, a_bytes + b_bytes],
        workers=max(batched.workers_for(traffic), tasks.workers_for(entries, m, n, k)),
        scratch_bytes=a_bytes + b_bytes + sums_bytes,
    )


def _multiply_small(task: Task, plan: _Plan, finish: Finish) -> None:
    f, (a, b, *terms, result), size = task.f, task.pointers, plan.dtype.itemsize
    m, n, k, row_step, k_step, b_offset, sums_offset = task.sizes(7)
    lanes, parts, n = plan.lanes, plan.parts, n * plan.parts
    padded, out_dtype = round_up(n, plan.width), real_dtype(finish.out_dtype)
    wide = vector(type_for(plan.dtype), lanes)
    if plan.a != plan.dtype:
        _widen(f, plan, task.scratch, a, plan.a, m * k)
        a = task.scratch
    b_stride, b_is_ragged = n, plan.is_ragged
    is_converted = plan.b_is_transposed or plan.b != plan.dtype or plan.conjugates
    if is_converted or (b_is_ragged and not f.can_mask(wide)):
        _copy_b(f, plan, task.scratch + b_offset, padded, b, n, k)
        b, b_stride, b_is_ragged = task.scratch + b_offset, padded, False
    sums, is_plain = task.scratch + sums_offset, not finish.terms and not finish.activation

    def inside(column: Value, is_ragged: bool) -> Value | None:
        return (n - column).min(lanes).max(0) if is_ragged else None

    with f.range(0, n, plan.width) as j, f.range(0, m, plan.rows) as step:
        # The last tile overlaps the one before, so that none is short.
        i = step.min(m - plan.rows)
        columns = [j + v * lanes for v in range(plan.vectors)]
        columns = columns if plan.is_ragged else [c.min(n - lanes) for c in columns]
        totals = {
            cell: Variable(f, f.constant(0, wide)) for cell in np.ndindex(plan.rows, plan.vectors)
        }
        with f.range(0, k) as t:
            for part in range(parts):
                line = b + (t * parts + part) * b_stride * size
                ys = [f.load(line + c * size, wide, inside(c, b_is_ragged)) for c in columns]
                for (r, v), total in totals.items():
                    place = ((i + r) * row_step + t * k_step) * parts + part
                    x = f.load(a + place * size, wide.element)
                    total.value = f.multiply_add(x.splat(lanes), ys[v], total.value)
        for (r, v), total in totals.items():
            if is_plain:
                at = result + ((i + r) * n + columns[v]) * out_dtype.itemsize
                f.store(at, round_to(total.value, out_dtype), inside(columns[v], plan.is_ragged))
            else:
                f.store(sums + ((i + r) * padded + columns[v]) * size, total.value)

    if not is_plain:
        output = finish.output(f, result, n, dict(zip(dict(finish.terms), terms, strict=True)))
        f.call(finisher(f.machine, finish, plan.dtype), output, sums, padded * size, 0, m, 0, n)


def _widen(
    f: Function, plan: _Plan, to: Value, source: Value, stored: np.dtype, length: Value
) -> None:
    for i, count in f.chunks(length, plan.lanes):
        x = load_dense(f, source + i * stored.itemsize, stored, plan.dtype, plan.lanes, count)
        f.store(to + i * plan.dtype.itemsize, x)


def _copy_b(
    f: Function, plan: _Plan, to: Value, stride: Value, b: Value, n: Value, k: Value
) -> None:
    """Writes `b` as [k, n] in the type of the sums. What lies past column n is arbitrary."""
    size, stored, lanes, parts = plan.dtype.itemsize, plan.b, plan.lanes, plan.parts

    def load(index: Value, count: Value | None) -> Value:
        return load_dense(f, b + index * stored.itemsize, stored, plan.dtype, lanes, count)

    def store(t: Value, j: Value, x: Value) -> None:
        for part, line in enumerate(_with_turned(x, *plan.conjugates) if parts > 1 else [x]):
            f.store(to + ((t * parts + part) * stride + j) * size, line)

    if not plan.b_is_transposed:
        with f.range(0, k) as t:
            for j, count in f.chunks(n, lanes):
                store(t, j, load(t * n + j, count))
        return
    with f.range(0, n, lanes) as j:
        for t, count in f.chunks(k * parts, lanes):
            rows = [(j + r).min(n - parts) for r in range(0, lanes, parts)]
            for r, line in enumerate(transposed([load(row * k + t, count) for row in rows])):
                store(t // parts + r, j, line)


def _with_turned(x: Value, conjugates_a: bool, conjugates_b: bool) -> list[Value]:
    """What the real and the imaginary part of an entry of `a` multiply."""
    x = conjugate(x) if conjugates_b else x
    return [x, times_i(x, negated=conjugates_a)]
