"""Conversions between dense arrays, raw codes and `MXArray`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jblas.arguments import check_is_array, check_key
from jblas.mx.array import MXArray
from jblas.mx.placement import holds_whole_blocks, on_any_mesh
from jblas.primitives.dtypes import F32, compute_dtype
from jblas.primitives.mx import quantize as quantizer
from jblas.primitives.mx.formats import FORMATS, MXFormat
from jblas.primitives.mx.rounding import SCALE_RULES
from jblas.primitives.mx.storage import BlockScaled, split_blocks


def quantize(
    x: ArrayLike, format: str, axis: int = -1, scale_rule: str = "rceil", key: Array | None = None
) -> MXArray:
    """Returns `x` as `scale * round(x / scale)`, with one scale for each block along `axis`.

    The result has the shape of `x`. A block has 32 entries (16 in "nvfp4"), and the last may be
    short. Elements round to nearest even and saturate. A block with NaN or Inf becomes all NaN,
    and an all-zero block gets scale byte 0. Finite input dequantises to finite values.

    Args:
      x: a real floating array.
      format: "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8" or "nvfp4".
      axis: the axis of the blocks. For a weight, this is usually the one that is contracted.
      scale_rule: "rceil" takes the least power of two at which the block does not saturate, as
        cuBLAS does. "floor" is the OCP rule, 2^(floor(log2(amax)) - emax). "best" takes the
        scale with the least squared error. In "nvfp4" the first two take the nearest E4M3 scale,
        as NVIDIA does, except that "rceil" with a key rounds it up.
      key: a JAX random key, to round stochastically, which is unbiased short of saturation.
    """
    fmt = _format("quantize", format)
    if scale_rule not in SCALE_RULES:
        expected = ", ".join(map(repr, SCALE_RULES))
        raise ValueError(f"mx.quantize: scale_rule must be one of {expected}, got {scale_rule!r}")
    check_is_array("mx.quantize", "x", x)
    check_key("mx.quantize", key)
    if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
        raise TypeError(f"mx.quantize: x must be real and floating, got {jnp.result_type(x)}")
    return MXArray(_quantize(x, fmt, _axis("quantize", axis, np.ndim(x)), scale_rule, key))


def dequantize(w: MXArray, dtype: DTypeLike = jnp.float32) -> Array:
    """Returns `element * scale` for each entry of `w` and its block, in the shape of `w`."""
    if not isinstance(w, MXArray):
        raise TypeError(f"mx.dequantize: w must be an MXArray, got {type(w).__name__}")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"mx.dequantize: dtype must be real and floating, got {np.dtype(dtype)}")
    return _dequantize(w.storage, jax.dtypes.canonicalize_dtype(dtype))


def from_codes(
    codes: ArrayLike,
    scales: ArrayLike,
    format: str,
    axis: int = -1,
    tensor_scale: ArrayLike | None = None,
) -> MXArray:
    """Returns the `MXArray` of `element(code) * scale * tensor_scale`, in the shape of `codes`.

    It takes the arrays that the attributes `codes`, `scales` and `tensor_scale` give.

    Args:
      codes: one element for each entry, as uint8 or in the element's own dtype. A code that is
        too large for the format is an error; if it is traced, it makes its block NaN.
      scales: bytes, as uint8 or `float8_e8m0fnu` (`float8_e4m3fn` in "nvfp4"): the shape of
        `codes`, with `ceil(length / block)` along `axis`.
      format: as in `quantize`.
      axis: the axis of the blocks.
      tensor_scale: for "nvfp4" only, where it is 1 by default. A scalar, or for a stack of tensors
        an array with the axes of `codes` that broadcasts against it and has size 1 along `axis`.
    """
    fmt = _format("from_codes", format)
    codes = _as_bytes("codes", codes, fmt.element)
    scales = _as_bytes("scales", scales, fmt.scale_dtype)
    axis = _axis("from_codes", axis, codes.ndim)
    expected = tuple(-(-n // fmt.block) if i == axis else n for i, n in enumerate(codes.shape))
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
    tensor_scale = _tensor_scale(tensor_scale, fmt, quantizer.lines_shape(codes.shape, axis))
    return MXArray(_from_codes(codes, scales, tensor_scale, fmt, axis))


def _tensor_scale(scale: Any, fmt: MXFormat, lines: tuple[int, ...]) -> Array | None:
    if not fmt.scale_format:
        if scale is not None:
            raise ValueError(f"mx.from_codes: {fmt} has no tensor_scale")
        return None
    scale = 1.0 if scale is None else scale
    check_is_array("mx.from_codes", "tensor_scale", scale)
    if jnp.iscomplexobj(scale):
        raise TypeError(f"mx.from_codes: tensor_scale must be real, got {jnp.result_type(scale)}")
    scale = jnp.asarray(scale, F32)
    if scale.size == 1:
        return scale.reshape(())
    if scale.ndim != len(lines) or any(n not in (1, lines[i]) for i, n in enumerate(scale.shape)):
        raise ValueError(
            f"mx.from_codes: tensor_scale must be a scalar, or have {len(lines)} axes and "
            f"broadcast to {lines}, got shape {scale.shape}"
        )
    return scale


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
    if isinstance(x, np.ndarray) and x.dtype == own_dtype:
        x = x.view(np.uint8)  # XLA has no arrays of 6-bit floats.
    x = jnp.asarray(x)
    if x.dtype == own_dtype:
        bits = jax.dtypes.itemsize_bits(own_dtype)
        return lax.bitcast_convert_type(x, f"uint{bits}").astype(jnp.uint8)
    if x.dtype != np.uint8:
        raise TypeError(f"mx.from_codes: {name} must be uint8 or {own_dtype}, got {x.dtype}")
    return x


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize(
    x: Array, fmt: MXFormat, axis: int, scale_rule: str, key: Array | None
) -> BlockScaled:
    def convert(x: Array, key: Array | None) -> BlockScaled:
        return quantizer.quantize(x, fmt, axis, scale_rule, key)

    x = lax.stop_gradient(x)
    return (
        convert(x, key) if holds_whole_blocks(x, axis, fmt.block) else on_any_mesh(convert, x, key)
    )


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(storage: BlockScaled, dtype: np.dtype) -> Array:
    storage.check("mx.dequantize")
    return on_any_mesh(lambda w: w.values(compute_dtype(dtype)).astype(dtype), storage)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _from_codes(
    codes: Array, scales: Array, tensor_scale: Array | None, fmt: MXFormat, axis: int
) -> BlockScaled:
    def pack(codes: Array, scales: Array, tensor_scale: Array | None) -> BlockScaled:
        blocks, padding = split_blocks(codes, axis, fmt.block)
        largest_code = (1 << fmt.bits) - 1
        valid = blocks.max(axis + 1, keepdims=True) <= largest_code
        scales = jnp.where(valid, jnp.expand_dims(scales, axis + 1), fmt.nan_scale)
        storage = BlockScaled.from_blocks(blocks & largest_code, scales, fmt, axis, padding)
        if tensor_scale is None:
            return storage
        lines = quantizer.for_each_line(lax.stop_gradient(tensor_scale), codes, axis)
        return storage.with_tensor_scales(lines)

    return on_any_mesh(pack, codes, scales, tensor_scale)
