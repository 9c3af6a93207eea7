"""The map family: each entry of a result is a function of one entry of each operand."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jblas.lowering.tiled.sweep import Platform, Read, Sweep, Write, result_over, run
from jblas.lowering.tiled.tile import Tile
from jblas.lowering.tiled.updates import rank_update
from jblas.lowering.tiled.vectors import lay_out
from jblas.primitives.dtypes import compute_dtype
from jblas.primitives.elementwise import Copy, Scale, Swap
from jblas.primitives.epilogue import Epilogue, finish_tile
from jblas.primitives.product import Update
from jblas.primitives.rotations import Rot, Rotm, rotate, rotate_modified
from jblas.primitives.routine import Call


@dataclasses.dataclass(frozen=True)
class _Map:
    """What a routine does with each entry.

    Attributes:
      function: from the operands, in their order, to the results.
      overwrites: for each result, the operand that BLAS overwrites with it.
      computes: false if entries only move, and so keep every bit.
    """

    operands: Mapping[str, Array]
    function: Callable[..., list[Array]]
    overwrites: tuple[str | None, ...]
    computes: bool = True


def _map_of(call: Call) -> _Map:
    operands = call.operands
    match call:
        case Scale():
            return _Map(operands, lambda factors, x: [factors * x], (None if call.side else "x",))
        case Copy():
            return _Map(operands, lambda x: [x], (None,), computes=False)
        case Swap():
            return _Map(operands, lambda x, y: [y, x], ("x", "y"), computes=False)
        case Rot():
            return _Map(operands, rotate, ("x", "y"))
        case Rotm():
            param = {f"param{i}": call.param[..., i] for i in range(5)}
            return _Map({"x": call.x, "y": call.y, **param}, rotate_modified, ("x", "y"))
    assert isinstance(call, Epilogue)

    def finish(*tiles: Array) -> list[Array]:
        return [finish_tile(**dict(zip(operands, tiles, strict=True)), activation=call.activation)]

    return _Map(operands, finish, ("c" if call.routine == "axpy" else None,))


def map_entries(call: Call, platform: Platform, *, in_place: bool = True) -> Array:
    if isinstance(call, Update):
        return rank_update(call, platform, in_place=in_place)
    work, cores = _map_of(call), call.signature()
    dtype = compute_dtype(call.out_dtype, *(x.dtype for x in work.operands.values()))
    if cores.result == "mn":
        axes = {
            name: core.replace("m", "r").replace("n", "c") for name, core in cores.operands.items()
        }
        batch, shape = call.batch_shape, (call.sizes["m"], call.sizes["n"])
        reads = {name: Read(x, axes[name]) for name, x in work.operands.items()}
    else:
        vectors = lay_out(call.batch_shape, work.operands, platform)
        batch, shape, reads = vectors.batch, vectors.shape, vectors.reads

    def visit(tile: Tile) -> None:
        tiles: list[Any] = [tile.spread_out(name, widen=work.computes) for name in reads]
        tiles = [x.astype(dtype) for x in tiles] if work.computes else tiles
        for name, x in zip(writes, work.function(*tiles), strict=True):
            tile.write(name, x)

    writes = {
        f"result{i}": result_over(
            Write(call.out_dtype, "rc"), name if in_place else None, reads, batch
        )
        for i, name in enumerate(work.overwrites)
    }
    sweep = Sweep(
        name=call.routine, batch=batch, shape=shape, reads=reads, writes=writes, visit=visit
    )
    results = run(sweep, platform)
    if len(writes) == 1:
        return results["result0"].reshape(call.shape)
    # XLA cancels this with the slices that the public functions take.
    return jnp.stack([results[name].reshape(*call.batch_shape, -1) for name in writes], -2)
