"""How the leaves of an MX array are placed on devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding


def as_sharding(function: str, place: Any) -> Sharding | None:
    if isinstance(place, PartitionSpec):
        if (mesh := jax.sharding.get_mesh()).empty:
            raise ValueError(f"{function}: {place} needs a mesh; call jax.set_mesh first")
        return NamedSharding(mesh, place)
    if isinstance(place, jax.Device):
        return jax.sharding.make_single_device_sharding(place)
    if place is not None and not isinstance(place, Sharding):
        raise TypeError(
            f"{function}: device must be a device, a sharding, a PartitionSpec or None, "
            f"got {place!r}"
        )
    return place


def check_whole_blocks(sharding: Sharding, shape: tuple[int, ...], axis: int, block: int) -> None:
    length = sharding.shard_shape(shape)[axis]
    if length != shape[axis] and length % block:
        raise ValueError(
            f"its shards would have {length} entries along axis {axis}, "
            f"which splits its blocks of {block}"
        )


def leaf_sharding(sharding: Sharding, shape: tuple[int, ...]) -> Sharding:
    """A tensor scale has size 1 along the block axis, where every shard needs it."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec = [None if size == 1 else axes for size, axes in zip(shape, sharding.spec, strict=False)]
    return sharding.update(spec=PartitionSpec(*spec))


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

        whole = NamedSharding(mesh, PartitionSpec(*spec))
        shardings = jax.tree.map(lambda leaf: leaf_sharding(whole, leaf.shape), results)
        return jax.sharding.auto_axes(convert, axes=mesh.explicit_axes, out_sharding=shardings)(
            *args
        )


def holds_whole_blocks(x: Any, axis: int, block: int) -> bool:
    """Whether each explicit shard of `x` can be quantised by itself."""
    shards = _shards(jax.typeof(x).sharding, axis)
    return shards == 1 or x.shape[axis] % (shards * block) == 0


def _shards(sharding: NamedSharding, axis: int) -> int:
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[axis]))
