"""Products whose MX values lie outside float32's normal range.

MX spans 2^-143 to 2^143, so an entry can flush or overflow although its product with the other
operand is an ordinary number. Every fast kernel, the reference included, leaves that to this path.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblas.primitives.dtypes import F32, check_indices_fit
from jblas.primitives.mx.float_bits import FloatBits
from jblas.primitives.mx.formats import BLOCK, F32_MANTISSA_BITS, NAN_SCALE
from jblas.primitives.mx.storage import BlockScaled, Matrix

_SHIFT = 32
_CHUNK = 4 * BLOCK
_SMALL, _LARGE, _SIGNS = 0, 1, 2
_PASSES = 5


def scales_are_ordinary(x: BlockScaled) -> Array:
    """Returns whether every value of `x` is zero, normal in float32, or NaN or Inf as stored."""
    least, greatest = x.format.ordinary_scales
    scales = x.stored_scales
    if x.tensor_scale_bits is not None:
        scales = (x.tensor_scale_bits >> F32_MANTISSA_BITS) & 255
    return (((scales >= least) & (scales <= greatest)) | (scales == NAN_SCALE)).all()


def banded_product(
    a: Matrix, b: Matrix, k_axes: tuple[int, int], dot: Callable[[Array, Array], Array]
) -> Array:
    """Returns `dot(a, b)` in float32 for any scales, in about five times the work.

    Each operand splits into its entries below 1, shifted up by 2^32, and the rest, shifted down.
    The four products of those bands stay in range wherever the true terms do. A zero left by the
    split would turn Inf into NaN, so the bands hold finite entries only, and a fifth product, of
    signs and non-finite entries, supplies the results that are NaN or Inf.
    """
    check_indices_fit("an MX contraction", a.shape[k_axes[0]], _CHUNK)

    def contribution(step: Array) -> Array:
        chunk, index = lax.div(step, jnp.int32(_PASSES)), lax.rem(step, jnp.int32(_PASSES))
        is_signs = index == _PASSES - 1
        a_band, b_band = (jnp.where(is_signs, _SIGNS, band) for band in (index >> 1, index & 1))
        part = dot(
            _band(_k_chunk(a, k_axes[0], chunk), a_band),
            _band(_k_chunk(b, k_axes[1], chunk), b_band),
        )
        unshifted = part * FloatBits(F32).power_of_two(2 * _SHIFT * (a_band + b_band - 1))
        return jnp.where(is_signs, jnp.where(jnp.isfinite(part), 0, part), unshifted)

    steps = jnp.int32(_PASSES * -(-a.shape[k_axes[0]] // _CHUNK))
    zeros = jnp.zeros(jax.eval_shape(contribution, steps).shape, F32)
    return lax.fori_loop(jnp.int32(0), steps, lambda step, total: total + contribution(step), zeros)


def _k_chunk(x: Matrix, k_axis: int, chunk: Array) -> Matrix:
    """Returns one chunk of the contraction, with zeros past its end."""

    def take(leaf: Array, size: int) -> Array:
        indices = chunk * size + jnp.arange(size, dtype=jnp.int32)
        return jnp.take(leaf, indices, k_axis, mode="fill", fill_value=0)

    if not isinstance(x, BlockScaled):
        return take(x, _CHUNK)
    if x.matrix_axis != k_axis:
        return x.map(lambda leaf: take(leaf, _CHUNK))
    blocks = _CHUNK // x.format.block
    data = take(x.data, blocks * x.format.block_bytes)
    return dataclasses.replace(x, data=data, stored_scales=take(x.stored_scales, blocks), padding=0)


def _band(x: Matrix, band: Array) -> Array:
    up, down = (
        x.values(shift=shift) if isinstance(x, BlockScaled) else x.astype(F32) * 2.0**shift
        for shift in (_SHIFT, -_SHIFT)
    )
    finite, small = jnp.isfinite(down), jnp.abs(up) < 2.0**_SHIFT
    return jnp.select(
        [band == _SMALL, band == _LARGE],
        [jnp.where(small, up, 0), jnp.where(finite & ~small, down, 0)],
        jnp.where(finite, jnp.sign(up), down),
    )
