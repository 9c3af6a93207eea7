"""Runs a sweep on Mosaic GPU: one warpgroup for each block, with its tile in registers."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.batches import batch_entry
from jblas.lowering.complex_parts import by_parts
from jblas.lowering.gpu import access
from jblas.lowering.gpu.sweep_tiles import ThreadTiling
from jblas.lowering.kernel import result_type
from jblas.lowering.tiled.sweep import (
    COLUMNS,
    LINES,
    ROWS,
    TOTAL,
    Planes,
    Read,
    Runs,
    Write,
    loop,
    resized,
)
from jblas.lowering.tiled.tile import Tile
from jblas.primitives.dtypes import is_complex, real_dtype


def launch(tiling: ThreadTiling, inputs: Planes) -> Planes:
    sweep = tiling.sweep
    inputs = jax.tree.map(lambda x: x.reshape(len(x), -1), inputs)
    taken = {view.over: name for name, view in sweep.writes.items() if view.over}
    kept = {name: parts for name, parts in inputs.items() if name not in taken}

    def parts_of(name: str, dtype: np.dtype) -> list[Any]:
        shape = sweep.entries, math.prod(tiling.core_shape(name))
        return [result_type(shape, real_dtype(dtype))] * (1 + is_complex(dtype))

    fresh = {name: parts_of(name, x.dtype) for name, x in sweep.writes.items() if not x.over}
    overwritten = {name: [jax.new_ref(x) for x in inputs[name]] for name in taken}

    def kernel(reads: Any, overwritten: Any, writes: Any) -> None:
        writes = writes | {taken[name]: parts for name, parts in overwritten.items()}
        refs = {"reads": reads | overwritten, "writes": writes}
        sweep.traced(lambda: _block(tiling, refs))

    results = plgpu.kernel(
        kernel,
        out_type=fresh,
        grid=(tiling.blocks,),
        grid_names=("block",),
        kernel_name=f"jblas_{sweep.name}",
        # Every register layout is stated, which leaves nothing to infer.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(kept, overwritten)
    return results | {taken[n]: [jax.freeze(x) for x in parts] for n, parts in overwritten.items()}


def _block(tiling: ThreadTiling, refs: Mapping[str, Any]) -> None:
    sweep, axis = tiling.sweep, tiling.sweep.step_axis
    # Neighbouring blocks take neighbouring columns, which are neighbours in memory.
    counts = tiling.index(tiling.count(1 - axis), tiling.chunks)
    rest, column = _divmod(lax.axis_index("block"), counts[COLUMNS])
    entry, row = _divmod(rest, counts[ROWS])
    strip, chunk = tiling.index(row, column)
    first, end = tiling.visited(strip)
    first = jnp.maximum(first, chunk * tiling.steps)
    end = jnp.minimum(end, (chunk + 1) * tiling.steps)

    def tile_at(step: Array) -> "_Tile":
        return _Tile(tiling, tiling.index(strip, step), refs, entry)

    if sweep.sums is None:
        pl.when(first < end if sweep.triangle else True)(tile_at(chunk).visit)
        return

    def thinned(x: Array) -> Array:
        """Adds up the terms that each thread holds."""
        edge = tiling.base[axis]
        parts = [Tile.cut(x, axis, start, edge) for start in range(0, tiling.tile[axis], edge)]
        return functools.reduce(operator.add, parts)

    def add_tile(step: Array, total: Array) -> Array:
        return tile_at(step).visit(lambda terms: total + by_parts(thinned, terms))

    last = tile_at(chunk)
    shape = resized(tiling.tile, axis, tiling.base[axis])
    zeros = jnp.zeros(shape, sweep.sum_dtype)
    # LLVM would unroll a loop of known length until it had no registers left.
    end = lax.optimization_barrier(end) if tiling.steps > 1 else end
    total = loop(first, end, add_tile, by_parts(lambda x: plgpu.layout_cast(x, last.layout), zeros))
    last.write(TOTAL, sweep.finish(last, last.reduce(jnp.sum, total, axis)))


def _divmod(x: Array, y: int) -> tuple[Array, Array]:
    return lax.div(x, jnp.int32(y)), lax.rem(x, jnp.int32(y))


@functools.cache
def _layout(warps: tuple[int, int], lanes: tuple[int, int], run: int) -> Any:
    """A thread's run is in pairs, since Mosaic cannot add longer vectors across warps."""
    warp = lanes[ROWS], lanes[COLUMNS] * run
    tiles = (warps[ROWS] * warp[ROWS], warps[COLUMNS] * warp[COLUMNS]), warp, (run,), (min(run, 2),)
    layout = mgpu.TiledLayout(
        plgpu.Tiling(tiles), (-6, -5), (-4, -3), vector_dim=-1, _check_canonical=False
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


class _Tile(Tile):
    """Lines have one axis. Each thread holds the entries of a line that meet its own."""

    tiling: ThreadTiling

    @property
    def layout(self) -> Any:
        return _layout(self.tiling.warps, self.tiling.lanes, self.tiling.run)

    def reduce(self, function: Callable[..., Array], x: Array, axis: int) -> Array:
        return function(x, axis)

    def _iota(self, axis: int) -> Array:
        iota = lax.iota(np.int32, self.tiling.tile[axis])
        return plgpu.layout_cast(iota, self.layout.reduce(1 - axis))

    def _spread(self, line: Array, axis: int) -> Array:
        line = plgpu.layout_cast(line, self.layout.reduce(1 - axis))
        spread = lax.broadcast_in_dim(line, self.tiling.tile, (axis,))
        return plgpu.layout_cast(spread, self.layout)

    def _offsets(self, axes: str | Runs) -> list[Array]:
        """Returns them as two terms, of which the second is small enough for an immediate."""
        minor = ROWS if axes == "cr" else COLUMNS
        major = self.line_of_positions(1 - minor)
        starts = axes.start(major) if isinstance(axes, Runs) else major * self.sweep.shape[minor]
        starts += self.index[minor] * self.tiling.tile[minor]
        return [self.spread(starts, 1 - minor), self.spread(self._iota(minor), minor)]

    def _own_entry(self, view: Read) -> Any:
        return batch_entry(self.entry, self.sweep.batch, view.batch)

    def _load(self, view: Read, ref: Any, dtype: np.dtype) -> Array:
        if view.axes == "":
            return ref[self._own_entry(view), 0].astype(dtype)
        if view.axes in LINES:
            axis = LINES.index(view.axes)
            offsets, layout = [self.line_of_positions(axis)], self.layout.reduce(1 - axis)
        else:
            offsets, layout = self._offsets(view.axes), self.layout
        run, mask = 1 if view.axes == "r" else self.tiling.run, self.inside(view.axes)
        ref = ref.at[self._own_entry(view)]
        return access.gather(ref, offsets, mask, layout, run).astype(dtype)

    def _load_row(self, view: Read, ref: Any, row: Array) -> Array:
        offsets = [self.line_of_positions(COLUMNS) + row * self.sweep.shape[COLUMNS]]
        ref, layout = ref.at[self._own_entry(view)], self.layout.reduce(ROWS)
        return access.gather(ref, offsets, self.inside("c"), layout, self.tiling.run)

    def _store(self, view: Write, ref: Any, x: Array) -> None:
        ref = ref.at[self.entry]
        if view.axes in LINES:
            self._store_line(ref, x, LINES.index(view.axes))
            return
        x, mask = plgpu.layout_cast(x, self.layout).astype(ref.dtype), self.inside(view.axes)
        access.scatter(ref, self._offsets(view.axes), mask, x, self.layout, self.tiling.run)

    def _store_line(self, ref: Any, line: Array, axis: int) -> None:
        """Several threads hold each entry of a line, and the first of them stores it."""
        holders = dataclasses.replace(self.tiling, run=1) if axis == ROWS else self.tiling
        shape = resized(holders.base, axis, self.tiling.tile[axis])
        tile = dataclasses.replace(self, tiling=dataclasses.replace(holders, tile=shape))
        positions, length = tile.spread(self.line_of_positions(axis), axis), self.sweep.shape[axis]
        mask = tile.spread(tile._iota(1 - axis), 1 - axis) == 0
        if self.tiling.is_ragged(axis):
            mask &= positions < length
        offsets, x = positions + self.index[1 - axis] * length, tile.spread(line, axis)
        access.scatter(ref, [offsets], mask, x.astype(ref.dtype), tile.layout, holders.run)
