"""Band arithmetic in plain JAX, in time and memory proportional to what is stored.

Vectors are the rows of arrays `[..., r, n]`, and have the dtype and batch rank of the matrix.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jblas.primitives.dtypes import check_indices_fit
from jblas.primitives.structure import HERMITIAN, Structure

_UNROLL = 16


def _check_sides(structure: Structure, *sides: Any) -> None:
    for side in sides:
        check_indices_fit("a band matrix's side", side, 2 * (sum(structure.bands) + 1))


def _shifter(x: Array, margin: int, length: int) -> Callable[[Any], Array]:
    """Returns `offset -> x[..., offset : offset + length]`, with zeros beyond the ends."""
    widths = [(0, 0)] * (x.ndim - 1) + [(margin, margin + max(0, length - x.shape[-1]))]
    padded = jnp.pad(x, widths)
    return lambda offset: lax.dynamic_slice_in_dim(padded, margin + offset, length, -1)


def _is_in_matrix(offset: Any, m: int, like: Array) -> Array:
    """Which entries of a stored diagonal, `offset` below the main one, are not in a corner."""
    rows = lax.broadcasted_iota(jnp.int32, like.shape, like.ndim - 1) + offset
    return (rows >= 0) & (rows < m)


def multiply(structure: Structure, ab: Array, x: Array, m: int, transposed: bool) -> Array:
    """Returns the product of the `m`-row matrix, or its transpose, with each vector."""
    ab, (diagonals, n), ku = structure.with_true_diagonal(ab), ab.shape[-2:], structure.bands[1]
    _check_sides(structure, m, n)
    shifted_x = _shifter(x, diagonals, n)

    def add_diagonal(d: Any, total: Array) -> Array:
        diagonal, offset = lax.dynamic_slice_in_dim(ab, d, 1, -2), d - ku
        if not transposed:
            total += _shifter(diagonal * x, diagonals, m)(-offset)
        if transposed or structure.is_mirrored:
            diagonal = jnp.conj(diagonal) if structure.kind == HERMITIAN else diagonal
            terms = diagonal * shifted_x(offset)
            counts = _is_in_matrix(offset, m, terms) & (transposed | (offset != 0))
            total += jnp.where(counts, terms, 0)
        return total

    batch = jnp.broadcast_shapes(ab.shape[:-2], x.shape[:-2])
    zeros = jnp.zeros((*batch, x.shape[-2], n if transposed else m), x.dtype)
    unroll = _UNROLL if isinstance(diagonals, int) else None
    return lax.fori_loop(0, diagonals, add_diagonal, zeros, unroll=unroll)


def outer(structure: Structure, x: Array, y: Array) -> Array:
    """Returns the band of `x^T y` in band storage, with zeros in the corners."""
    (kl, ku), m, n = structure.bands, x.shape[-1], y.shape[-1]
    _check_sides(structure, m, n)
    shifted_x = _shifter(x, kl + ku + 1, n)

    def diagonal(offset: Array) -> Array:
        sums = (shifted_x(offset) * y).sum(-2)
        return jnp.where(_is_in_matrix(offset, m, sums), sums, 0)

    return jnp.moveaxis(lax.map(diagonal, jnp.arange(-ku, kl + 1, dtype=jnp.int32)), 0, -2)


def solve(structure: Structure, ab: Array, b: Array, transposed: bool) -> Array:
    """Solves with the triangular matrix, or its transpose, for each vector."""
    _check_sides(structure, ab.shape[-1])
    ab = structure.with_true_diagonal(ab)
    # Reversing the rows and columns turns backward substitution into forward.
    is_backward = (structure.uplo == "U") != transposed
    if is_backward:
        ab, b = jnp.flip(ab, (-2, -1)), jnp.flip(b, -1)
    k = ab.shape[-2] - 1

    def by_columns(pending: Array, column: Array, b: Array) -> tuple[Array, Array]:
        x = (b - pending[..., 0]) / column[..., 0]
        later = (pending + column * x[..., None])[..., 1:]
        return jnp.pad(later, [(0, 0)] * (later.ndim - 1) + [(0, 1)]), x

    def by_rows(recent: Array, row: Array, b: Array) -> tuple[Array, Array]:
        x = (b - (row[..., :k] * recent[..., 1:]).sum(-1)) / row[..., k]
        return jnp.concatenate([recent[..., 1:], x[..., None]], -1), x

    if transposed:
        offsets = lax.broadcasted_iota(jnp.int32, ab.shape, ab.ndim - 2) - k
        ab = jnp.where(_is_in_matrix(offsets, ab.shape[-1], ab), ab, 0)
    step = by_rows if transposed else by_columns
    batch = jnp.broadcast_shapes(ab.shape[:-2], b.shape[:-2])
    window = jnp.zeros((*batch, b.shape[-2], k + 1), b.dtype)
    steps = jnp.moveaxis(ab, -1, 0)[..., None, :], jnp.moveaxis(b, -1, 0)
    x = jnp.moveaxis(
        lax.scan(lambda window, inputs: step(window, *inputs), window, steps)[1], 0, -1
    )
    return jnp.flip(x, -1) if is_backward else x
