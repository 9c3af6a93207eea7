"""Level 3, apart from gemm.

The other triangle, a unit diagonal and the imaginary part of a Hermitian diagonal are never read.
`precision` is as in `gemm`.
"""

from jax import Array
from jax.typing import ArrayLike

from jblas.primitives.precision import PrecisionLike
from jblas.primitives.product import Product
from jblas.primitives.solve import Solve
from jblas.primitives.structure import FULL, HERMITIAN, SYMMETRIC, TRIANGULAR
from jblas.structured import on_vectors, triangle, update


def symm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    side: str = "L",
    uplo: str = "L",
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * A @ b + beta * c`, or for side "R" with `b @ A`, of shape `[..., m, n]`.

    `A` is the symmetric matrix that has the `uplo` triangle of `a`.
    """
    structure, arrays = triangle("symm", SYMMETRIC, FULL, uplo), {"a": a, "b": b}
    terms = {"c": c, "alpha": alpha, "beta": beta}
    return on_vectors("symm", Product, structure, arrays, terms, side=side, precision=precision)


def hemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    side: str = "L",
    uplo: str = "L",
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * A @ b + beta * c`, or for side "R" with `b @ A`, of shape `[..., m, n]`.

    `A` is the Hermitian matrix that has the `uplo` triangle of `a`.
    """
    structure, arrays = triangle("hemm", HERMITIAN, FULL, uplo), {"a": a, "b": b}
    terms = {"c": c, "alpha": alpha, "beta": beta}
    return on_vectors("hemm", Product, structure, arrays, terms, side=side, precision=precision)


def syrk(
    a: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans: str = "N",
    uplo: str | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * A A^T + beta * c`, of shape `[..., n, n]`.

    `A` is `[..., n, k]`: `a`, or for trans "T" its transpose.
    A `uplo` of "L" or "U" updates that triangle and passes the other through.
    """
    arrays, terms = {"a": a}, {"c": c, "alpha": alpha, "beta": beta}
    return update("syrk", SYMMETRIC, FULL, uplo, arrays, terms, trans=trans, precision=precision)


def herk(
    a: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans: str = "N",
    uplo: str | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * A A^H + beta * c`, of shape `[..., n, n]`.

    `A` is `[..., n, k]`: `a`, or for trans "C" its conjugate transpose.
    A `uplo` of "L" or "U" updates that triangle and passes the other through.
    `alpha` and `beta` are real.
    """
    arrays, terms = {"a": a}, {"c": c, "alpha": alpha, "beta": beta}
    return update("herk", HERMITIAN, FULL, uplo, arrays, terms, trans=trans, precision=precision)


def syr2k(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans: str = "N",
    uplo: str | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * (A B^T + B A^T) + beta * c`, of shape `[..., n, n]`.

    `A` is `[..., n, k]`: `a`, or for trans "T" its transpose. `B` likewise.
    A `uplo` of "L" or "U" updates that triangle and passes the other through.
    """
    arrays, terms = {"a": a, "b": b}, {"c": c, "alpha": alpha, "beta": beta}
    return update("syr2k", SYMMETRIC, FULL, uplo, arrays, terms, trans=trans, precision=precision)


def her2k(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans: str = "N",
    uplo: str | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * A B^H + conj(alpha) * B A^H + beta * c`, of shape `[..., n, n]`.

    `A` is `[..., n, k]`: `a`, or for trans "C" its conjugate transpose. `B` likewise.
    A `uplo` of "L" or "U" updates that triangle and passes the other through.
    `beta` is real.
    """
    arrays, terms = {"a": a, "b": b}, {"c": c, "alpha": alpha, "beta": beta}
    return update("her2k", HERMITIAN, FULL, uplo, arrays, terms, trans=trans, precision=precision)


def syrkx(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans: str = "N",
    uplo: str = "L",
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * A B^T + beta * c`, of shape `[..., n, n]`.

    `A` is `[..., n, k]`: `a`, or for trans "T" its transpose. `B` likewise.
    Only the `uplo` triangle is updated, and the other passes through.
    """
    arrays, terms = {"a": a, "b": b}, {"c": c, "alpha": alpha, "beta": beta}
    return update("syrkx", SYMMETRIC, FULL, uplo, arrays, terms, trans=trans, precision=precision)


def herkx(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans: str = "N",
    uplo: str = "L",
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * A B^H + beta * c`, of shape `[..., n, n]`.

    `A` is `[..., n, k]`: `a`, or for trans "C" its conjugate transpose. `B` likewise.
    Only the `uplo` triangle is updated, and the other passes through.
    `beta` is real.
    """
    arrays, terms = {"a": a, "b": b}, {"c": c, "alpha": alpha, "beta": beta}
    return update("herkx", HERMITIAN, FULL, uplo, arrays, terms, trans=trans, precision=precision)


def trmm(
    a: ArrayLike,
    b: ArrayLike,
    *,
    alpha: ArrayLike = 1,
    side: str = "L",
    uplo: str = "L",
    trans: str = "N",
    diag: str = "N",
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * op(A) @ b`, or for side "R" `alpha * b @ op(A)`.

    `b` is `[..., m, n]`, and `A` is the `uplo` triangle of `a`.
    """
    structure, arrays = triangle("trmm", TRIANGULAR, FULL, uplo, diag), {"a": a, "b": b}
    flags = {"trans": trans, "side": side, "precision": precision}
    return on_vectors("trmm", Product, structure, arrays, {"alpha": alpha}, **flags)


def trsm(
    a: ArrayLike,
    b: ArrayLike,
    *,
    alpha: ArrayLike = 1,
    side: str = "L",
    uplo: str = "L",
    trans: str = "N",
    diag: str = "N",
    precision: PrecisionLike = None,
) -> Array:
    """Returns `alpha * op(A)^-1 @ b`, or for side "R" `alpha * b @ op(A)^-1`.

    `b` is `[..., m, n]`, and `A` is the `uplo` triangle of `a`.
    """
    structure, arrays = triangle("trsm", TRIANGULAR, FULL, uplo, diag), {"a": a, "b": b}
    flags = {"trans": trans, "side": side, "precision": precision}
    return on_vectors("trsm", Solve, structure, arrays, {"alpha": alpha}, **flags)
