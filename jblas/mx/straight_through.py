"""Quantised products, with straight-through derivatives of every order.

The quantiser and `Gemm` do the arithmetic. `StraightThrough` returns their result unchanged, and
replaces its derivatives with products of the same kind. That is why it can quantise a backward
product, as `custom_vjp` could, and still has forward mode.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.mx.array import MXArray
from jblas.mx.convert import dequantize, quantize
from jblas.mx.hadamard import rotate
from jblas.mx.recipe import Recipe
from jblas.primitives.arrays import conform, merge_batch
from jblas.primitives.dtypes import F32
from jblas.primitives.gemm import Gemm, trans_flags
from jblas.primitives.mx.formats import BLOCK
from jblas.primitives.mx.storage import BlockScaled, Matrix
from jblas.primitives.routine import Call, flag, primitive
from jblas.primitives.settings import use_backend
from jblas.primitives.signature import Signature


def quantized_product(call: Gemm, recipe: Recipe, key: Array | None, like: Any = None) -> Array:
    """Returns the plain product `call`, with its dense operands quantised as `recipe` says.

    `like` is a type whose sharding the result should have.
    """
    if recipe.stochastic is None:
        recipe = dataclasses.replace(recipe, stochastic=key is not None and recipe.grad is not None)
    seed = None
    if key is not None and (recipe.stochastic or recipe.hadamard):
        seed = jax.random.bits(key, (2,), jnp.uint32)
    left = _quantized(call.a, call.k_axes[0], recipe.lhs, recipe)
    right = _quantized(call.b, call.k_axes[1], recipe.rhs, recipe)
    return _multiply(left, right, recipe, seed, call.out_dtype, call.precision, like)


class _Factor(NamedTuple):
    """An operand: what is multiplied and, if that was quantised, the array that it stands for."""

    value: Matrix
    k_axis: int
    source: Array | None = None


def _quantized(
    x: Matrix, k_axis: int, format: str | None, recipe: Recipe, key: Array | None = None
) -> _Factor:
    if format is None or isinstance(x, BlockScaled):
        return _Factor(x, k_axis)
    return _Factor(quantize(x, format, k_axis, recipe.scale_rule, key).storage, k_axis, x)


def _multiply(
    left: _Factor,
    right: _Factor,
    recipe: Recipe,
    seed: Array | None,
    out_dtype: np.dtype,
    precision: str,
    like: Any,
) -> Array:
    shared: dict[str, Any] = {
        "a": left.value,
        "b": right.value,
        "out_dtype": out_dtype,
        "precision": precision,
    }
    product = Gemm(**trans_flags(left.k_axis, right.k_axis), **shared)
    return StraightThrough(
        result=(product if like is None else product.placed_like(like)).bind(),
        a_source=left.source,
        b_source=right.source,
        seed=seed,
        k_axes=(left.k_axis, right.k_axis),
        recipe=recipe,
        **shared,
    ).bind()


@primitive("straight_through")
@dataclasses.dataclass(frozen=True, kw_only=True)
class StraightThrough(Call):
    """`result`, which is the product of `a` and `b`, differentiated as if they were their sources.

    A dense operand with no source is its own, and an MX operand with none is frozen. `seed` is two
    uint32 for the noise of the backward products.
    """

    result: Array
    a: Matrix
    b: Matrix
    a_source: Array | None
    b_source: Array | None
    seed: Array | None
    k_axes: tuple[int, int] = flag()
    recipe: Recipe = flag()
    precision: str = flag()

    def signature(self) -> Signature:
        a, b = "mk" if self.k_axes[0] == -1 else "km", "kn" if self.k_axes[1] == -2 else "nk"
        axes = {"result": "mn", "a": a, "b": b, "a_source": a, "b_source": b, "seed": "s"}
        return Signature(axes, "mn")

    def reference(self) -> Array:
        return jnp.broadcast_to(self.result, self.shape)

    @property
    def factors(self) -> dict[str, _Factor]:
        return {
            "a": _Factor(self.a, self.k_axes[0], self.a_source),
            "b": _Factor(self.b, self.k_axes[1], self.b_source),
        }

    def jvp(self, tangents: Mapping[str, Array]) -> tuple[Array, Array]:
        out, terms = self.bind(), []
        for name, factor in self.factors.items():
            tangent = tangents.get(name if factor.source is None else f"{name}_source")
            if tangent is not None:
                left, right = (self.factors | {name: _Factor(tangent, factor.k_axis)}).values()
                term = self._multiply(left, right, self.seed, jax.typeof(out))
                terms.append(conform(term, jax.typeof(out)))
        return out, functools.reduce(operator.add, terms)

    def transpose(self, cotangent: Array, linear: Mapping[str, Any]) -> Mapping[str, Array]:
        # `result` is linear too, but gets no cotangent: this rule stands in for that of its gemm.
        (name,) = linear.keys() - {"result"}
        own, other = self.factors[name], self.factors["b" if name == "a" else "a"]
        aval, seed = linear[name], None
        gradient = _Factor(cotangent, -1 if name == "a" else -2)
        other = other._replace(k_axis=-3 - other.k_axis)
        with use_backend(self.backend):
            if self.recipe.grad is None:
                pair = _fold_shared_batch(gradient, other, aval.shape)
            else:
                pair, seed = self._quantized_afresh(gradient, other, name, aval.shape)
        left, right = pair if own.k_axis == -1 else pair[::-1]
        return {name: self._multiply(left, right, seed, aval)}

    def _multiply(self, left: _Factor, right: _Factor, seed: Array | None, like: Any) -> Array:
        with use_backend(self.backend):
            return _multiply(left, right, self.recipe, seed, like.dtype, self.precision, like)

    def _quantized_afresh(
        self, gradient: _Factor, other: _Factor, name: str, shape: tuple[int, ...]
    ) -> tuple[list[_Factor], Array | None]:
        """Returns the factors of the backward product for operand `name`, and its own seed."""
        recipe, other_format = self.recipe, None
        is_frozen = other.source is None and isinstance(other.value, BlockScaled)
        if other.source is not None and isinstance(other.value, BlockScaled):
            other_format = other.value.format.name
            other = _Factor(other.source, other.k_axis)
        pair = _fold_shared_batch(gradient, other, shape)
        operands: list[Any] = [factor.value for factor in pair]
        k_axes = [factor.k_axis for factor in pair]

        if not is_frozen:
            operands = [*map(_in_whole_blocks, operands, k_axes)]
        keys: list[Array | None] = [None, None]
        next_seed = None
        if recipe.stochastic or recipe.hadamard:
            words = jax.random.bits(_key(self._seed(operands)), (2, 4, 2), jnp.uint32)
            *seeds, sign_bits, next_seed = words["ab".index(name)]
            if recipe.stochastic:
                keys = [_key(seed) for seed in seeds]
            if recipe.hadamard and not is_frozen:
                operands = rotate(operands, k_axes, sign_bits[0])
        choices = zip(operands, k_axes, (recipe.grad, other_format), keys, strict=True)
        return [_quantized(x, axis, fmt, recipe, key) for x, axis, fmt, key in choices], next_seed

    def _seed(self, operands: Sequence[Matrix]) -> Array:
        if self.seed is not None:
            # A batch of seeds becomes one, as the noise is drawn for the whole batch at once.
            return self.seed.sum(range(self.seed.ndim - 1), jnp.uint32)
        if not self.recipe.stochastic:
            return jnp.zeros(2, jnp.uint32)
        # Layer libraries pass their products no key, yet the noise must change with each step.
        return jnp.stack([_checksum(x) for x in operands])


def _in_whole_blocks(x: Array, axis: int) -> Array:
    """Pads a symbolic number of tokens with zeros, since a short block's length must be known."""
    if isinstance(length := x.shape[axis], int):
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, (length + BLOCK - 1) // BLOCK * BLOCK - length
    return jnp.pad(x, widths)


def _key(seed: Array) -> Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def _checksum(x: Matrix) -> Array:
    if isinstance(x, BlockScaled):
        return jnp.uint32(0)
    return lax.bitcast_convert_type(x.astype(F32), jnp.uint32).sum(dtype=jnp.uint32)


def _fold_shared_batch(gradient: _Factor, other: _Factor, shape: tuple[int, ...]) -> list[_Factor]:
    """Moves into the contraction the batch axes over which an operand of `shape` is shared.

    A weight's gradient is then one product, whose blocks run across all the tokens.
    """
    sizes = zip(shape[:-2], other.value.shape, strict=False)
    axes = [axis for axis, (own, others) in enumerate(sizes) if own == 1 and others != 1]
    if axes and isinstance(other.value, BlockScaled) and other.value.matrix_axis == other.k_axis:
        # Short blocks cannot be joined end to end.
        other = other._replace(value=dequantize(MXArray(other.value)))

    def fold(factor: _Factor) -> _Factor:
        value, source = jax.tree.map(
            lambda x: merge_batch(x, axes, factor.k_axis), (factor.value, factor.source)
        )
        return _Factor(value, factor.k_axis, source)

    return [fold(gradient), fold(other)]
