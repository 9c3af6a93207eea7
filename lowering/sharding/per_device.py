"""Runs a call on each device's shards, and combines what a split contraction leaves."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jblas.lowering.sharding.division import Division, MeshAxes, divide, mesh_axes, shardings_of
from jblas.lowering.sharding.experts import own_groups
from jblas.lowering.sharding.mirrored import rows_of_update
from jblas.primitives.dtypes import INT32, compute_dtype
from jblas.primitives.epilogue import WithEpilogue
from jblas.primitives.grouped import Grouped
from jblas.primitives.product import Product, Update
from jblas.primitives.reductions import Extremum, Nrm2, Reduction
from jblas.primitives.routine import Call, partitioned_by_xla
from jblas.primitives.signature import result_axes
from jblas.primitives.solve import Solve
from jblas.primitives.structure import FULL, GENERAL


def on_each_device(call: Call, wanted: NamedSharding) -> Any:
    """Computes a call on explicitly sharded operands, with its result sharded as `wanted`."""
    splittable = _splittable(call)
    sharded = [x for x in call.sizes if isinstance(x, str) and any(shardings_of(call, x))]
    if any(axis not in splittable for axis in sharded):
        if call.family in ("map", "repack", "quantize"):
            return partitioned_by_xla(type(call).reference, call, wanted)
        if (result := _without_gathering(call, wanted)) is not None:
            return result
    division = divide(call, splittable, wanted)
    results = result_axes(call.signature(), call.sizes)
    summed = tuple(
        x for axis, names in division.split.items() if axis not in results for x in names
    )
    spec = division.spec(results, call.shape)
    if not summed:
        result = _mapped(lambda local: _part(local, division), call, division, spec)
    elif isinstance(call, Reduction):
        result = _mapped(lambda local: _reduce(local, summed), call, division, spec)
    else:
        assert isinstance(call, WithEpilogue)
        call = call.with_real_alpha() if isinstance(call, Update) else call
        result = _finished(call, _summed(call.without_epilogue(), division, summed, wanted), wanted)
    return jax.sharding.reshard(result, wanted)


def _splittable(call: Call) -> str:
    """The core axes along which a part of the call is a call of the same kind."""
    if isinstance(call, Solve | Product | Update):
        is_plain = (call.structure.kind, call.structure.storage) == (GENERAL, FULL)
        return "mnr" if is_plain else "r"
    if call.family == "repack":
        return ""
    # Not those that a routine itself sizes, such as the two results of `rot`.
    return "".join(x for x in call.sizes if isinstance(x, str) and x not in call.required_sizes())


def _mapped(function: Callable[[Any], Any], call: Call, division: Division, out_spec: Any) -> Any:
    specs = division.operand_specs(call, whole=["group_sizes"])
    shardings = jax.tree.map(lambda spec: NamedSharding(division.mesh, spec), specs)
    options: dict[str, Any] = {"axis_names": {*division.mesh.explicit_axes}, "check_vma": False}
    mapped = jax.shard_map(
        lambda shards: function(call.replace(**shards)),
        in_specs=(specs,),
        out_specs=out_spec,
        **options,
    )
    return mapped(jax.sharding.reshard(call.operands, shardings))


def _part(local: Call, division: Division) -> Any:
    return own_groups(local, division) if isinstance(local, Grouped) else local.bind()


def _summed(raw: Call, division: Division, summed: MeshAxes, wanted: NamedSharding) -> Array:
    """One sum over the devices, which each keep only their part if that is what is wanted."""
    own = [mesh_axes(x) for x in division.spec(result_axes(raw.signature(), raw.sizes), raw.shape)]
    scattered = []
    for names, entry in zip(own, wanted.spec, strict=True):
        rest = mesh_axes(entry)[len(names) :] if mesh_axes(entry)[: len(names)] == names else ()
        scattered.append(tuple(itertools.takewhile(summed.__contains__, rest)))
    others = tuple(name for name in summed if not any(name in names for names in scattered))
    spec = PartitionSpec(*(a + b or None for a, b in zip(own, scattered, strict=True)))

    def add(x: Array) -> Array:
        for axis, names in enumerate(scattered):
            x = lax.psum_scatter(x, names, scatter_dimension=axis, tiled=True) if names else x
        return lax.psum(x, others)

    return _mapped(lambda local: add(_part(local, division)), raw, division, spec)


def _finished(call: WithEpilogue, raw: Array, wanted: NamedSharding) -> Array:
    """The epilogue comes after the sum, so that C and the bias count once."""
    return partitioned_by_xla(lambda both: both[0].finish(both[1]), (call, raw), wanted)


def _reduce(call: Reduction, names: MeshAxes) -> Array:
    def from_each_device(x: Array) -> Array:
        """`[..., devices]`, by one sum."""
        devices = jnp.arange(lax.axis_size(names))
        return lax.psum(jnp.where(devices == lax.axis_index(names), x[..., None], 0), names)

    if isinstance(call, Extremum):
        index = call.bind()
        key = call.keys(jnp.take_along_axis(call.x, index[..., None], -1))[..., 0]
        index += lax.axis_index(names) * call.sizes["n"]
        dtype = jnp.promote_types(key.dtype, INT32)
        keys, indices = from_each_device(jnp.stack([key.astype(dtype), index.astype(dtype)]))
        return jnp.take_along_axis(indices, keys.argmax(-1)[..., None], -1)[..., 0].astype(INT32)
    part = call.replace(out_dtype=compute_dtype(call.out_dtype)).bind()
    if isinstance(call, Nrm2):
        return call.replace(x=from_each_device(part)).reference()
    return lax.psum(part, names).astype(call.out_dtype)


def _without_gathering(call: Call, wanted: NamedSharding) -> Array | None:
    """A full symmetric or triangular matrix that is sharded is served by gemm's divisions."""
    if not isinstance(call, Product | Update) or call.structure.storage != FULL:
        return None
    if isinstance(call, Product):
        dense = partitioned_by_xla(call.structure.dense, call.a, jax.typeof(call.a).sharding)
        *batch, last = wanted.spec
        spec = PartitionSpec(*batch, None, last) if call.layout == "n" else wanted.spec
        product = on_each_device(call.as_gemm(dense), wanted.update(spec=spec))
        return product[..., 0, :] if call.layout == "n" else product
    call = call.with_real_alpha()
    raw = call.without_epilogue()
    division = divide(raw, "m", wanted)
    if (raw.y is None or raw.both_ways) and (names := division.split.get("m")):
        spec = division.spec(result_axes(raw.signature(), raw.sizes), raw.shape)
        division = Division(division.mesh, {**division.split, "n": names})
        return _finished(
            call, _mapped(lambda x: rows_of_update(x, names), raw, division, spec), wanted
        )
    terms = [on_each_device(raw.as_gemm(*pair), wanted) for pair in raw.pairs()]
    return _finished(call, sum(terms[1:], start=terms[0]), wanted)
