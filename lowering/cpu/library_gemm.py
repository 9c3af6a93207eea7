"""Multiplies a tile of dense f32, f64 or complex matrices with OpenBLAS."""

import dataclasses
import functools

from jblas.lowering.cpu import openblas
from jblas.lowering.cpu.builder import Function, Native
from jblas.lowering.cpu.finish import Result
from jblas.lowering.cpu.tiles import (
    SCRATCH_AREAS,
    Method,
    Span,
    Tile,
    TileLimits,
    pieces,
    tile_function,
)

_TRIANGLE_STRIP = 64


@dataclasses.dataclass(frozen=True)
class OpenBlas(Method):
    """The sums go straight to the result, which must have their dtype.

    Attributes:
      trans: the BLAS flags of `a` and `b`.
      finishes: whether there is an epilogue to apply in place.
    """

    trans: str
    finishes: bool

    def limits(self, m: int, n: int, k: int) -> TileLimits:
        if not openblas.is_single_threaded():
            return TileLimits((m, n), (m, n))
        # Each call packs its operands afresh, so tiles are as large as the threads allow.
        return self.dividing(TileLimits((m, n)))

    def scratch_bytes(self, rows: int, columns: int, k: int) -> tuple[int, ...]:
        return (0,) * SCRATCH_AREAS

    @functools.cache  # noqa: B019 (the code lives as long as the process)
    def compile(self) -> Native:
        f, tile = tile_function(self.machine, "openblas")
        tile = self.trimmed(f, tile)
        whole = tile.rows
        if self.triangle:
            whole, crossing = self._split_at_diagonal(tile)
            for rows in pieces(f, crossing, _TRIANGLE_STRIP):
                self._multiply(f, tile, rows, self.reaching(tile.columns, rows))
        with f.when(whole.size > 0):
            self._multiply(f, tile, whole, tile.columns)
        return f.compile()

    def _split_at_diagonal(self, tile: Tile) -> tuple[Span, Span]:
        """The rows of a tile that lie wholly in the triangle, and those that the diagonal meets."""
        (start, size), is_lower = tile.rows, self.triangle == "L"
        edge = tile.columns.start + tile.columns.size if is_lower else tile.columns.start
        above = (edge - start).max(0).min(size)
        upper, lower = Span(start, above), Span(start + above, size - above)
        return (lower, upper) if is_lower else (upper, lower)

    def _multiply(self, f: Function, tile: Tile, rows: Span, columns: Span) -> None:
        result, itemsize = Result.of(f, tile.output), self.dtype.itemsize
        sums, n = result.at(rows.start, columns.start), result.columns
        a, b = (
            (
                x.data + span.start * (x.columns if encoding.k_is_columns else 1) * itemsize,
                x.columns,
            )
            for x, encoding, span in ((tile.a, self.a, rows), (tile.b, self.b, columns))
        )
        # Fortran sees each row-major matrix as its transpose, so it computes b^T a^T.
        sizes = columns.size, rows.size, tile.k
        openblas.call(f, "gemm", self.dtype, *self.trans[::-1], *sizes, 1.0, *b, *a, 0.0, sums, n)
        if self.finishes:
            tile.finish(f, sums, n * itemsize, rows, columns)
