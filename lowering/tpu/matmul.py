"""The tiled matmul kernel, with its epilogue fused."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jblas.lowering.kernel import result_type
from jblas.lowering.tpu.loaders import load_factor, load_widened
from jblas.lowering.tpu.mxu import multiply
from jblas.lowering.tpu.tiles import VMEM_BUDGET, Tiles, written_dtype
from jblas.lowering.tpu.windows import GRID_AXES, block_spec, operand_windows
from jblas.primitives.dtypes import F64
from jblas.primitives.epilogue import finish_tile
from jblas.primitives.gemm import Gemm

# Cores may share out the batch and the result's tiles, but not the steps of one sum.
DIMENSION_SEMANTICS = (pltpu.PARALLEL, pltpu.PARALLEL, pltpu.PARALLEL, pltpu.ARBITRARY)

Refs = dict[str, list[Any]]


def tiled_matmul(
    call: Gemm, tiles: Tiles, factor_dtype: np.dtype, interpret: bool | pltpu.InterpretParams
) -> Array:
    """Computes a real call whose MX scales are ordinary, multiplying tiles of `factor_dtype`."""
    (m, n, k), batch = call.mnk, call.batch_shape
    entries, result_tile = math.prod(batch), tiles.shape("mn")
    windows = operand_windows(call, tiles)
    arguments = jax.tree.map(lambda window: window.argument(), windows)
    result = result_type((entries, m, n), written_dtype(call))
    moved = sum(x.size * x.dtype.itemsize for x in (*jax.tree.leaves(arguments), result))

    def kernel(*refs: Any) -> None:
        # With x64 on, Python numbers would enter the kernel as 64-bit values, which Mosaic lacks.
        with jax.enable_x64(call.epilogue_dtype == F64):
            _step(call, tiles, factor_dtype, *refs)

    launch = pl.pallas_call(
        kernel,
        out_shape=result,
        grid=(entries, *(pl.cdiv(call.sizes[axis], getattr(tiles, axis)) for axis in GRID_AXES)),
        in_specs=[jax.tree.map(lambda window: window.spec(batch), windows)],
        out_specs=block_spec("mn", result_tile, batch, batch),
        scratch_shapes=[pltpu.VMEM(result_tile, call.raw_dtype)] if k > tiles.k else [],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=DIMENSION_SEMANTICS, vmem_limit_bytes=VMEM_BUDGET
        ),
        cost_estimate=pl.CostEstimate(
            flops=2 * entries * m * n * k, transcendentals=0, bytes_accessed=moved
        ),
        interpret=interpret,
        name="jblas_matmul",
    )
    return launch(arguments).reshape(call.shape).astype(call.out_dtype)


def _step(
    call: Gemm, tiles: Tiles, factor_dtype: np.dtype, refs: Refs, out: Any, total: Any = None
) -> None:
    """One grid step. `total` carries the sum along the contraction, if that takes several."""
    ragged_k = call.sizes["k"] % tiles.k or None

    def product(valid_k: int | None) -> Array:
        (a, a_axis), (b, b_axis) = (
            load_factor(getattr(call, name), refs[name], axes, factor_dtype, valid_k)
            for name, axes in call.raw_axes().items()
        )
        return multiply(call, a, b, (a_axis, b_axis))

    if total is None:
        out[...] = _finish(call, refs, product(ragged_k)).astype(out.dtype)
        return

    def accumulate(valid_k: int | None) -> None:
        total[...] += product(valid_k)

    k_grid_axis = 1 + GRID_AXES.index("k")
    step, last = pl.program_id(k_grid_axis), pl.num_programs(k_grid_axis) - 1

    @pl.when(step == 0)
    def start() -> None:
        total[...] = jnp.zeros(total.shape, total.dtype)

    if ragged_k is None:
        accumulate(None)
    else:
        # Only the last step pays for the mask.
        pl.when(step < last)(lambda: accumulate(None))
        pl.when(step == last)(lambda: accumulate(ragged_k))

    @pl.when(step == last)
    def store() -> None:
        out[...] = _finish(call, refs, total[...]).astype(out.dtype)


def _finish(call: Gemm, refs: Refs, raw: Array) -> Array:
    terms: dict[str, Array] = {n: refs[n][0][0, 0] for n in ("alpha", "beta") if n in refs}
    if call.c is not None:
        terms["c"] = load_widened(refs["c"][0], call.c.dtype).astype(call.epilogue_dtype)
    if call.bias is not None:
        terms["bias"] = refs["bias"][0][...]
    return finish_tile(raw.astype(call.epilogue_dtype), **terms, activation=call.activation)
