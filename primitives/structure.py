"""How a stored array stands for a matrix: its symmetry, its storage and what is never read."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import is_complex

GENERAL, SYMMETRIC, HERMITIAN, TRIANGULAR = "general", "symmetric", "hermitian", "triangular"
FULL, BAND, PACKED = "full", "band", "packed"

_PREFIXES = {GENERAL: "ge", SYMMETRIC: "sy", HERMITIAN: "he", TRIANGULAR: "tr"}
# Packed entries are indexed with 32-bit integers.
LARGEST_PACKED_ORDER = 65535


def prefixes(*kinds: str) -> list[str]:
    """The two letters that start a BLAS name, for each kind in each storage."""
    return [Structure(kind, storage).prefix for kind in kinds for storage in (FULL, BAND, PACKED)]


@dataclasses.dataclass(frozen=True, repr=False)
class Structure:
    """Band storage has `A[i, j]` at `[ku + i - j, j]`. Packed has a triangle, column by column.

    Attributes:
      uplo: the triangle that is stored, or None if all entries are. As an operand, a symmetric or
        Hermitian matrix is then the sum of the stored one and its mirror image.
      unit: whether the diagonal is 1, whatever is stored.
      bands: (kl, ku), the numbers of diagonals stored below and above the main one.
      rows: the number of rows of a general band matrix.
    """

    kind: str
    storage: str = FULL
    uplo: str | None = None
    unit: bool = False
    bands: tuple[int, int] = (0, 0)
    rows: int | None = None

    def __repr__(self) -> str:
        words = [{"L": "lower", "U": "upper", None: ""}[self.uplo], "unit" * self.unit, self.kind]
        storage = {FULL: "", BAND: f"band{list(self.bands)}", PACKED: PACKED}[self.storage]
        return " ".join(filter(None, [*words, storage]))

    def replace(self, **changes: Any) -> "Structure":
        return dataclasses.replace(self, **changes)

    @property
    def prefix(self) -> str:
        full = _PREFIXES[self.kind]
        return full if self.storage == FULL else full[0] + self.storage[0]

    @property
    def axes(self) -> str:
        """The core axes of the stored array, for a matrix with axes "mn"."""
        return {FULL: "mn", BAND: "dn", PACKED: "p"}[self.storage]

    @property
    def is_mirrored(self) -> bool:
        return self.kind in (SYMMETRIC, HERMITIAN)

    def required_sizes(self, n: int) -> dict[str, int]:
        """The sizes that follow from the number of columns."""
        sizes = {} if self.kind == GENERAL else {"m": n, "n": n}
        if self.storage == BAND:
            return {"m": self.rows or 0, "d": sum(self.bands) + 1} | sizes
        return sizes | ({"p": n * (n + 1) // 2} if self.storage == PACKED else {})

    def on_diagonal(self, stored: Array, change: Callable[[Array], Any]) -> Array:
        """Applies an elementwise function to the diagonal entries of a stored array."""
        if self.storage == FULL:
            is_diagonal = jnp.eye(stored.shape[-2], stored.shape[-1], dtype=bool)
        elif self.storage == BAND:
            is_diagonal = (jnp.arange(stored.shape[-2]) == self.bands[1])[:, None]
        else:
            n = packed_order(stored.shape[-1])
            places = packed_places(jnp.arange(n), jnp.arange(n), n, self.uplo)
            is_diagonal = jnp.zeros(stored.shape[-1], bool).at[places].set(True)
        return jnp.where(_lifted(is_diagonal, stored), change(stored), stored)

    def triangle(self, inside: Array, outside: Any = 0) -> Array:
        """Selects the entries of a full matrix that lie in the stored triangle."""
        rows, columns = (lax.broadcasted_iota(np.int32, inside.shape[-2:], axis) for axis in (0, 1))
        is_inside = rows >= columns if self.uplo == "L" else rows <= columns
        return jnp.where(_lifted(is_inside, inside), inside, outside)

    def with_true_diagonal(self, stored: Array) -> Array:
        if self.unit:
            return self.on_diagonal(stored, lambda _: 1)
        return self.with_real_diagonal(stored)

    def true_where(self, is_diagonal: Array, x: Array) -> Array:
        """`with_true_diagonal` for any part of a stored array, given which of it is diagonal."""
        if self.unit:
            return jnp.where(is_diagonal, 1, x)
        if self.kind == HERMITIAN and is_complex(x.dtype):
            return jnp.where(is_diagonal, x.real.astype(x.dtype), x)
        return x

    def with_real_diagonal(self, stored: Array) -> Array:
        if self.kind != HERMITIAN or not is_complex(stored.dtype):
            return stored
        return self.on_diagonal(stored, lambda x: x.real.astype(x.dtype))

    def dense(self, stored: Array) -> Array:
        """Returns the matrix that full or packed storage stands for."""
        if self.kind == GENERAL:
            return stored
        full = self.replace(storage=FULL)
        a = unpack(stored, self.uplo) if self.storage == PACKED else stored
        if not self.is_mirrored:
            return full.with_true_diagonal(full.triangle(a))
        mirror = jnp.conj(a.mT) if self.kind == HERMITIAN else a.mT
        if not self.uplo:
            return a + mirror
        # One select between a matrix and its own transpose hangs the CPU compiler of JAX 0.10.2.
        return full.with_true_diagonal(full.triangle(a) + full.triangle(jnp.zeros_like(a), mirror))

    def window(self, stored: Array, corner: Sequence[Array], shape: Sequence[int]) -> Array:
        """Returns a rectangle within a triangular matrix, from any storage."""
        i, j = (corner[axis] + lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, 1))
        is_stored = i >= j if self.uplo == "L" else i <= j
        if self.storage == FULL:
            starts = [np.int32(0)] * (stored.ndim - 2)
            entries = lax.dynamic_slice(stored, (*starts, *corner), (*stored.shape[:-2], *shape))
        elif self.storage == BAND:
            is_stored &= jnp.abs(i - j) <= sum(self.bands)
            diagonals = jnp.where(is_stored, self.bands[1] + i - j, 0)
            entries = stored.at[..., diagonals, j].get(mode="promise_in_bounds")
        else:
            places = packed_places(i, j, packed_order(stored.shape[-1]), self.uplo)
            entries = take(stored, jnp.where(is_stored, places, 0))
        entries = jnp.where(_lifted(is_stored, entries), entries, 0)
        return self.true_where(_lifted(i == j, entries), entries)


def _lifted(mask: Array, like: Array) -> Array:
    return lax.expand_dims(mask, range(like.ndim - mask.ndim))


def packed_order(entries: int) -> int:
    """The order of the largest triangle with at most so many entries."""
    return (math.isqrt(8 * entries + 1) - 1) // 2


def _triangular_number(j: Array) -> Array:
    # The product may wrap round to a negative number, but fits 32 bits.
    j = j.astype(np.int32)
    return lax.shift_right_logical(j * (j + 1), np.int32(1))


def packed_places(i: Array, j: Array, n: int, uplo: str | None) -> Array:
    """Where entry (i, j) of the stored triangle lies. A lower one is an upper one, reversed."""
    if uplo == "U":
        return _triangular_number(j) + i.astype(np.int32)
    return n * (n + 1) // 2 - 1 - packed_places(n - 1 - i, n - 1 - j, n, "U")


def packed_coordinates(n: int, uplo: str | None) -> tuple[Array, Array]:
    """Returns the row and the column of each packed entry."""
    entries = n * (n + 1) // 2
    places = lax.iota(np.int32, entries)
    places = places if uplo == "U" else entries - 1 - places
    # The root is within rounding of j + 1/2 to j + 3/2, so this is j or j + 1.
    j = jnp.minimum(jnp.sqrt(2 * places.astype(np.float32) + 0.25).astype(np.int32), n - 1)
    j -= (_triangular_number(j) > places).astype(np.int32)
    i = places - _triangular_number(j)
    return (i, j) if uplo == "U" else (n - 1 - i, n - 1 - j)


def take(x: Array, indices: Array) -> Array:
    """Gathers along the last axis, with indices that are known to be valid."""
    if not x.shape[-1]:
        return jnp.zeros((*x.shape[:-1], *indices.shape), x.dtype)
    return x.at[..., indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def unpack(packed: Array, uplo: str | None) -> Array:
    """Returns a full matrix with the packed triangle, and arbitrary entries in the other."""
    n = packed_order(packed.shape[-1])
    i, j = (lax.broadcasted_iota(np.int32, (n, n), axis) for axis in (0, 1))
    i = jnp.maximum(i, j) if uplo == "L" else jnp.minimum(i, j)
    return take(packed, packed_places(i, j, n, uplo))


def pack(full: Array, uplo: str | None) -> Array:
    i, j = packed_coordinates(full.shape[-1], uplo)
    if not i.size:
        return full.reshape(*full.shape[:-2], 0)
    return full.at[..., i, j].get(mode="promise_in_bounds", wrap_negative_indices=False)
