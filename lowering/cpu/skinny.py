"""Multiplies a few rows with a large matrix, which is decoded in registers as it streams past.

Which loop runs depends on how the large matrix is stored. If the contraction runs along its rows,
each gives dot products. Otherwise its rows are scaled and added.
"""

import dataclasses
import functools
from typing import Any

from jblas.lowering.cpu.builder import Native
from jblas.lowering.cpu.matrices import Encoding
from jblas.lowering.cpu.packing import expander
from jblas.lowering.cpu.skinny_loops import SMALL_BYTES, add_rows, dot_rows
from jblas.lowering.cpu.tiles import (
    Method,
    Span,
    TileLimits,
    padded_stride,
    round_up,
    tile_function,
)
from jblas.primitives.mx.formats import BLOCK

MAX_ROWS = 32
_WIDEST = 128


@dataclasses.dataclass(frozen=True)
class Skinny(Method):
    """The small operand must have the contraction along its rows.

    Attributes:
      few: an upper bound on the rows of `a`, or if `mirrored` on the columns of `b`.
    """

    few: int
    mirrored: bool

    @property
    def _large(self) -> Encoding:
        return self.a if self.mirrored else self.b

    @property
    def _group(self) -> int:
        """How many of the few rows share one pass over the large matrix."""
        most = 4 if self._large.k_is_columns else self.machine.registers // 4
        if self._large.blocks_in_rows and not self._large.k_is_columns:
            most = min(most, max(1, (self.machine.registers - 8) * self.lanes // BLOCK))
        return -(-self.few // -(-self.few // most))

    @property
    def _chunk(self) -> int:
        return SMALL_BYTES // (self.few * self.depth(BLOCK) * self.dtype.itemsize) * BLOCK

    def limits(self, m: int, n: int, k: int) -> TileLimits:
        # Dot products read whole rows, so small tasks cost little and balance the threads.
        tasks, multiple = (4, BLOCK) if self._large.k_is_columns else (1, _WIDEST)
        order = -1 if self.mirrored else 1
        largest = max(512, 8192 // self.few // _WIDEST * _WIDEST)
        return TileLimits((MAX_ROWS, largest)[::order], (BLOCK, multiple)[::order], tasks)

    def _sums_stride(self, many: Any) -> Any:
        return padded_stride(many, self.dtype, _WIDEST)

    def scratch_bytes(self, rows: int, columns: int, k: int) -> tuple[int, ...]:
        many, few = rows if self.mirrored else columns, round_up(self.few, self._group)
        return (
            few * padded_stride(self.depth(min(k, self._chunk)), self.dtype),
            (round_up(few, self.lanes) if self.mirrored else few) * self._sums_stride(many),
            BLOCK * padded_stride(self.few, self.dtype) * self.mirrored,
            0,
        )

    @functools.cache  # noqa: B019 (the code lives as long as the process)
    def compile(self) -> Native:
        f, tile = tile_function(self.machine, "skinny")
        decoded, sums, staging, _ = tile.scratch
        order = -1 if self.mirrored else 1
        (small, large), (few, many) = (tile.a, tile.b)[::order], (tile.rows, tile.columns)[::order]
        expand = expander(
            self.machine, (self.a, self.b)[self.mirrored], self.dtype, self.paired, None
        )
        loop = dot_rows if self._large.k_is_columns else add_rows
        groups = -(-self.few // self._group)
        multiply = loop(self.machine, self._large, self.dtype, self._group, groups, self.paired)
        sums_stride, itemsize = self._sums_stride(many.size), self.dtype.itemsize

        with (
            f.range(0, round_up(few.size, self._group)) as i,
            f.range(0, round_up(many.size, _WIDEST), self.lanes) as j,
        ):
            f.store(sums + i * sums_stride + j * itemsize, self.zeros(f))
        with f.range(0, tile.k, self._chunk) as k_start:
            ks = Span(k_start, (tile.k - k_start).min(self._chunk))
            stride = padded_stride(self.depth(ks.size), self.dtype)
            f.call(expand, decoded, stride, 0, *small, *few, *ks)
            f.call(multiply, sums, sums_stride, decoded, stride, few.size, *large, *many, *ks)

        if self.mirrored:
            tile.finish_transposed(f, self.dtype, sums, sums_stride, many, few, staging)
        else:
            tile.finish(f, sums, sums_stride, few, many)
        return f.compile()
