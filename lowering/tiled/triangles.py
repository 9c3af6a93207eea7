"""Lays a full or packed matrix over positions, so that rows of tiles are contiguous in memory."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from jblas.lowering.tiled.sweep import COLUMNS, ROWS, Runs
from jblas.lowering.tiled.tile import Tile
from jblas.primitives.structure import PACKED, Structure, packed_places


@dataclasses.dataclass(frozen=True)
class Stored:
    """A packed matrix goes column by column, so the positions are those of its transpose."""

    structure: Structure
    order: int

    @property
    def is_transposed(self) -> bool:
        return self.structure.storage == PACKED

    @property
    def triangle(self) -> str | None:
        """The positions that are stored."""
        uplo = self.structure.uplo
        return {"L": "U", "U": "L"}[uplo] if uplo and self.is_transposed else uplo

    @functools.cached_property
    def axes(self) -> str | Runs:
        if not self.is_transposed:
            return "rc"
        n, uplo = self.order, self.structure.uplo
        return Runs(n * (n + 1) // 2, lambda row: packed_places(0 * row, row, n, uplo), self._has)

    def _has(self, rows: Array, columns: Array) -> Array:
        return rows >= columns if self.triangle == "L" else rows <= columns

    def select(
        self, tile: Tile, inside: Array, outside: Array | int = 0, *, strictly: bool = False
    ) -> Array:
        """Takes `inside` at the stored positions, or `strictly` at those off the diagonal."""
        if self.triangle is None or tile.is_interior:
            return inside
        rows, columns = tile.positions(ROWS), tile.positions(COLUMNS)
        is_inside = ~self._has(columns, rows) if strictly else self._has(rows, columns)
        return jnp.where(is_inside, inside, outside)

    def with_true_diagonal(self, tile: Tile, x: Array) -> Array:
        if tile.is_interior:
            return x
        is_diagonal = tile.positions(ROWS) == tile.positions(COLUMNS)
        return self.structure.true_where(is_diagonal, x)
