"""How each kind of operand gets from global memory to the tensor cores.

A loader is data that the one matmul kernel takes: the streams to copy for each step of the
contraction and, for the left factor, what to make of their boxes.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu.boxes import TMA_BYTES, WGMMA, Box, read, write
from jblas.lowering.gpu.decode import Decoder
from jblas.lowering.gpu.pieces import as_pieces
from jblas.lowering.gpu.plan import SWIZZLE_BYTES, WGMMA_ROWS, Plan
from jblas.primitives.dtypes import BF16
from jblas.primitives.mx.formats import BLOCK, decode_scales
from jblas.primitives.mx.storage import BlockScaled

# The part of the contraction that is converted while the previous part is being multiplied.
_CHUNK = 64


@dataclasses.dataclass(frozen=True)
class Stream:
    """An array that the pipeline copies one box at a time.

    Attributes:
      advance: how far apart neighbouring tiles and steps are, along the rows and the columns.
        Where that is less than the box, several of them share one.
    """

    array: Array
    k_axis: int
    box: Box
    advance: tuple[int, int]

    def source(self, ref: Any, entry: Any, tile: Array, step: Array) -> Any:
        indices = _stored_order(tile, step, self.k_axis)
        row, column = (
            index * size if advance == size else lax.div(index, size // advance) * size
            for index, advance, size in zip(indices, self.advance, self.box.shape, strict=True)
        )
        return self.box.within(ref, entry, row, column)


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
      chunks: yields the pieces of successive `[64, k]` parts of a stage, as arrays or references.
      converts: whether those are anything but views of the stage's own buffers.
      scratch: shared memory that each consumer needs besides.
    """

    streams: Sequence[Stream]
    chunks: Callable[[Stage], Iterator[Sequence[Any]]]
    converts: bool
    scratch: Sequence[Box] = ()


def left_loader(plan: Plan, decoder: Decoder) -> LeftLoader:
    x, k_axis, depth = plan.left.matrix, plan.left.k_axis, plan.tiles.depth
    dtype, pieces = plan.arithmetic.dtypes[0], plan.arithmetic.pieces[0]
    if isinstance(x, BlockScaled):
        return _decoding(x, k_axis, depth, decoder)
    options = [_direct(x, k_axis, depth)] if x.dtype == dtype else []
    if dtype.itemsize == 2:
        shape = _stored_order(WGMMA_ROWS, depth, k_axis)
        options += [
            _converting(Stream(x, k_axis, Box(shape, x.dtype, swizzled=on), shape), dtype, pieces)
            for on in (True, False)
        ]
    # Each is slower than the one before and asks for less alignment, which beats a padded copy.
    return next((option for option in options if option.streams[0].box.fits(x)), options[0])


def right_streams(plan: Plan) -> list[Stream]:
    """Returns a stream for each piece. XLA makes them, unless the operand is its own one piece."""
    x = plan.right.matrix
    dtype, count = plan.arithmetic.dtypes[1], plan.arithmetic.pieces[1]
    if isinstance(x, BlockScaled):
        x = x.ordinary_values()
    return [
        _wgmma_stream(piece, plan.right.k_axis, plan.tiles.columns, plan.tiles.depth)
        for piece in as_pieces(x, dtype, count)
    ]


def right_chunk(stream: Stream, buffer: Any, start: int, size: int) -> Any:
    """Returns a `[size, columns]` view of a box of the right factor."""
    part = buffer.at[_stored_order(slice(None), pl.ds(start, size), stream.k_axis)]
    return part.transpose((1, 0)) if stream.k_axis == -1 else part


def _stored_order(other: Any, own: Any, axis: int) -> tuple[Any, Any]:
    """Returns the pair with `own` at `axis`."""
    return (other, own) if axis == -1 else (own, other)


def _wgmma_stream(x: Array, k_axis: int, free: int, depth: int) -> Stream:
    # wgmma transposes only 16-bit types, and only whole swizzled rows of them.
    if k_axis == -2 and (x.dtype.itemsize != 2 or 2 * free < SWIZZLE_BYTES):
        x, k_axis = x.mT, -1
    shape = _stored_order(free, depth, k_axis)
    return Stream(x, k_axis, Box(shape, x.dtype, feeds_wgmma=True), shape)


def _direct(x: Array, k_axis: int, depth: int) -> LeftLoader:
    stream = _wgmma_stream(x, k_axis, WGMMA_ROWS, depth)

    def chunks(stage: Stage) -> Iterator[Sequence[Any]]:
        [buffer] = stage.buffers
        yield [buffer if stream.k_axis == -1 else buffer.transpose((1, 0))]

    return LeftLoader([stream], chunks, converts=False)


def _converting(stream: Stream, dtype: np.dtype, pieces: int) -> LeftLoader:
    def chunks(stage: Stage) -> Iterator[Sequence[Any]]:
        values = read(stage.buffers[0], transposed=stream.k_axis == -2)
        for start in range(0, values.shape[1], _CHUNK):
            yield as_pieces(values[:, start : start + _CHUNK], dtype, pieces)

    return LeftLoader([stream], chunks, converts=True)


def _decoding(x: BlockScaled, k_axis: int, depth: int, decoder: Decoder) -> LeftLoader:
    """Decodes squares of 64 lines by two blocks, with the blocks along the registers' columns.

    If the blocks lie along k, a square is a left factor as it stands. Otherwise it is the transpose
    of one, which wgmma can take from shared memory only.
    """
    fmt, axis, along_k = x.format, x.matrix_axis, x.matrix_axis == k_axis
    lines, blocks = (WGMMA_ROWS, depth // BLOCK) if along_k else (depth, WGMMA_ROWS // BLOCK)
    data_shape = _stored_order(lines, blocks * fmt.block_bytes, axis)
    # A copy is at least 16 bytes wide, so it may bring the scales of other stages too.
    window = TMA_BYTES if axis == -1 else blocks
    scale_box = Box(_stored_order(lines, window, axis), x.stored_scales.dtype, swizzled=False)
    streams = [
        Stream(x.data, k_axis, Box(data_shape, x.data.dtype), data_shape),
        Stream(x.stored_scales, k_axis, scale_box, _stored_order(lines, blocks, axis)),
    ]

    def chunks(stage: Stage) -> Iterator[Sequence[Any]]:
        data_buffer, scale_buffer = stage.buffers
        data = read(data_buffer, transposed=axis == -2)
        first_scale = lax.rem(stage.step if along_k else stage.tile, window // blocks) * blocks

        def decoded(line: int, block: int) -> Array:
            start = block * fmt.block_bytes
            codes = data[line : line + WGMMA_ROWS, start : start + fmt.block_bytes]
            parts = [decoder(codes, fmt, first_bit) for first_bit in range(0, 8, fmt.bits)]
            index = _stored_order(pl.ds(line, WGMMA_ROWS), first_scale + block, axis)
            return jnp.concatenate(parts, axis=1) * _block_scales(scale_buffer.at[index])

        for chunk, start in enumerate(range(0, depth, _CHUNK)):
            line, block = (0, start // BLOCK) if along_k else (start, 0)
            square = jnp.concatenate([decoded(line, block), decoded(line, block + 1)], axis=1)
            if along_k:
                yield [square]
            else:
                write(stage.scratch[chunk], square, transposed=False)
                yield [stage.scratch[chunk].transpose((1, 0))]

    squares = 0 if along_k else depth // _CHUNK
    scratch = [Box((_CHUNK, WGMMA_ROWS), BF16, feeds_wgmma=True)] * squares
    return LeftLoader(streams, chunks, converts=True, scratch=scratch)


def _block_scales(column: Any) -> Array:
    scales = plgpu.load(column, layout=WGMMA.reduce(1), optimized=False)
    values = decode_scales(scales.astype(jnp.int32)).astype(BF16)
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (WGMMA_ROWS, BLOCK), (0,)), WGMMA)
