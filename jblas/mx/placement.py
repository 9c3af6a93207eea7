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

    with jax.sharding.use_abstract_mesh(mesh):
        replicated = jax.sharding.auto_axes(
            convert, axes=mesh.explicit_axes, out_sharding=PartitionSpec()
        )
        results = jax.eval_shape(replicated, *args)
        shapes = [leaf.shape for leaf in jax.tree.leaves(results)[:2]]
        spec = [
            mesh_axes if all(shape[i] % _shards(sharding, i) == 0 for shape in shapes) else None
            for i, mesh_axes in enumerate(sharding.spec)
        ]

        def placed(leaf: Any) -> NamedSharding:
            # Tensor scales have size 1 along the block axis.
            own = [None if size == 1 else axes for size, axes in zip(leaf.shape, spec, strict=True)]
            return NamedSharding(mesh, PartitionSpec(*own))

        shardings = jax.tree.map(placed, results)
        return jax.sharding.auto_axes(convert, axes=mesh.explicit_axes, out_sharding=shardings)(
            *args
        )


def holds_whole_blocks(x: Any, axis: int, block: int) -> bool:
    """Whether each explicit shard of `x` can be quantised by itself."""
    shards = _shards(jax.typeof(x).sharding, axis)
    return shards == 1 or x.shape[axis] % (shards * block) == 0


def _shards(sharding: NamedSharding, axis: int) -> int:
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[axis]))
