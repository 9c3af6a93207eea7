"""Multiplies a tile of dense f32, f64 or complex matrices with OpenBLAS."""

import dataclasses
import functools

import numpy as np

from jblas.lowering.cpu import openblas
from jblas.lowering.cpu.builder import Native
from jblas.lowering.cpu.finish import Result
from jblas.lowering.cpu.tiles import SCRATCH_AREAS, Method, TileLimits, tile_function
from jblas.lowering.cpu.values import I8, I32, Value
from jblas.primitives.dtypes import C64, C128, F32, F64

PREFIXES: dict[np.dtype, str] = {F32: "s", F64: "d", C64: "c", C128: "z"}
_ZERO_AND_ONE = {dtype: np.array([0, 1], dtype) for dtype in PREFIXES}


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
        # Each call packs its operands afresh, so tiles are as large as the threads allow.
        return TileLimits((m, n)) if openblas.is_single_threaded() else TileLimits((m, n), (m, n))

    def scratch_bytes(self, rows: int, columns: int, k: int) -> tuple[int, ...]:
        return (0,) * SCRATCH_AREAS

    @functools.cache  # noqa: B019 (the code lives as long as the process)
    def compile(self) -> Native:
        f, tile = tile_function(self.machine, "openblas")
        itemsize = self.dtype.itemsize

        def by_reference(value: Value) -> Value:
            slot = f.stack(value.type)
            f.store(slot, value)
            return slot

        def size(value: Value) -> Value:
            return by_reference(value.convert(I32))

        result = Result.of(f, tile.output)
        sums, n = result.at(tile.rows.start, tile.columns.start), result.columns
        flags = [by_reference(f.constant(ord(flag), I8)) for flag in self.trans]
        matrices = [
            (
                x.data + span.start * (x.columns if encoding.k_is_columns else 1) * itemsize,
                size(x.columns),
            )
            for x, encoding, span in ((tile.a, self.a, tile.rows), (tile.b, self.b, tile.columns))
        ]
        zero = f.address(_ZERO_AND_ONE[self.dtype])
        # Fortran sees each row-major matrix as its transpose, so it computes b^T a^T.
        f.call(
            openblas.routine(PREFIXES[self.dtype] + "gemm"),
            *flags[::-1],
            *map(size, (tile.columns.size, tile.rows.size, tile.k)),
            zero + itemsize,
            *matrices[1],
            *matrices[0],
            zero,
            sums,
            size(n),
        )
        if self.finishes:
            tile.finish(f, sums, n * itemsize, tile.rows, tile.columns)
        return f.compile()
