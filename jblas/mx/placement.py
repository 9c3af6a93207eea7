"""Lets conversions to and from MX take explicitly sharded arrays."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def on_any_mesh(convert: Callable[..., Any], *args: Any) -> Any:
    """Returns `convert(*args)`, sharded like the first input along each axis where that divides.

    Padding and splitting into blocks have no explicit sharding rule where a shard holds part of a
    block, so XLA partitions them.
    """
    sharding = jax.typeof(jax.tree.leaves(args)[0]).sharding
    mesh = sharding.mesh
    if not mesh.explicit_axes:
        return convert(*args)

    def divides(mesh_axes: Any, size: int) -> bool:
        return size % math.prod(mesh.shape[name] for name in jax.tree.leaves(mesh_axes)) == 0

    with jax.sharding.use_abstract_mesh(mesh):
        replicated = jax.sharding.auto_axes(
            convert, axes=mesh.explicit_axes, out_sharding=PartitionSpec()
        )
        shapes = [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(replicated, *args))]
        spec = [
            mesh_axes if all(divides(mesh_axes, shape[i]) for shape in shapes) else None
            for i, mesh_axes in enumerate(sharding.spec)
        ]
        placed = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.sharding.auto_axes(convert, axes=mesh.explicit_axes, out_sharding=placed)(*args)
