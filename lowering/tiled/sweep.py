"""A kernel as one pass over the tiles of a matrix of positions, apart from any platform.

A routine says how each array lies over the positions, and what to do with one tile. A `Platform`
cuts the tiles, moves the data and deals with the ragged edges.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.lowering.complex_parts import join_parts, split_parts, without_complex
from jblas.primitives.dtypes import F32, is_complex, real_dtype

ROWS, COLUMNS = 0, 1
# The axes of a line that has one entry for each row, and of one with an entry for each column.
LINES = "r", "c"
TOTAL = "total"


@dataclasses.dataclass(frozen=True)
class Runs:
    """Position (r, c) is entry `start(r) + c` of a flat array, wherever `has(r, c)`."""

    length: int
    start: Callable[[Array], Array]
    has: Callable[[Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Read:
    """An input. Its leading axes are a batch, which may broadcast.

    Attributes:
      axes: what its other axes follow: "rc" or "cr" for a matrix, "r" or "c" for a line, "" for a
        scalar, or `Runs`. A table, "kc", has rows that the kernel picks at run time.
    """

    array: Array
    axes: str | Runs

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def batch(self) -> tuple[int, ...]:
        rank = 1 if isinstance(self.axes, Runs) else len(self.axes)
        return self.array.shape[: self.array.ndim - rank]


@dataclasses.dataclass(frozen=True)
class Write:
    """A result. A line comes as `[*batch, pieces, length]`, with a piece from each block.

    Attributes:
      over: the input whose memory it takes.
      extent: its size along the axis that the sweep reduces, if that is not the sweep's.
    """

    dtype: np.dtype
    axes: str | Runs
    over: str | None = None
    extent: int | None = None


def result_over(
    result: Write, name: str | None, reads: Mapping[str, Read], batch: tuple[int, ...]
) -> Write:
    """Lets a result take the memory of an input, if that is there and has its type."""
    old = reads.get(name or "")
    fits = old and (old.dtype, old.batch, old.axes) == (result.dtype, batch, result.axes)
    return dataclasses.replace(result, over=name) if fits else result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """One kernel.

    Attributes:
      visit: does the work of a `Tile`. With `sums`, it returns the tile's terms.
      sums: the axis along which the terms add up, to the line `TOTAL` among the writes.
      finish: changes that line before it is written, if one block adds up all of it.
      reduces: the axis along which `visit` itself reduces, if any.
      grain: if given, a tile covers that axis whole, and can be `cut` at multiples of this.
      triangle: "L" or "U" to skip the tiles that lie outside that triangle.
    """

    name: str
    batch: tuple[int, ...]
    shape: tuple[int, int]
    reads: Mapping[str, Read]
    writes: Mapping[str, Write]
    visit: Callable[[Any], Any]
    sums: int | None = None
    sum_dtype: np.dtype = F32
    finish: Callable[[Any, Array], Array] = lambda _, total: total
    reduces: int | None = None
    grain: int | None = None
    triangle: str | None = None

    def replace(self, **changes: Any) -> "Sweep":
        return dataclasses.replace(self, **changes)

    @property
    def entries(self) -> int:
        return math.prod(self.batch)

    @property
    def views(self) -> list[Read | Write]:
        return [*self.reads.values(), *self.writes.values()]

    @property
    def step_axis(self) -> int:
        """The axis along which a block walks."""
        return COLUMNS if self.sums is None else self.sums

    @property
    def has_64_bits(self) -> bool:
        return any(real_dtype(view.dtype).itemsize == 8 for view in self.views)

    def traced(self, body: Callable[[], None]) -> None:
        """Traces a kernel's body, in the types that Mosaic has."""
        # With x64 on, Python numbers would enter the kernel as 64-bit values.
        with jax.enable_x64(self.has_64_bits):
            if any(is_complex(view.dtype) for view in self.views):
                without_complex(body)
            else:
                body()


def resized(shape: tuple[int, int], axis: int, size: int) -> tuple[int, int]:
    return (size, shape[COLUMNS]) if axis == ROWS else (shape[ROWS], size)


def is_matrix(view: Read | Write) -> bool:
    """Whether it has an entry for each position, and so makes up the traffic."""
    return isinstance(view.axes, Runs) or view.axes in ("rc", "cr")


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The tiles of a sweep. A block takes `steps` of them in a row, along the step axis."""

    sweep: Sweep
    tile: tuple[int, int]
    steps: int

    def count(self, axis: int) -> int:
        return -(-self.sweep.shape[axis] // self.tile[axis])

    @property
    def chunks(self) -> int:
        """How many blocks share a strip of tiles."""
        return -(-self.count(self.sweep.step_axis) // self.steps)

    def is_ragged(self, axis: int) -> bool:
        return self.sweep.shape[axis] % self.tile[axis] != 0

    def index(self, strip: Any, step: Any) -> tuple[Any, Any]:
        return (step, strip) if self.sweep.step_axis == ROWS else (strip, step)

    def visited(self, strip: Any) -> tuple[Any, Any]:
        """Returns the first step of a strip that is not skipped, and one past the last."""
        axis, triangle = self.sweep.step_axis, self.sweep.triangle
        first, end = jnp.int32(0), jnp.int32(self.count(axis))
        along, across = jnp.int32(self.tile[axis]), self.tile[1 - axis]
        if triangle is None:
            return first, end
        if (triangle == "L") == (axis == ROWS):
            return lax.div(strip * across, along), end
        return first, jnp.minimum(lax.div((strip + 1) * across - 1, along) + 1, end)

    def of_result(self, name: str) -> Self:
        """The same tiles, over the positions that a result has."""
        extent = self.sweep.writes[name].extent
        if extent is None:
            return self
        axis = self.sweep.reduces or ROWS
        shape, tile = resized(self.sweep.shape, axis, extent), resized(self.tile, axis, extent)
        return dataclasses.replace(self, sweep=self.sweep.replace(shape=shape), tile=tile)

    def core_shape(self, name: str) -> tuple[int, ...]:
        """The shape of one batch entry of a result."""
        axes, shape = self.sweep.writes[name].axes, self.of_result(name).sweep.shape
        if isinstance(axes, Runs):
            return (axes.length,)
        if axes in LINES:
            axis = LINES.index(axes)
            return self.chunks if name == TOTAL else self.count(1 - axis), shape[axis]
        return shape if axes == "rc" else shape[::-1]


Planes = dict[str, list[Array]]


class Platform(Protocol):
    @property
    def row_length(self) -> int | None:
        """The length of the rows into which a single vector is best cut, if any."""

    @property
    def keeps_subnormals(self) -> bool: ...

    def tiling(self, sweep: Sweep) -> Tiling: ...

    def launch(self, tiling: Tiling, inputs: Planes) -> Planes:
        """Runs the kernel. Each array is its real parts, with the batch flattened to one axis."""


def run(sweep: Sweep, platform: Platform) -> dict[str, Array]:
    """Returns the results of a sweep, by name."""
    tiling = platform.tiling(sweep)
    inputs = {
        name: split_parts(view.array.reshape(-1, *view.array.shape[len(view.batch) :]))
        for name, view in sweep.reads.items()
    }
    results = {}
    for name, parts in platform.launch(tiling, inputs).items():
        x = join_parts(parts).reshape(*sweep.batch, *tiling.core_shape(name))
        if sweep.triangle and name != TOTAL and sweep.writes[name].axes in LINES:
            x = _zero_where_skipped(tiling, x)
        results[name] = x
    return results


def _zero_where_skipped(tiling: Tiling, pieces: Array) -> Array:
    """For a line that runs along the step axis, of which each strip writes a piece."""
    strips, positions = (
        lax.broadcasted_iota(np.int32, pieces.shape, pieces.ndim - i) for i in (2, 1)
    )
    first, end = tiling.visited(strips)
    steps = positions // tiling.tile[tiling.sweep.step_axis]
    return jnp.where((first <= steps) & (steps < end), pieces, 0)


def loop(first: Any, end: Any, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """`lax.fori_loop` with an int32 index, which never turns into a `scan`."""
    first, end = jnp.int32(first), jnp.int32(end)
    return lax.while_loop(lambda s: s[0] < end, lambda s: (s[0] + 1, body(*s)), (first, state))[1]
