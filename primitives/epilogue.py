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
from jblas.primitives.dtypes import compute_dtype
from jblas.primitives.routine import Call, conform, flag, primitive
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
    """A routine that forms a raw `[m, n]` matrix and applies the epilogue to it.

    An absent `alpha` or `beta` is 1. `c` and `bias` may have any dtype.
    """

    alpha: Array | None = None
    c: Array | None = None
    beta: Array | None = None
    bias: Array | None = None
    activation: str | None = flag(default=None)

    def raw_axes(self) -> Mapping[str, str]:
        """Names the axes of the operands that form the raw matrix, which is linear in each."""
        raise NotImplementedError

    @property
    def raw_dtype(self) -> np.dtype:
        raise NotImplementedError

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        """Returns the cotangent of `name` in `alpha * raw`."""
        raise NotImplementedError

    def signature(self) -> Signature:
        return Signature({**self.raw_axes(), "alpha": "", "c": "mn", "beta": "", "bias": "n"}, "mn")

    @property
    def epilogue_dtype(self) -> np.dtype:
        """The dtype in which the epilogue is computed."""
        terms = [x.dtype for x in (self.alpha, self.c, self.beta, self.bias) if x is not None]
        return compute_dtype(self.raw_dtype, self.out_dtype, *terms)

    def finish(self, raw: Array) -> Array:
        """Applies the epilogue and the final cast to whole arrays."""

        def widened(x: Array | None, *new_axes: int) -> Array | None:
            return None if x is None else jnp.expand_dims(x.astype(self.epilogue_dtype), new_axes)

        return finish_tile(
            raw.astype(self.epilogue_dtype),
            alpha=widened(self.alpha, -2, -1),
            c=widened(self.c),
            beta=widened(self.beta, -2, -1),
            bias=widened(self.bias, -2),
            activation=self.activation,
        ).astype(self.out_dtype)

    def without_epilogue(self) -> Self:
        """Returns the call that gives the raw matrix, unrounded."""
        return self.replace(
            alpha=None, c=None, beta=None, bias=None, activation=None, out_dtype=self.raw_dtype
        )

    def scale(self, factor: Array | None, x: Array) -> Array:
        """Returns `factor * x`, which is 0 where `factor` is, yet has the product's derivative."""
        if factor is None:
            return x
        dtype = compute_dtype(factor.dtype, x.dtype)
        return Epilogue(raw=x, alpha=factor, out_dtype=dtype, backend=self.backend).bind()

    def jvp(self, tangents: Mapping[str, Array]) -> tuple[Array, Array]:
        # The sum is bilinear in (alpha, each raw operand) and in (beta, c). Each term of its
        # tangent is a primitive again, so the backward pass runs on the kernels, and the guard
        # for a zero factor never enters a derivative.
        wide = self.epilogue_dtype
        # A 16-bit result has a 16-bit cotangent, which keeps the backward products 16-bit too.
        narrow = self.out_dtype if self.out_dtype.itemsize == 2 else wide
        scaled_raw = self.without_epilogue().replace(alpha=self.alpha, out_dtype=narrow)
        terms = [
            scaled_raw.replace(**{name: tangents[name]}).bind()
            for name in self.raw_axes()
            if name in tangents
        ]
        if "alpha" in tangents:
            terms.append(self.scale(tangents["alpha"], self.without_epilogue().bind()))
        if "c" in tangents:
            terms.append(self.scale(self.beta, tangents["c"]))
        if "beta" in tangents and self.c is not None:
            terms.append(self.scale(tangents["beta"], self.c))
        if "bias" in tangents:
            terms.append(tangents["bias"][..., None, :])

        total = (self.replace(activation=None, out_dtype=wide) if self.activation else self).bind()
        sum_type = jax.typeof(total).update(dtype=wide)
        tangent = functools.reduce(operator.add, [conform(term, sum_type) for term in terms])
        if self.activation:
            total, tangent = jax.jvp(ACTIVATIONS[self.activation], (total,), (tangent,))
        return total.astype(self.out_dtype), tangent.astype(self.out_dtype)

    def transpose(self, cotangent: Array, linear: Mapping[str, Any]) -> Mapping[str, Array]:
        in_raw = linear.keys() & {"alpha", *self.raw_axes()}
        if self.activation or len(in_raw) > 1 or linear.keys() >= {"beta", "c"}:
            raise TypeError(f"{self.routine}: this call is not linear in {' and '.join(linear)}")
        wide = cotangent.astype(self.epilogue_dtype)

        def weighted_sum(x: Any) -> Array:
            return (wide * conform(x, jax.typeof(wide))).sum((-2, -1))

        rules = {
            "alpha": lambda: weighted_sum(self.without_epilogue().bind()),
            "c": lambda: self.scale(self.beta, wide),
            "beta": lambda: weighted_sum(self.c),
            "bias": lambda: wide.sum(-2),
        }
        return {
            name: rules[name]() if name in rules else self.transpose_raw(name, cotangent, aval)
            for name, aval in linear.items()
        }


@primitive("epilogue")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Epilogue(WithEpilogue):
    raw: Array

    def raw_axes(self) -> Mapping[str, str]:
        return {"raw": "mn"}

    @property
    def raw_dtype(self) -> np.dtype:
        return compute_dtype(self.raw.dtype)

    def reference(self) -> Array:
        return self.finish(self.raw)

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        return self.scale(self.alpha, cotangent.astype(self.epilogue_dtype))
