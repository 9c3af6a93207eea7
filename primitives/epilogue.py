"""`activation(alpha * raw + beta * c + bias)`: its arithmetic, its derivatives, its primitive."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jblas.primitives.activations import ACTIVATIONS
from jblas.primitives.arrays import conform
from jblas.primitives.dtypes import compute_dtype
from jblas.primitives.routine import Call, flag, primitive
from jblas.primitives.signature import Signature


def finish_tile(
    raw: Array,
    *,
    alpha: Array | None = None,
    c: Array | None = None,
    beta: Array | None = None,
    bias: Array | None = None,
    activation: str | None = None,
) -> Array:
    """The epilogue of every backend, on arrays of one dtype that broadcast together."""
    total = _scaled(alpha, raw)
    if c is not None:
        total = total + _scaled(beta, c)
    if bias is not None:
        total = total + bias
    return ACTIVATIONS[activation](total) if activation else total


def _scaled(factor: Array | None, x: Array) -> Array:
    # BLAS does not read an operand whose factor is 0, so NaN in it must vanish.
    return x if factor is None else jnp.where(factor == 0, 0, factor * x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithEpilogue(Call):
    """A routine that forms a raw matrix or vector and applies the epilogue to it.

    An absent `alpha` or `beta` is 1. `c` and `bias` may have any dtype.
    """

    alpha: Array | None = None
    c: Array | None = None
    beta: Array | None = None
    bias: Array | None = None
    activation: str | None = flag(default=None)

    def raw_axes(self) -> Mapping[str, str]:
        """Names the axes of the operands that form the raw array."""
        raise NotImplementedError

    @property
    def result_axes(self) -> str:
        return "mn"

    @property
    def raw_dtype(self) -> np.dtype:
        return compute_dtype(*(x.dtype for n, x in self.operands.items() if n in self.raw_axes()))

    def raw_tangent(self, name: str, tangent: Array) -> Array:
        """Returns the tangent of a call that has only `alpha`. By default it is multilinear."""
        return self.replace(**{name: tangent}).bind()

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        """Returns the cotangent of `name` in `alpha * raw`."""
        raise NotImplementedError

    def merge(self, updated: Array, kept: Array | None = None) -> Array:
        """Takes from `updated` what the routine writes, and the rest from `kept` or else zero."""
        return updated

    def bias_rows(self, bias: Array, like: Any) -> Array:
        """Gives each row its bias, in an array that broadcasts to the type `like`."""
        return bias[..., None, :]

    def signature(self) -> Signature:
        axes = self.result_axes
        terms = {"alpha": "", "c": axes, "beta": "", "bias": axes[-1]}
        return Signature({**self.raw_axes(), **terms}, axes)

    def bind(self) -> Array:
        if self.c is not None or self.beta is None:
            return super().bind()
        # With nothing to multiply, beta only lends the result its batch axes.
        alpha = self.alpha
        if self.beta.ndim:
            alpha = jnp.ones((), self.beta.real.dtype) if alpha is None else alpha
            alpha = jnp.broadcast_to(alpha, jnp.broadcast_shapes(alpha.shape, self.beta.shape))
        return self.replace(alpha=alpha, beta=None).bind()

    @property
    def epilogue_dtype(self) -> np.dtype:
        """The dtype in which the epilogue is computed."""
        terms = [x.dtype for x in (self.alpha, self.c, self.beta, self.bias) if x is not None]
        return compute_dtype(self.raw_dtype, self.out_dtype, *terms)

    def finish(self, raw: Array) -> Array:
        """Applies the epilogue and the final cast to whole arrays."""

        def widened(x: Array | None, *new_axes: int) -> Array | None:
            return None if x is None else jnp.expand_dims(x.astype(self.epilogue_dtype), new_axes)

        core, c = range(-len(self.result_axes), 0), widened(self.c)
        total = finish_tile(
            raw.astype(self.epilogue_dtype),
            alpha=widened(self.alpha, *core),
            c=None if c is None else self.merge(c),
            beta=widened(self.beta, *core),
            bias=widened(self.bias, *core[:-1]),
            activation=self.activation,
        )
        return self.merge(total, c).astype(self.out_dtype)

    def without_epilogue(self) -> Self:
        """Returns the call that gives the raw array, unrounded."""
        return self.replace(
            alpha=None, c=None, beta=None, bias=None, activation=None, out_dtype=self.raw_dtype
        )

    def scale(self, factor: Array | None, x: Array, rank: int | None = None) -> Array:
        """Returns `factor * x`, which is 0 where `factor` is, yet has the product's derivative.

        `x` has `rank` core axes, by default as many as the result.
        """
        if factor is None:
            return x
        dtype, axes = compute_dtype(factor.dtype, x.dtype), "mn"[-(rank or len(self.result_axes)) :]
        return Epilogue(
            raw=x, alpha=factor, axes=axes, out_dtype=dtype, backend=self.backend
        ).bind()

    def jvp(self, tangents: Mapping[str, Array]) -> tuple[Array, Array]:
        # The sum is bilinear in (alpha, raw) and in (beta, c). Each term of its tangent is a
        # primitive again, so the backward pass runs on the kernels, and the guard for a zero
        # factor never enters a derivative.
        wide = self.epilogue_dtype
        # A 16-bit result has a 16-bit cotangent, which keeps the backward products 16-bit too.
        narrow = self.out_dtype if self.out_dtype.itemsize == 2 else wide
        scaled = self.without_epilogue().replace(alpha=self.alpha, out_dtype=narrow)
        terms = [scaled.raw_tangent(n, tangents[n]) for n in self.raw_axes() if n in tangents]
        if "alpha" in tangents:
            terms.append(scaled.replace(alpha=tangents["alpha"], out_dtype=wide).bind())
        if "c" in tangents:
            terms.append(self._through_c(tangents["c"].astype(wide)))
        if "beta" in tangents and self.c is not None:
            terms.append(self.scale(tangents["beta"], self.merge(self.c)))

        total = (self.replace(activation=None, out_dtype=wide) if self.activation else self).bind()
        sum_type = jax.typeof(total).update(dtype=wide)
        if "bias" in tangents:
            terms.append(self.bias_rows(tangents["bias"].astype(wide), sum_type))
        tangent = functools.reduce(operator.add, [conform(term, sum_type) for term in terms])
        if self.activation:
            total, tangent = jax.jvp(ACTIVATIONS[self.activation], (total,), (tangent,))
            total = self.merge(total)
        return total.astype(self.out_dtype), tangent.astype(self.out_dtype)

    def _through_c(self, x: Array) -> Array:
        """The linear map from `c` to the result, which is its own transpose."""
        return self.merge(self.scale(self.beta, self.merge(x)), x)

    def transpose(self, cotangent: Array, linear: Mapping[str, Any]) -> Mapping[str, Array]:
        in_raw = linear.keys() & {"alpha", *self.raw_axes()}
        if self.activation or len(in_raw) > 1 or linear.keys() >= {"beta", "c"}:
            raise TypeError(f"{self.routine}: this call is not linear in {' and '.join(linear)}")
        wide = cotangent.astype(self.epilogue_dtype)
        rules = {
            "alpha": lambda: self.transpose_alpha(wide),
            "c": lambda: self._through_c(wide),
            "beta": lambda: self._weighted_sum(wide, self.c),
            "bias": lambda: wide.sum(-2),
        }
        return {
            name: rules[name]() if name in rules else self.transpose_raw(name, cotangent, aval)
            for name, aval in linear.items()
        }

    def transpose_alpha(self, cotangent: Array) -> Array:
        return self._weighted_sum(cotangent, self.without_epilogue().bind())

    def _weighted_sum(self, cotangent: Array, x: Any) -> Array:
        terms = self.merge(cotangent) * conform(self.merge(x), jax.typeof(cotangent))
        return terms.sum(range(-len(self.result_axes), 0))


@primitive("epilogue", "axpy", "geam")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Epilogue(WithEpilogue):
    family = "map"

    raw: Array
    name: str = flag(default="epilogue")
    axes: str = flag(default="mn")

    @property
    def routine(self) -> str:
        return self.name

    @property
    def result_axes(self) -> str:
        return self.axes

    def raw_axes(self) -> Mapping[str, str]:
        return {"raw": self.axes}

    def argument_name(self, operand: str) -> str:
        names = {"axpy": {"raw": "x", "c": "y"}, "geam": {"raw": "op(a)", "c": "op(b)"}}
        return names.get(self.name, {}).get(operand, operand)

    def reference(self) -> Array:
        return self.finish(self.raw)

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        return self.scale(self.alpha, cotangent.astype(self.epilogue_dtype))
