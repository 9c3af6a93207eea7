"""What the products, solves and updates of a structured matrix have in common.

A `layout` says how a dense operand holds its vectors: "n" for one, "nr" for its columns and "rn"
for its rows.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import Array

from jblas.primitives.arrays import conjugate
from jblas.primitives.dtypes import compute_dtype, is_complex
from jblas.primitives.epilogue import WithEpilogue
from jblas.primitives.gemm import Gemm
from jblas.primitives.routine import flag
from jblas.primitives.structure import (
    GENERAL,
    HERMITIAN,
    PACKED,
    Structure,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Structured(WithEpilogue):
    structure: Structure = flag()
    layout: str = flag(default="n")
    precision: str = flag(default="full")

    def vector_axes(self, axis: str) -> str:
        return self.layout.replace("n", axis)

    def length(self, vectors: Array) -> int:
        return vectors.shape[-2 if self.layout == "nr" else -1]

    def as_rows(self, vectors: Array) -> Array:
        if self.layout == "n":
            return vectors[..., None, :]
        return vectors.mT if self.layout == "nr" else vectors

    def from_rows(self, rows: Array) -> Array:
        return rows[..., 0, :] if self.layout == "n" else rows.mT if self.layout == "nr" else rows

    @property
    def is_plain_gemm(self) -> bool:
        return self.structure == Structure(GENERAL) and self.layout != "n"

    def _settings(self) -> dict[str, Any]:
        return {"precision": self.precision, "backend": self.backend}

    def _cotangent_settings(self, aval: Any, *factors: Array | None) -> dict[str, Any]:
        """For a call whose result is the cotangent of `aval`, which the factory will round."""
        dtype = compute_dtype(*(x.dtype for x in (aval, *factors) if x is not None))
        return {"out_dtype": dtype, **self._settings()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnVectors(Structured):
    """Applies the matrix that `a` stores, or its inverse, to each vector of `x`."""

    a: Array
    x: Array
    # Only for general and triangular matrices.
    transposed: bool = flag(default=False)

    def raw_axes(self) -> Mapping[str, str]:
        return {"a": self.structure.axes, "x": self.vector_axes("m" if self.transposed else "n")}

    @property
    def result_axes(self) -> str:
        return self.vector_axes("n" if self.transposed else "m")

    def required_sizes(self) -> Mapping[str, int]:
        is_packed = self.structure.storage == PACKED
        return self.structure.required_sizes(self.length(self.x) if is_packed else self.a.shape[-1])

    def argument_name(self, operand: str) -> str:
        names = {"c": "y"} if self.layout == "n" else {"x": "b"}
        return (
            "ab" if (operand, self.structure.prefix) == ("a", "gb") else names.get(operand, operand)
        )

    def as_gemm(self, dense: Array) -> Gemm:
        """The product with a dense matrix. Its result has one row if the layout is "n"."""
        x, c = (v if v is None or self.layout != "n" else self.as_rows(v) for v in (self.x, self.c))
        if self.layout == "nr":
            factors: Any = {"a": dense, "b": x, "trans_a": "T" if self.transposed else "N"}
        else:
            factors = {"a": x, "b": dense, "trans_b": "N" if self.transposed else "T"}
        terms: Any = {"alpha": self.alpha, "c": c, "beta": self.beta, "out_dtype": self.out_dtype}
        return Gemm(**factors, **terms, **self._settings())

    def oriented(self, *, transposed: bool, conjugated: bool = False) -> Array:
        """Binds the call with its matrix transposed, conjugated or both. No matrix is copied."""
        if self.structure.kind == HERMITIAN:
            conjugated ^= transposed
        call = self.replace(
            transposed=self.transposed ^ (transposed and not self.structure.is_mirrored)
        )
        if not conjugated or not is_complex(self.a.dtype):
            return call.bind()
        others = {name: conjugate(x) for name, x in call.operands.items() if name != "a"}
        return conjugate(call.replace(**others).bind())

    def transpose_vectors(self, cotangent: Array, aval: Any) -> Array:
        settings = self._cotangent_settings(aval, self.a, self.alpha, cotangent)
        return self.replace(x=cotangent, c=None, beta=None, **settings).oriented(transposed=True)
