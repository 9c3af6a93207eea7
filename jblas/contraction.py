"""`dot_general`: any contraction of two arrays as one gemm."""

import dataclasses
import math
import operator
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jblas.arguments import FLOAT_DTYPES, check_is_array, check_key, promote
from jblas.dispatch import jitted
from jblas.fused import gemm_call
from jblas.mx.array import MXArray, with_views, without_views
from jblas.mx.convert import dequantize
from jblas.mx.recipe import Recipe, check_recipe
from jblas.mx.straight_through import quantized_product
from jblas.primitives.arrays import regroup
from jblas.primitives.dtypes import F64, INT8, INT32, compute_dtype, is_complex, real_dtype
from jblas.primitives.gemm import trans_flags
from jblas.primitives.mx.storage import BlockScaled, Matrix
from jblas.primitives.precision import precision_level

_ROUTINE = "dot_general"
Axes = tuple[int, ...]


def dot_general(
    lhs: ArrayLike | MXArray,
    rhs: ArrayLike | MXArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    recipe: Recipe | None = None,
    key: Array | None = None,
) -> Array:
    """`lax.dot_general` on jblas's kernels: `out[b, m, n] = sum_k lhs[b, m, k] * rhs[b, k, n]`.

    Each of b, m, n and k stands for any number of axes. Shapes, dtypes, shardings and the default
    precision are JAX's.

    Args:
      lhs: an array or an `MXArray`. With one `MXArray` the result has the other operand's dtype,
        and with two it is float32.
      rhs: likewise.
      dimension_numbers: `((lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch))`.
      precision: as in JAX. None means `jax.default_matmul_precision`.
      preferred_element_type: the dtype of the result.
      out_sharding: as in JAX.
      recipe: quantises the dense operands along the contraction, as `mx.matmul` does.
      key: as in `mx.matmul`.
    """
    check_drop_in(_ROUTINE, {"lhs": lhs, "rhs": rhs}, recipe, key)
    contracted, batch = (tuple(map(_as_axes, pair)) for pair in dimension_numbers)
    views, stored = without_views((lhs, rhs))
    options = hashable_options(precision, preferred_element_type)
    return jitted(_dot_general, views, (contracted, batch), *options, out_sharding, recipe)(
        stored, key
    )


def check_drop_in(routine: str, operands: dict[str, Any], recipe: Any, key: Any) -> None:
    for name, x in operands.items():
        if not isinstance(x, MXArray):
            check_is_array(routine, name, x)
    if recipe is not None:
        check_recipe(routine, recipe)
    check_key(routine, key)


def hashable_options(precision: Any, dtype: DTypeLike | None) -> tuple[Any, np.dtype | None]:
    precision = tuple(precision) if isinstance(precision, list) else precision
    return precision, None if dtype is None else np.dtype(dtype)


def mx_result_dtype(*operands: Array | MXArray) -> np.dtype:
    """The dtype of a product with an MX operand: that of the dense ones, or else float32."""
    return promote(*without_views(operands)[1])


def _as_axes(axes: Any) -> Axes:
    return tuple(map(operator.index, axes if np.iterable(axes) else [axes]))


def _dot_general(
    views: tuple[bool, bool],
    dimension_numbers: Any,
    precision: Any,
    dtype: np.dtype | None,
    out_sharding: Any,
    recipe: Recipe | None,
    stored: list[Any],
    key: Array | None,
) -> Array:
    operands = with_views(views, stored)
    recipe = recipe if dimension_numbers[0][0] else None
    uses_mx = recipe is not None or any(isinstance(x, MXArray) for x in operands)
    is_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset) or (
        isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__
    )

    def in_jax() -> Array:
        lhs, rhs = (
            dequantize(x).astype(mx_result_dtype(*operands)) if isinstance(x, MXArray) else x
            for x in operands
        )
        # JAX would refuse a result that is narrower than an MX operand's stand-in.
        options = (None, None) if uses_mx else (precision if is_algorithm else None, dtype)
        return lax.dot_general(lhs, rhs, dimension_numbers, *options, out_sharding=out_sharding)

    # JAX checks the arguments, and gives the type of the result.
    like = jax.make_jaxpr(in_jax)().out_avals[0]
    out_dtype = like.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if not uses_mx and (is_algorithm or not _suits_gemm(operands, dimension_numbers, like)):
        lhs, rhs = operands
        return lax.dot_general(
            lhs, rhs, dimension_numbers, precision, dtype, out_sharding=out_sharding
        )
    if uses_mx and (out_dtype not in FLOAT_DTYPES or (recipe and is_complex(like.dtype))):
        raise TypeError(f"{_ROUTINE}: an MX product cannot have dtype {out_dtype}")

    if precision is None:
        precision = jax.config.jax_default_matmul_precision or "default"
    if isinstance(precision, lax.DotAlgorithm):
        precision = None
    a, b, flags = _as_matrices(operands, dimension_numbers, out_dtype)
    call = gemm_call(
        a, b, **flags, precision=precision_level(_ROUTINE, precision), routine=_ROUTINE
    )
    call = call.replace(out_dtype=out_dtype)
    result = quantized_product(call, recipe, key, like) if recipe else call.placed_like(like).bind()
    is_explicit = like.sharding.mesh.explicit_axes
    return lax.reshape(result, like.shape, out_sharding=like.sharding if is_explicit else None)


def _suits_gemm(operands: list[Array], dimension_numbers: Any, like: Any) -> bool:
    """Whether a dense product has a contraction, and types that gemm can give."""
    dtypes = {x.dtype for x in operands}
    is_int8 = dtypes == {INT8} and like.dtype == INT32
    has_types = is_int8 or {*dtypes, like.dtype} <= set(FLOAT_DTYPES)
    specs = [aval.sharding.spec for aval in (like, *map(jax.typeof, operands))]
    is_plain = not like.weak_type and not any(s.unreduced or s.reduced for s in specs)
    return bool(dimension_numbers[0][0]) and has_types and is_plain


def _as_matrices(
    operands: list[Any], dimension_numbers: Any, out_dtype: np.dtype
) -> tuple[Matrix, Matrix, dict[str, Any]]:
    """Returns gemm's operands and flags. Its result is a reshape of the one that is wanted."""
    lhs, rhs = (
        _Operand.of(x, contracted, batch, out_dtype)
        for x, contracted, batch in zip(operands, *dimension_numbers, strict=True)
    )
    # The contracted axes can be taken in any order, so the operand that is dearer to move chooses.
    leader = max(lhs, rhs, key=lambda x: (isinstance(x.array, BlockScaled), x.size))
    order = np.argsort(leader.contracted)
    lhs, rhs = (x.replace(contracted=tuple(x.contracted[i] for i in order)) for x in (lhs, rhs))
    if not lhs.batch and lhs.free == tuple(range(len(lhs.free))) and len(lhs.free) > 1:
        # As gemm's batch, the axes of a layer's input keep any sharding. Its kernels join them.
        lhs = lhs.replace(batch=lhs.free[:-1], free=lhs.free[-1:])
    (a, a_axis), (b, b_axis) = lhs.as_matrix(), rhs.as_matrix()
    return a, b, trans_flags(a_axis, b_axis)


@dataclasses.dataclass(frozen=True)
class _Operand:
    """An array as it lies in memory, with the role of each of its axes."""

    array: Matrix
    batch: Axes
    free: Axes
    contracted: Axes

    @staticmethod
    def of(x: Array | MXArray, contracted: Axes, batch: Axes, out_dtype: np.dtype) -> "_Operand":
        free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
        array: Matrix
        stored_axes = list(range(x.ndim))
        if isinstance(x, MXArray):
            array, is_view = x.as_stored()
            stored_axes[-2:] = stored_axes[-2:][:: -1 if is_view else 1]
        else:
            # As in JAX, a 64-bit result is computed in 64 bits, and a weak type is not narrowed.
            wide = compute_dtype(x.dtype, out_dtype)
            array = x.astype(wide if real_dtype(x.dtype) != real_dtype(wide) == F64 else x.dtype)
        groups = (tuple(stored_axes[i] for i in axes) for axes in (batch, free, contracted))
        return _Operand(array, *groups)

    def replace(self, **changes: Any) -> "_Operand":
        return dataclasses.replace(self, **changes)

    @property
    def size(self) -> int:
        return math.prod(n for n in self.array.shape if isinstance(n, int))

    def as_matrix(self) -> tuple[Matrix, int]:
        """Returns the array as `[*batch, free, contracted]` or its transpose, and the k axis."""
        x = self.array
        if isinstance(x, BlockScaled) and not self._keeps_blocks_whole(x):
            x = dequantize(MXArray(x))
        # The last axis stays last. In the usual layouts, nothing then moves at all.
        k_axis = -2 if x.ndim - 1 in self.free else -1
        core = [self.free, self.contracted][:: 1 if k_axis == -1 else -1]
        groups = [*((axis,) for axis in self.batch), *core]
        return jax.tree.map(lambda leaf: regroup(leaf, groups), x), k_axis

    def _keeps_blocks_whole(self, x: BlockScaled) -> bool:
        group = self.free if x.axis in self.free else self.contracted
        is_joinable = x.padding == 0 and x.format.scale_format is None
        return group[-1:] == (x.axis,) and (len(group) == 1 or is_joinable)
