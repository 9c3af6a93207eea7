"""How a TPU cuts a sweep into tiles, and which block of each array a step then holds."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jblas.lowering.batches import batch_entry
from jblas.lowering.kernel import result_type
from jblas.lowering.tiled.sweep import (
    COLUMNS,
    LINES,
    ROWS,
    TOTAL,
    Read,
    Runs,
    Sweep,
    Tiling,
    is_matrix,
)
from jblas.lowering.tpu.support import LANES, SUBLANES
from jblas.primitives.dtypes import compute_dtype, real_dtype

# A line with an entry for each row is padded to all the lanes: 1/16 of a tile this wide.
_WIDTH = 2048
# Rows of 8-bit entries fill a register 32 at a time.
_ROW_UNIT = 32


def choose_tiling(sweep: Sweep, tile_bytes: int) -> Tiling:
    rows, columns = sweep.shape
    matrices = [view for view in sweep.views if is_matrix(view)]
    size = tile_bytes // sum(compute_dtype(view.dtype).itemsize for view in matrices)
    if any(isinstance(view.axes, Runs) for view in matrices):
        height, width = (
            min(rows, SUBLANES),
            _edge(_rounded_up(columns, LANES), 2 * _WIDTH, LANES),
        )
    else:
        widest = max(_WIDTH, size // _rounded_up(rows, SUBLANES))
        # A triangle wastes half of each tile on its diagonal.
        width = _edge(columns, _WIDTH // 2 if sweep.triangle else widest, LANES)
        padded = _rounded_up(width, LANES) + LANES * sum(v.axes == "r" for v in sweep.views)
        height = _edge(rows, size // padded, _ROW_UNIT)
    tiling = Tiling(sweep, (height, width), 1)
    return dataclasses.replace(tiling, steps=tiling.count(sweep.step_axis))


def _rounded_up(size: int, unit: int) -> int:
    return size + -size % unit


def _edge(size: int, most: int, unit: int) -> int:
    """The whole size, or else a multiple of `unit` that cuts it evenly."""
    most = max(unit, most - most % unit)
    return size if size <= most else _rounded_up(-(-size // -(-size // most)), unit)


def window_shape(tiling: Tiling) -> tuple[int, int]:
    """A run starts anywhere, so it moves within a longer window that starts at a whole register."""
    return 1, tiling.tile[COLUMNS] + LANES


def _padded_length(tiling: Tiling, runs: Runs) -> int:
    return max(_rounded_up(runs.length, LANES), window_shape(tiling)[COLUMNS])


def window_of(tiling: Tiling, runs: Runs, index: tuple[Any, Any], row: int) -> tuple[Array, Array]:
    """Returns where the window of a tile's row starts in the array, and where its run does."""
    at = jnp.minimum(index[ROWS] * tiling.tile[ROWS] + row, tiling.sweep.shape[ROWS] - 1)
    start = runs.start(at) + index[COLUMNS] * tiling.tile[COLUMNS]
    last = _padded_length(tiling, runs) - window_shape(tiling)[COLUMNS]
    registers = lax.div(jnp.clip(start, 0, last), jnp.int32(LANES))
    return registers * LANES, start


def arguments_for(tiling: Tiling, axes: str | Runs, x: Array) -> list[Array]:
    """Returns `[entries, rows, columns]`, once for each block that a step needs of it."""
    if isinstance(axes, Runs):
        return [x[:, None, :]] * tiling.tile[ROWS]
    if len(axes) == 2:
        return [x.mT if axes == "cr" else x]
    x = x.astype(compute_dtype(x.dtype))
    return [x[:, None, :] if axes == "c" else x.reshape(len(x), -1, 1)]


def _tile_index(tiling: Tiling, strip: Array, step: Array) -> tuple[Array, Array]:
    """A step that is skipped stays on the nearest tile that is not, so nothing moves."""
    if tiling.sweep.triangle:
        first, end = tiling.visited(strip)
        step = jnp.clip(step, first, end - 1)
    return tiling.index(strip, step)


def _spec(tiling: Tiling, block: tuple[Any, ...], place: Callable[..., Any], **options: Any) -> Any:
    def index_map(entry: Array, strip: Array, step: Array) -> tuple[Array, ...]:
        with jax.enable_x64(False):
            return tuple(map(jnp.int32, place(entry, _tile_index(tiling, strip, step))))

    return pl.BlockSpec((None, *block), index_map, **options)


def _followed(axes: str, values: tuple[Any, Any], otherwise: int) -> list[Any]:
    return [x if letter in axes else otherwise for letter, x in zip(LINES, values, strict=True)]


def read_specs(tiling: Tiling, view: Read, x: Array) -> list[Any]:
    axes = view.axes

    def own(entry: Array) -> Any:
        return batch_entry(entry, tiling.sweep.batch, view.batch)

    if isinstance(axes, Runs):

        def place(row: int, entry: Array, index: tuple[Array, Array]) -> tuple[Any, ...]:
            return own(entry), 0, window_of(tiling, axes, index, row)[0]

        padding = 0, _padded_length(tiling, axes) - axes.length
        block = pl.Element(1), pl.Element(window_shape(tiling)[COLUMNS], padding)
        return [_spec(tiling, block, functools.partial(place, r)) for r in range(tiling.tile[ROWS])]
    if axes == "kc":
        return [_spec(tiling, x.shape[1:], lambda entry, _: (own(entry), 0, 0))]
    return [
        _spec(
            tiling,
            tuple(_followed(axes, tiling.tile, 1)),
            lambda entry, index: (own(entry), *_followed(axes, index, 0)),
            memory_space=None if axes else pltpu.SMEM,
        )
    ]


def write_spec(tiling: Tiling, name: str) -> Any:
    tiling = tiling.of_result(name)
    axes = tiling.sweep.writes[name].axes
    if isinstance(axes, Runs):
        return pl.BlockSpec(memory_space=pl.ANY)
    if axes not in LINES:
        return _spec(tiling, tiling.tile, lambda entry, index: (entry, *index))

    def place(entry: Array, index: tuple[Array, Array]) -> tuple[Any, ...]:
        piece = 0 if name == TOTAL else index[1 - LINES.index(axes)]
        return entry, piece, *_followed(axes, index, 0)

    return _spec(tiling, (None, *_followed(axes, tiling.tile, 1)), place)


def written_type(tiling: Tiling, name: str) -> Any:
    """Only whole matrices are narrower than 32 bits, as Mosaic packs several rows together."""
    sweep, view = tiling.of_result(name).sweep, tiling.sweep.writes[name]
    wide = real_dtype(compute_dtype(view.dtype))
    if isinstance(view.axes, Runs):
        return result_type((sweep.entries, 1, _padded_length(tiling, view.axes)), wide)
    if view.axes in LINES:
        pieces, _ = tiling.core_shape(name)
        return result_type((sweep.entries, pieces, *_followed(view.axes, sweep.shape, 1)), wide)
    return result_type((sweep.entries, *sweep.shape), real_dtype(view.dtype))


def result_from(tiling: Tiling, name: str, x: Array) -> Array:
    view = tiling.sweep.writes[name]
    if isinstance(view.axes, Runs):
        x = x[:, 0, : view.axes.length]
    return (x.mT if view.axes == "cr" else x).astype(real_dtype(view.dtype))


def aliases(sweep: Sweep, arguments: Any, results: Any) -> dict[int, int]:
    def numbered(arrays: Any) -> Any:
        numbers = itertools.count()
        return jax.tree.map(lambda _: next(numbers), arrays)

    inputs, outputs = numbered(arguments), numbered(results)
    return {
        blocks[0]: output
        for name, view in sweep.writes.items()
        if view.over and view.axes == "rc"
        for blocks, output in zip(inputs[view.over], outputs[name], strict=True)
    }
