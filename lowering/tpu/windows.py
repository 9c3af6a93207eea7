"""Which part of each operand a grid step brings from HBM."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jblas.lowering.batches import batch_entry
from jblas.lowering.tpu.tiles import Tiles
from jblas.primitives.dtypes import F16
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.formats import BLOCK
from jblas.primitives.mx.storage import BlockScaled, Matrix

# The grid is the flattened batch, then these. The contraction is last, so its steps are adjacent.
GRID_AXES = "mnk"


@dataclasses.dataclass(frozen=True)
class Window:
    """A batch of matrices, of which each grid step sees one block.

    Attributes:
      array: batch axes, then two more.
      axes: the grid axis that each of those two follows, or "-" for none.
      block: the extents of a block. The last along an axis may hang over the array's edge.
    """

    array: Array
    axes: str
    block: tuple[int, int]

    def argument(self) -> Array:
        return self.array.reshape(-1, *self.array.shape[-2:])

    def spec(self, batch: tuple[int, ...]) -> pl.BlockSpec:
        return block_spec(self.axes, self.block, batch, self.array.shape[:-2])


def block_spec(
    axes: str, block: tuple[int, int], batch: tuple[int, ...], own_batch: tuple[int, ...]
) -> pl.BlockSpec:
    def index_map(entry: Array, *steps: Array) -> tuple[Any, ...]:
        step = {"-": 0, **dict(zip(GRID_AXES, steps, strict=True))}
        indices = batch_entry(entry, batch, own_batch), step[axes[0]], step[axes[1]]
        return tuple(map(jnp.int32, indices))

    is_scalar = axes == "--"
    return pl.BlockSpec((None, *block), index_map, memory_space=pltpu.SMEM if is_scalar else None)


def operand_windows(call: Gemm, tiles: Tiles) -> dict[str, list[Window]]:
    """Returns one window for each operand that is present, or for MX its data and its scales."""

    def windows(name: str, axes: str) -> list[Window]:
        x = getattr(call, name)
        if len(axes) == 2:
            return _matrix_windows(x, axes, tiles)
        x = x.astype(call.epilogue_dtype)
        if axes == "n":
            return [Window(x[..., None, :], "-n", (1, tiles.n))]
        return [Window(x[..., None, None], "--", (1, 1))]

    return {name: windows(name, call.signature().operands[name]) for name in call.operands}


def _matrix_windows(x: Matrix, axes: str, tiles: Tiles) -> list[Window]:
    rows, columns = tiles.shape(axes)
    if not isinstance(x, BlockScaled):
        # Mosaic has no float16, so the kernel decodes its bits.
        stored = lax.bitcast_convert_type(x, jnp.int16) if x.dtype == F16 else x
        return [Window(stored, axes, (rows, columns))]
    block_bytes = x.format.block_bytes
    if x.matrix_axis == -2:
        return [
            Window(x.data, axes, (rows // BLOCK * block_bytes, columns)),
            Window(x.stored_scales, axes, (rows // BLOCK, columns)),
        ]
    # A tile's few scales could not fill the lanes, nor be repeated along them.
    return [
        Window(x.data, axes, (rows, columns // BLOCK * block_bytes)),
        Window(x.stored_scales.mT, axes[::-1], (columns // BLOCK, rows)),
    ]
