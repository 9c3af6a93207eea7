"""The matvec family. Each stored entry is read once, and a triangle's other half not at all."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jblas.lowering.tiled.sweep import (
    COLUMNS,
    LINES,
    ROWS,
    TOTAL,
    Platform,
    Read,
    Runs,
    Sweep,
    Write,
    run,
)
from jblas.lowering.tiled.tile import Tile
from jblas.lowering.tiled.triangles import Stored
from jblas.primitives.arrays import conjugate
from jblas.primitives.epilogue import finish_tile
from jblas.primitives.product import Product
from jblas.primitives.structure import BAND, HERMITIAN


def matvec(call: Product, platform: Platform) -> Array:
    if call.layout != "n":
        return call.from_rows(matvec(_as_batch(call), platform))
    sweep = _band(call) if call.structure.storage == BAND else _full_or_packed(call)
    if len(sweep.writes) == 1 and platform.tiling(sweep).chunks == 1:
        return run(_with_epilogue(call, sweep), platform)[TOTAL][..., 0, :]
    # Adding the pieces in a fixed order, and not atomically, gives the same bits on every run.
    sums = [pieces.sum(-2) for pieces in run(sweep, platform).values()]
    return call.finish(functools.reduce(jnp.add, sums))


def _as_batch(call: Product) -> Product:
    """Returns the call with its vectors as the last axis of the batch."""
    rank = len(call.batch_shape)
    operands = {
        name: call.as_rows(x) if name in ("x", "c") else jnp.expand_dims(x, rank)
        for name, x in call.operands.items()
    }
    return call.replace(**operands, layout="n")


def _with_epilogue(call: Product, sweep: Sweep) -> Sweep:
    line, dtype = sweep.writes[TOTAL].axes, call.epilogue_dtype
    names = [name for name in call.operands if name not in call.raw_axes()]

    def finish(tile: Tile, total: Array) -> Array:
        values: dict[str, Any] = {name: tile.read(name).astype(dtype) for name in names}
        return finish_tile(total.astype(dtype), **values)

    terms = {name: Read(getattr(call, name), line if name == "c" else "") for name in names}
    writes = {TOTAL: Write(call.out_dtype, line)}
    return sweep.replace(reads={**sweep.reads, **terms}, writes=writes, finish=finish)


def _mirror(call: Product, a: Array) -> Array:
    return conjugate(a) if call.structure.kind == HERMITIAN else a


def _sweep(call: Product, **fields: Any) -> Sweep:
    return Sweep(name=call.routine, batch=call.batch_shape, sum_dtype=call.raw_dtype, **fields)


def _full_or_packed(call: Product) -> Sweep:
    structure, dtype = call.structure, call.raw_dtype
    stored = Stored(structure, call.sizes["n"])
    # The axis of positions along which `x` lies, in the product with the stored entries.
    along = ROWS if call.transposed != stored.is_transposed else COLUMNS
    axes = [ROWS, COLUMNS] if structure.is_mirrored else [along]

    def visit(tile: Tile) -> Array:
        a = tile.read("a").astype(dtype)
        a = stored.with_true_diagonal(tile, a) if structure.uplo else a

        def terms(axis: int) -> Array:
            x = tile.spread_out(LINES[axis] + "x").astype(dtype)
            # A zero in place of `a` would turn an infinite `x` into NaN.
            if axis == along:
                return stored.select(tile, a * x)
            return stored.select(tile, _mirror(call, a) * x, strictly=True)

        total, *crosswise = map(terms, axes)
        for x in crosswise:
            tile.write("crosswise", tile.reduce(jnp.sum, x, COLUMNS))
        return total

    names = [TOTAL, "crosswise"]
    return _sweep(
        call,
        shape=(call.sizes["m"], call.sizes["n"]),
        reads={"a": Read(call.a, stored.axes)}
        | {LINES[i] + "x": Read(call.x, LINES[i]) for i in axes},
        writes={name: Write(dtype, LINES[1 - i]) for name, i in zip(names, axes, strict=False)},
        visit=visit,
        sums=axes[0],
        reduces=COLUMNS if structure.is_mirrored else None,
        triangle=stored.triangle,
    )


def _band(call: Product) -> Sweep:
    """Position (d, i) is the term that stored diagonal d gives to entry i of the result."""
    structure, dtype, (m, n) = call.structure, call.raw_dtype, (call.sizes[axis] for axis in "mn")
    diagonals, main = call.sizes["d"], structure.bands[1]

    def shifted(length: int, shift: Callable[[Array], Array]) -> Runs:
        return Runs(length, shift, lambda d, i: (i + shift(d) >= 0) & (i + shift(d) < length))

    # Column j of diagonal d is in row j + d - main.
    by_row, by_column = shifted(n, lambda d: main - d), shifted(m, lambda d: d - main)
    reads = {}
    if not call.transposed:
        skewed = Runs(diagonals * n, lambda d: d * n + by_row.start(d), by_row.has)
        reads["skewed"] = Read(call.a.reshape(*call.a.shape[:-2], -1), skewed)
        reads["x_by_row"] = Read(call.x, by_row)
    if call.transposed or structure.is_mirrored:
        reads |= {"a": Read(call.a, "rc"), "x_by_column": Read(call.x, by_column)}

    def visit(tile: Tile) -> Array:
        is_main, terms = tile.positions(ROWS) == main, []

        def factors(a: str, x: str) -> tuple[Array, Array]:
            entries = structure.true_where(is_main, tile.read(a).astype(dtype))
            return entries, tile.read(x).astype(dtype)

        if "skewed" in reads:
            terms.append(jnp.multiply(*factors("skewed", "x_by_row")))
        if "a" in reads:
            a, x = factors("a", "x_by_column")
            counts = by_column.has(tile.positions(ROWS), tile.positions(COLUMNS))
            counts = counts & ~is_main if structure.is_mirrored else counts
            terms.append(jnp.where(counts, _mirror(call, a) * x, 0))
        return functools.reduce(jnp.add, terms)

    shape, writes = (diagonals, n if call.transposed else m), {TOTAL: Write(dtype, "c")}
    return _sweep(call, shape=shape, reads=reads, writes=writes, visit=visit, sums=ROWS)
