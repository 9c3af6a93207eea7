"""Runs a sweep on Mosaic TPU: the grid is (batch, strips, steps), with a tile in VMEM."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jblas.lowering.complex_parts import join_parts, split_parts
from jblas.lowering.tiled.sweep import (
    COLUMNS,
    ROWS,
    TOTAL,
    Planes,
    Read,
    Runs,
    Sweep,
    Tiling,
    Write,
    resized,
)
from jblas.lowering.tiled.tile import Tile
from jblas.lowering.tpu import sweep_blocks as blocks
from jblas.lowering.tpu.support import LANES
from jblas.primitives.dtypes import compute_dtype, is_complex, real_dtype

VMEM_LIMIT = 32 << 20


@dataclasses.dataclass(frozen=True)
class Tpu:
    """`tile_bytes` is the size of all the matrices of one tile together, once widened."""

    tile_bytes: int
    interpret: bool | pltpu.InterpretParams = False
    # In rows of this length, a vector keeps its place in memory and fills whole registers.
    row_length = LANES
    keeps_subnormals = False

    def tiling(self, sweep: Sweep) -> Tiling:
        return blocks.choose_tiling(sweep, self.tile_bytes)

    def launch(self, tiling: Tiling, inputs: Planes) -> Planes:
        sweep, axis = tiling.sweep, tiling.sweep.step_axis
        arguments = {
            name: [blocks.arguments_for(tiling, view.axes, x) for x in inputs[name]]
            for name, view in sweep.reads.items()
        }
        in_specs = {
            name: [blocks.read_specs(tiling, view, x) for x in inputs[name]]
            for name, view in sweep.reads.items()
        }
        out_types, out_specs, scratch = {}, {}, {}
        for name, view in sweep.writes.items():
            parts, out_type = 1 + is_complex(view.dtype), blocks.written_type(tiling, name)
            out_types[name] = [out_type] * parts
            out_specs[name] = [blocks.write_spec(tiling, name)] * parts
            if name == TOTAL:
                shape = resized(tiling.tile, axis, 1)
                scratch[name] = [pltpu.VMEM(shape, real_dtype(sweep.sum_dtype))] * parts
            elif isinstance(view.axes, Runs):
                scratch["window"] = [pltpu.VMEM(blocks.window_shape(tiling), out_type.dtype)]

        def kernel(reads: Any, writes: Any, scratch: Any) -> None:
            sweep.traced(lambda: _step(tiling, {"reads": reads, "writes": writes, **scratch}))

        # Neighbouring runs share the ends of their windows, so one core must write them in turn.
        strips = pltpu.ARBITRARY if "window" in scratch else pltpu.PARALLEL
        steps = strips if sweep.sums is None and not sweep.triangle else pltpu.ARBITRARY
        (results,) = pl.pallas_call(
            kernel,
            out_shape=[out_types],
            grid=(sweep.entries, tiling.count(1 - axis), tiling.count(axis)),
            in_specs=[in_specs],
            out_specs=[out_specs],
            scratch_shapes=[scratch],
            input_output_aliases=blocks.aliases(sweep, arguments, out_types),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=(pltpu.PARALLEL, strips, steps), vmem_limit_bytes=VMEM_LIMIT
            ),
            interpret=self.interpret,
            name=f"jblas_{sweep.name}",
        )(arguments)
        return {
            name: [blocks.result_from(tiling, name, x) for x in results[name]] for name in results
        }


def _step(tiling: Tiling, refs: Mapping[str, Any]) -> None:
    sweep, axis = tiling.sweep, tiling.sweep.step_axis
    entry, strip, step = map(pl.program_id, range(3))
    tile = _Tile(tiling, tiling.index(strip, step), refs, entry)
    first, end = tiling.visited(strip)
    if_visited = pl.when((first <= step) & (step < end) if sweep.triangle else True)
    if sweep.sums is None:
        if_visited(tile.visit)
        return

    @pl.when(step == 0)
    def start() -> None:
        for ref in refs[TOTAL]:
            ref[...] = jnp.zeros(ref.shape, ref.dtype)

    def add(terms: Array) -> None:
        line = tile.reduce(jnp.sum, terms, axis)
        for ref, part in zip(refs[TOTAL], split_parts(line), strict=True):
            ref[...] += part

    if_visited(lambda: tile.visit(add))

    @pl.when(step == tiling.count(axis) - 1)
    def finish() -> None:
        tile.write(TOTAL, sweep.finish(tile, join_parts([ref[...] for ref in refs[TOTAL]])))


class _Tile(Tile):
    """Lines have two axes, one of them of size 1."""

    def reduce(self, function: Callable[..., Array], x: Array, axis: int) -> Array:
        return function(x, axis, keepdims=True)

    def _iota(self, axis: int) -> Array:
        return lax.broadcasted_iota(np.int32, resized(self.tiling.tile, 1 - axis, 1), axis)

    def _spread(self, line: Array, axis: int) -> Array:
        return jnp.broadcast_to(line, self.tiling.tile)

    def _load(self, view: Read, ref: Any, dtype: np.dtype) -> Array:
        if view.axes == "":
            return ref[0][0, 0]
        x = self._load_runs(view.axes, ref, dtype) if isinstance(view.axes, Runs) else ref[0][...]
        # What hangs over the edge is arbitrary. It can reach a result only through a reduction.
        is_reduced = self.sweep.sums is not None or self.sweep.reduces is not None
        mask = self.inside(view.axes) if is_reduced or isinstance(view.axes, Runs) else None
        x = x if mask is None else jnp.where(mask, x.astype(compute_dtype(dtype)), 0)
        return x.astype(dtype)

    def _load_runs(self, runs: Runs, windows: list[Any], dtype: np.dtype) -> Array:
        dtype = compute_dtype(dtype)
        x = jnp.zeros(self.tiling.tile, dtype)
        for row, window in enumerate(windows):
            base, start = blocks.window_of(self.tiling, runs, self.index, row)
            run = _rolled(window[...].astype(dtype), base - start)[:, : self.tiling.tile[COLUMNS]]
            x = jnp.where(lax.broadcasted_iota(np.int32, x.shape, ROWS) == row, run, x)
        return x

    def _load_row(self, view: Read, ref: Any, row: Array) -> Array:
        return ref[0][pl.ds(row, 1), :]

    def _store(self, view: Write, ref: Any, x: Array) -> None:
        if isinstance(view.axes, Runs):
            self._store_runs(view.axes, ref, x.astype(ref.dtype))
        else:
            ref[...] = jnp.broadcast_to(x, ref.shape).astype(ref.dtype)

    def _store_runs(self, runs: Runs, array: Any, x: Array) -> None:
        (window,), inside = self.refs["window"], self.inside(runs)
        inside = jnp.ones(x.shape, np.int32) if inside is None else inside
        rows = [
            jnp.concatenate([y, jnp.zeros((len(y), LANES), y.dtype)], COLUMNS)
            for y in (inside.astype(np.int32), x)
        ]
        for row in range(self.tiling.tile[ROWS]):
            base, start = blocks.window_of(self.tiling, runs, self.index, row)
            mask, run = (_rolled(y[row : row + 1], start - base) for y in rows)
            columns = pl.ds(pl.multiple_of(base, LANES), window.shape[1])
            stored = array.at[self.entry, :, columns]
            pltpu.sync_copy(stored, window)
            window[...] = jnp.where(mask != 0, run, window[...])
            pltpu.sync_copy(window, stored)


def _rolled(line: Array, shift: Array) -> Array:
    length = jnp.int32(line.shape[COLUMNS])
    return pltpu.roll(line, lax.rem(lax.rem(shift, length) + length, length), COLUMNS)
