"""Products of a structured matrix with vectors, and sums of outer products in such a structure.

Each is the other's derivative, so they are defined together. Between them they are all of levels 2
and 3 but gemm and the solves.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jblas.primitives import band
from jblas.primitives.arrays import conjugate, merge_batch
from jblas.primitives.dtypes import is_complex
from jblas.primitives.gemm import Gemm
from jblas.primitives.on_vectors import OnVectors, Structured
from jblas.primitives.routine import flag, primitive
from jblas.primitives.structure import (
    BAND,
    FULL,
    GENERAL,
    HERMITIAN,
    PACKED,
    SYMMETRIC,
    TRIANGULAR,
    pack,
    packed_coordinates,
    prefixes,
    take,
)


@primitive(
    *(
        name
        for prefix in prefixes(GENERAL, SYMMETRIC, HERMITIAN, TRIANGULAR)
        for name in (f"{prefix}mv", f"{prefix}mm")
        if name != "gemm" and prefix != "gp"
    )
)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(OnVectors):
    """`alpha * A x + beta * c` for each vector."""

    family = "product"

    @property
    def routine(self) -> str:
        return self.structure.prefix + ("mv" if self.layout == "n" else "mm")

    @staticmethod
    def with_tangent(call: OnVectors, tangent: Array) -> "Product":
        """The product with the tangent of a call's matrix, whose diagonal is 0 where that is 1."""
        structure = call.structure
        return Product(
            a=structure.on_diagonal(tangent, lambda _: 0) if structure.unit else tangent,
            x=call.x,
            alpha=call.alpha,
            structure=structure.replace(unit=False),
            layout=call.layout,
            transposed=call.transposed,
            out_dtype=call.out_dtype,
            **call._settings(),
        )

    def bind(self) -> Array:
        return self.as_gemm(self.a).bind() if self.is_plain_gemm else super().bind()

    def reference(self) -> Array:
        if self.structure.storage != BAND:
            return self.as_gemm(self.structure.dense(self.a)).reference().reshape(self.shape)
        ab, x = self.a.astype(self.raw_dtype), self.as_rows(self.x).astype(self.raw_dtype)
        rows = band.multiply(self.structure, ab, x, self.sizes["m"], self.transposed)
        return self.finish(self.from_rows(rows))

    def raw_tangent(self, name: str, tangent: Array) -> Array:
        return (self.with_tangent(self, tangent) if name == "a" else self.replace(x=tangent)).bind()

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        if name == "x":
            return self.transpose_vectors(cotangent, aval)
        # The matrix receives alpha g x^T. A stored entry of a symmetric or Hermitian one also
        # receives its mirror's share, which makes a rank-2 update with the diagonal halved.
        structure, (g, x, alpha, layout) = self.structure, self._summed_over_batch(cotangent, aval)
        x = conjugate(x) if structure.kind == HERMITIAN else x
        left, right = (x, g) if self.transposed else (g, x)
        kind = SYMMETRIC if structure.kind == TRIANGULAR else structure.kind
        result = Update(
            x=left,
            y=right,
            alpha=alpha,
            structure=structure.replace(kind=kind, unit=False),
            layout=layout,
            both_ways=structure.is_mirrored,
            **self._cotangent_settings(aval, g, x, alpha),
        ).bind()
        if structure.uplo and (structure.is_mirrored or structure.unit):
            result = structure.on_diagonal(result, lambda x: 0 if structure.unit else x / 2)
        return result

    def _summed_over_batch(self, g: Array, aval: Any) -> tuple[Array, Array, Array | None, str]:
        """Turns batch entries that share the matrix into more vectors, so it gets one gradient."""
        x, alpha, batch = self.x, self.alpha, range(g.ndim - len(self.layout))
        shared = [i for i in batch if aval.shape[i] == 1 and g.shape[i] != 1]
        if not shared:
            return g, x, alpha, self.layout
        if alpha is not None and any(alpha.shape[i] != 1 for i in shared):
            x, alpha = self.scale(alpha, x), None
        g = g.sum([i for i in shared if x.shape[i] == 1], keepdims=True, dtype=g.dtype)
        shared = [i for i in shared if x.shape[i] != 1]
        layout = "rn" if self.layout == "n" else self.layout
        g, x = (self.as_rows(v) if self.layout == "n" else v for v in (g, x))
        axis = layout.index("r") - 2
        return merge_batch(g, shared, axis), merge_batch(x, shared, axis), alpha, layout


@primitive(
    "ger",
    "gerc",
    "gbr",
    "gbrk",
    *(
        prefix + suffix
        for prefix in prefixes(SYMMETRIC, HERMITIAN)
        for suffix in ("r", "rx", "r2", "rk", "rkx", "r2k")
    ),
)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Update(Structured):
    """`alpha * sum(x y^T) + beta * c` over the vectors, on the entries that the structure stores.

    An absent `y` is `x`. It is conjugated if the structure is Hermitian, or if `conjugates`. With
    `both_ways`, the first term is added to its own transpose or conjugate transpose.
    """

    x: Array
    y: Array | None = None
    both_ways: bool = flag(default=False)
    conjugates: bool = flag(default=False)

    @property
    def routine(self) -> str:
        many = "k" * (self.layout != "n")
        if self.structure.kind == GENERAL:
            return f"{self.structure.prefix}r{many}" + "c" * self.conjugates
        crossed = "x" * (self.y is not None and not self.both_ways)
        return f"{self.structure.prefix}r{'2' * self.both_ways}{many}{crossed}"

    @property
    def family(self) -> str | None:
        storage = self.structure.storage
        if storage == BAND:
            return None
        return "map" if storage == FULL and self.layout == "n" else "update"

    def raw_axes(self) -> Mapping[str, str]:
        return {"x": self.vector_axes("m"), "y": self.vector_axes("n")}

    @property
    def result_axes(self) -> str:
        return self.structure.axes

    def required_sizes(self) -> Mapping[str, int]:
        return self.structure.required_sizes(self.length(self.x))

    def argument_name(self, operand: str) -> str:
        stored = "ap" if self.structure.storage == PACKED else "a"
        return ({"c": stored} if self.layout == "n" else {"x": "a", "y": "b"}).get(operand, operand)

    def bind(self) -> Array:
        if not self.is_plain_gemm:
            return super().bind()
        terms = {"alpha": self.alpha, "c": self.c, "beta": self.beta, "out_dtype": self.out_dtype}
        return self.as_gemm(*self.pairs()[0]).replace(**terms).bind()

    def as_gemm(self, left: Array, right: Array) -> Gemm:
        """The whole sum of outer products of two matrices of vectors."""
        flags: Any = {"trans_b" if self.layout == "nr" else "trans_a": "T"}
        return Gemm(a=left, b=right, out_dtype=self.raw_dtype, **flags, **self._settings())

    def _conjugated(self, x: Any) -> Any:
        return conjugate(x) if self.conjugates or self.structure.kind == HERMITIAN else x

    def pairs(self) -> list[tuple[Array, Array]]:
        """The raw array is the sum of their plain outer products, once `with_real_alpha`."""
        y = self.x if self.y is None else self.y
        return [(self.x, self._conjugated(y)), (y, self._conjugated(self.x))][: 1 + self.both_ways]

    def with_real_alpha(self) -> Self:
        """Moves into `x` an `alpha` that the second way conjugates. Not for differentiating."""
        alpha = self.alpha
        if not (self.both_ways and self.structure.kind == HERMITIAN) or alpha is None:
            return self
        if not is_complex(alpha.dtype):
            return self
        x = jnp.expand_dims(alpha, range(-len(self.layout), 0)) * self.x
        return self.replace(x=x, alpha=(alpha != 0).astype(alpha.real.dtype))

    def reference(self) -> Array:
        call = self.with_real_alpha()
        return call.finish(call._raw())

    def _raw(self) -> Array:
        structure = self.structure
        if structure.storage != BAND and self.layout != "n":
            raw = self.as_gemm(*self.pairs()[0]).reference()
            raw = raw + self._conjugated(raw.mT) if self.both_ways else raw
            return pack(raw, structure.uplo) if structure.storage == PACKED else raw
        terms = []
        for pair in self.pairs():
            x, y = (v.astype(self.raw_dtype) for v in pair)
            if structure.storage == BAND:
                terms.append(band.outer(structure, self.as_rows(x), self.as_rows(y)))
            elif structure.storage == PACKED:
                i, j = packed_coordinates(x.shape[-1], structure.uplo)
                terms.append(take(x, i) * take(y, j))
            else:
                terms.append(x[..., :, None] * y[..., None, :])
        return functools.reduce(operator.add, terms)

    def merge(self, updated: Array, kept: Array | None = None) -> Array:
        structure = self.structure
        if structure.kind == HERMITIAN and is_complex(updated.dtype):
            updated = structure.with_real_diagonal(updated)
            if kept is not None:
                updated = jnp.where(self.returns_at_once(), kept, updated)
        if structure.storage == FULL and structure.uplo:
            return structure.triangle(updated, 0 if kept is None else kept)
        return updated

    def returns_at_once(self) -> Array:
        """Where BLAS leaves `c` alone, and so keeps the imaginary part of its diagonal."""
        alpha, beta = (
            jnp.ones((), self.out_dtype) if x is None or isinstance(x, jax.core.ShapedArray) else x
            for x in (self.alpha, self.beta)
        )
        is_idle = ((alpha == 0) | (self.sizes.get("r") == 0)) & (beta == 1)
        return jnp.expand_dims(is_idle, range(-len(self.result_axes), 0))

    def raw_tangent(self, name: str, tangent: Array) -> Array:
        if self.y is None:
            return self.replace(x=tangent, y=self.x, both_ways=True).bind()
        return super().raw_tangent(name, tangent)

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        # With G the cotangent of the stored entries, x receives alpha G y and y alpha G^T x. Both
        # ways, G + G^T takes the place of G. Stored as a triangle, it has G's diagonal doubled.
        if self.y is None:
            raise TypeError(f"{self.routine}: this call is not linear in {self.argument_name('x')}")
        structure, alpha = self.structure, self.alpha
        g = structure.with_real_diagonal(cotangent)
        if not structure.uplo:
            structure = structure if self.both_ways else structure.replace(kind=GENERAL)
        elif self.both_ways:
            g = structure.on_diagonal(g, lambda x: 2 * x)
        else:
            structure = structure.replace(kind=TRIANGULAR)
        other = self._conjugated(self.y) if name == "x" else self.x
        settings = self._cotangent_settings(aval, g, other, alpha)
        product = Product(
            a=g, x=other, alpha=alpha, structure=structure, layout=self.layout, **settings
        )
        result = product.oriented(transposed=name == "y")
        return self._conjugated(result) if name == "y" else result

    def transpose_alpha(self, cotangent: Array) -> Array:
        if self.y is None:
            return super().transpose_alpha(cotangent)
        # The result depends on alpha only through alpha x, though a Hermitian one conjugates that.
        weights = self.replace(alpha=None).transpose_raw("x", cotangent, self.x)
        return (weights * self.x.astype(weights.dtype)).sum(range(-len(self.layout), 0))
