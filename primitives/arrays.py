"""Small operations on arrays that the derivatives share. They keep an array's sharding."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jblas.primitives.dtypes import is_complex


def conjugate(x: Any) -> Any:
    return jnp.conj(x) if x is not None and is_complex(x.dtype) else x


def merge_batch(x: Array, batch_axes: list[int], core_axis: int) -> Array:
    """Merges `batch_axes` into a core axis, counted from the end, and leaves them with size 1."""
    if not batch_axes:
        return x
    target = x.ndim + core_axis
    groups = [[] if axis in batch_axes else [axis] for axis in range(x.ndim)]
    groups[target] = [*batch_axes, target]
    return regroup(x, groups)


def regroup(x: Array, groups: Sequence[Sequence[int]]) -> Array:
    """Returns `x` with one axis for each group of its axes, which has their sharding."""
    sharding = jax.typeof(x).sharding
    spec = [tuple(jax.tree.leaves([sharding.spec[i] for i in group])) or None for group in groups]
    x = x.transpose([axis for group in groups for axis in group])
    sizes = iter(x.shape)
    return lax.reshape(
        x,
        [math.prod(next(sizes) for _ in group) for group in groups],
        out_sharding=sharding.update(spec=PartitionSpec(*spec)) if any(spec) else None,
    )


def conform(x: Array, aval: Any) -> Array:
    """Broadcasts, casts and places a derivative so that it has the type `aval`."""
    x = (x if is_complex(aval.dtype) else jnp.real(x)).astype(aval.dtype)
    x = lax.expand_dims(x, range(aval.ndim - x.ndim))
    if not aval.sharding.mesh.explicit_axes:
        return jnp.broadcast_to(x, aval.shape)
    return lax.broadcast_in_dim(x, aval.shape, range(aval.ndim), out_sharding=aval.sharding)
