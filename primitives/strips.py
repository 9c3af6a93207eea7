"""A plain-JAX loop over the rows of groups whose sizes are traced, a few rows at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Strip:
    """Rows from `start` on, of which `live` marks those of `group` that are due.

    `entry` has an index for each batch axis along which the group sizes vary.
    """

    entry: list[Array | None]
    group: Array
    start: Array
    live: Array

    def _corner(self, x: Array, first: Array) -> list[Array]:
        starts = [0 if i is None else i for i in self.entry]
        return [jnp.int32(i) for i in (*starts, first, *[0] * (x.ndim - len(starts) - 1))]

    def _take(self, x: Array, first: Array, count: Any) -> Array:
        # Starts are clamped, so an axis of size 1 broadcasts.
        batch = [n if i is None else 1 for i, n in zip(self.entry, x.shape, strict=False)]
        shape = [*batch, count, *x.shape[len(batch) + 1 :]]
        return lax.dynamic_slice(x, self._corner(x, first), shape)

    def rows_of(self, x: Array) -> Array:
        return self._take(x, self.start, self.live.shape[0])

    def group_of(self, x: Any) -> Any:
        return jax.tree.map(lambda x: self._take(x, self.group, 1).squeeze(len(self.entry)), x)

    def with_rows(self, x: Array, rows: Array) -> Array:
        rows = jnp.where(self.live, rows, self.rows_of(x))
        return lax.dynamic_update_slice(x, rows, self._corner(x, self.start))

    def with_group(self, x: Array, matrix: Array) -> Array:
        return lax.dynamic_update_slice(x, matrix[..., None, :, :], self._corner(x, self.group))


def over_strips(
    all_offsets: Array, rows: Any, add: Callable[[Strip, Array], Array], result: Array
) -> Array:
    """Folds `add` over every strip that has live rows. `all_offsets` is `[..., groups + 1]`."""
    batch, groups = all_offsets.shape[:-1], all_offsets.shape[-1] - 1
    # Strips of the mean group size waste at most half of the arithmetic.
    height = -(-rows // groups)

    def one_entry(entry: Array, result: Array) -> Array:
        offsets = all_offsets.reshape(-1, groups + 1)[entry]
        indices = jnp.unravel_index(entry, batch)
        where = [None if n == 1 else i for i, n in zip(indices, batch, strict=True)]

        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            row, result = state
            group = (offsets[1:] <= row).sum(dtype=jnp.int32)
            end = row + jnp.minimum(offsets[group + 1] - row, height)
            start = jnp.minimum(row, rows - height)
            taken = start + jnp.arange(height, dtype=jnp.int32)[:, None]
            return end, add(Strip(where, group, start, (row <= taken) & (taken < end)), result)

        return lax.while_loop(lambda s: s[0] < offsets[-1], step, (jnp.int32(0), result))[1]

    return lax.fori_loop(jnp.int32(0), jnp.int32(math.prod(batch)), one_entry, result)
