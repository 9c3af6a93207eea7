"""Level 2: a matrix and vectors of shape `[..., n]`.

Band storage has `A[i, j]` at `[ku + i - j, j]`, as in LAPACK and SciPy, where ku is 0 for uplo "L"
and k for "U". Packed storage is one triangle, column by column. The other triangle, the corners of
band storage, a unit diagonal and the imaginary part of a Hermitian diagonal are never read.
"""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jblas.primitives.product import Product
from jblas.primitives.solve import Solve
from jblas.primitives.structure import (
    BAND,
    FULL,
    GENERAL,
    HERMITIAN,
    PACKED,
    SYMMETRIC,
    TRIANGULAR,
    Structure,
)
from jblas.structured import on_vectors, triangle, update


def gemv(
    a: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans: str = "N",
) -> Array:
    """Returns `alpha * op(a) @ x + beta * y` for `a` of shape `[..., m, n]`.

    As in BLAS, an empty `x` leaves `y` as it is.
    """
    terms = {"y": y, "alpha": alpha, "beta": beta}
    return on_vectors("gemv", Product, Structure(GENERAL), {"a": a, "x": x}, terms, trans=trans)


def gbmv(
    ab: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    m: int,
    kl: int,
    ku: int,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans: str = "N",
) -> Array:
    """Returns `alpha * op(A) @ x + beta * y` for an m x n band matrix `A`.

    `ab` is `[..., kl + ku + 1, n]`, with `kl` diagonals below the main one and `ku` above.
    """
    for name, size in (("m", m), ("kl", kl), ("ku", ku)):
        if not isinstance(size, int | np.integer) or size < 0:
            raise ValueError(f"gbmv: {name} must be a non-negative integer, got {size!r}")
    band = Structure(GENERAL, BAND, bands=(int(kl), int(ku)), rows=int(m))
    terms = {"y": y, "alpha": alpha, "beta": beta}
    return on_vectors("gbmv", Product, band, {"ab": ab, "x": x}, terms, trans=trans)


def _mirrored(
    routine: str,
    kind: str,
    storage: str,
    uplo: str,
    a: ArrayLike,
    x: ArrayLike,
    **terms: ArrayLike | None,
) -> Array:
    return on_vectors(
        routine, Product, triangle(routine, kind, storage, uplo), {"a": a, "x": x}, terms
    )


def symv(
    a: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    uplo: str = "L",
) -> Array:
    """Returns `alpha * A @ x + beta * y` for symmetric `A`.

    `a` is `[..., n, n]`.
    """
    return _mirrored("symv", SYMMETRIC, FULL, uplo, a, x, y=y, alpha=alpha, beta=beta)


def hemv(
    a: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    uplo: str = "L",
) -> Array:
    """Returns `alpha * A @ x + beta * y` for Hermitian `A`.

    `a` is `[..., n, n]`.
    """
    return _mirrored("hemv", HERMITIAN, FULL, uplo, a, x, y=y, alpha=alpha, beta=beta)


def sbmv(
    a: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    uplo: str = "L",
) -> Array:
    """Returns `alpha * A @ x + beta * y` for symmetric `A`.

    `a` is `[..., k + 1, n]`, in band storage.
    """
    return _mirrored("sbmv", SYMMETRIC, BAND, uplo, a, x, y=y, alpha=alpha, beta=beta)


def hbmv(
    a: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    uplo: str = "L",
) -> Array:
    """Returns `alpha * A @ x + beta * y` for Hermitian `A`.

    `a` is `[..., k + 1, n]`, in band storage.
    """
    return _mirrored("hbmv", HERMITIAN, BAND, uplo, a, x, y=y, alpha=alpha, beta=beta)


def spmv(
    a: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    uplo: str = "L",
) -> Array:
    """Returns `alpha * A @ x + beta * y` for symmetric `A`.

    `a` is `[..., n (n + 1) / 2]`, packed.
    """
    return _mirrored("spmv", SYMMETRIC, PACKED, uplo, a, x, y=y, alpha=alpha, beta=beta)


def hpmv(
    a: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    uplo: str = "L",
) -> Array:
    """Returns `alpha * A @ x + beta * y` for Hermitian `A`.

    `a` is `[..., n (n + 1) / 2]`, packed.
    """
    return _mirrored("hpmv", HERMITIAN, PACKED, uplo, a, x, y=y, alpha=alpha, beta=beta)


def _triangular(
    routine: str, storage: str, a: ArrayLike, x: ArrayLike, uplo: str, trans: str, diag: str
) -> Array:
    family = Solve if routine.endswith("sv") else Product
    structure = triangle(routine, TRIANGULAR, storage, uplo, diag)
    return on_vectors(routine, family, structure, {"a": a, "x": x}, {}, trans=trans)


def trmv(
    a: ArrayLike, x: ArrayLike, *, uplo: str = "L", trans: str = "N", diag: str = "N"
) -> Array:
    """Returns `op(A) @ x` for triangular `A`. `a` is `[..., n, n]`."""
    return _triangular("trmv", FULL, a, x, uplo, trans, diag)


def tbmv(
    a: ArrayLike, x: ArrayLike, *, uplo: str = "L", trans: str = "N", diag: str = "N"
) -> Array:
    """Returns `op(A) @ x` for triangular `A`. `a` is `[..., k + 1, n]`, in band storage."""
    return _triangular("tbmv", BAND, a, x, uplo, trans, diag)


def tpmv(
    a: ArrayLike, x: ArrayLike, *, uplo: str = "L", trans: str = "N", diag: str = "N"
) -> Array:
    """Returns `op(A) @ x` for triangular `A`. `a` is `[..., n (n + 1) / 2]`, packed."""
    return _triangular("tpmv", PACKED, a, x, uplo, trans, diag)


def trsv(
    a: ArrayLike, x: ArrayLike, *, uplo: str = "L", trans: str = "N", diag: str = "N"
) -> Array:
    """Returns `op(A)^-1 @ x` for triangular `A`. `a` is `[..., n, n]`."""
    return _triangular("trsv", FULL, a, x, uplo, trans, diag)


def tbsv(
    a: ArrayLike, x: ArrayLike, *, uplo: str = "L", trans: str = "N", diag: str = "N"
) -> Array:
    """Returns `op(A)^-1 @ x` for triangular `A`. `a` is `[..., k + 1, n]`, in band storage."""
    return _triangular("tbsv", BAND, a, x, uplo, trans, diag)


def tpsv(
    a: ArrayLike, x: ArrayLike, *, uplo: str = "L", trans: str = "N", diag: str = "N"
) -> Array:
    """Returns `op(A)^-1 @ x` for triangular `A`. `a` is `[..., n (n + 1) / 2]`, packed."""
    return _triangular("tpsv", PACKED, a, x, uplo, trans, diag)


def ger(x: ArrayLike, y: ArrayLike, a: ArrayLike | None = None, *, alpha: ArrayLike = 1) -> Array:
    """Returns `a + alpha * outer(x, y)`, of shape `[..., m, n]`."""
    return update("ger", GENERAL, FULL, None, {"x": x, "y": y}, {"a": a, "alpha": alpha})


def gerc(x: ArrayLike, y: ArrayLike, a: ArrayLike | None = None, *, alpha: ArrayLike = 1) -> Array:
    """Returns `a + alpha * outer(x, conj(y))`, of shape `[..., m, n]`."""
    return update("gerc", GENERAL, FULL, None, {"x": x, "y": y}, {"a": a, "alpha": alpha})


def syr(
    x: ArrayLike, a: ArrayLike | None = None, *, alpha: ArrayLike = 1, uplo: str | None = None
) -> Array:
    """Returns `a + alpha * x x^T`: `[..., n, n]`.

    A `uplo` of "L" or "U" updates that triangle and passes the other through.
    """
    return update("syr", SYMMETRIC, FULL, uplo, {"x": x}, {"a": a, "alpha": alpha})


def her(
    x: ArrayLike, a: ArrayLike | None = None, *, alpha: ArrayLike = 1, uplo: str | None = None
) -> Array:
    """Returns `a + alpha * x x^H`: `[..., n, n]`. `alpha` is real.

    A `uplo` of "L" or "U" updates that triangle and passes the other through.
    """
    return update("her", HERMITIAN, FULL, uplo, {"x": x}, {"a": a, "alpha": alpha})


def syr2(
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    uplo: str | None = None,
) -> Array:
    """Returns `a + alpha * (x y^T + y x^T)`: `[..., n, n]`.

    A `uplo` of "L" or "U" updates that triangle and passes the other through.
    """
    return update("syr2", SYMMETRIC, FULL, uplo, {"x": x, "y": y}, {"a": a, "alpha": alpha})


def her2(
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    uplo: str | None = None,
) -> Array:
    """Returns `a + alpha * x y^H + conj(alpha) * y x^H`: `[..., n, n]`.

    A `uplo` of "L" or "U" updates that triangle and passes the other through.
    """
    return update("her2", HERMITIAN, FULL, uplo, {"x": x, "y": y}, {"a": a, "alpha": alpha})


def spr(
    x: ArrayLike, ap: ArrayLike | None = None, *, alpha: ArrayLike = 1, uplo: str = "L"
) -> Array:
    """Returns `ap + alpha * x x^T`: `[..., n (n + 1) / 2]`, packed."""
    return update("spr", SYMMETRIC, PACKED, uplo, {"x": x}, {"ap": ap, "alpha": alpha})


def hpr(
    x: ArrayLike, ap: ArrayLike | None = None, *, alpha: ArrayLike = 1, uplo: str = "L"
) -> Array:
    """Returns `ap + alpha * x x^H`: `[..., n (n + 1) / 2]`, packed. `alpha` is real."""
    return update("hpr", HERMITIAN, PACKED, uplo, {"x": x}, {"ap": ap, "alpha": alpha})


def spr2(
    x: ArrayLike,
    y: ArrayLike,
    ap: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    uplo: str = "L",
) -> Array:
    """Returns `ap + alpha * (x y^T + y x^T)`: `[..., n (n + 1) / 2]`, packed."""
    return update("spr2", SYMMETRIC, PACKED, uplo, {"x": x, "y": y}, {"ap": ap, "alpha": alpha})


def hpr2(
    x: ArrayLike,
    y: ArrayLike,
    ap: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    uplo: str = "L",
) -> Array:
    """Returns `ap + alpha * x y^H + conj(alpha) * y x^H`: `[..., n (n + 1) / 2]`, packed."""
    return update("hpr2", HERMITIAN, PACKED, uplo, {"x": x, "y": y}, {"ap": ap, "alpha": alpha})
