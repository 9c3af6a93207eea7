"""One tile of a sweep, as a routine sees it on any platform."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.lowering.complex_parts import by_parts, join_parts, split_parts
from jblas.lowering.tiled.sweep import COLUMNS, LINES, ROWS, Read, Runs, Sweep, Tiling, Write
from jblas.primitives.dtypes import compute_dtype, is_complex, real_dtype


@dataclasses.dataclass(frozen=True)
class Tile(abc.ABC):
    """What a kernel sees of one tile. Values are scalars, lines, or of the tile's shape.

    Scalars mix with the others. A line must be `spread` to mix with a whole tile.

    Attributes:
      entry: which of the flattened batch.
      is_interior: whether it lies within the sweep's triangle, off the diagonal and the edges.
    """

    tiling: Tiling
    index: tuple[Any, Any]
    refs: Mapping[str, Any]
    entry: Array
    is_interior: bool = False

    @property
    def sweep(self) -> Sweep:
        return self.tiling.sweep

    def visit(self, then: Callable[[Any], Any] = lambda _: None) -> Any:
        """Returns `then` of the sweep's `visit`. Most tiles of a triangle need no masks."""

        def masked() -> Any:
            return then(self.sweep.visit(self))

        def unmasked() -> Any:
            return then(self.sweep.visit(dataclasses.replace(self, is_interior=True)))

        if self.sweep.triangle is None:
            return masked()
        far, near = (ROWS, COLUMNS) if self.sweep.triangle == "L" else (COLUMNS, ROWS)
        edges, order = self.tiling.tile, self.sweep.shape[far]
        if sum(edges) > order:
            return masked()
        start, end = self.index[far] * edges[far], (self.index[near] + 1) * edges[near]
        return lax.cond((end <= start) & (start + edges[far] <= order), unmasked, masked)

    def read(self, name: str, *, widen: bool = True) -> Array:
        """Returns an input in the type that it computes in. A sum sees 0 where it has no entry."""
        view = self.sweep.reads[name]
        dtype = real_dtype(compute_dtype(view.dtype) if widen else view.dtype)
        return join_parts([self._load(view, ref, dtype) for ref in self.refs["reads"][name]])

    def spread_out(self, name: str, *, widen: bool = True) -> Array:
        """Reads an input in a form that mixes with whole tiles."""
        axes, x = self.sweep.reads[name].axes, self.read(name, widen=widen)
        return self.spread(x, LINES.index(axes)) if axes in LINES else x

    def table_row(self, name: str, row: Array) -> Array:
        """Returns a row of a table, as a line with an entry for each column."""
        view = self.sweep.reads[name]
        return join_parts([self._load_row(view, ref, row) for ref in self.refs["reads"][name]])

    def write(self, name: str, x: Array) -> None:
        view, tile = (
            self.sweep.writes[name],
            dataclasses.replace(self, tiling=self.tiling.of_result(name)),
        )
        parts = split_parts(x.astype(view.dtype) if is_complex(view.dtype) else x)
        for ref, part in zip(self.refs["writes"][name], parts, strict=True):
            tile._store(view, ref, part)

    def spread(self, line: Array, axis: int) -> Array:
        """Repeats a line, which has an entry for each position along `axis`, over the tile."""
        return by_parts(functools.partial(self._spread, axis=axis), line)

    @staticmethod
    def cut(x: Array, axis: int, start: int, length: int) -> Array:
        # Mosaic GPU refuses the strides that `slice_in_dim` would pass.
        starts, ends = [0, 0], list(x.shape)
        starts[axis], ends[axis] = start, start + length
        return lax.slice(x, starts, ends)

    def line_of_positions(self, axis: int) -> Array:
        return self._iota(axis) + self.index[axis] * self.tiling.tile[axis]

    def positions(self, axis: int) -> Array:
        """Returns the row, or the column, of each entry of the tile."""
        return self.spread(self.line_of_positions(axis), axis)

    def inside(self, axes: str | Runs = "rc") -> Array | None:
        """Returns where an array with these axes has entries, or None if that is everywhere."""
        if self.is_interior:
            return None
        masks = []
        for axis, letter in enumerate(LINES):
            if self.tiling.is_ragged(axis) and (isinstance(axes, Runs) or letter in axes):
                at = self.line_of_positions(axis) if axes in LINES else self.positions(axis)
                masks.append(at < self.sweep.shape[axis])
        if isinstance(axes, Runs):
            masks.append(axes.has(self.positions(ROWS), self.positions(COLUMNS)))
        return functools.reduce(jnp.logical_and, masks) if masks else None

    @abc.abstractmethod
    def reduce(self, function: Callable[..., Array], x: Array, axis: int) -> Array:
        """Applies `jnp.sum`, `jnp.max` or `jnp.min` along an axis, which leaves a line."""

    @abc.abstractmethod
    def _load(self, view: Read, ref: Any, dtype: np.dtype) -> Array: ...

    @abc.abstractmethod
    def _load_row(self, view: Read, ref: Any, row: Array) -> Array: ...

    @abc.abstractmethod
    def _store(self, view: Write, ref: Any, x: Array) -> None: ...

    @abc.abstractmethod
    def _spread(self, line: Array, axis: int) -> Array: ...

    @abc.abstractmethod
    def _iota(self, axis: int) -> Array: ...
