"""The reduce family. The kernel reduces each tile, and XLA the few numbers that this leaves."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jblas.lowering.tiled.sweep import COLUMNS, LINES, ROWS, Platform, Sweep, Write, run
from jblas.lowering.tiled.tile import Tile
from jblas.lowering.tiled.vectors import lay_out
from jblas.primitives.dtypes import INT32, bits_dtype, compute_dtype, real_dtype
from jblas.primitives.reductions import Asum, Dot, Extremum, Nrm2, Reduction

_NOWHERE = np.iinfo(INT32).max


def reduce_vectors(call: Reduction, platform: Platform) -> Array:
    vectors = lay_out(call.batch_shape, call.operands, platform)
    # Down the rows of a folded vector, nothing crosses lanes.
    axis = ROWS if vectors.is_folded else COLUMNS

    def visit(tile: Tile) -> None:
        def reduce(function: Callable[..., Array], x: Array) -> Array:
            return tile.reduce(function, x, axis)

        operands = [tile.spread_out(name) for name in call.operands]
        spread = functools.partial(tile.spread, axis=1 - axis)
        if isinstance(call, Dot | Asum):
            tile.write("value", reduce(jnp.sum, call.terms(*operands)))
        elif isinstance(call, Nrm2):
            tile.write("value", call.norms(operands[0], reduce, spread))
        else:
            assert isinstance(call, Extremum)
            keys, places = call.keys(*operands), tile.positions(COLUMNS)
            if vectors.is_folded:
                places += tile.positions(ROWS) * vectors.shape[COLUMNS]
            if (inside := tile.inside()) is not None:
                keys = jnp.where(inside, keys, np.iinfo(keys.dtype).min)
            best = reduce(jnp.max, keys)
            tile.write("value", best)
            tile.write("place", reduce(jnp.min, jnp.where(keys == spread(best), places, _NOWHERE)))

    line = LINES[1 - axis]
    if isinstance(call, Extremum):
        key_dtype = bits_dtype(real_dtype(compute_dtype(call.x.dtype)))
        writes = {"value": Write(key_dtype, line), "place": Write(INT32, line)}
    else:
        writes = {"value": Write(compute_dtype(call.out_dtype), line)}
    sweep = Sweep(
        name=call.routine,
        batch=vectors.batch,
        shape=vectors.shape,
        reads=vectors.reads,
        writes=writes,
        visit=visit,
        reduces=axis,
    )
    pieces = {name: x.mT.reshape(*call.shape, -1) for name, x in run(sweep, platform).items()}
    values = pieces["value"]
    if isinstance(call, Extremum):
        return jnp.where(values == values.max(-1, keepdims=True), pieces["place"], _NOWHERE).min(-1)
    if isinstance(call, Nrm2):
        return call.replace(x=values).reference()
    return values.sum(-1).astype(call.out_dtype)
