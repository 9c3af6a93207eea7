"""The elements that an operand occupies, and how to read and write them in flat memory."""

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Window:
    """A strided view from a pointer. A column-major matrix has the shape of its transpose.

    Attributes:
      strides: in elements.
      start: the offset of the first element, which a negative increment puts at the far end.
    """

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    start: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest offset, and one past the highest."""
        low = high = self.start
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + 1

    def batched(self, count: int, stride: int) -> "Window":
        return Window(self.dtype, (count, *self.shape), (stride, *self.strides), self.start)

    @functools.cached_property
    def is_nested(self) -> bool:
        """Whether each stride clears all the smaller ones, so that no two elements can meet."""
        reach = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return False
            reach += (size - 1) * stride
        return True

    @functools.cached_property
    def _lines(self) -> tuple[int, int]:
        """How many leading axes index contiguous lines, and the length of a line."""
        rank, length = len(self.shape), 1
        while rank and (self.shape[rank - 1] == 1 or self.strides[rank - 1] == length):
            rank -= 1
            length *= self.shape[rank]
        return rank, length

    @property
    def line_length(self) -> int:
        return self._lines[1]

    def line_starts(self, offsets: np.ndarray | Array) -> np.ndarray | Array:
        """The offset of each contiguous line, for pointers at `offsets`."""
        xp, starts = offsets.__array_namespace__(), offsets + self.start
        for size, stride in zip(self.shape[: self._lines[0]], self.strides, strict=False):
            steps = xp.arange(size, dtype=offsets.dtype) * (stride if size > 1 else 0)
            starts = starts[..., None] + steps
        return starts.reshape(-1)

    def view(self, flat: np.ndarray, offset: int) -> np.ndarray:
        start = (offset + self.start) * self.dtype.itemsize
        # NumPy gives no buffer for a type such as bfloat16, but does for its bytes.
        data = flat if flat.dtype.isbuiltin == 1 else flat.view(np.uint8)
        return np.ndarray(self.shape, self.dtype, data, start, self._strides_in_bytes)

    @functools.cached_property
    def _strides_in_bytes(self) -> list[int]:
        return [stride * self.dtype.itemsize for stride in self.strides]

    def read(self, flat: Array, offsets: Array) -> Array:
        """Returns `[*offsets.shape, *shape]`. The offsets must be in bounds."""
        starts, flat = jnp.asarray(self.line_starts(offsets)), flat.ravel()
        if starts.size == 1:
            lines = lax.dynamic_slice(flat, starts, (self.line_length,))
        else:
            numbers = lax.GatherDimensionNumbers((1,), (), (0,))
            sizes = (self.line_length,)
            lines = lax.gather(flat, starts[:, None], numbers, sizes, mode="promise_in_bounds")
        return _as(lines, self.dtype).reshape(*offsets.shape, *self.shape)

    def write(self, flat: Array, offsets: Array, values: Array) -> Array:
        """Returns `flat` with the window replaced. The lines must not overlap."""
        starts = jnp.asarray(self.line_starts(offsets))
        lines = _as(values, flat.dtype).reshape(starts.size, self.line_length)
        if starts.size == 1:
            return lax.dynamic_update_slice(flat, lines[0], starts)
        numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        return lax.scatter(
            flat, starts[:, None], lines, numbers, unique_indices=True, mode="promise_in_bounds"
        )


def _as(x: Array, dtype: np.dtype) -> Array:
    """8-bit floats may be held as bytes."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def any_overlap(starts: np.ndarray, lengths: np.ndarray) -> bool:
    """Whether any two of the intervals meet."""
    order = np.argsort(starts, kind="stable")
    return bool((np.diff(starts[order]) < lengths[order][:-1]).any())
