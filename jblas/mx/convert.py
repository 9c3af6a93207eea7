"""Conversions between dense arrays, raw codes and `MXArray`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jblas.arguments import check_is_array
from jblas.mx.array import MXArray
from jblas.mx.placement import on_any_mesh
from jblas.primitives.dtypes import compute_dtype
from jblas.primitives.mx import quantize as quantizer
from jblas.primitives.mx.formats import BLOCK, FORMATS, NAN_SCALE, MXFormat
from jblas.primitives.mx.storage import BlockScaled, split_blocks


def quantize(
    x: ArrayLike, format: str, axis: int = -1, scale_rule: str = "rceil", key: Array | None = None
) -> MXArray:
    """Quantises `x` in blocks of 32 along `axis`, of which the last may be short.

    Elements round to nearest even and saturate. A block with NaN or Inf becomes all NaN, and an
    all-zero block gets scale byte 0. Finite input dequantises to finite values.

    Args:
      x: a real floating array.
      format: "mxfp8_e4m3", "mxfp8_e5m2" or "mxfp4".
      axis: the axis of the blocks. For a weight, this is usually the one that is contracted.
      scale_rule: "rceil" takes the least power of two at which the block does not saturate, as
        cuBLAS does. "floor" is the OCP rule, 2^(floor(log2(amax)) - emax).
      key: a JAX random key, to round stochastically, which is unbiased short of saturation.
    """
    fmt = _format("quantize", format)
    if scale_rule not in quantizer.SCALE_RULES:
        expected = " or ".join(map(repr, quantizer.SCALE_RULES))
        raise ValueError(f"mx.quantize: scale_rule must be {expected}, got {scale_rule!r}")
    check_is_array("mx.quantize", "x", x)
    if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
        raise TypeError(f"mx.quantize: x must be real and floating, got {jnp.result_type(x)}")
    return MXArray(_quantize(x, fmt, _axis("quantize", axis, np.ndim(x)), scale_rule, key))


def dequantize(w: MXArray, dtype: DTypeLike = jnp.float32) -> Array:
    """Returns each element of `w` times its block's scale, as an array of `w.shape`."""
    if not isinstance(w, MXArray):
        raise TypeError(f"mx.dequantize: w must be an MXArray, got {type(w).__name__}")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"mx.dequantize: dtype must be real and floating, got {np.dtype(dtype)}")
    return _dequantize(w.storage, jax.dtypes.canonicalize_dtype(dtype))


def from_codes(codes: ArrayLike, scales: ArrayLike, format: str, axis: int = -1) -> MXArray:
    """Builds an `MXArray` from the arrays that its `codes` and `scales` attributes return.

    Args:
      codes: one element for each entry, as uint8 or in the element's own dtype. A code that is
        too large for the format is an error; if it is traced, it makes its block NaN.
      scales: E8M0 bytes, as uint8 or `float8_e8m0fnu`: the shape of `codes`, with
        `ceil(length / 32)` along `axis`.
      format: as in `quantize`.
      axis: the axis of the blocks.
    """
    fmt = _format("from_codes", format)
    codes = _as_bytes("codes", codes, fmt.element)
    scales = _as_bytes("scales", scales, np.dtype(jnp.float8_e8m0fnu))
    axis = _axis("from_codes", axis, codes.ndim)
    expected = tuple(-(-n // BLOCK) if i == axis else n for i, n in enumerate(codes.shape))
    if scales.shape != expected:
        raise ValueError(
            f"mx.from_codes: scales must have shape {expected} for codes of shape {codes.shape} "
            f"with blocks along axis {axis}, got {scales.shape}"
        )
    with jax.ensure_compile_time_eval():
        largest = codes.max(initial=0) if fmt.bits < 8 else 0
        if not isinstance(largest, jax.core.Tracer) and largest >= 1 << fmt.bits:
            raise ValueError(
                f"mx.from_codes: codes must be below {1 << fmt.bits} in {fmt}, got {largest}; "
                "give one code for each entry, not packed bytes"
            )
    return MXArray(_from_codes(codes, scales, fmt, axis))


def _format(function: str, name: str) -> MXFormat:
    if name not in tuple(FORMATS):
        expected = ", ".join(map(repr, FORMATS))
        raise ValueError(f"mx.{function}: format must be one of {expected}, got {name!r}")
    return FORMATS[name]


def _axis(function: str, axis: Any, ndim: int) -> int:
    if not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        raise ValueError(f"mx.{function}: axis {axis!r} is not an axis of a {ndim}-D array")
    return int(axis) % ndim


def _as_bytes(name: str, x: Any, own_dtype: np.dtype) -> Array:
    check_is_array("mx.from_codes", name, x)
    x = jnp.asarray(x)
    if x.dtype == own_dtype:
        return lax.bitcast_convert_type(x, f"uint{jnp.finfo(own_dtype).bits}").astype(jnp.uint8)
    if x.dtype != np.uint8:
        raise TypeError(f"mx.from_codes: {name} must be uint8 or {own_dtype}, got {x.dtype}")
    return x


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize(
    x: Array, fmt: MXFormat, axis: int, scale_rule: str, key: Array | None
) -> BlockScaled:
    def convert(x: Array, key: Array | None) -> BlockScaled:
        return quantizer.quantize(x, fmt, axis, scale_rule, key)

    return on_any_mesh(convert, lax.stop_gradient(x), key)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(storage: BlockScaled, dtype: np.dtype) -> Array:
    return on_any_mesh(lambda w: w.values(compute_dtype(dtype)).astype(dtype), storage)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _from_codes(codes: Array, scales: Array, fmt: MXFormat, axis: int) -> BlockScaled:
    def pack(codes: Array, scales: Array) -> BlockScaled:
        blocks, padding = split_blocks(codes, axis)
        largest_code = (1 << fmt.bits) - 1
        valid = blocks.max(axis + 1, keepdims=True) <= largest_code
        scales = jnp.where(valid, jnp.expand_dims(scales, axis + 1), NAN_SCALE)
        return BlockScaled.from_blocks(blocks & largest_code, scales, fmt, axis, padding)

    return on_any_mesh(pack, codes, scales)
