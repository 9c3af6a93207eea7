"""Multiplies or solves with a triangular matrix, for many vectors.

A task takes a slab of the vectors through the whole matrix. For each chunk of the diagonal, it
deals with that chunk's own rows, and then adds their share to the remaining rows. Both steps are
the sweeps of `blocked.py`, but for the small triangle within one register tile. No entry outside
the triangle enters any arithmetic.
"""

import dataclasses
import functools

from jblas.lowering.cpu.blocked import Blocked
from jblas.lowering.cpu.builder import Function, Native, Variable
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
from jblas.lowering.cpu.values import I1, Value, type_for, vector
from jblas.primitives.mx.formats import BLOCK


@dataclasses.dataclass(frozen=True)
class Triangular(Method):
    """The matrix is `a` and the vectors are the columns of `b`, or if `mirrored` the reverse.

    Attributes:
      lower: whether each entry of a resulting vector depends on earlier entries, or on later ones.
    """

    mirrored: bool
    lower: bool
    unit: bool
    solves: bool

    @property
    def _order(self) -> int:
        return -1 if self.mirrored else 1

    @property
    def _blocked(self) -> Blocked:
        matrix, vectors = (self.a, self.b)[:: self._order]
        return Blocked(self.machine, self.dtype, matrix, vectors)

    def limits(self, m: int, n: int, k: int) -> TileLimits:
        general = self._blocked.limits(m, n, k)
        whole = round_up(k, BLOCK)
        largest, multiple = ((whole, sizes[1])[:: self._order] for sizes in general[:2])
        return TileLimits(largest, multiple)

    def scratch_bytes(self, rows: int, columns: int, k: int) -> tuple[int, ...]:
        blocked, vectors = self._blocked, (rows, columns)[:: self._order][1]
        panels, strip, _, _ = blocked.scratch_bytes(k + BLOCK, vectors, k)
        staging = BLOCK * padded_stride(min(k, blocked.chunk), self.dtype)
        return panels, strip, (k + BLOCK) * blocked.sums_stride(vectors), staging

    @functools.cache  # noqa: B019 (the code lives as long as the process)
    def compile(self) -> Native:
        f, tile = tile_function(self.machine, "triangular")
        if self.mirrored:
            tile = tile._replace(a=tile.b, b=tile.a, rows=tile.columns, columns=tile.rows)
        blocked, zero, no = self._blocked, f.constant(0), f.constant(0, I1)
        sums, stride = tile.scratch[2], blocked.sums_stride(tile.columns.size)

        for ks in pieces(f, tile.rows, blocked.chunk, backward=not self.lower):
            end = ks.start + ks.size
            accumulate = ks.start > 0 if self.lower else end < tile.k
            blocked.pack_b(f, tile, ks)
            for rows, a in blocked.row_groups(f, tile, ks, ks, backward=not self.lower):
                at, own = sums + rows.start * stride, Span(rows.start - ks.start, rows.size)
                after = own.start + own.size
                known = Span(zero, own.start) if self.lower else Span(after, ks.size - after)
                blocked.sweep(f, tile, at, a, rows, tile.columns, ks, known, accumulate, no)
                self._corner(f, tile, at, a, own, blocked.panel_stride(ks))

            done = sums + ks.start * stride
            if self.mirrored:
                tile.finish_transposed(
                    f, self.dtype, done, stride, tile.columns, ks, tile.scratch[3]
                )
            else:
                tile.finish(f, done, stride, ks, tile.columns)

            remaining = Span(end, tile.k - end) if self.lower else Span(zero, ks.start)
            for rows, a in blocked.row_groups(f, tile, remaining, ks):
                at = sums + rows.start * stride
                blocked.sweep(
                    f, tile, at, a, rows, tile.columns, ks, Span(zero, ks.size), accumulate, no
                )
        return f.compile()

    def _corner(
        self, f: Function, tile: Tile, sums: Value, a: Value, own: Span, panel_stride: Value
    ) -> None:
        """Completes the sums of one group of rows. A solve also puts its unknowns in the panels."""
        blocked, scalar = self._blocked, type_for(self.dtype)
        wide, line_bytes = vector(scalar, blocked.panel), blocked.panel * self.dtype.itemsize
        row_stride, step_stride = blocked.strip_strides

        def entry(i: Value, j: Value) -> Value:
            return f.load(a + i * row_stride + (own.start + j) * step_stride, scalar).splat(
                wide.count
            )

        with (
            f.range(0, own.size) as step,
            f.range(0, tile.columns.size.ceil_div(blocked.panel)) as panel,
        ):
            i = step if self.lower else own.size - 1 - step
            lines = tile.scratch[0] + panel * panel_stride + own.start * line_bytes
            home = sums + i * blocked.sums_stride(tile.columns.size) + panel * line_bytes
            total = Variable(f, f.load(home, wide))
            with f.range(0, i) if self.lower else f.range(i + 1, own.size) as j:
                total.value = f.multiply_add(
                    entry(i, j), f.load(lines + j * line_bytes, wide), total.value
                )
            x = f.load(lines + i * line_bytes, wide)
            if self.solves:
                x = x - total.value if self.unit else (x - total.value) / entry(i, i)
                f.store(lines + i * line_bytes, x)
            else:
                x = x + total.value if self.unit else f.multiply_add(entry(i, i), x, total.value)
            f.store(home, x)
