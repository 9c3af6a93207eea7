"""Turns a `Product` or an `Update` with many vectors into real gemms that carry their structure.

An accelerator then needs one matmul kernel, which takes a `StructuredGemm`. XLA does what is left,
all of it linear in the size of the matrices: unpacking, and taking complex numbers apart.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jblas.lowering.complex import from_real_products
from jblas.primitives.dtypes import is_complex
from jblas.primitives.gemm import Gemm
from jblas.primitives.product import Product, Update
from jblas.primitives.routine import flag
from jblas.primitives.structure import (
    BAND,
    FULL,
    GENERAL,
    PACKED,
    SYMMETRIC,
    TRIANGULAR,
    Structure,
    pack,
)

_GENERAL = Structure(GENERAL)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StructuredGemm:
    """A real gemm of which one factor, or else the result, may have a structure in full storage.

    Attributes:
      second: another `a` and `b`, stored like those of `gemm`, whose product is added to theirs.
      side: "a" or "b", the operand that `factor` describes.
      factor: symmetric or triangular, with the `uplo` of the array as it is stored, before any
        transposition. The other triangle and a unit diagonal may hold NaN.
      result: if symmetric with a `uplo`, only that triangle is computed, and the other is `c`, not
        scaled, or else zero. With no `uplo`, the raw product is known to be symmetric, but `c` need
        not be.
    """

    gemm: Gemm
    second: tuple[Array, Array] | None = None
    side: str = flag(default="a")
    factor: Structure = flag(default=_GENERAL)
    result: Structure = flag(default=_GENERAL)

    def replace(self, **changes: object) -> "StructuredGemm":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def stored_steps_come_first(self) -> bool:
        """Whether the factor's stored triangle lies before the diagonal, along k."""
        k_axis = self.gemm.k_axes["ab".index(self.side)]
        return (self.factor.uplo == "L") == (k_axis == -1)

    @property
    def is_symmetric(self) -> bool:
        return self.result.is_mirrored

    def finish(self, raw: Array) -> Array:
        """Applies the epilogue to a raw product, of which only the wanted triangle is read."""
        finished, c = self.gemm.finish(raw), self.gemm.c
        if not self.result.uplo:
            return finished
        return self.result.triangle(finished, 0 if c is None else c.astype(finished.dtype))

    def reference(self) -> Array:
        gemm = self.gemm
        if self.factor.uplo:
            gemm = gemm.replace(**{self.side: self.factor.dense(getattr(gemm, self.side))})
        pairs = [(gemm.a, gemm.b), *([self.second] if self.second else [])]
        raws = (gemm.replace(a=a, b=b).without_epilogue().reference() for a, b in pairs)
        return self.finish(functools.reduce(operator.add, raws))


Run = Callable[[StructuredGemm], Array]


def declines_structure(call: Product | Update) -> str | None:
    """Returns why `structured_product` or `structured_update` cannot take a call."""
    if call.layout == "n":
        return "it takes a matrix of vectors, not a single one"
    if call.structure.storage == BAND:
        return "it takes full or packed storage, not a band"
    return None


def structured_product(call: Product, run: Run) -> Array:
    """Computes symm, hemm, trmm or a packed twin with `run`."""
    structure, a = call.structure, call.a
    if structure.storage == PACKED or is_complex(a.dtype) or not structure.uplo:
        # The matrix is copied in any case. A unit diagonal belongs to its real part alone.
        a = structure.dense(a)
        is_triangle = structure.kind == TRIANGULAR
        structure = Structure(TRIANGULAR, FULL, structure.uplo) if is_triangle else _GENERAL
    elif structure.is_mirrored:
        structure = structure.replace(kind=SYMMETRIC)
    side = "a" if call.layout == "nr" else "b"
    return from_real_products(
        call.as_gemm(a), lambda gemm: run(StructuredGemm(gemm, side=side, factor=structure))
    )


def structured_update(call: Update, run: Run) -> Array:
    """Computes a call of the syrk family with `run`."""
    call = call.with_real_alpha()
    structure, (first, *others) = call.structure, call.pairs()
    if structure.storage == FULL and not is_complex(call.epilogue_dtype):
        if others:
            # Each factor of the first pair stands in the other's place in the second.
            dtype = call.as_gemm(*first).factor_dtype
            first = first[0].astype(dtype), first[1].astype(dtype)
        gemm = call.as_gemm(*first).replace(
            alpha=call.alpha, c=call.c, beta=call.beta, out_dtype=call.out_dtype
        )
        result = Structure(SYMMETRIC, FULL, structure.uplo)
        return run(StructuredGemm(gemm, first[::-1] if others else None, result=result))

    half = Structure(SYMMETRIC, FULL, structure.uplo or "L")
    halves = (
        from_real_products(call.as_gemm(*pair), lambda gemm: run(StructuredGemm(gemm, result=half)))
        for pair in (first, *others)
    )
    raw = functools.reduce(operator.add, halves)
    if structure.storage == PACKED:
        return call.finish(pack(raw, structure.uplo))
    return call.finish(raw if structure.uplo else structure.replace(uplo="L").dense(raw))


def diagonal_blocks(stored: Array, structure: Structure, size: int) -> Array:
    """Returns the true square blocks on a structured matrix's diagonal, one below the other.

    The result is `[..., n rounded up to size, size]`, with zeros past the edge. A kernel that takes
    these from here, and all other tiles from the stored triangle, needs no mask.
    """
    n = stored.shape[-1]
    i = jnp.arange(n + -n % size, dtype=jnp.int32)[:, None]
    j = i - i % size + jnp.arange(size, dtype=jnp.int32)[None, :]
    near, far = jnp.minimum(i, j), jnp.maximum(i, j)
    row, column = (far, near) if structure.uplo == "L" else (near, far)
    is_kept = (far < n) & (structure.is_mirrored | (row == i))
    places = (..., jnp.minimum(row, n - 1), jnp.minimum(column, n - 1))
    blocks = stored.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
    batch = range(stored.ndim - 2)
    if structure.unit:
        blocks = jnp.where(jnp.expand_dims(i == j, batch), 1, blocks)
    return jnp.where(jnp.expand_dims(is_kept, batch), blocks, 0)
