"""The maps that know of triangles: the rank updates of level 2, and packing and unpacking."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jblas.lowering.tiled.sweep import Platform, Read, Sweep, Write, result_over, run
from jblas.lowering.tiled.tile import Tile
from jblas.lowering.tiled.triangles import Stored
from jblas.primitives.dtypes import is_complex
from jblas.primitives.elementwise import Repack
from jblas.primitives.epilogue import finish_tile
from jblas.primitives.product import Update
from jblas.primitives.structure import HERMITIAN, PACKED


def rank_update(call: Update, platform: Platform, *, in_place: bool = True) -> Array:
    call, structure, dtype = call.with_real_alpha(), call.structure, call.epilogue_dtype
    stored, pairs = Stored(structure, call.sizes["n"]), call.pairs()
    reads = {
        name: Read(x, "") for name in ("alpha", "beta") if (x := getattr(call, name)) is not None
    }
    factors = list(reads)
    for i, pair in enumerate(pairs):
        for axes, x in zip("cr" if stored.is_transposed else "rc", pair, strict=True):
            reads[f"{axes}{i}"] = Read(x, axes)
    if call.c is not None:
        reads["c"] = Read(call.c, stored.axes)
        if structure.kind == HERMITIAN and is_complex(dtype):
            is_idle = call.returns_at_once().squeeze(range(-len(call.result_axes), 0))
            is_idle = jnp.broadcast_to(is_idle, call.batch_shape)
            reads["idle"] = Read(is_idle.astype(jnp.int32), "")

    def visit(tile: Tile) -> None:
        def read(name: str) -> Array:
            return tile.spread_out(name).astype(dtype)

        cleaned = functools.partial(stored.with_true_diagonal, tile)
        c = read("c") if "c" in reads else None
        raw = functools.reduce(jnp.add, [read(f"r{i}") * read(f"c{i}") for i in range(len(pairs))])
        terms: dict[str, Any] = {name: read(name) for name in factors}
        total = cleaned(finish_tile(raw, c=None if c is None else cleaned(c), **terms))
        if c is not None and "idle" in reads:
            total = jnp.where(tile.read("idle") != 0, c, total)
        tile.write("result", stored.select(tile, total, 0 if c is None else c))

    result = result_over(
        Write(call.out_dtype, stored.axes), "c" if in_place else None, reads, call.batch_shape
    )
    sweep = Sweep(
        name=call.routine,
        batch=call.batch_shape,
        shape=(call.sizes["m"], call.sizes["n"]),
        reads=reads,
        writes={"result": result},
        visit=visit,
        triangle=stored.triangle if result.over or structure.storage == PACKED else None,
    )
    return run(sweep, platform)["result"]


def repack(call: Repack, platform: Platform) -> Array:
    n, unpacks = call.sizes["n"], call.source.storage == PACKED
    packed = Stored(call.source.replace(storage=PACKED), n)
    source, target = (packed.axes, "cr") if unpacks else ("cr", packed.axes)
    sweep = Sweep(
        name=call.routine,
        batch=call.batch_shape,
        shape=(n, n),
        reads={"a": Read(call.a, source)},
        writes={"result": Write(call.out_dtype, target)},
        visit=lambda tile: tile.write("result", tile.read("a", widen=False)),
        triangle=None if unpacks else packed.triangle,
    )
    return run(sweep, platform)["result"]
