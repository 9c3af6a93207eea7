"""The byte layouts in which cuBLASLt and aclblasLt take MX operands.

The scale functions convert to and from what `MXArray.scales` gives for a matrix:
`[..., rows, blocks]` if `axis` is -1, and `[..., blocks, columns]` if it is -2. It may also count
from 0, as `MXArray.axis` does. They only move entries, so any dtype will do.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jblas.arguments import check_is_array

# A cuBLAS tile has the scales of 4 blocks in each of 4 x 32 lines.
_TILE_LINES = 128
_TILE_BLOCKS = 4


def to_cublas_scales(scales: ArrayLike, axis: int = -1) -> Array:
    """Returns a matrix's scales in cuBLAS's 128 x 4 tiles, zero-padded, as `[..., 512 * R * Q]`.

    With `R = ceil(lines / 128)` and `Q = ceil(blocks / 4)`, block `c` of line `r` is at
    `512 * (Q * (r // 128) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4`. A line is a
    row if `axis` is -1, and a column if it is -2.
    """
    lines, _ = _by_line("to_cublas_scales", scales, axis)
    padded = _pad_to_multiples(lines, _TILE_LINES, _TILE_BLOCKS)
    *batch, line_count, blocks = padded.shape
    tiles = padded.reshape(
        *batch, line_count // _TILE_LINES, 4, 32, blocks // _TILE_BLOCKS, _TILE_BLOCKS
    )
    return tiles.swapaxes(-4, -2).reshape(*batch, line_count * blocks)


def from_cublas_scales(tiled: ArrayLike, shape: Sequence[int], axis: int = -1) -> Array:
    """Undoes `to_cublas_scales`: from `[..., 512 * R * Q]` to `[..., *shape]`."""
    axis = _from_the_end("from_cublas_scales", axis, np.ndim(tiled) + 1)
    lines, blocks = _lines_and_blocks("from_cublas_scales", shape, axis)
    down, across = -(-lines // _TILE_LINES), -(-blocks // _TILE_BLOCKS)
    padded_shape = down * _TILE_LINES, across * _TILE_BLOCKS
    batch = _batch_shape("from_cublas_scales", tiled, shape, (padded_shape[0] * padded_shape[1],))
    tiles = jnp.reshape(tiled, (*batch, down, across, 32, 4, _TILE_BLOCKS))
    scales = tiles.swapaxes(-4, -2).reshape(*batch, *padded_shape)[..., :lines, :blocks]
    return scales if axis == -1 else scales.mT


def to_aclblas_scales(scales: ArrayLike, axis: int = -1) -> Array:
    """Returns a matrix's scales in aclblasLt's pairs of neighbouring blocks, zero-padded.

    With `G = ceil(blocks / 2)`, the result is `[..., rows, G, 2]` if `axis` is -1, and
    `[..., G, columns, 2]` if it is -2.
    """
    lines, axis = _by_line("to_aclblas_scales", scales, axis)
    padded = _pad_to_multiples(lines, 1, 2)
    paired = padded.reshape(*padded.shape[:-1], padded.shape[-1] // 2, 2)
    return paired if axis == -1 else paired.swapaxes(-3, -2)


def from_aclblas_scales(paired: ArrayLike, shape: Sequence[int], axis: int = -1) -> Array:
    """Undoes `to_aclblas_scales`: from pairs of blocks to `[..., *shape]`."""
    axis = _from_the_end("from_aclblas_scales", axis, np.ndim(paired) - 1)
    lines, blocks = _lines_and_blocks("from_aclblas_scales", shape, axis)
    pairs = -(-blocks // 2)
    expected = (lines, pairs, 2) if axis == -1 else (pairs, lines, 2)
    batch = _batch_shape("from_aclblas_scales", paired, shape, expected)
    by_line = jnp.asarray(paired) if axis == -1 else jnp.swapaxes(paired, -3, -2)
    scales = by_line.reshape(*batch, lines, 2 * pairs)[..., :blocks]
    return scales if axis == -1 else scales.mT


def pack_fp4(codes: ArrayLike) -> Array:
    """Packs uint8 FP4 codes `[..., n]` into `[..., ceil(n / 2)]` bytes.

    The even index takes the low nibble, as in cuBLAS, aclblas, PyTorch and gpt-oss. Only the low
    four bits of a code are read.
    """
    codes = _bytes("pack_fp4", "codes", codes)
    padded = _pad_to_multiples(codes, 2)
    even, odd = jnp.unstack(padded.reshape(*padded.shape[:-1], padded.shape[-1] // 2, 2), axis=-1)
    return (even & 15) | (odd << 4)


def unpack_fp4(packed: ArrayLike, length: int | None = None) -> Array:
    """Undoes `pack_fp4`: returns `[..., length]` codes, by default two for each byte."""
    packed = _bytes("unpack_fp4", "packed", packed)
    count = packed.shape[-1]
    if length is not None and (length < 0 or -(-length // 2) != count):
        raise ValueError(f"mx.unpack_fp4: length {length} does not fit rows of {count} bytes")
    codes = lax.collapse(jnp.stack([packed & 15, packed >> 4], -1), packed.ndim - 1)
    return codes[..., :length]


def _from_the_end(function: str, axis: int, ndim: int) -> int:
    """Returns the block axis of scales with `ndim` axes, as -1 or -2."""
    if axis not in (-1, -2, ndim - 1, ndim - 2):
        raise ValueError(f"mx.{function}: axis must be one of the last two axes, got {axis!r}")
    return axis if axis < 0 else axis - ndim


def _by_line(function: str, scales: ArrayLike, axis: int) -> tuple[Array, int]:
    """Returns the scales as `[..., lines, blocks]`, and the block axis from the end."""
    check_is_array(f"mx.{function}", "scales", scales)
    scales = jnp.asarray(scales)
    if scales.ndim < 2:
        raise ValueError(f"mx.{function}: scales need at least two axes, got shape {scales.shape}")
    axis = _from_the_end(function, axis, scales.ndim)
    return scales if axis == -1 else scales.mT, axis


def _lines_and_blocks(function: str, shape: Sequence[int], axis: int) -> tuple[int, int]:
    if len(shape) != 2 or min(shape) < 0:
        raise ValueError(f"mx.{function}: shape must be two sizes, got {shape}")
    return (shape[0], shape[1]) if axis == -1 else (shape[1], shape[0])


def _batch_shape(
    function: str, x: ArrayLike, shape: Sequence[int], expected: tuple[int, ...]
) -> tuple[int, ...]:
    actual = np.shape(x)
    if actual[-len(expected) :] != expected:
        raise ValueError(
            f"mx.{function}: for scales of shape {tuple(shape)}, the input's shape must end in "
            f"{expected}, got {actual}"
        )
    return actual[: -len(expected)]


def _pad_to_multiples(x: Array, *multiples: int) -> Array:
    """Pads the last axes with zero bytes."""
    every = (1,) * (x.ndim - len(multiples)) + multiples
    widths = [(0, -size % multiple, 0) for size, multiple in zip(x.shape, every, strict=True)]
    # E8M0 has no zero, so the padding is made from bytes.
    return lax.pad(x, np.zeros(x.dtype.itemsize, np.uint8).view(x.dtype)[0], widths)


def _bytes(function: str, name: str, x: ArrayLike) -> Array:
    check_is_array(f"mx.{function}", name, x)
    x = jnp.asarray(x)
    if x.dtype != np.uint8:
        raise TypeError(f"mx.{function}: {name} must be uint8, got {x.dtype}")
    if x.ndim == 0:
        raise ValueError(f"mx.{function}: {name} needs at least one axis")
    return x
