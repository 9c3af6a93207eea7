"""Vector arithmetic that reads the same for real and complex numbers.

A complex number takes two neighbouring lanes, as in memory. One number is a vector of one or two.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jblas.lowering.cpu.builder import Function, Variable
from jblas.lowering.cpu.codecs import load_dense
from jblas.lowering.cpu.values import Value, type_for, vector
from jblas.primitives.dtypes import is_complex, real_dtype

# Vectors that a loop takes at once, so that several sums are in flight.
_UNROLL = 4


def swap_parts(x: Value) -> Value:
    return x.shuffle([i ^ 1 for i in range(x.lanes)])


def conjugate(x: Value) -> Value:
    return x * ([1, -1] * (x.lanes // 2))


def times_i(x: Value, negated: bool) -> Value:
    return conjugate(swap_parts(x)) if negated else swap_parts(conjugate(x))


class Numbers:
    """Generates arithmetic in `dtype`. Pointers are indexed by entry, and counts are of entries."""

    def __init__(self, f: Function, dtype: np.dtype) -> None:
        self.f, self.dtype, self.real = f, dtype, real_dtype(dtype)
        self.lanes_per_entry = 2 if is_complex(dtype) else 1
        self.per_vector = f.machine.vector_bytes // dtype.itemsize

    def zeros(self, entries: int) -> Value:
        return self.f.constant(0, vector(type_for(self.real), entries * self.lanes_per_entry))

    def load(
        self, start: Value, index: Any, entries: int = 1, count: Any = None, stored: Any = None
    ) -> Value:
        """Loads `entries` numbers stored as `stored`, or the first `count` of them and zeros."""
        stored = self.dtype if stored is None else stored
        lanes = entries * self.lanes_per_entry
        at = start + index * stored.itemsize
        return load_dense(self.f, at, real_dtype(stored), self.real, lanes, self._lanes(count))

    def store(self, start: Value, index: Any, x: Value, count: Value | None = None) -> None:
        self.f.store(start + index * self.dtype.itemsize, x, self._lanes(count))

    def _lanes(self, count: Value | None) -> Value | None:
        return None if count is None else count * self.lanes_per_entry

    def steps(
        self, start: Value, stop: Value, unrolled: bool = True
    ) -> Iterator[tuple[Value, int, Value | None]]:
        """Walks a range, yielding (index, entries, count): wide steps, vectors, then a part."""
        f, wide = self.f, _UNROLL * self.per_vector
        middle = start + (stop - start) // wide * wide if unrolled else start
        if unrolled:
            with f.range(start, middle, wide) as index:
                yield index, wide, None
        for offset, count in f.chunks(stop - middle, self.per_vector):
            yield middle + offset, self.per_vector, count

    def clear(self, start: Value, first: Value, stop: Value) -> None:
        for index, entries, count in self.steps(first, stop):
            self.store(start, index, self.zeros(entries), count)

    def repeat(self, number: Value, entries: int) -> Value:
        return number.shuffle([*range(self.lanes_per_entry)] * entries)

    def real_part(self, x: Value) -> Value:
        if self.lanes_per_entry == 1:
            return x
        return x.shuffle([x.lanes if i % 2 else i for i in range(x.lanes)], x.like(0))

    def one(self, like: Value) -> Value:
        return self.real_part(like.like(1))

    def multiply_add(self, a: Value, b: Value, total: Value, conjugate_a: bool = False) -> Value:
        if self.lanes_per_entry == 1:
            return self.f.multiply_add(a, b, total)
        real, imag = (a.shuffle([i & ~1 | part for i in range(a.lanes)]) for part in (0, 1))
        turned = times_i(b, conjugate_a)
        return self.f.multiply_add(imag, turned, self.f.multiply_add(real, b, total))

    def divide(self, x: Value, divisor: Value) -> Value:
        if self.lanes_per_entry == 1:
            return x / divisor
        # Scaling first keeps the squared modulus in range.
        scale = abs(divisor).max(abs(swap_parts(divisor)))
        unit = divisor / scale
        squares = unit * unit
        return self.multiply_add(unit, x / scale, x.like(0), True) / (squares + swap_parts(squares))


class Total:
    """Combines the vectors of `Numbers.steps` into `lanes` lanes, by default with addition."""

    def __init__(
        self,
        numbers: Numbers,
        initial: Value,
        lanes: int,
        combine: Callable[..., Value] = operator.add,
    ) -> None:
        widths = [n * numbers.per_vector * numbers.lanes_per_entry for n in (1, _UNROLL)]
        self._running = {n: Variable(numbers.f, initial.splat(n)) for n in widths}
        self._lanes, self._combine = lanes, combine

    def running(self, like: Value) -> Variable:
        return self._running[like.lanes]

    def include(self, x: Value) -> None:
        self.running(x).value = self._combine(self.running(x).value, x)

    def result(self) -> Value:
        narrow, wide = (running.value for running in self._running.values())
        return self._folded(self._combine(narrow, self._folded(wide, narrow.lanes)), self._lanes)

    def _folded(self, x: Value, lanes: int) -> Value:
        while x.lanes > lanes:
            x = self._combine(*x.split(x.lanes // 2))
        return x


class DotProduct(Total):
    def __init__(self, numbers: Numbers) -> None:
        super().__init__(numbers, numbers.zeros(1).lane(0), numbers.lanes_per_entry)
        self._numbers = numbers

    def add(self, a: Value, b: Value, conjugate_a: bool = False) -> None:
        running = self.running(a)
        running.value = self._numbers.multiply_add(a, b, running.value, conjugate_a)
