"""Which axes of a call are split over which axes of the mesh."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jblas.primitives.mx.storage import BlockScaled
from jblas.primitives.routine import Call
from jblas.primitives.signature import named_axes, result_axes

# A core axis is a letter, and a batch axis a position.
Axis = str | int
MeshAxes = tuple[str, ...]


def mesh_axes(entry: Any) -> MeshAxes:
    """The names in one entry of a `PartitionSpec`."""
    return tuple(jax.tree.leaves(entry))


def axes_of(call: Call, name: str) -> list[Axis]:
    return named_axes(call.signature().operands[name], call.operands[name].shape)


def shardings_of(call: Call, axis: Axis) -> list[MeshAxes]:
    """How each operand that has an axis, and does not broadcast along it, shards it now."""
    return [
        mesh_axes(entry)
        for name, x in call.operands.items()
        for own, size, entry in zip(
            axes_of(call, name),
            x.shape,
            jax.typeof(jax.tree.leaves(x)[0]).sharding.spec,
            strict=True,
        )
        if own == axis and size == call.sizes[axis]
    ]


@dataclasses.dataclass(frozen=True)
class Division:
    """The mesh axes over which each of a call's axes is split."""

    mesh: AbstractMesh
    split: Mapping[Axis, MeshAxes]

    def count(self, names: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def spec(self, axes: Iterable[Axis], shape: Iterable[int]) -> PartitionSpec:
        """An axis of size 1 broadcasts, so every device has it."""
        pairs = zip(axes, shape, strict=True)
        return PartitionSpec(
            *(None if n == 1 else self.split.get(axis) or None for axis, n in pairs)
        )

    def operand_specs(self, call: Call, whole: Iterable[str] = ()) -> dict[str, Any]:
        """A spec for each leaf of each operand. Those named in `whole` keep their core axes."""

        def specs(name: str) -> Any:
            axes = [
                x if isinstance(x, int) or name not in whole else "" for x in axes_of(call, name)
            ]
            return jax.tree.map(lambda leaf: self.spec(axes, leaf.shape), call.operands[name])

        return {name: specs(name) for name in call.operands}


def divide(call: Call, splittable: str, wanted: NamedSharding) -> Division:
    """Splits so that the least data moves, and the result is sharded as `wanted` if it can be.

    Args:
      splittable: the core axes that may be split. Batch axes always may.
    """
    results = result_axes(call.signature(), call.sizes)
    split: dict[Axis, MeshAxes] = {}

    def give(axis: Axis, names: MeshAxes) -> None:
        taken = {name for names in split.values() for name in names}
        names = tuple(itertools.takewhile(lambda name: name not in taken, names))
        count = math.prod(wanted.mesh.shape[name] for name in names)
        if names and axis not in split and (isinstance(axis, int) or axis in splittable):
            split.update({axis: names} if _divides(call, axis, count) else {})

    contracted = [axis for axis in call.sizes if axis not in results]
    for axis in contracted:
        if len(found := {*shardings_of(call, axis)}) == 1:
            give(axis, found.pop())
    for axis, entry in zip(results, wanted.spec, strict=True):
        give(axis, mesh_axes(entry))
    for axis in (*results, *contracted):
        for names in shardings_of(call, axis):
            give(axis, names)
    return Division(wanted.mesh.abstract_mesh, split)


def _divides(call: Call, axis: Axis, count: int) -> bool:
    """A shard of an MX operand must be whole blocks."""
    return call.sizes[axis] % count == 0 and all(
        call.sizes[axis] % (count * x.format.block) == 0
        for name, x in call.operands.items()
        if isinstance(x, BlockScaled) and axes_of(call, name)[x.axis] == axis
    )
