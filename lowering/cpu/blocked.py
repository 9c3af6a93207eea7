"""Multiplies a tile with many rows and columns, as in Goto's algorithm.

For each chunk of the contraction, `b` is decoded into panels that stay in the second-level cache,
and `a` a strip at a time. A register tile then sweeps the panels. Scratch is padded, so the inner
loop has no edges: what it computes past them is never written out.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jblas.lowering.cpu.builder import CACHE_LINE, Function, Native, Variable
from jblas.lowering.cpu.finish import Result
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.matrices import Reader
from jblas.lowering.cpu.packing import add_products, expander, transposer
from jblas.lowering.cpu.tiles import (
    Method,
    Span,
    Tile,
    TileLimits,
    padded_stride,
    pieces,
    round_up,
    tile_function,
)
from jblas.lowering.cpu.values import I1, I64, POINTER, Value, type_for, vector
from jblas.primitives.mx.formats import BLOCK

# Rows of `a` decoded at once: whole MX blocks, and whole register tiles.
_STRIP = 96
_UNROLL = 2
_PREFETCH_BYTES = 512


@dataclasses.dataclass(frozen=True)
class Blocked(Method):
    @property
    def register_tile(self) -> tuple[int, int]:
        """(rows, vectors)."""
        return (12, 2) if self.machine.has_avx512 else (6, 4) if self.machine.is_arm else (6, 2)

    @property
    def panel(self) -> int:
        return self.register_tile[1] * self.lanes

    @property
    def chunk(self) -> int:
        """The length of the contraction that is decoded at once."""
        return 512 if self.paired else 256

    def limits(self, m: int, n: int, k: int) -> TileLimits:
        # Half of the second-level cache, which is 1 MiB or more where there is AVX-512.
        panel_bytes = (512 if self.machine.has_avx512 else 256) * 1024
        # A short contraction leaves room to write longer runs of the result.
        depth = self.depth(min(max(k, self.chunk // 4), self.chunk))
        columns = panel_bytes // (depth * self.dtype.itemsize)
        multiples = BLOCK, max(BLOCK, self.panel)
        return self.dividing(TileLimits((11 * _STRIP, columns), multiples))

    def sums_stride(self, columns: Any) -> Any:
        return padded_stride(columns, self.dtype, max(BLOCK, self.panel))

    @property
    def strip_strides(self) -> tuple[int, int]:
        """The bytes between rows, and between steps, in a decoded strip of `a`."""
        if self.a.k_is_columns:
            return padded_stride(self.depth(self.chunk), self.dtype), self.dtype.itemsize
        return self.dtype.itemsize, padded_stride(_STRIP, self.dtype)

    def scratch_bytes(self, rows: int, columns: int, k: int) -> tuple[int, ...]:
        depth = round_up(self.depth(min(k, self.chunk)), BLOCK)
        rows, (row_stride, step_stride) = round_up(rows, self.register_tile[0]), self.strip_strides
        return (
            (depth + 1) * self.sums_stride(columns),
            max(min(rows, _STRIP) * row_stride, depth * step_stride),
            (rows if k > self.chunk else self.register_tile[0]) * self.sums_stride(columns),
            self.lanes * padded_stride(depth, self.dtype),
        )

    @functools.cache  # noqa: B019 (the code lives as long as the process)
    def compile(self) -> Native:
        f, tile = tile_function(self.machine, "blocked")
        sums = tile.scratch[2]
        tile = self.trimmed(f, tile)
        sums_stride = self.sums_stride(tile.columns.size)

        with f.range(0, tile.k, self.chunk) as k_start:
            ks = Span(k_start, (tile.k - k_start).min(self.chunk))
            is_last = (k_start + ks.size).equals(tile.k)
            self.pack_b(f, tile, ks)
            for rows, a in self.row_groups(f, tile, tile.rows, ks):
                # With one chunk, sums are finished at once and their place can be reused.
                line = (tile.k > self.chunk).select(rows.start - tile.rows.start, 0)
                columns = self.reaching(tile.columns, rows, self.panel)
                skipped = columns.start - tile.columns.start
                at = sums + line * sums_stride + skipped * self.dtype.itemsize
                steps = Span(f.constant(0), self.depth(ks.size))
                self.sweep(f, tile, at, a, rows, columns, ks, steps, k_start > 0, is_last)
                with f.when(is_last):
                    tile.finish(f, at, sums_stride, rows, columns)
        return f.compile()

    def row_groups(
        self, f: Function, tile: Tile, rows: Span, ks: Span, backward: bool = False
    ) -> Iterator[tuple[Span, Value]]:
        """Decodes `a` a strip at a time, and yields each register tile's rows and their address."""
        expand, strip = (
            expander(self.machine, self.a, self.dtype, self.paired, None),
            tile.scratch[1],
        )
        for strip_rows in pieces(f, rows, _STRIP, backward):
            window = (*strip_rows, *ks) if self.a.k_is_columns else (*ks, *strip_rows)
            f.call(expand, strip, max(self.strip_strides), 0, *tile.a, *window)
            for some in pieces(f, strip_rows, self.register_tile[0], backward):
                yield some, strip + (some.start - strip_rows.start) * self.strip_strides[0]

    def panel_stride(self, ks: Span) -> Value:
        # The extra step keeps the panels, which are filled side by side, in different cache sets.
        return (round_up(self.depth(ks.size), BLOCK) + 1) * self.panel * self.dtype.itemsize

    def sweep(
        self,
        f: Function,
        tile: Tile,
        sums: Value,
        a: Value,
        rows: Span,
        columns: Span,
        ks: Span,
        steps: Span,
        accumulate: Value,
        is_last: Value,
    ) -> None:
        """Multiplies one group of rows with the panels that hold `columns`, for some steps."""
        (tall, vectors), strides = self.register_tile, self.strip_strides
        compiled = functools.partial(
            _sweep, self.machine, self.dtype, self.paired, strides, vectors
        )
        sums_stride, panel_stride = self.sums_stride(tile.columns.size), self.panel_stride(ks)
        panels = tile.scratch[0] + (columns.start - tile.columns.start) // self.panel * panel_stride
        panels += steps.start * self.panel * self.dtype.itemsize
        a += steps.start * strides[1]
        soon = self._needed_soon(f, tile._replace(columns=columns), rows.start, ks, is_last)
        rest = panels, panel_stride, columns.size, steps.size, accumulate, *soon
        short = tall // 3
        with f.when(rows.size > tall - short):
            f.call(compiled(tall), sums, sums_stride, a, *rest)
        with f.when(rows.size <= tall - short), f.range(0, rows.size, short) as i:
            f.call(compiled(short), sums + i * sums_stride, sums_stride, a + i * strides[0], *rest)

    def _needed_soon(
        self, f: Function, tile: Tile, row: Value, ks: Span, is_last: Value
    ) -> list[Value]:
        """What a sweep should fetch into cache: its start, and the bytes per row and per vector.

        That is the sweep's part of the result if it forms the last sums, or else of the next strip.
        """
        result, a = Result.of(f, tile.output), Reader(f, self.a, tile.a)
        written = [
            result.at(row, tile.columns.start),
            result.columns * result.itemsize,
            result.itemsize * self.lanes,
        ]
        if not self.a.k_is_columns:
            return [written[0], *(is_last.select(step, 0) for step in written[1:])]
        vectors = tile.columns.size.ceil_div(self.lanes)
        read = [
            a.row(row + _STRIP).data + self.a.bytes_of(ks.start),
            a.stride,
            self.a.bytes_of(ks.size).ceil_div(vectors).min(self.machine.vector_bytes),
        ]
        return [is_last.select(*choices) for choices in zip(written, read, strict=True)]

    def pack_b(self, f: Function, tile: Tile, ks: Span) -> None:
        panels, staging, panel_stride = tile.scratch[0], tile.scratch[3], self.panel_stride(ks)
        line_stride = self.panel * self.dtype.itemsize
        if not self.b.k_is_columns:
            expand = expander(self.machine, self.b, self.dtype, self.paired, self.panel)
            f.call(expand, panels, line_stride, panel_stride, *tile.b, *ks, *tile.columns)
            return
        expand = expander(self.machine, self.b, self.dtype, self.paired, None)
        depth = self.depth(ks.size)
        stride = padded_stride(depth, self.dtype)
        with f.range(0, tile.columns.size, self.lanes) as j:
            rows = tile.columns.start + j, (tile.columns.size - j).min(self.lanes)
            f.call(expand, staging, stride, 0, *tile.b, *rows, *ks)
            to = panels + j // self.panel * panel_stride + j % self.panel * self.dtype.itemsize
            f.call(transposer(self.machine, self.dtype), to, line_stride, staging, stride, depth)


@functools.cache
def _sweep(
    machine: Machine,
    dtype: np.dtype,
    paired: bool,
    a_strides: tuple[int, int],
    vectors: int,
    rows: int,
) -> Native:
    """Compiles the loop that multiplies `rows` decoded rows of `a` with every panel of `b`."""
    f = Function(
        machine, "sweep", [POINTER, I64, POINTER, POINTER, I64, I64, I64, I1, POINTER, I64, I64]
    )
    sums, sums_stride, a, panels, panel_stride, columns, depth, accumulate = f.arguments[:8]
    soon, soon_row_step, soon_vector_step = f.arguments[8:]
    size, lanes = machine.vector_bytes, machine.vector_bytes // dtype.itemsize
    scalar = type_for(dtype)
    wide = vector(scalar, lanes)

    with f.range(0, columns.ceil_div(vectors * lanes)) as panel:
        b = panels + panel * panel_stride
        cells = [(i, v) for i in range(rows) for v in range(vectors)]
        homes = {(i, v): sums + i * sums_stride + (panel * vectors + v) * size for i, v in cells}
        totals = {cell: Variable(f, f.constant(0, wide)) for cell in cells}
        for (i, v), home in homes.items():
            if v * size % CACHE_LINE == 0:
                f.prefetch(home, into_first_level=False)
                column = panel * vectors + v
                f.prefetch(
                    soon + i * soon_row_step + column * soon_vector_step, into_first_level=False
                )

        def step(k: Value) -> None:
            line = b + k * (vectors * size)
            ys = [f.load(line + v * size, wide) for v in range(vectors)]
            for offset in range(0, vectors * size, CACHE_LINE):
                f.prefetch(line + offset + _PREFETCH_BYTES)
            for i in range(rows):
                x = f.load(a + k * a_strides[1] + i * a_strides[0], scalar).splat(lanes)
                for v, y in enumerate(ys):
                    totals[i, v].value = add_products(f, x, y, totals[i, v].value, paired)

        unrolled = depth // _UNROLL * _UNROLL
        with f.range(0, unrolled, _UNROLL) as k:
            for offset in range(_UNROLL):
                step(k + offset)
        with f.range(unrolled, depth) as k:
            step(k)
        with f.when(accumulate):
            for cell, total in totals.items():
                total.value = total.value + f.load(homes[cell], wide)
        for cell, total in totals.items():
            f.store(homes[cell], total.value)
    return f.compile()
