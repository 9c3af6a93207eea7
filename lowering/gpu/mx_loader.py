"""The loader that decodes an MX left factor in registers."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.gpu import decode
from jblas.lowering.gpu.boxes import COPY_BYTES, FRAGMENTS, Box, read, write
from jblas.lowering.gpu.loaders import CHUNK, LeftLoader, Stage
from jblas.lowering.gpu.plan import SWIZZLE_BYTES, WARPGROUP_LINES, Plan
from jblas.lowering.gpu.streams import Stream, stored_order
from jblas.primitives.dtypes import BF16
from jblas.primitives.mx.formats import NAN_SCALE, SCALE_BIAS, decode_block_scales, decode_scales
from jblas.primitives.mx.storage import BlockScaled

# The rows of a box of scales that has a column for each line: a word for each thread.
_SCALE_ROWS = 8


def mx_loader(plan: Plan, x: BlockScaled) -> LeftLoader:
    """Decodes the blocks and their own scales. A tensor scale is left to the caller."""
    blocks = _Blocks(plan, x)
    loader = LeftLoader([blocks.data, blocks.scales], blocks.chunks, converts=True)
    if plan.takes_any_scale:
        unusual = {"is_unusual": blocks.is_unusual, "scaled_chunks": blocks.scaled_chunks}
        return dataclasses.replace(loader, **unusual)  # type: ignore[arg-type]
    squares = 0 if plan.left.has_blocks_along_k else plan.tiles.depth // CHUNK
    scratch = [Box((CHUNK, WARPGROUP_LINES), BF16, tiled=True)] * squares
    return dataclasses.replace(loader, scratch=scratch)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """Decodes squares of 64 lines by 64 elements, with the blocks along the registers' columns.

    If the blocks lie along k, a square is a left factor as it stands. Otherwise it is the transpose
    of one, and passes through shared memory.
    """

    plan: Plan
    x: BlockScaled

    @property
    def _along_k(self) -> bool:
        return self.plan.left.has_blocks_along_k

    @property
    def _lines(self) -> int:
        return WARPGROUP_LINES if self._along_k else self.plan.tiles.depth

    @property
    def _blocks(self) -> int:
        """How many each line of a stage has."""
        return (self.plan.tiles.depth if self._along_k else WARPGROUP_LINES) // self.x.format.block

    @property
    def data(self) -> Stream:
        x = self.x
        shape = stored_order(self._lines, self._blocks * x.format.block_bytes, x.matrix_axis)
        swizzle = SWIZZLE_BYTES if shape[1].bit_count() == 1 else 0
        box = Box(shape, x.data.dtype, tiled=not self.plan.gpu.has_tma, swizzle=swizzle)
        return Stream(x.data, self.plan.left.k_axis, box)

    @property
    def _scale_axis(self) -> int:
        return self.x.matrix_axis if self.plan.gpu.has_tma else -2

    @property
    def _window(self) -> int:
        """How many scales of each line a box has. A copy cannot be as small as one stage's."""
        return max(self._blocks, COPY_BYTES if self._scale_axis == -1 else _SCALE_ROWS)

    @functools.cached_property
    def scales(self) -> Stream:
        scales, lines, window = self.x.stored_scales, self._lines, self._window
        box = Box(stored_order(lines, window, self._scale_axis), scales.dtype, swizzle=0)

        def corner(tile: Any, step: Any) -> tuple[Any, Any]:
            line, block = (tile, step) if self._along_k else (step, tile)
            first = block * self._blocks & -window
            if self.plan.gpu.has_tma:
                return stored_order(line * lines, first, self._scale_axis)
            return line * rows_of_a_run + first, 0

        if not self.plan.gpu.has_tma:
            scales, rows_of_a_run = self._contiguous_boxes(scales)
        # A zero would count as an unusual scale.
        filler = 0 if self.x.format.scale_format else SCALE_BIAS
        return Stream(scales, self.plan.left.k_axis, box, corner, filler)

    def _contiguous_boxes(self, scales: Array) -> tuple[Array, int]:
        """`cp.async` moves so small a box only if it is contiguous, so XLA restacks the scales."""
        scales = scales if self.x.matrix_axis == -2 else scales.mT
        *batch, blocks, lines = scales.shape
        rows, runs = blocks + -blocks % self._window, -(-lines // self._lines)
        widths = [(0, 0)] * len(batch) + [(0, rows - blocks), (0, runs * self._lines - lines)]
        scales = jnp.pad(scales, widths, mode="edge").reshape(*batch, rows, runs, self._lines)
        return scales.swapaxes(-3, -2).reshape(*batch, runs * rows, self._lines), rows

    def _block(self, stage: Stage, data: Array, line: int, block: int) -> tuple[Array, Array]:
        """Returns the bytes and the int32 scale of one block in each of 64 lines."""
        size = self.x.format.block_bytes
        first = (stage.step if self._along_k else stage.tile) * self._blocks & self._window - 1
        index = stored_order(pl.ds(line, WARPGROUP_LINES), first + block, self._scale_axis)
        scales = plgpu.load(stage.buffers[1].at[index], layout=FRAGMENTS.reduce(1), optimized=False)
        codes = data[line : line + WARPGROUP_LINES, block * size : (block + 1) * size]
        return codes, scales.astype(jnp.int32)

    def _read(self, stage: Stage) -> Array:
        return read(stage.buffers[0], transposed=self.x.matrix_axis == -2)

    def _values(self, codes: Array, scales: Array) -> Array:
        fmt = self.x.format
        elements = decode.elements(codes, fmt, converts_fp8=self.plan.gpu.has_tma)
        factors = decode_block_scales(scales, fmt, jnp.float32(1)).astype(BF16)
        return elements * decode.along_lines(factors, fmt.block)

    def _usual_values(self, codes: Array, scales: Array) -> Array:
        return decode.usual_values(codes, scales, self.x.format, converts_fp8=self.plan.gpu.has_tma)

    def chunks(self, stage: Stage) -> Iterator[Sequence[Any]]:
        data, count = self._read(stage), CHUNK // self.x.format.block
        values = self._usual_values if self.plan.takes_any_scale else self._values
        for chunk in range(self.plan.tiles.depth // CHUNK):
            line, first = (0, chunk * count) if self._along_k else (chunk * CHUNK, 0)
            blocks = [values(*self._block(stage, data, line, first + i)) for i in range(count)]
            square = jnp.concatenate(blocks, axis=1)
            if self._along_k:
                yield [square]
                continue
            write(stage.scratch[chunk], square, transposed=False)
            if self.plan.gpu.has_tma:
                plgpu.commit_smem()
            yield [stage.scratch[chunk].transpose((1, 0))]

    def is_unusual(self, stage: Stage) -> Array:
        return decode.any_byte_outside(stage.buffers[1], *decode.usual_scales(self.x.format))

    def scaled_chunks(self, stage: Stage) -> Iterator[tuple[Array, Array]]:
        """Gives a block the nearest scale at which it is exact, and its product the rest."""
        data = self._read(stage)
        for block in range(self._blocks):
            codes, scales = self._block(stage, data, 0, block)
            least, greatest = self.x.format.ordinary_scales
            near = jnp.minimum(jnp.maximum(scales, least), greatest)
            rest = decode_scales(jnp.where(scales == NAN_SCALE, scales, scales - near + SCALE_BIAS))
            yield self._values(codes, near), decode.along_lines(rest, self.plan.tiles.columns)
