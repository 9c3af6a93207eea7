"""The tiled matmul kernel, with its epilogue fused."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jblas.lowering.kernel import result_type
from jblas.lowering.structured import StructuredGemm
from jblas.lowering.tpu.loaders import (
    depth_in_triangle,
    diagonal_tile,
    is_between,
    keep,
    load_factor,
    load_widened,
)
from jblas.lowering.tpu.mxu import multiply
from jblas.lowering.tpu.schedules import Schedule, Step, Term
from jblas.lowering.tpu.tiles import VMEM_BUDGET, written_dtype
from jblas.lowering.tpu.windows import block_spec, operand_windows
from jblas.primitives.dtypes import F64
from jblas.primitives.epilogue import finish_tile
from jblas.primitives.gemm import Gemm

Refs = dict[str, list[Any]]


def tiled_matmul(
    schedule: Schedule, factor_dtype: np.dtype, interpret: bool | pltpu.InterpretParams
) -> Array:
    """Computes a real problem whose MX scales are ordinary, multiplying tiles of `factor_dtype`."""
    call, batch, result_tile = (
        schedule.problem.gemm,
        schedule.result_batch,
        schedule.tiles.shape("mn"),
    )
    (m, n, k), tables, windows = call.mnk, schedule.tables(), operand_windows(schedule)
    arguments = jax.tree.map(lambda window: window.argument(), windows)
    result = result_type((math.prod(batch), m, n), written_dtype(call))
    moved = sum(x.size * x.dtype.itemsize for x in (*jax.tree.leaves(arguments), result))
    entries = math.prod(jnp.broadcast_shapes(batch, call.batch_shape))
    # A dictionary's leaves are in the order of its keys.
    owners = [None] * len(tables) + [name for name in sorted(windows) for _ in windows[name]]

    def kernel(*refs: Any) -> None:
        ids = [pl.program_id(axis) for axis in range(len(schedule.grid))]
        # With x64 on, Python numbers would enter the kernel as 64-bit values, which Mosaic lacks.
        with jax.enable_x64(call.epilogue_dtype == F64):
            step = schedule.step(ids, refs[: len(tables)])
            _run_step(schedule.problem, step, factor_dtype, *refs[len(tables) :])

    launch = pl.pallas_call(
        kernel,
        out_shape=result,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(tables),
            grid=schedule.grid,
            in_specs=[jax.tree.map(lambda window: window.spec(schedule), windows)],
            out_specs=block_spec("MN", result_tile, batch, schedule),
            scratch_shapes=[pltpu.VMEM(result_tile, call.raw_dtype)] * schedule.keeps_sums,
        ),
        input_output_aliases={owners.index(name): 0} if (name := schedule.overwritten) else {},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=schedule.semantics, vmem_limit_bytes=VMEM_BUDGET
        ),
        cost_estimate=pl.CostEstimate(
            flops=int(2 * entries * m * n * k * schedule.share_of_work),
            transcendentals=0,
            bytes_accessed=moved,
        ),
        interpret=interpret,
        name="jblas_matmul",
    )
    return launch(*tables, arguments).reshape(*batch, m, n).astype(call.out_dtype)


def _run_step(
    problem: StructuredGemm, step: Step, dtype: np.dtype, refs: Refs, out: Any, total: Any = None
) -> None:
    """`total` carries the sum from step to step, if it takes several."""
    call = problem.gemm
    if total is None:
        (term,) = step.terms
        out[...] = _finish(call, refs, _product(problem, refs, dtype, term)).astype(out.dtype)
        return

    @pl.when(step.starts)
    def start() -> None:
        total[...] = jnp.zeros(total.shape, total.dtype)

    def add(term: Term) -> None:
        total[...] += _product(problem, refs, dtype, term)

    for term in step.terms:
        pl.when(term.when)(functools.partial(add, term))

    def other_triangle() -> Array:
        return _c(call, refs) if "c" in refs else jnp.zeros(total.shape, call.epilogue_dtype)

    structure, is_diagonal = problem.result, step.blocks["m"] == step.blocks["n"]
    if structure.is_mirrored and not structure.uplo:
        # The two halves of a tile may have been rounded differently.
        @pl.when(step.ends & is_diagonal)
        def symmetrize() -> None:
            total[...] = diagonal_tile(total[...], structure)

    @pl.when(step.ends)
    def store() -> None:
        tile = _finish(call, refs, total[...])
        if structure.uplo:
            least = jnp.where(is_diagonal, jnp.int32(0), jnp.int32(-total.shape[0]))
            is_written = depth_in_triangle(tile.shape, structure.uplo) >= least
            tile = lax.select(is_written, tile, other_triangle())
        if step.rows:
            is_written = is_between(tile.shape, 0, *step.rows)
            # Groups come in order, so only the rows above this one's can hold results.
            is_kept = is_between(tile.shape, 0, 0, jnp.where(step.is_new, 0, step.rows[0]))
            tile = lax.select(is_written, tile, keep(is_kept, out[...].astype(tile.dtype)))
        out[...] = tile.astype(out.dtype)

    @pl.when(step.mirrors)
    def store_mirror_image() -> None:
        tile = other_triangle() if structure.uplo else _finish(call, refs, total[...].T)
        out[...] = tile.astype(out.dtype)


def _product(problem: StructuredGemm, refs: Refs, dtype: np.dtype, term: Term) -> Array:
    call = problem.gemm

    def load(name: str, x: Any, suffix: str) -> tuple[Array, int]:
        case = term.factor if name == problem.side else ""
        k_axis = call.raw_axes()[name].index("k") ^ (case == "mirrored")
        diagonal = problem.factor if case == "diagonal" else None
        return load_factor(x, refs[name + suffix], k_axis, dtype, diagonal, term.inside)

    def product(left: Any, right: Any, suffix: str = "") -> Array:
        (a, a_axis), (b, b_axis) = load("a", left, suffix), load("b", right, suffix)
        return multiply(call, a, b, (a_axis, b_axis))

    first = product(call.a, call.b)
    return first + product(*problem.second, "2") if problem.second else first


def _c(call: Gemm, refs: Refs) -> Array:
    assert call.c is not None
    return load_widened(refs["c"][0], call.c.dtype).astype(call.epilogue_dtype)


def _finish(call: Gemm, refs: Refs, raw: Array) -> Array:
    terms: dict[str, Array] = {n: refs[n][0][0, 0] for n in ("alpha", "beta") if n in refs}
    if "c" in refs:
        terms["c"] = _c(call, refs)
    if "bias" in refs:
        terms["bias"] = refs["bias"][0][...]
    return finish_tile(raw.astype(call.epilogue_dtype), **terms, activation=call.activation)
