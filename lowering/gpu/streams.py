"""Arrays that the ring copies one box at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jblas.lowering.gpu.boxes import Box


def stored_order(other: Any, own: Any, axis: int) -> tuple[Any, Any]:
    """Returns the pair with `own` at `axis`."""
    return (other, own) if axis == -1 else (own, other)


@dataclasses.dataclass(frozen=True)
class Stream:
    """An array, with any batch axes in front.

    Attributes:
      k_axis: the axis along which the steps advance.
      corner: gives the first row and column of the box of a tile and a step, be they Python
        integers or traced. By default the boxes abut.
      filler: if given, the array is padded with it until every box lies inside.
    """

    array: Array
    k_axis: int
    box: Box
    corner: Callable[[Any, Any], tuple[Any, Any]] | None = None
    filler: int | None = None

    def source(self, ref: Any, entry: Any, tile: Any, step: Any) -> Any:
        return self.box.within(ref, entry, *self._corner(tile, step))

    def padded_shape(self, last_tile: int, last_step: int, *, clips: bool) -> tuple[int, int]:
        """The matrix that the copies need, given whether they stop at its edge by themselves."""
        shape: Any = self.array.shape[-2:]
        if not clips or self.filler is not None:
            ends = map(sum, zip(self._corner(last_tile, last_step), self.box.shape, strict=True))
            shape = tuple(map(max, shape, ends))
        return self.box.aligned(shape)

    def _corner(self, tile: Any, step: Any) -> tuple[Any, Any]:
        if self.corner:
            return self.corner(tile, step)
        row, column = stored_order(tile, step, self.k_axis)
        return row * self.box.shape[0], column * self.box.shape[1]


def as_matrices(x: Array, shape: tuple[int, ...] | None = None, filler: int | None = None) -> Array:
    """Flattens the batch, and pads each matrix to `shape` if it is smaller."""
    x = x.reshape(-1, *x.shape[-2:])
    if shape is None or shape == x.shape[1:]:
        return x
    widths = [(0, 0, 0), *((0, new - old, 0) for old, new in zip(x.shape[1:], shape, strict=True))]
    return lax.pad(x, jnp.array(filler or 0, x.dtype), widths)
