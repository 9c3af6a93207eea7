"""A device's part of a grouped product whose rows or groups are split."""

import jax.numpy as jnp
from jax import Array, lax

from jblas.lowering.sharding.division import Division
from jblas.primitives.grouped import Grouped, GroupedGemm, group_offsets


def own_groups(call: Grouped, division: Division) -> Array:
    """`call` has this device's shards, but the sizes of all groups over all rows."""
    row_axes, group_axes = (division.split.get(axis, ()) for axis in "mg")
    if not row_axes and not group_axes:
        return call.bind()
    rows = call.a.shape[-2]
    offsets = group_offsets(call.group_sizes, rows * division.count(row_axes))
    if row_axes:
        offsets = jnp.clip(offsets - lax.axis_index(row_axes) * rows, 0, rows)
    if not group_axes:
        return call.replace(group_sizes=jnp.diff(offsets)).bind()

    groups = call.group_sizes.shape[-1] // division.count(group_axes)
    offsets = lax.dynamic_slice_in_dim(offsets, lax.axis_index(group_axes) * groups, groups + 1, -1)
    first = offsets[..., :1, None]

    def rolled(x: Array, shift: Array) -> Array:
        return jnp.take_along_axis(
            x, (jnp.arange(rows, dtype=jnp.int32)[:, None] + shift) % rows, -2
        )

    # The first group starts at row 0, so this device's rows are brought to the front.
    call = call.replace(a=rolled(call.a, first), group_sizes=jnp.diff(offsets))
    if isinstance(call, GroupedGemm):
        return rolled(call.bind(), -first)
    return call.replace(b=rolled(call.b, first)).bind()  # type: ignore[arg-type]
