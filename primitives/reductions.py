"""Routines that reduce vectors to numbers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import bits_dtype, compute_dtype, is_complex
from jblas.primitives.routine import Call, flag, primitive
from jblas.primitives.signature import Signature


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reduction(Call):
    family = "reduction"

    x: Array

    def signature(self) -> Signature:
        return Signature({"x": "n"}, "")

    def parts(self, x: Array) -> list[Array]:
        """The real part of a vector and, if it has one, the imaginary part, widened."""
        x = x.astype(compute_dtype(x.dtype))
        return [x.real, x.imag] if is_complex(x.dtype) else [x]

    def _tangent(self, slopes: list[Array], tangent: Array) -> Array:
        terms = [(s * t).sum(-1) for s, t in zip(slopes, self.parts(tangent), strict=True)]
        return sum(terms[1:], start=terms[0]).astype(self.out_dtype)


@primitive("dot", "dotc")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Dot(Reduction):
    y: Array
    conjugates: bool = flag(default=False)

    @property
    def routine(self) -> str:
        return "dotc" if self.conjugates else "dot"

    def signature(self) -> Signature:
        return Signature({"x": "n", "y": "n"}, "")

    def reference(self) -> Array:
        x, y = (v.astype(compute_dtype(self.out_dtype)) for v in (self.x, self.y))
        return self.terms(x, y).sum(-1).astype(self.out_dtype)

    def terms(self, x: Array, y: Array) -> Array:
        return (jnp.conj(x) if self.conjugates else x) * y


@primitive("asum")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Asum(Reduction):
    def reference(self) -> Array:
        return self.terms(self.x).sum(-1).astype(self.out_dtype)

    def terms(self, x: Array) -> Array:
        return functools.reduce(jnp.add, map(jnp.abs, self.parts(x)))

    def jvp(self, tangents: Mapping[str, Array]) -> tuple[Array, Array]:
        return self.bind(), self._tangent([jnp.sign(p) for p in self.parts(self.x)], tangents["x"])


@primitive("nrm2")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Nrm2(Reduction):
    def reference(self) -> Array:
        def reduce(function: Callable[..., Array], x: Array) -> Array:
            return function(x, -1, initial=0)

        return self.norms(self.x, reduce, lambda x: x[..., None]).astype(self.out_dtype)

    def norms(
        self, x: Array, reduce: Callable[..., Array], spread: Callable[[Array], Array]
    ) -> Array:
        """`reduce(jnp.sum, x)` sums each vector, and `spread` repeats a number along each."""
        parts = self.parts(x)
        scale = norm_scale(reduce(jnp.max, functools.reduce(jnp.maximum, map(jnp.abs, parts))))
        squares = [jnp.square(part * spread(scale)) for part in parts]
        return jnp.sqrt(reduce(jnp.sum, functools.reduce(jnp.add, squares))) / scale

    def jvp(self, tangents: Mapping[str, Array]) -> tuple[Array, Array]:
        norm = self.replace(out_dtype=compute_dtype(self.out_dtype)).bind()
        # Dividing by Inf gives the zero vector the gradient 0.
        divisor = jnp.where(norm == 0, np.inf, norm)[..., None]
        slopes = [part / divisor for part in self.parts(self.x)]
        return norm.astype(self.out_dtype), self._tangent(slopes, tangents["x"])


def norm_scale(largest: Array) -> Array:
    """The power of two that brings `largest` nearest to 1, within the normal range."""
    info, integer = np.finfo(largest.dtype), bits_dtype(largest.dtype)
    exponent = lax.bitcast_convert_type(largest, integer) & (2 * info.maxexp - 1) << info.nmant
    inverse = (2 * info.maxexp - 2 << info.nmant) - exponent
    return lax.bitcast_convert_type(jnp.maximum(inverse, 1 << info.nmant), largest.dtype)


@primitive("iamax", "iamin")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Extremum(Reduction):
    """The index of the first NaN, or else of the first entry of greatest or least size."""

    greatest: bool = flag()

    @property
    def routine(self) -> str:
        return "iamax" if self.greatest else "iamin"

    def reference(self) -> Array:
        return lax.argmax(self.keys(self.x), self.x.ndim - 1, self.out_dtype)

    def keys(self, x: Array) -> Array:
        """Integers of which the first greatest marks the answer. They tell subnormals apart."""
        if x.dtype.itemsize == 2:
            size = x
        else:
            parts = self.parts(x)
            size = parts[0] if len(parts) == 1 else complex_size(*parts)
        return size_key(size, self.greatest)


def complex_size(real: Array, imag: Array) -> Array:
    """Half of |re| + |im|, which cannot overflow."""
    return jnp.abs(real) * 0.5 + jnp.abs(imag) * 0.5


def size_key(x: Array, greatest: bool) -> Array:
    integer = bits_dtype(x.dtype)
    top = np.iinfo(integer).max
    bits = lax.bitcast_convert_type(x, integer) & top
    is_number = bits <= int(np.array(np.inf, x.dtype).view(integer))
    return jnp.where(is_number, bits if greatest else -bits, top)
