"""Rectangles of a matrix that the copy engine (TMA) moves, and their place in shared memory."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu.plan import SWIZZLE_BYTES

# The stride between the rows of any array that TMA touches is a multiple of this.
TMA_BYTES = 16
_TILE_ROWS = 8

WGMMA = plgpu.Layout.WGMMA
# The same elements in the same threads, but each in a register of its own, so that neighbours
# need not be neighbours in memory.
_WGMMA_UNPAIRED = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))),
    warp_dims=(-8,),
    lane_dims=(-4, -3),
    vector_dim=-1,
)


@dataclasses.dataclass(frozen=True)
class Box:
    """One copy. Past the edge of the matrix, a load gives zeros and a store writes nothing.

    Attributes:
      feeds_wgmma: whether the tensor cores read it from shared memory.
      swizzled: whether its rows are permuted to spread them over the memory banks. A box that is
        stored must be: Mosaic may turn a plain one into a flat copy that ignores the edge.
    """

    shape: tuple[int, int]
    dtype: np.dtype
    feeds_wgmma: bool = False
    swizzled: bool = True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def _row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize

    @property
    def _tiling(self) -> tuple[int, int] | None:
        if self.feeds_wgmma or (self.swizzled and self._row_bytes > SWIZZLE_BYTES):
            return _TILE_ROWS, SWIZZLE_BYTES // self.dtype.itemsize
        return None

    def buffers(self, count: int) -> Any:
        """Describes shared memory for `count` boxes."""
        transforms: list[Any] = []
        if self._tiling:
            transforms.append(plgpu.TilingTransform(self._tiling))  # type: ignore[abstract]
        if self.swizzled:
            swizzle = min(self._row_bytes, SWIZZLE_BYTES)
            transforms.append(plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
        return plgpu.SMEM((count, *self.shape), self.dtype, transforms=tuple(transforms))

    def aligned_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Returns the least `[batch, rows, columns]` that holds `shape` and allows this copy."""
        *batch, rows, columns = shape
        row_unit, column_unit = self._tiling or (1, TMA_BYTES // self.dtype.itemsize)
        # A matrix within one tile needs no whole number of them.
        rows += -rows % row_unit if rows > row_unit else 0
        return math.prod(batch), rows, columns + -columns % column_unit

    def fits(self, x: Array) -> bool:
        return self.aligned_shape(x.shape)[1:] == x.shape[-2:]

    def aligned(self, x: Array) -> Array:
        """Flattens the batch of `x`, and pads it with zeros only if this copy demands it."""
        batch, rows, columns = self.aligned_shape(x.shape)
        x = x.reshape(batch, *x.shape[-2:])
        padding = [(0, 0), (0, rows - x.shape[1]), (0, columns - x.shape[2])]
        return x if self.fits(x) else jnp.pad(x, padding)

    def within(self, array: Any, entry: Any, row: Any, column: Any) -> Any:
        return array.at[entry, pl.ds(row, self.shape[0]), pl.ds(column, self.shape[1])]


def read(buffer: Any, *, transposed: bool) -> Array:
    """Loads a box, or its transpose, into registers laid out as `wgmma` wants them."""
    if not transposed:
        return plgpu.load(buffer, layout=WGMMA, optimized=False)
    layout = _transposing_layout(buffer.dtype)
    value = plgpu.load(buffer.transpose((1, 0)), layout=layout, optimized=False)
    return plgpu.layout_cast(value, WGMMA)


def write(buffer: Any, value: Array, *, transposed: bool) -> None:
    """The inverse of `read`. Ends with the fence that lets TMA and `wgmma` see the result."""
    if transposed:
        buffer = buffer.transpose((1, 0))
        value = plgpu.layout_cast(value, _transposing_layout(value.dtype))
    buffer[...] = value
    plgpu.commit_smem()


def _transposing_layout(dtype: np.dtype) -> Any:
    # Hopper has transposing matrix loads and stores for 16-bit types only.
    return WGMMA if dtype.itemsize == 2 else _WGMMA_UNPAIRED
