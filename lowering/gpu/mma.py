"""Products with `mma`, which takes both factors from registers."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu.boxes import FRAGMENTS, load
from jblas.lowering.gpu.plan import SWIZZLE_BYTES

# The right factor is loaded this many swizzled rows at a time. Every warp holds all of them.
_ROWS = 32


def mma_sum(total: Array, pairs: Iterable[tuple[Any, Any]], right_k_axis: int) -> Array:
    """Adds the products of arrays or references on the left with references on the right."""
    for left, right in pairs:
        if isinstance(left, Array):
            left = as_left_factor(left)
        else:
            left = load(left, plgpu.Layout.MMA_LHS(left.dtype))
        row = SWIZZLE_BYTES // right.dtype.itemsize
        depth, width = map(min, right.shape, (row, _ROWS) if right_k_axis == -1 else (_ROWS, row))
        sums = {n: total[:, n : n + width] for n in range(0, right.shape[1], width)}
        for k, n in itertools.product(range(0, right.shape[0], depth), sums):
            if k or n:
                hold_back_loads()
            part = right.at[pl.ds(k, depth), pl.ds(n, width)]
            columns = load(part, plgpu.Layout.MMA_RHS(right.dtype))
            sums[n] = plgpu.mma(sums[n], left[:, k : k + depth], columns)
        total = jnp.concatenate(list(sums.values()), axis=1)
    return total


def as_left_factor(x: Array) -> Array:
    """Renames the layout of 64 lines of a 16-bit type. Mosaic does not know that nothing moves."""
    layout = plgpu.Layout.MMA_LHS(x.dtype)
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(FRAGMENTS,), return_type=result)
    def rename(_: Any, array: Any) -> Any:
        new = layout.to_mgpu()
        registers = array.registers.reshape(new.registers_shape(array.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=new, _is_signed=None)

    return rename(x)


def hold_back_loads() -> None:
    """Left alone, ptxas starts all of a step's loads at once, and runs out of registers."""
    plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()
