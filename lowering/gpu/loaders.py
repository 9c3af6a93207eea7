"""How each kind of dense operand gets from global memory to the tensor cores.

A loader is data that the one matmul kernel takes: the streams to copy for each step of the
contraction and, for the left factor, what to make of their boxes.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jblas.lowering.gpu.arithmetic import Factor
from jblas.lowering.gpu.boxes import Box, read
from jblas.lowering.gpu.pieces import as_pieces
from jblas.lowering.gpu.plan import SWIZZLE_BYTES, Plan
from jblas.lowering.gpu.streams import Stream, stored_order
from jblas.primitives.dtypes import F64
from jblas.primitives.mx.formats import BLOCK
from jblas.primitives.mx.storage import BlockScaled

# The part of the contraction that is converted while the previous part is being multiplied.
CHUNK = 64


@dataclasses.dataclass(frozen=True)
class Stage:
    """What one consumer has of the left factor at one step."""

    buffers: Sequence[Any]
    scratch: Sequence[Any]
    tile: Array
    step: Array


@dataclasses.dataclass(frozen=True)
class LeftLoader:
    """The streams of the left factor, and how one consumer turns their boxes into operands.

    Attributes:
      chunks: yields the pieces of successive parts of a stage, as arrays or references.
      converts: whether those are anything but views of the stage's own buffers.
      scratch: shared memory that each consumer needs besides.
      is_unusual: if given, tells the whole warpgroup whether `chunks` would be wrong for a stage.
      scaled_chunks: serves for such a stage. It yields each part with a factor for its product.
    """

    streams: Sequence[Stream]
    chunks: Callable[[Stage], Iterator[Sequence[Any]]]
    converts: bool
    scratch: Sequence[Box] = ()
    is_unusual: Callable[[Stage], Array] | None = None
    scaled_chunks: Callable[[Stage], Iterator[tuple[Array, Array]]] | None = None


def dense_loader(plan: Plan, x: Factor) -> LeftLoader:
    """Loads `x` in the boxes that suit `plan.left`, of which it may be a part or the transpose."""
    tiles, dtype, count = plan.tiles, plan.arithmetic.dtypes[0], plan.arithmetic.pieces[0]
    stored = plan.left.matrix
    if plan.converts_in_registers and not isinstance(stored, BlockScaled):
        shape = stored_order(tiles.lines, tiles.depth, x.k_axis)
        boxes = [Box(shape, stored.dtype, tiled=True)]
        if plan.gpu.has_tma:
            # Each is slower than the one before and asks for less alignment, which beats a copy.
            boxes = boxes * (stored.dtype == dtype)
            boxes += [Box(shape, stored.dtype, swizzle=swizzle) for swizzle in (SWIZZLE_BYTES, 0)]
        box = next((box for box in boxes if box.fits(stored)), boxes[0])
        if stored.dtype != dtype or not box.tiled:
            assert not isinstance(x.matrix, BlockScaled)
            return _converting(plan, Stream(x.matrix, x.k_axis, box))
    streams = _piece_streams(plan, x, dtype, count, tiles.lines)

    def chunks(stage: Stage) -> Iterator[Sequence[Any]]:
        is_transposed = streams[0].k_axis == -2
        yield [buffer.transpose((1, 0)) if is_transposed else buffer for buffer in stage.buffers]

    return LeftLoader(streams, chunks, converts=False)


def right_streams(plan: Plan, x: Factor) -> list[Stream]:
    dtype, count = plan.arithmetic.dtypes[1], plan.arithmetic.pieces[1]
    # A product cannot be shallower than the swizzle, and unusual scales take one block at a time.
    swizzle = BLOCK * dtype.itemsize if plan.takes_any_scale else SWIZZLE_BYTES
    return _piece_streams(plan, x, dtype, count, plan.tiles.columns, swizzle)


def right_chunk(stream: Stream, buffer: Any, start: int, size: int) -> Any:
    """Returns a `[size, columns]` view of a box of the right factor."""
    part = buffer.at[stored_order(slice(None), pl.ds(start, size), stream.k_axis)]
    return part.transpose((1, 0)) if stream.k_axis == -1 else part


def _piece_streams(
    plan: Plan, x: Factor, dtype: np.dtype, count: int, lines: int, swizzle: int = SWIZZLE_BYTES
) -> list[Stream]:
    """Returns a stream for each piece. XLA makes them, unless the operand is its own one piece."""
    values, k_axis = x.matrix, x.k_axis
    if isinstance(values, BlockScaled):
        values = values.values(F64) if dtype == F64 else values.ordinary_values()
    # 8-bit types cannot be transposed on their way in, and others only in whole swizzled rows.
    if k_axis == -2 and (dtype.itemsize == 1 or lines * dtype.itemsize < SWIZZLE_BYTES):
        values, k_axis = values.mT, -1
    box = Box(stored_order(lines, plan.tiles.depth, k_axis), dtype, tiled=True, swizzle=swizzle)
    box = box if plan.gpu.has_tma else box.for_threads()
    return [Stream(piece, k_axis, box) for piece in as_pieces(values, dtype, count)]


def _converting(plan: Plan, stream: Stream) -> LeftLoader:
    dtype, count = plan.arithmetic.dtypes[0], plan.arithmetic.pieces[0]

    def chunks(stage: Stage) -> Iterator[Sequence[Any]]:
        values = read(stage.buffers[0], transposed=stream.k_axis == -2)
        for start in range(0, values.shape[1], CHUNK):
            yield as_pieces(values[:, start : start + CHUNK], dtype, count)

    return LeftLoader([stream], chunks, converts=True)
