"""Which part of each operand a grid step brings from HBM."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jblas.lowering.batches import batch_entry
from jblas.lowering.tpu.schedules import Schedule
from jblas.primitives.dtypes import F16
from jblas.primitives.mx.storage import BlockScaled, Matrix


@dataclasses.dataclass(frozen=True)
class Window:
    """A batch of matrices, of which each grid step sees one block.

    Attributes:
      array: batch axes, then two more.
      axes: the entry of `Step.blocks` that each of those two follows, or "-" for none.
      block: the extents of a block. The last along an axis may hang over the array's edge.
    """

    array: Array
    axes: str
    block: tuple[int, ...]

    def argument(self) -> Array:
        return self.array.reshape(-1, *self.array.shape[-2:])

    def spec(self, schedule: Schedule) -> pl.BlockSpec:
        return block_spec(self.axes, self.block, self.array.shape[:-2], schedule)


def block_spec(
    axes: str, block: tuple[int, ...], own_batch: tuple[int, ...], schedule: Schedule
) -> pl.BlockSpec:
    batch = jnp.broadcast_shapes(schedule.problem.gemm.batch_shape, schedule.result_batch)
    rank = len(schedule.grid)

    def index_map(*scalars: Any) -> tuple[Any, ...]:
        with jax.enable_x64(False):
            blocks = {"-": 0, **schedule.step(scalars[:rank], scalars[rank:]).blocks}
            entry = batch_entry(blocks["batch"], batch, own_batch)
            return tuple(map(jnp.int32, (entry, blocks[axes[0]], blocks[axes[1]])))

    is_scalar = axes == "--"
    return pl.BlockSpec((None, *block), index_map, memory_space=pltpu.SMEM if is_scalar else None)


def operand_windows(schedule: Schedule) -> dict[str, list[Window]]:
    """Returns one window for each operand that is present, or for MX its data and its scales.

    The second pair of factors is "a2" and "b2".
    """
    problem, tiles, call = schedule.problem, schedule.tiles, schedule.problem.gemm
    axes = call.signature().operands

    def windows(name: str, x: Any) -> list[Window]:
        if len(axes[name]) == 2:
            is_symmetric = name == problem.side and problem.factor.is_mirrored
            follows = "MN" if name == "c" else "ij" if is_symmetric else axes[name]
            return _matrix_windows(x, follows, tiles.shape(axes[name]))
        x = x.astype(call.epilogue_dtype)
        if axes[name] == "n":
            return [Window(x[..., None, :], "-N", (1, tiles.n))]
        return [Window(x[..., None, None], "--", (1, 1))]

    second = zip("ab", problem.second or (), strict=False)
    return {name: windows(name, x) for name, x in call.operands.items()} | {
        f"{name}2": windows(name, x) for name, x in second
    }


def _matrix_windows(x: Matrix, axes: str, shape: tuple[int, int]) -> list[Window]:
    if not isinstance(x, BlockScaled):
        # Mosaic has no float16, so the kernel decodes its bits.
        return [
            Window(lax.bitcast_convert_type(x, jnp.int16) if x.dtype == F16 else x, axes, shape)
        ]
    fmt, scales, tensor_scales = x.format, x.stored_scales, x.tensor_scales
    order = 1 if x.matrix_axis == -2 else -1
    length, lines = shape[::order]
    data = Window(x.data, axes, (length // fmt.block * fmt.block_bytes, lines)[::order])
    if x.matrix_axis == -1:
        # A tile's few scales could not fill the lanes, nor be repeated along them.
        scales, tensor_scales = jax.tree.map(jnp.matrix_transpose, (scales, tensor_scales))
    axes = axes[::order]
    windows = [data, Window(scales, axes, (length // fmt.block, lines))]
    if tensor_scales is not None:
        windows.append(Window(tensor_scales, "-" + axes[1], (1, lines)))
    return windows
