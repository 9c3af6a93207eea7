"""How a matrix lies in memory: its order, leading dimension and batch."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.handle.errors import invalid, unsupported
from jblas.handle.plan import Operand
from jblas.handle.window import Window
from jblas.mx import layouts
from jblas.primitives.dtypes import E4M3, E5M2, is_integer

BYTE, FP4 = np.dtype("uint8"), np.dtype(jnp.float4_e2m1fn)

# The orders that have tiles of 32 columns: (size, stride) of the digits of a column's and of a
# row's index within a tile, the most significant first.
_TILES = {
    "COL32": ([(32, 1)], []),
    "COL4_4R2_8C": ([(4, 32), (2, 16), (4, 1)], [(4, 4), (2, 128)]),
    "COL32_2R_4R4": ([(32, 1)], [(4, 64), (4, 256), (2, 32)]),
}


class Layout(NamedTuple):
    """A matrix layout descriptor. Its fields are named as the vendors' attributes are.

    A matrix is computed with as its lines: its rows if the order is "ROW", or else its columns.
    """

    type: Any
    rows: int
    cols: int
    ld: int
    order: str = "COL"
    batch_count: int = 1
    strided_batch_offset: int = 0
    plane_offset: int = 0
    batch_mode: str = "STRIDED"

    @property
    def by_rows(self) -> bool:
        return self.order == "ROW"

    def shape(self, trans: str) -> tuple[int, int]:
        return (self.rows, self.cols) if trans == "N" else (self.cols, self.rows)

    @property
    def _line_shape(self) -> tuple[int, int]:
        return self.shape("N" if self.by_rows else "T")

    def without_strides(self) -> "Layout":
        """What a compiled program depends on."""
        return self._replace(ld=0, strided_batch_offset=0, batch_mode="STRIDED")

    def operand(self, name: str, position: int, count: int, **options: Any) -> Operand:
        """Checks the layout of matrix `name`, in a batch of `count`."""
        argument, writes = f"{name}desc", options.get("writes", False)
        if min(self.rows, self.cols, self.batch_count) < 0:
            raise invalid(argument, "must not have a negative size or batch count")
        if self.batch_count not in (1, count):
            raise invalid(argument, f"must have batch count {count}, got {self.batch_count}")
        if self.plane_offset or not isinstance(self.type, np.dtype) or self.batch_mode == "GROUPED":
            raise unsupported(argument, "is planar, grouped or of complex integers")
        window = self._window(argument, may_broadcast=name == "C" and not writes)
        # The padding of tiles is passed through.
        reads = not writes or self.order in _TILES
        if self.batch_mode == "POINTER_ARRAY":
            return Operand(name, position, window, reads, count=self.batch_count, **options)
        stride = self._in_bytes(argument, self.strided_batch_offset)
        entries = self.batch_count if stride or writes else min(1, count)
        return Operand(name, position, window.batched(entries, stride), reads, **options)

    def _in_bytes(self, argument: str, elements: int) -> int:
        if self.type == FP4 and elements % 2:
            raise invalid(argument, f"must have even strides for FP4, got {elements}")
        return elements // 2 if self.type == FP4 else elements

    def _window(self, argument: str, may_broadcast: bool) -> Window:
        lines, length = self._line_shape
        if self.order in _TILES:
            columns, rows = _TILES[self.order]
            tile_rows = int(np.prod([size for size, _ in rows]))
            down = -(-self.rows // tile_rows)
            length = 32 * tile_rows * down
        if self.ld < max(1, length) and not (may_broadcast and self.ld == 0):
            raise invalid(argument, f"must have ld of at least {max(1, length)}, got {self.ld}")
        if self.type == FP4:
            if self.order in _TILES:
                raise unsupported(argument, f"cannot have order {self.order} for FP4")
            return Window(BYTE, (lines, -(-length // 2)), (self._in_bytes(argument, self.ld), 1))
        if self.order not in _TILES:
            return Window(self.type, (lines, length), (self.ld, 1))
        digits = [(-(-self.cols // 32), self.ld), *columns, (down, 32 * tile_rows), *rows]
        return Window(self.type, *zip(*digits, strict=True))  # type: ignore[arg-type]

    def lines(self, stored: Array) -> Array:
        """From the window's values to `[batch, lines, length]`. FP4 becomes one code a byte."""
        lines, length = self._line_shape
        if self.type == FP4:
            return layouts.unpack_fp4(stored, length)
        return self._padded(stored)[:, :lines, :length] if self.order in _TILES else stored

    def _padded(self, stored: Array) -> Array:
        column_digits = 1 + len(_TILES[self.order][0])
        return lax.collapse(lax.collapse(stored, 1, 1 + column_digits), 2)

    def stored(self, lines: Array, old: Array | None) -> Array:
        """Undoes `lines`, rounding to the layout's type."""
        lines = saturated(lines, self.type)
        if old is None:
            return lines
        return self._padded(old).at[:, : self.cols, : self.rows].set(lines).reshape(old.shape)


def saturated(x: Array, dtype: np.dtype) -> Array:
    """Rounds to nearest. Integers and 8-bit floats saturate, as in cuBLAS."""
    if is_integer(dtype) and not is_integer(x.dtype):
        return jnp.rint(x).astype(dtype)
    if x.dtype != dtype and (dtype in (E4M3, E5M2) or is_integer(dtype)):
        limits: Any = jnp.iinfo(dtype) if is_integer(dtype) else jnp.finfo(dtype)
        x = jnp.clip(x, np.array(limits.min).astype(x.dtype), np.array(limits.max).astype(x.dtype))
    return x.astype(dtype)
