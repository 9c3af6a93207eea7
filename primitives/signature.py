"""Shape and sharding rules, derived from the names that a routine gives to its operands' axes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


class Signature(NamedTuple):
    """Names the core axes, as einsum does: `Signature({"a": "mk", "b": "kn"}, "mn")`.

    Axes to the left of the core are a batch. All operands have the same number of them, and one
    of size 1 broadcasts.
    """

    operands: Mapping[str, str]
    result: str


def aval_of(x: Any) -> Any:
    """Returns the type of an array, an undefined primal or a type."""
    return x if isinstance(x, jax.core.ShapedArray) else getattr(x, "aval", None) or jax.typeof(x)


def named_axes(core: str, shape: tuple[int, ...]) -> list[str | int]:
    """Names each axis: batch axes by position, core axes by letter."""
    return [*range(len(shape) - len(core)), *core]


def axis_sizes(
    routine: str, shapes: Mapping[str, tuple[str, tuple[int, ...]]], required: Mapping[str, int]
) -> dict[Any, int]:
    """Returns the size of each named axis, or raises `ValueError` where the operands disagree.

    Args:
      shapes: the core axes and the shape of each operand.
      required: sizes that some axes must have.
    """
    sizes: dict[Any, int] = {}
    owner: dict[Any, str] = {}
    for name, (core, shape) in shapes.items():
        for axis, size in zip(named_axes(core, shape), shape, strict=True):
            is_batch = isinstance(axis, int)
            if axis not in sizes or (is_batch and sizes[axis] == 1):
                sizes[axis], owner[axis] = size, f"{name} {_describe(core, shape)}"
            elif size != sizes[axis] and not (is_batch and size == 1):
                what = f"batch axis {axis}" if is_batch else f"size {axis}"
                raise ValueError(
                    f"{routine}: {what} is {sizes[axis]} in {owner[axis]} but {size} in "
                    f"{name} {_describe(core, shape)}"
                )
    for axis, size in required.items():
        if sizes.setdefault(axis, size) != size:
            raise ValueError(
                f"{routine}: size {axis} must be {size}, but is {sizes[axis]} in {owner[axis]}"
            )
    return sizes


def _describe(core: str, shape: tuple[int, ...]) -> str:
    return f"(shape {shape}, read as [{', '.join(['...', *core])}])"


def result_axes(signature: Signature, sizes: Mapping[Any, int]) -> list[str | int]:
    return [*(axis for axis in sizes if isinstance(axis, int)), *signature.result]


def mesh_of(avals: list[Any]) -> AbstractMesh:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def result_sharding(
    signature: Signature,
    operands: Mapping[str, Any],
    axes: list[str | int],
    asked: NamedSharding | None,
) -> NamedSharding:
    """Shards each result axis as the first operand that has it sharded, and a mesh axis once.

    `asked` decides the last axes, which are all but those that `vmap` has added since.
    """
    avals = {name: aval_of(jax.tree.leaves(x)[0]) for name, x in operands.items()}
    spec: dict[Any, Any] = dict(zip(axes[::-1], asked.spec[::-1], strict=False)) if asked else {}
    for name, aval in avals.items():
        names = named_axes(signature.operands[name], aval.shape)
        for axis, mesh_axes in zip(names, aval.sharding.spec, strict=False):
            taken = set(jax.tree.leaves(list(spec.values())))
            if mesh_axes and axis in axes and taken.isdisjoint(jax.tree.leaves(mesh_axes)):
                spec.setdefault(axis, mesh_axes)
    mesh = asked.mesh if asked else mesh_of(list(avals.values()))
    return NamedSharding(mesh, PartitionSpec(*map(spec.get, axes)))
