"""An MX tensor as it lies in a file, and its conversion to and from `MXArray`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.mx.array import MXArray
from jblas.mx.convert import from_codes
from jblas.primitives.mx.formats import FORMATS, MXFormat
from jblas.primitives.mx.storage import split_blocks
from jblas.primitives.routine import flag

_ENTRIES_AT_ONCE = 1 << 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocks:
    """An MX tensor in a file's layout, which has the block axis last.

    Attributes:
      data: uint8 `[..., blocks, bytes]`. A block is a stream of codes from the lowest bit up.
      scales: uint8 `[..., blocks]`.
      tensor_scale: as in `mx.from_codes`.
      shape: that of the tensor, with the block axis in its place, at `axis`.
      in_halves: whether byte j of a 4-bit block has elements j and j + 16 instead, as in GGUF.
    """

    data: Any
    scales: Any
    tensor_scale: Any
    format: MXFormat = flag()
    shape: tuple[int, ...] = flag()
    axis: int = flag()
    in_halves: bool = flag(default=False)

    @staticmethod
    def of(w: MXArray) -> "Blocks":
        data, scales = _packed(w)
        return Blocks(data, scales, w.tensor_scale, FORMATS[w.format], w.shape, w.axis)

    def check(self) -> None:
        """Raises `ValueError` unless the parts make a tensor of this format and shape."""
        fmt, lines = self.format, [n for i, n in enumerate(self.shape) if i != self.axis]
        scales_shape = (*lines, -(-self.shape[self.axis] // fmt.block))
        parts = {"blocks": (self.data, (*scales_shape, fmt.block_bytes))}
        for name, (x, shape) in (parts | {"scales": (self.scales, scales_shape)}).items():
            if (x.dtype, x.shape) != (np.uint8, shape):
                raise ValueError(
                    f"for {fmt} of shape {self.shape}, its {name} must be uint8 of shape {shape}, "
                    f"but are {x.dtype} of shape {x.shape}"
                )
        if (x := self.tensor_scale) is not None and (
            x.dtype != np.float32 or x.shape not in ((), self.lines_shape)
        ):
            raise ValueError(
                f"its tensor scale must be float32 of shape () or {self.lines_shape}, "
                f"but is {x.dtype} of shape {x.shape}"
            )

    @property
    def lines_shape(self) -> tuple[int, ...]:
        return tuple(1 if i == self.axis else n for i, n in enumerate(self.shape))

    def part(self, index: tuple[slice, ...]) -> "Blocks":
        """Returns a part of the tensor that starts at the start of a block."""
        ranges = [range(n)[part] for n, part in zip(self.shape, index, strict=True)]
        along, block = ranges[self.axis], self.format.block
        before, after = index[: self.axis], index[self.axis + 1 :]
        in_file = (*before, *after, slice(along.start // block, -(-along.stop // block)))
        scale = self.tensor_scale
        return dataclasses.replace(
            self,
            data=self.data[in_file],
            scales=self.scales[in_file],
            tensor_scale=scale[*before, :, *after] if np.ndim(scale) else scale,
            shape=tuple(map(len, ranges)),
        )


@jax.jit
def to_mx_array(blocks: Blocks) -> MXArray:
    """Repacks a few lines at a time, so that the unpacked codes are never all in memory."""
    fmt, length, lines = blocks.format, blocks.shape[blocks.axis], blocks.scales.shape[:-1]

    def repack(line: tuple[Array, Array, Array | None]) -> MXArray:
        data, scales, tensor_scale = line
        if blocks.in_halves:
            codes = jnp.concatenate([data & 15, data >> 4], -1)
        else:
            codes = _recut(data, 8, fmt.bits)
        return from_codes(codes.ravel()[:length], scales, fmt.name, 0, tensor_scale)

    scale = blocks.tensor_scale
    if scale is not None:
        scale = jnp.broadcast_to(scale, blocks.lines_shape).reshape(lines)
    parts = jax.tree.map(
        lambda x: lax.collapse(x, 0, len(lines)), (blocks.data, blocks.scales, scale)
    )
    if math.prod(blocks.shape) <= _ENTRIES_AT_ONCE:
        stacked = jax.vmap(repack)(parts)
    else:
        stacked = lax.map(repack, parts, batch_size=-(-_ENTRIES_AT_ONCE // length))
    return jax.tree.map(
        lambda x: jnp.moveaxis(x.reshape(*lines, x.shape[1]), -1, blocks.axis), stacked
    )


@jax.jit
def _packed(w: MXArray) -> tuple[Array, Array]:
    fmt = FORMATS[w.format]
    codes, scales = (jnp.moveaxis(x, w.axis, -1) for x in (w.codes, w.scales))
    blocks, _ = split_blocks(codes, w.ndim - 1, fmt.block)
    return _recut(blocks, fmt.bits, 8), scales


def _recut(fields: Array, width: int, new_width: int) -> Array:
    """Reads the last axis as a stream of bits, and cuts that into fields of another width."""
    if width == new_width:
        return fields
    word_bits = math.lcm(width, new_width)
    dtype, count = np.uint8 if word_bits == 8 else np.uint32, word_bits // width
    words = functools.reduce(
        jnp.bitwise_or, (fields[..., i::count].astype(dtype) << i * width for i in range(count))
    )
    shifts = lax.expand_dims(np.arange(0, word_bits, new_width).astype(dtype), range(words.ndim))
    cut = (words[..., None] >> shifts) & ((1 << new_width) - 1)
    return lax.collapse(cut.astype(np.uint8), words.ndim - 1)
