"""cuBLAS's extensions to BLAS."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jblas.arguments import letter
from jblas.dispatch import dispatch
from jblas.primitives.arrays import conjugate
from jblas.primitives.elementwise import Repack, Scale
from jblas.primitives.epilogue import Epilogue
from jblas.primitives.structure import FULL, PACKED, TRIANGULAR, Structure
from jblas.structured import check_packed_order, fitted, triangle


def geam(
    a: ArrayLike,
    b: ArrayLike,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans_a: str = "N",
    trans_b: str = "N",
) -> Array:
    """Returns `alpha * op(a) + beta * op(b)`, of shape `[..., m, n]`.

    A matrix is not read where its factor is 0.
    """
    flags = letter("geam", "trans_a", trans_a, "NTC"), letter("geam", "trans_b", trans_b, "NTC")
    return dispatch("geam", _geam, flags, optional={"alpha": alpha, "beta": beta}, a=a, b=b)


def _geam(dtype: np.dtype, *flags: str, a: Array, b: Array, **factors: Array) -> Array:
    a, b = (
        x if trans == "N" or x.ndim < 2 else conjugate(x.mT) if trans == "C" else x.mT
        for x, trans in zip((a, b), flags, strict=True)
    )
    alpha, beta = factors.get("alpha"), factors.get("beta")
    return Epilogue(raw=a, c=b, alpha=alpha, beta=beta, name="geam", out_dtype=dtype).bind()


def dgmm(a: ArrayLike, x: ArrayLike, *, side: str = "L") -> Array:
    """Returns `diag(x) @ a`, or for side "R" `a @ diag(x)`. `a` is `[..., m, n]`."""
    return dispatch("dgmm", _dgmm, (letter("dgmm", "side", side, "LR"),), a=a, x=x)


def _dgmm(dtype: np.dtype, side: str, a: Array, x: Array) -> Array:
    return Scale(factors=x, x=a, side=side, out_dtype=dtype).bind()


def tpttr(ap: ArrayLike, *, uplo: str = "L") -> Array:
    """Returns `tril(A)`, or for uplo "U" `triu(A)`, of shape `[..., n, n]`.

    `ap` is that triangle, column by column: `[..., n (n + 1) / 2]`.
    """
    return dispatch("tpttr", _unpack, (triangle("tpttr", TRIANGULAR, PACKED, uplo),), ap=ap)


def _unpack(dtype: np.dtype, source: Structure, ap: Array) -> Array:
    return Repack(a=ap, source=fitted("tpttr", source, ap), out_dtype=dtype).bind()


def trttp(a: ArrayLike, *, uplo: str = "L") -> Array:
    """Returns `tril(a)`, or for uplo "U" `triu(a)`, column by column: `[..., n (n + 1) / 2]`.

    `a` is `[..., n, n]`. Its other triangle is not read.
    """
    return dispatch("trttp", _pack, (triangle("trttp", TRIANGULAR, FULL, uplo),), a=a)


def _pack(dtype: np.dtype, source: Structure, a: Array) -> Array:
    check_packed_order("trttp", a.shape[-1] if a.ndim else 0)
    return Repack(a=a, source=source, out_dtype=dtype).bind()
