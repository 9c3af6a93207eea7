"""MX operands that Blackwell's tensor cores take as they are, with their scales.

Both operands store a block's 4-bit elements in the same order, so that order does not matter.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu.arithmetic import Factor
from jblas.lowering.gpu.boxes import Box
from jblas.lowering.gpu.plan import Plan
from jblas.lowering.gpu.streams import Stream
from jblas.primitives.mx.storage import BlockScaled

# Tensor memory takes scales in units of 4 blocks of 128 lines, which are copied as 4 rows of bytes.
_LINES, _BLOCKS = 128, 4


def block_scaled_streams(plan: Plan, factor: Factor) -> list[Stream]:
    """Returns the elements and the scales. XLA rearranges the scales."""
    x = factor.matrix
    assert isinstance(x, BlockScaled)
    data, scales = (a if factor.k_axis == -1 else a.mT for a in (x.data, x.stored_scales))
    elements = lax.bitcast_convert_type(data, x.format.element).reshape(*data.shape[:-1], -1)
    if x.format.scale_format:
        # The hardware ignores a scale's sign. A NaN sends the call the slow way.
        scales = jnp.minimum(scales, x.format.nan_scale)
    per_step = plan.tiles.depth // x.format.block
    blocks = per_step * plan.steps
    units = lax.bitcast_convert_type(_in_units(scales, blocks), x.format.scale_dtype)
    return [
        Stream(elements, -1, Box((_LINES, plan.tiles.depth), elements.dtype, tiled=True)),
        Stream(
            units,
            -2,
            Box((per_step, _LINES), units.dtype, swizzle=0),
            lambda tile, step: (tile * blocks + step * per_step, 0),
        ),
    ]


def _in_units(scales: Array, blocks: int) -> Array:
    """In a unit, block c of line r is at byte `16 * (r % 32) + 4 * (r // 32) + c`."""
    *batch, lines, stored = scales.shape
    scales = jnp.pad(scales, [(0, 0)] * len(batch) + [(0, -lines % _LINES), (0, blocks - stored)])
    scales = scales.reshape(*batch, -1, _LINES // 32, 32, blocks // _BLOCKS, _BLOCKS)
    return scales.swapaxes(-4, -2).reshape(*batch, -1, _LINES)


def scale_types(plan: Plan) -> list[Any]:
    """Describes the tensor memory for one step's scales of each factor."""
    x = plan.left.matrix
    assert isinstance(x, BlockScaled)
    shape = _LINES, plan.tiles.depth // x.format.block
    return [plgpu.TMEM(shape, x.format.scale_dtype, layout=plgpu.TMEMLayout.SCALES_LAYOUT)] * 2


def multiply(
    accumulator: Any, left: Sequence[Any], right: Sequence[Any], scales: Sequence[Any], adds: Any
) -> None:
    """Starts one step. The tensor cores run one thread's copies and products in order."""
    for (_, buffer), memory in zip((left, right), scales, strict=True):
        plgpu.async_copy_scales_to_tmem(buffer.reshape(1, -1, 32, 16), memory)
    plgpu.tcgen05_mma(
        accumulator,
        left[0],
        right[0].transpose((1, 0)),
        a_scale=scales[0],
        b_scale=scales[1],
        accumulate=adds,
    )
