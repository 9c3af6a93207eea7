"""Applies the epilogue to sums that are still in cache, and writes them to the result."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jblas.lowering.cpu import elementwise
from jblas.lowering.cpu.builder import Function, Native
from jblas.lowering.cpu.codecs import load_dense, round_to
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.values import I64, POINTER, Value
from jblas.primitives.dtypes import BF16, F16, F32
from jblas.primitives.epilogue import WithEpilogue, finish_tile

TERMS = ("alpha", "c", "beta", "bias")


@dataclasses.dataclass(frozen=True)
class Finish:
    """An epilogue. `terms` has the name and dtype of each operand that is present."""

    dtype: np.dtype
    terms: tuple[tuple[str, np.dtype], ...]
    activation: str | None
    out_dtype: np.dtype

    @staticmethod
    def can_fuse(call: WithEpilogue) -> bool:
        narrower = (BF16, F16) if call.raw_dtype == F32 else ()
        stays = call.epilogue_dtype == call.raw_dtype and call.raw_dtype.kind != "c"
        return stays and call.out_dtype in (call.raw_dtype, *narrower)

    @staticmethod
    def of(call: WithEpilogue) -> "Finish":
        terms = tuple((name, x.dtype) for name, x in call.operands.items() if name in TERMS)
        return Finish(call.raw_dtype, terms, call.activation, call.out_dtype)

    @property
    def does_nothing(self) -> bool:
        return not self.terms and not self.activation and self.out_dtype == self.dtype

    def output(self, f: Function, result: Value, n: Value, pointers: dict[str, Value]) -> Value:
        """Gathers what the compiled epilogue needs to know about one batch entry."""
        itemsize = f.constant(self.out_dtype.itemsize)
        fields = [result, n, itemsize, *(pointers[name] for name, _ in self.terms)]
        output = f.stack(I64, len(fields))
        for i, field in enumerate(fields):
            f.store(output + 8 * i, field)
        return output


class Result(NamedTuple):
    """The result matrix of one batch entry."""

    start: Value
    columns: Value
    itemsize: Value

    @staticmethod
    def of(f: Function, output: Value) -> "Result":
        return Result(f.load(output, POINTER), f.load(output + 8, I64), f.load(output + 16, I64))

    def at(self, row: Value, column: Value) -> Value:
        return self.start + (row * self.columns + column) * self.itemsize


@functools.cache
def finisher(machine: Machine, finish: Finish, sums_dtype: np.dtype) -> Native:
    """Compiles `(output, sums, sums_stride, row, rows, column, columns)`."""
    f = Function(machine, "finish", [POINTER, POINTER, I64, I64, I64, I64, I64])
    output, sums, sums_stride, first_row, rows, first_column, columns = f.arguments
    result, n, _ = Result.of(f, output)
    pointers = [f.load(output + 8 * (3 + i), POINTER) for i in range(len(finish.terms))]
    terms = {name: (p, dtype) for (name, dtype), p in zip(finish.terms, pointers, strict=True)}
    lanes = machine.vector_bytes // finish.dtype.itemsize

    def load(start: Value, dtype: np.dtype, index: Value, count: Value | None) -> Value:
        return load_dense(f, start + index * dtype.itemsize, dtype, finish.dtype, lanes, count)

    factors: dict[str, Value] = {
        name: load_dense(f, *terms[name], finish.dtype, 1, None).lane(0).splat(lanes)
        for name in ("alpha", "beta")
        if name in terms
    }
    epilogue = functools.partial(finish_tile, activation=finish.activation)
    with f.range(0, rows) as i:
        for j, count in f.chunks(columns, lanes):
            column = first_column + j
            indices = {"bias": column, "c": (first_row + i) * n + column}
            arguments = {"raw": load(sums + i * sums_stride, sums_dtype, j, count), **factors}
            for name in indices.keys() & terms.keys():
                arguments[name] = load(*terms[name], indices[name], count)
            value = round_to(elementwise.emit(f, epilogue, **arguments), finish.out_dtype)
            f.store(result + indices["c"] * finish.out_dtype.itemsize, value, count)
    return f.compile()
