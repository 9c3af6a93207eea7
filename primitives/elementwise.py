"""Routines that map entries to entries. The factory derives their derivatives.

One with several results stacks them along an axis "s".
"""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from jblas.primitives.dtypes import compute_dtype
from jblas.primitives.routine import Call, flag, primitive
from jblas.primitives.signature import Signature
from jblas.primitives.structure import FULL, PACKED, TRIANGULAR, Structure, pack, packed_order


@dataclasses.dataclass(frozen=True, kw_only=True)
class Elementwise(Call):
    family = "map"


@primitive("scal", "dgmm")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale(Elementwise):
    """Multiplies by one factor, or on a `side` by a diagonal matrix. 0 times NaN is NaN here."""

    factors: Array
    x: Array
    side: str | None = flag(default=None)

    @property
    def routine(self) -> str:
        return "dgmm" if self.side else "scal"

    def signature(self) -> Signature:
        axes = "mn" if self.side else "n"
        return Signature({"factors": {None: "", "L": "m", "R": "n"}[self.side], "x": axes}, axes)

    def argument_name(self, operand: str) -> str:
        names = {"factors": "x", "x": "a"} if self.side else {"factors": "alpha", "x": "x"}
        return names[operand]

    def reference(self) -> Array:
        factors, x = (v.astype(compute_dtype(self.out_dtype)) for v in (self.factors, self.x))
        return (jnp.expand_dims(factors, -2 if self.side == "R" else -1) * x).astype(self.out_dtype)


@primitive("copy")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Copy(Elementwise):
    x: Array

    def signature(self) -> Signature:
        return Signature({"x": "n"}, "n")

    def reference(self) -> Array:
        return jnp.copy(self.x)


def stack(results: list[Array], axis: int, like: Call) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*results), axis).astype(like.out_dtype)


@primitive("swap")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Swap(Elementwise):
    x: Array
    y: Array

    def signature(self) -> Signature:
        return Signature({"x": "n", "y": "n"}, "sn")

    def required_sizes(self) -> Mapping[str, int]:
        return {"s": 2}

    def reference(self) -> Array:
        return stack([self.y, self.x], -2, self)


@primitive("tpttr", "trttp")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Repack(Call):
    """Moves a triangle between packed and full storage."""

    family = "repack"

    a: Array
    source: Structure = flag()

    @property
    def routine(self) -> str:
        return "tpttr" if self.source.storage == PACKED else "trttp"

    @property
    def _target(self) -> Structure:
        storage = FULL if self.source.storage == PACKED else PACKED
        return Structure(TRIANGULAR, storage, self.source.uplo)

    def signature(self) -> Signature:
        return Signature({"a": self.source.axes}, self._target.axes)

    def argument_name(self, operand: str) -> str:
        return "ap" if self.source.storage == PACKED else "a"

    def required_sizes(self) -> Mapping[str, int]:
        size = self.a.shape[-1]
        n = packed_order(size) if self.source.storage == PACKED else size
        return self.source.replace(storage=PACKED).required_sizes(n)

    def reference(self) -> Array:
        is_packed = self.source.storage == PACKED
        return self.source.dense(self.a) if is_packed else pack(self.a, self.source.uplo)

    def jvp(self, tangents: Mapping[str, Array]) -> tuple[Array, Array]:
        return self.bind(), self.replace(**tangents).bind()

    def transpose(self, cotangent: Array, linear: Mapping[str, object]) -> Mapping[str, Array]:
        return {"a": self.replace(a=cotangent, source=self._target).bind()}
