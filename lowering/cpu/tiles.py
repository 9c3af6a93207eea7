"""What the ways of multiplying one tile of the result have in common."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jblas.lowering.cpu.builder import CACHE_LINE, Function, Native
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.matrices import STORED_PARAMETERS, Encoding, Stored
from jblas.lowering.cpu.packing import transposer
from jblas.lowering.cpu.values import I64, POINTER, Value, type_for, vector
from jblas.primitives.mx.formats import BLOCK, MXFormat

SCRATCH_AREAS = 4


class Span(NamedTuple):
    start: Value
    size: Value


def pieces(f: Function, span: Span, size: Any, backward: bool = False) -> Iterator[Span]:
    """Generates a loop over a span, cut every `size` from its start."""
    count = span.size.ceil_div(size)
    with f.range(0, count) as index:
        offset = (count - 1 - index if backward else index) * size
        yield Span(span.start + offset, (span.size - offset).min(size))


class Tile(NamedTuple):
    """The arguments of a tile function: a part of the result, with all of the contraction.

    A tile starts at multiples of 32, so on the edge of an MX block.
    """

    a: Stored
    b: Stored
    rows: Span
    columns: Span
    k: Value
    scratch: tuple[Value, ...]
    # The compiled epilogue and its first argument; see `finish.py`.
    epilogue: Value
    output: Value

    def flatten(self) -> list[Value]:
        groups = *self.a, *self.b, *self.rows, *self.columns
        return [*groups, self.k, *self.scratch, self.epilogue, self.output]

    def finish(self, f: Function, sums: Value, stride: Any, rows: Span, columns: Span) -> None:
        """Applies the epilogue to row-major sums, and writes them to their place in the result."""
        f.call(self.epilogue, self.output, sums, stride, *rows, *columns)

    def finish_transposed(
        self,
        f: Function,
        dtype: np.dtype,
        sums: Value,
        stride: Any,
        rows: Span,
        columns: Span,
        staging: Value,
    ) -> None:
        """As `finish`, for sums that hold each column of the result in a row.

        `staging` needs room for 32 padded rows of the result.
        """
        lanes, staging_stride = (
            f.machine.vector_bytes // dtype.itemsize,
            padded_stride(columns.size, dtype),
        )
        with f.range(0, rows.size, BLOCK) as i:
            with f.range(0, columns.size, lanes) as j:
                to, source = staging + j * dtype.itemsize, sums + j * stride + i * dtype.itemsize
                f.call(transposer(f.machine, dtype), to, staging_stride, source, stride, BLOCK)
            self.finish(
                f,
                staging,
                staging_stride,
                Span(rows.start + i, (rows.size - i).min(BLOCK)),
                columns,
            )


def tile_function(machine: Machine, name: str) -> tuple[Function, Tile]:
    parameters = [*STORED_PARAMETERS * 2, *[I64] * 5, *[POINTER] * (SCRATCH_AREAS + 2)]
    f = Function(machine, name, parameters)
    x = iter(f.arguments)

    def take(count: int) -> tuple[Value, ...]:
        return tuple(itertools.islice(x, count))

    matrices = [Stored(*take(len(STORED_PARAMETERS))) for _ in "ab"]
    spans = Span(*take(2)), Span(*take(2))
    return f, Tile(matrices[0], matrices[1], *spans, next(x), take(SCRATCH_AREAS), *x)


class TileLimits(NamedTuple):
    """How a method wants the result divided. Each pair is (rows, columns).

    Attributes:
      aspect: how many times taller than wide a tile is best.
    """

    largest: tuple[int, ...]
    multiple: tuple[int, ...] = (BLOCK, BLOCK)
    tasks_per_worker: int = 1
    aspect: int = 1


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to multiply a tile, for one pair of encodings.

    Attributes:
      dtype: that of the sums.
      triangle: "L" or "U" if only that triangle is wanted. The rest may be left undefined.
      paired: whether it multiplies pairs of bf16, which must hold both operands exactly.
    """

    machine: Machine
    dtype: np.dtype
    a: Encoding
    b: Encoding
    triangle: str | None = dataclasses.field(default=None, kw_only=True)
    paired: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.dtype.itemsize

    @property
    def last_tile_first(self) -> bool:
        """Whether later tiles have more work. Threads end together if the most starts first."""
        return self.triangle == "U"

    def depth(self, k: Any) -> Any:
        """The lanes that `k` terms of the contraction take, once decoded."""
        return round_up(k, BLOCK) // 2 if self.paired else k

    def dividing(self, limits: TileLimits) -> TileLimits:
        """Cuts a triangle into tall strips: they pack `b` once, and pair off into equal work."""
        return limits._replace(tasks_per_worker=2, aspect=4) if self.triangle else limits

    def trimmed(self, f: Function, tile: Tile) -> Tile:
        """Drops the rows and columns of a tile that miss the triangle, and returns if all do."""
        if not self.triangle:
            return tile
        order = 1 if self.triangle == "L" else -1
        late, early = (tile.rows, tile.columns)[::order]
        start = late.start.max(early.start)
        end = late.start + late.size
        spans = Span(start, end - start), Span(early.start, early.size.min(end - early.start))
        rows, columns = spans[::order]
        with f.when((rows.size <= 0) | (columns.size <= 0)):
            f.return_()
        return tile._replace(rows=rows, columns=columns)

    def reaching(self, columns: Span, rows: Span, multiple: int = 1) -> Span:
        """A tile's columns that meet the triangle in some rows, starting at a `multiple`."""
        if self.triangle == "L":
            return Span(columns.start, columns.size.min(rows.start + rows.size - columns.start))
        if self.triangle == "U":
            skipped = (rows.start - columns.start).max(0) // multiple * multiple
            return Span(columns.start + skipped, columns.size - skipped)
        return columns

    def zeros(self, f: Function) -> Value:
        return f.constant(0, vector(type_for(self.dtype), self.lanes))

    def ordinary_scales(self, fmt: MXFormat) -> tuple[int, int]:
        """The scales that it gets right. The others are left to its twin in float64."""
        return fmt.ordinary_scales

    def in_dtype(self, dtype: np.dtype) -> "Method":
        return dataclasses.replace(self, dtype=dtype, paired=False)

    def limits(self, m: int, n: int, k: int) -> TileLimits:
        raise NotImplementedError

    def scratch_bytes(self, rows: int, columns: int, k: int) -> tuple[int, ...]:
        """The sizes of `Tile.scratch` for tiles of up to this size."""
        raise NotImplementedError

    def compile(self) -> Native:
        raise NotImplementedError


def round_up(size: Any, multiple: int) -> Any:
    return (size + multiple - 1) // multiple * multiple


def padded_stride(entries: Any, dtype: np.dtype, multiple: int = BLOCK) -> Any:
    """The bytes per row of a scratch matrix. The extra line keeps rows in different cache sets."""
    return round_up(entries, multiple) * dtype.itemsize + CACHE_LINE
