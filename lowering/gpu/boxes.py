"""Rectangles of a matrix that one copy moves, and their place in shared memory and registers."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu.plan import SWIZZLE_BYTES
from jblas.primitives.dtypes import F64

# The stride between the rows of any array that is copied is a multiple of this.
COPY_BYTES = 16
_TILE_ROWS = 8
_INT64 = np.dtype(np.int64)

# How a warpgroup holds 64 lines of a left factor or of sums, for `wgmma` and for `mma`.
FRAGMENTS = plgpu.Layout.WGMMA
# The same elements in the same threads, but each in a register of its own, so that neighbours
# need not be neighbours in memory.
_UNPAIRED = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))),
    warp_dims=(-8,),
    lane_dims=(-4, -3),
    vector_dim=-1,
)


@dataclasses.dataclass(frozen=True)
class Box:
    """One copy. Past the edge of the matrix, TMA loads zeros and stores nothing.

    Attributes:
      tiled: whether it lies in the tiles of 8 rows that the tensor cores and `cp.async` need.
      swizzle: the most bytes of a row that are permuted to spread it over the memory banks. A box
        that is stored needs some: Mosaic may turn a plain one into a flat copy with no edge.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    tiled: bool = False
    swizzle: int = SWIZZLE_BYTES

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self._bits // 8

    @property
    def _bits(self) -> int:
        return jax.dtypes.itemsize_bits(self.dtype)

    @property
    def _row_bytes(self) -> int:
        return self.shape[-1] * self._bits // 8

    @property
    def _tiling(self) -> tuple[int, int] | None:
        if self.tiled or 0 < self.swizzle < self._row_bytes:
            return _TILE_ROWS, 8 * min(self.swizzle, self._row_bytes) // self._bits
        return None

    def buffers(self, count: int) -> Any:
        """Describes shared memory for `count` boxes."""
        transforms: list[Any] = []
        if self._tiling:
            transforms.append(plgpu.TilingTransform(self._tiling))  # type: ignore[abstract]
        if self.swizzle:
            swizzle = min(self._row_bytes, self.swizzle)
            transforms.append(plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
        return plgpu.SMEM(
            (count, *self.shape), copyable_dtype(self.dtype), transforms=tuple(transforms)
        )

    def for_threads(self) -> "Box":
        """Without TMA, each of four warps copies whole tiles, so 16 rows need two across."""
        widest = self._row_bytes // (2 if self.shape[0] % (4 * _TILE_ROWS) else 1)
        return dataclasses.replace(self, tiled=True, swizzle=min(self.swizzle, widest))

    @property
    def copying_layout(self) -> Any:
        """The register layout in which threads move a tiled box with wide accesses."""
        swizzle = min(self._row_bytes, self.swizzle)
        return plgpu.Layout.SMEM_GMEM_COPY(self.shape, self.dtype, swizzle)

    def aligned(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the least rows and columns that hold a matrix and allow this copy."""
        rows, columns = shape[-2:]
        row_unit, column_unit = self._tiling or (1, 8 * COPY_BYTES // self._bits)
        # A matrix within one tile needs no whole number of them.
        rows += -rows % row_unit if rows > row_unit else 0
        return rows, columns + -columns % column_unit

    def fits(self, x: Array) -> bool:
        return self.aligned(x.shape) == x.shape[-2:]

    def within(self, array: Any, entry: Any, row: Any, column: Any) -> Any:
        return array.at[entry, pl.ds(row, self.shape[0]), pl.ds(column, self.shape[1])]


def copyable(x: Array) -> Array:
    """Mosaic's TMA has no float64, so that travels as its bits. `load` undoes this."""
    return lax.bitcast_convert_type(x, _INT64) if x.dtype == F64 else x


def copyable_dtype(dtype: np.dtype) -> np.dtype:
    return _INT64 if dtype == F64 else dtype


def from_copyable(x: Array) -> Array:
    return lax.bitcast_convert_type(x, F64) if x.dtype == _INT64 else x


def load(buffer: Any, layout: Any) -> Array:
    return from_copyable(plgpu.load(buffer, layout=layout, optimized=False))


def store(ref: Any, value: Array) -> None:
    """Accepts an access that is not ideal, as JAX 0.11 does unasked in global memory."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, copyable(value), optimized=False)
    else:
        ref[...] = value


def read(buffer: Any, *, transposed: bool, layout: Any = FRAGMENTS, plainly: bool = False) -> Array:
    """Loads a box, or its transpose, into registers.

    Args:
      plainly: to do without the transposing matrix instructions, which need shared memory.
    """
    if not transposed:
        return load(buffer, layout)
    return plgpu.layout_cast(load(buffer.transpose((1, 0)), _transposing(buffer, plainly)), layout)


def write(buffer: Any, value: Array, *, transposed: bool, plainly: bool = False) -> None:
    """The inverse of `read`. Before Hopper, it can transpose only `plainly`."""
    if transposed:
        value = plgpu.layout_cast(value, _transposing(buffer, plainly))
        buffer = buffer.transpose((1, 0))
    if value.dtype == F64:
        store(buffer, value)
    else:
        buffer[...] = value


def _transposing(buffer: Any, plainly: bool) -> Any:
    return FRAGMENTS if buffer.dtype.itemsize == 2 and not plainly else _UNPAIRED
