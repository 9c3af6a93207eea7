"""The MX quantiser, as a map whose tiles hold whole blocks."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from jblas.lowering.tiled.sweep import COLUMNS, LINES, ROWS, Platform, Read, Sweep, Write, run
from jblas.lowering.tiled.tile import Tile
from jblas.primitives.mx.quantize import Quantize
from jblas.primitives.mx.rounding import element_noise
from jblas.primitives.mx.storage import pack_parts


def quantize(call: Quantize, platform: Platform) -> list[Array]:
    outer, blocks, inner = call.extents
    # Each array is [outer, blocks, entries of a block, inner].
    arrays = {
        name: x.reshape(outer, *x.shape[call.axis - 1 : call.axis + 1], inner)
        for name, x in call.operands.items()
    }
    if inner > 1:
        results = _quantize(call, arrays, ROWS, platform)
    elif platform.row_length:
        # A block would fill few of the lanes, so XLA turns the blocks to run down the rows.
        turned = {name: x.transpose(3, 1, 2, 0) for name, x in arrays.items()}
        results = [x.transpose(3, 1, 2, 0) for x in _quantize(call, turned, ROWS, platform)]
    else:
        rows = {
            name: jnp.broadcast_to(x[..., 0], (outer, blocks, x.shape[2])).reshape(-1, x.shape[2])
            for name, x in arrays.items()
        }
        results = _quantize(call, rows, COLUMNS, platform)
    return [x.reshape(shape) for x, shape in zip(results, call.shapes, strict=True)]


def _quantize(
    call: Quantize, arrays: dict[str, Array], axis: int, platform: Platform
) -> list[Array]:
    """The last two axes of each array are a matrix, in which blocks lie along `axis`."""
    fmt, x, line = call.format, arrays["x"], LINES[1 - axis]
    rounding = dataclasses.replace(call.rounding, keeps_subnormals=platform.keeps_subnormals)
    # Packing combines equal parts of a block.
    part = fmt.block * min(fmt.planes) // 8

    def visit(tile: Tile) -> None:
        noise, terms = None, {}
        if "seeds" in arrays:
            noise = element_noise(tile.spread_out("seeds"), tile.positions(axis))
        if "tensor_scales" in arrays:
            terms["tensor_scale"] = tile.read("tensor_scales")
        codes, scales = rounding.quantize_tile(
            tile.read("x"),
            lambda x: tile.reduce(jnp.max, x, axis),
            lambda x: tile.reduce(jnp.sum, x, axis),
            noise,
            spread=functools.partial(tile.spread, axis=1 - axis),
            **terms,
        )
        parts = [tile.cut(codes, axis, start, part) for start in range(0, fmt.block, part)]
        tile.write("data", lax.concatenate(pack_parts(parts, fmt), axis))
        tile.write("scales", scales)

    lines = {name: Read(v.squeeze(axis - 2), line) for name, v in arrays.items() if name != "x"}
    sweep = Sweep(
        name="quantize",
        batch=x.shape[:-2],
        shape=(x.shape[-2], x.shape[-1]),
        reads={"x": Read(x, "rc"), **lines},
        writes={
            "data": Write(call.out_dtype, "rc", extent=fmt.block_bytes),
            "scales": Write(call.out_dtype, line),
        },
        visit=visit,
        reduces=axis,
        grain=part,
    )
    results = run(sweep, platform)
    return [results["data"], results["scales"]]
