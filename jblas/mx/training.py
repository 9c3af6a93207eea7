"""`mx.matmul`."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jblas.arguments import check_dtype, check_is_array, check_key, promote
from jblas.dispatch import jitted
from jblas.mx.recipe import Recipe, check_recipe
from jblas.mx.straight_through import quantized_product
from jblas.primitives.gemm import Gemm
from jblas.primitives.signature import axis_sizes

_ROUTINE = "mx.matmul"
_DEFAULT_RECIPE = Recipe()


def matmul(
    a: ArrayLike, b: ArrayLike, recipe: Recipe = _DEFAULT_RECIPE, key: Array | None = None
) -> Array:
    """Returns `quantize(a) @ quantize(b)`, with blocks along the contraction, for training.

    Derivatives pass straight through the rounding: the tangent is
    `da @ quantize(b) + quantize(a) @ db`, to any order. `recipe.grad` says how the backward
    products are quantised. The result has the promoted dtype of `a` and `b`.

    Args:
      a: `[..., m, k]` or `[k]`, dense and real. Leading axes broadcast, as in `jnp.matmul`.
      b: `[..., k, n]` or `[k]`, likewise.
      recipe: the formats, such as `mx.MXFP8_RECIPE` or `mx.MXFP4_RECIPE`.
      key: a JAX random key for the rounding and rotation of the backward products. The forward
        product always rounds to nearest.
    """
    check_is_array(_ROUTINE, "a", a)
    check_is_array(_ROUTINE, "b", b)
    check_recipe(_ROUTINE, recipe)
    check_key(_ROUTINE, key)
    return jitted(_matmul, recipe)(a, b, key)


def _matmul(recipe: Recipe, a: Array, b: Array, key: Array | None) -> Array:
    for name, x in (("a", a), ("b", b)):
        check_dtype(_ROUTINE, name, x)
        if x.ndim == 0:
            raise ValueError(f"{_ROUTINE}: {name} must be a vector or a matrix, got a scalar")
    dtype = promote(a, b)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"{_ROUTINE}: a and b must be real and floating, got {a.dtype} and {b.dtype}"
        )
    vectors = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    a, b = (
        jnp.atleast_2d(x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(dtype))
        for x in (a, b)
    )
    call = Gemm(a=a, b=b, trans_b="T" if -1 in vectors else "N", out_dtype=dtype)
    cores, operands = call.raw_axes(), call.with_one_batch_rank().operands
    # Checked here so that an error names this function.
    axis_sizes(_ROUTINE, {name: (cores[name], x.shape) for name, x in operands.items()}, {})
    return quantized_product(call, recipe, key).squeeze(vectors)
