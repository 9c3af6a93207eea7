"""Triangular solves."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblas.primitives import band
from jblas.primitives.arrays import conform
from jblas.primitives.on_vectors import OnVectors
from jblas.primitives.product import Product
from jblas.primitives.routine import primitive
from jblas.primitives.structure import BAND, TRIANGULAR, prefixes


@primitive(*(prefix + suffix for prefix in prefixes(TRIANGULAR) for suffix in ("sv", "sm")))
@dataclasses.dataclass(frozen=True, kw_only=True)
class Solve(OnVectors):
    """`alpha * A^-1 x` for each vector."""

    family = "solve"

    @property
    def routine(self) -> str:
        return self.structure.prefix + ("sv" if self.layout == "n" else "sm")

    def reference(self) -> Array:
        a, x = self.a.astype(self.raw_dtype), self.x.astype(self.raw_dtype)
        if self.structure.storage == BAND:
            rows = band.solve(self.structure, a, self.as_rows(x), self.transposed)
            return self.finish(self.from_rows(rows))
        is_left = self.layout == "nr"
        a, x = self.structure.dense(a), x if is_left else self.as_rows(x)
        batch = jnp.broadcast_shapes(a.shape[:-2], x.shape[:-2])
        solved = lax.linalg.triangular_solve(
            *(jnp.broadcast_to(v, (*batch, *v.shape[-2:])) for v in (a, x)),
            left_side=is_left,
            lower=self.structure.uplo == "L",
            transpose_a=self.transposed == is_left,
        )
        return self.finish(solved if is_left else self.from_rows(solved))

    def jvp(self, tangents: Mapping[str, Array]) -> tuple[Array, Array]:
        # With u = A^-1 x, the tangent of alpha u is alpha A^-1 (dx - dA u) + dalpha u.
        if tangents.keys() == {"x"}:
            return super().jvp(tangents)
        wide = self.epilogue_dtype
        u = self.without_epilogue().bind().astype(wide)
        total = self.scale(self.alpha, u)
        sum_type, terms, sides = jax.typeof(total), [], []
        if "x" in tangents:
            sides.append(conform(tangents["x"], sum_type))
        if "a" in tangents:
            product = self.replace(x=self._where_read(u), alpha=None, out_dtype=wide)
            sides.append(-conform(Product.with_tangent(product, tangents["a"]).bind(), sum_type))
        if sides:
            terms.append(
                self.replace(x=functools.reduce(operator.add, sides), out_dtype=wide).bind()
            )
        if "alpha" in tangents:
            terms.append(self.scale(tangents["alpha"], u))
        tangent = functools.reduce(operator.add, [conform(term, sum_type) for term in terms])
        return total.astype(self.out_dtype), tangent.astype(self.out_dtype)

    def _where_read(self, u: Array) -> Array:
        """Keeps NaN in operands that `alpha = 0` leaves unread out of the matrix's gradient."""
        if self.alpha is None:
            return u
        is_unread = jnp.expand_dims(self.alpha == 0, range(-len(self.layout), 0))
        return jnp.where(is_unread & ~jnp.isfinite(u), 0, u)

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        if name == "a":
            raise TypeError(f"{self.routine}: this call is not linear in a")
        return self.transpose_vectors(cotangent, aval)
