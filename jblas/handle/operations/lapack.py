"""The batched factorisations, on `jax.lax.linalg`. Pivots count from 1, as in LAPACK."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jblas.handle.errors import invalid
from jblas.handle.operations.operation import Shapes, operations_of, stored
from jblas.level3 import trsm
from jblas.primitives.dtypes import is_complex

_operation = functools.partial(operations_of(3), fortran="")


def _first_zero_pivot(factor: Array) -> Array:
    """LAPACK's info: where the diagonal first has a zero, counted from 1, or else 0."""
    is_zero = jnp.diagonal(factor, axis1=-2, axis2=-1) == 0
    return jnp.where(is_zero.any(-1), is_zero.argmax(-1) + 1, 0)


def _lu_without_pivoting(a: Array) -> Array:
    index = jnp.arange(a.shape[-1])

    def eliminate(j: Array, a: Array) -> Array:
        column, row, pivot = a[:, :, j], a[:, j, :], a[:, j, j, None]
        column = jnp.where(index > j, column / jnp.where(pivot == 0, 1, pivot), column)
        is_trailing = (index[:, None] > j) & (index > j)
        return (
            jnp.where(is_trailing, a - column[:, :, None] * row[:, None], a).at[:, :, j].set(column)
        )

    return lax.fori_loop(0, len(index), eliminate, a)


def _getrf(A: Array, absent: tuple[str, ...]) -> dict[str, Array]:
    if "pivots" in absent:
        lu = _lu_without_pivoting(A.mT)
        return {"A": lu.mT, "info": _first_zero_pivot(lu)}
    lu, pivots, _ = lax.linalg.lu(A.mT)
    return {"A": lu.mT, "pivots": pivots.ravel() + 1, "info": _first_zero_pivot(lu)}


def _solve_with_lu(lu: Array, pivots: Array | None, b: Array, trans: str) -> Array:
    lower = functools.partial(trsm, lu, uplo="L", diag="U", trans=trans)
    upper = functools.partial(trsm, lu, uplo="U", trans=trans)
    if pivots is None:
        return upper(lower(b)) if trans == "N" else lower(upper(b))
    order = lax.linalg.lu_pivots_to_permutation(pivots.reshape(lu.shape[:2]) - 1, lu.shape[1])
    if trans == "N":
        return upper(lower(jnp.take_along_axis(b, order[..., None], 1)))
    return jnp.take_along_axis(lower(upper(b)), jnp.argsort(order)[..., None], 1)


def _getrs(trans: str, A: Array, B: Array, pivots: Array | None = None) -> dict[str, Any]:
    return {"B": _solve_with_lu(A.mT, pivots, B.mT, trans).mT, "info": 0}


def _getri(A: Array, pivots: Array | None = None) -> tuple[Array, Array]:
    identity = jnp.broadcast_to(jnp.eye(A.shape[-1], dtype=A.dtype), A.shape)
    return _solve_with_lu(A.mT, pivots, identity, "N").mT, _first_zero_pivot(A)


def _matinv(A: Array) -> tuple[Array, Array]:
    factored = _getrf(A, ())
    return _getri(factored["A"], factored["pivots"])


def _geqrf(A: Array) -> dict[str, Any]:
    # This mode gives the transpose, which is the column-major matrix.
    reflectors, tau = jnp.linalg.qr(A.mT, mode="raw")
    return {"A": reflectors, "tau": tau, "info": 0}


def _gels(trans: str, A: Array, C: Array) -> dict[str, Any]:
    is_tall = A.shape[-1] >= A.shape[-2]
    # A wide matrix's LQ factors are the QR factors of its conjugate transpose.
    found, tau = jnp.linalg.qr(A.mT if is_tall else A.conj(), mode="raw")
    qr, b, rank = found.mT, C.mT, min(A.shape[-2:])
    solve = functools.partial(trsm, qr[:, :rank], uplo="U")
    if is_tall == (trans == "N"):
        b = lax.linalg.ormqr(qr, tau, b, transpose=True)
        x = b.at[:, :rank].set(solve(b[:, :rank]))
    else:
        least = jnp.zeros_like(b).at[:, :rank].set(solve(b[:, :rank], trans="C"))
        x = lax.linalg.ormqr(qr, tau, least)
    factors = found if is_tall else qr.conj()
    return {"A": factors, "C": x.mT, "info": 0, "info_array": _first_zero_pivot(qr)}


def _check_gels(p: Any) -> None:
    if p.trans == "T" and is_complex(p.dtypes["A"]):
        raise invalid("trans", "must be N or C for complex matrices, got T")


def _square(p: Any) -> Shapes:
    matrices = dict.fromkeys(("A", "C", "Ainv"), (p.n, p.n))
    return {**matrices, "pivots": p.n * p.batch_count, "info": p.batch_count if p.n else 0}


def _gels_shapes(p: Any) -> Shapes:
    count = p.batch_count if min(p.m, p.n, p.nrhs) else 0
    return {"A": stored("N", p.m, p.n), "C": (max(p.m, p.n), p.nrhs), "info_array": count}


GETRF = _operation(
    "getrf",
    "A = P L U in place, or L U with no pivots. A is n x n. Each problem has n elements of pivots "
    "and one of info.",
    "n A lda pivots info batch_count",
    _square,
    _getrf,
    "A pivots info",
    optional=(("pivots", ""), ("info", "")),
)
GETRS = _operation(
    "getrs",
    "B = op(A)^-1 B, from the factors that getrf gave. A is n x n, and B is n x nrhs.",
    "trans n nrhs A lda pivots B ldb info batch_count",
    lambda p: {"A": (p.n, p.n), "pivots": p.n * p.batch_count, "B": (p.n, p.nrhs)},
    _getrs,
    "B info",
    optional=(("pivots", ""), ("info", "")),
)
GETRI = _operation(
    "getri",
    "C = A^-1, from the factors that getrf gave. A and C are n x n.",
    "n A lda pivots C ldc info batch_count",
    _square,
    _getri,
    "C info",
    optional=(("pivots", ""),),
)
MATINV = _operation(
    "matinv",
    "Ainv = A^-1. Both are n x n.",
    "n A lda Ainv lda_inv info batch_count",
    _square,
    _matinv,
    "Ainv info",
)
GEQRF = _operation(
    "geqrf",
    "A = Q R in place, with Q as reflectors. A is m x n, and tau gets their min(m, n) scales.",
    "m n A lda tau info batch_count",
    lambda p: {"A": (p.m, p.n), "tau": min(p.m, p.n)},
    _geqrf,
    "A tau info",
    optional=(("info", ""),),
)
GELS = _operation(
    "gels",
    "Overwrites C with the least-squares or least-norm X of op(A) X = C, and A with its factors. "
    "A is m x n, and C is max(m, n) x nrhs.",
    "trans m n nrhs A lda C ldc info info_array batch_count",
    _gels_shapes,
    _gels,
    "A C info info_array",
    optional=(("info", ""), ("info_array", "")),
    check=_check_gels,
)
