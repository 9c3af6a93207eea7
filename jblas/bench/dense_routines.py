"""Levels 2 and 3 on matrices in full storage, spelled for jblas, plain JAX and OpenBLAS."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jblas.bench.case import Case, Function, Spellings

ALPHA, _BETA = 1.5, 0.5


def _square(case: Case) -> np.ndarray:
    return case.structured((case.n, case.n), np.diag_indices(case.n), case.n)


def _stored(case: Case) -> Array:
    """Which entries lie in the triangle that `uplo` names."""
    rows, columns = jnp.arange(case.n)[:, None], jnp.arange(case.n)
    return rows >= columns if case.lower else rows <= columns


def _symmetric(case: Case, a: Array) -> Array:
    # As one select, this hangs the compiler of JAX 0.10.2.
    return jnp.where(_stored(case), a, 0) + jnp.where(_stored(case), 0, case.conj(a.T))


def _triangular(case: Case, a: Array) -> Array:
    a = jnp.where(_stored(case), a, 0)
    return case.op(jnp.where(jnp.eye(case.n, dtype=bool), 1, a) if case.unit else a)


def _solve(case: Case, a: Array, b: Array) -> Array:
    solve = functools.partial(solve_triangular, lower=case.lower, unit_diagonal=case.unit)
    if not case.right:
        return solve(a, b, trans=case.trans)
    if case.trans == 2:
        return solve(a, b.T.conj()).T.conj()
    return solve(a, b.T, trans=1 - case.trans).T


def gemv(case: Case) -> Spellings:
    plain: list[Function] = [lambda a, x: case.op(a) @ x]
    if case.trans == 1:
        plain.append(lambda a, x: x @ a)
    blas = functools.partial(case.blas(), 1, trans=case.trans)
    return Spellings((case.random(case.n, case.n), case.random(case.n)), case.own(), plain, blas)


def symv(case: Case) -> Spellings:
    def by_halves(a: Array, x: Array) -> Array:
        half = jnp.where(_stored(case), a, 0)
        return half @ x + x @ case.conj(half) - a.diagonal() * x

    plain = [lambda a, x: _symmetric(case, a) @ x, by_halves]
    blas = functools.partial(case.blas(), 1, lower=case.lower)
    return Spellings((_square(case), case.random(case.n)), case.own(), plain, blas)


def triangular_vector(case: Case) -> Spellings:
    plain: list[Function] = [functools.partial(_solve, case)]
    if case.name == "trmv":
        plain = [
            lambda a, x: _triangular(case, a) @ x,
            lambda a, x: (_triangular(case, a) * x).sum(1),
        ]
    blas = functools.partial(case.blas(), lower=case.lower, trans=case.trans, diag=case.unit)
    return Spellings((_square(case), case.random(case.n)), case.own(), plain, blas)


def ger(case: Case) -> Spellings:
    blas = case.blas("geru" if case.name == "ger" and case.dtype.kind == "c" else None)
    return Spellings(
        (case.random(case.n), case.random(case.n), case.random(case.n, case.n)),
        case.own(alpha=ALPHA),
        [lambda x, y, a: a + jnp.outer(ALPHA * x, case.conj(y))],
        lambda x, y, a: blas(ALPHA, x, y, a=a),
    )


def update_vectors(case: Case) -> list[np.ndarray]:
    """The vectors of a symmetric update of rank 1 or 2."""
    return [case.random(case.n) for _ in range(2 if case.name.endswith("2") else 1)]


def update_entries(case: Case, vectors: Any, rows: Any, columns: Any) -> Array:
    """What that update adds at some rows and columns."""
    pairs = zip(vectors, reversed(vectors), strict=True)
    return ALPHA * functools.reduce(jnp.add, (x[rows] * case.conj(y[columns]) for x, y in pairs))


def syr(case: Case) -> Spellings:
    def plain(*operands: Array) -> Array:
        *vectors, a = operands
        updated = a + update_entries(case, vectors, np.s_[:, None], np.s_[:])
        return jnp.where(_stored(case), updated, a)

    blas = case.blas()
    return Spellings(
        (*update_vectors(case), _square(case)),
        case.own(alpha=ALPHA),
        [plain],
        lambda *operands: blas(ALPHA, *operands[:-1], a=operands[-1], lower=case.lower),
    )


def symm(case: Case) -> Spellings:
    return Spellings(
        (_square(case), case.random(case.n, case.n)),
        case.own(),
        [lambda a, b: b @ _symmetric(case, a) if case.right else _symmetric(case, a) @ b],
        functools.partial(case.blas(), 1, side=case.right, lower=case.lower),
        multiply_adds=case.n**3,
    )


def rank_k(case: Case) -> Spellings:
    """syrk, syr2k, syrkx and their Hermitian twins. OpenBLAS computes only triangles."""
    both, extended, whole = "2k" in case.name, case.name.endswith("x"), "uplo" not in case.flags

    def plain(*operands: Array) -> Array:
        a, b = operands[0], operands[-1]
        product = case.conj(a.T) @ b if case.trans else a @ case.conj(b.T)
        product = product + case.conj(product.T) if both else product
        return product if whole else jnp.where(_stored(case), product, 0)

    operands = [case.random(case.n, case.n) for _ in range(1 + both)]
    blas = None
    if extended:
        # The product has to be symmetric.
        weights = case.random(case.n).real
        operands.append(operands[0] * (weights[:, None] if case.trans else weights))
    elif not whole:
        blas = functools.partial(case.blas(), 1, trans=case.trans, lower=case.lower)
    return Spellings(operands, case.own(), [plain], blas, multiply_adds=case.n**3 / (2 - both))


def triangular_matrix(case: Case) -> Spellings:
    def multiply(a: Array, b: Array) -> Array:
        return b @ _triangular(case, a) if case.right else _triangular(case, a) @ b

    flags = {"side": case.right, "lower": case.lower, "trans_a": case.trans, "diag": case.unit}
    return Spellings(
        (_square(case), case.random(case.n, case.n)),
        case.own(),
        [multiply if case.name == "trmm" else functools.partial(_solve, case)],
        functools.partial(case.blas(), 1, **flags),
        multiply_adds=case.n**3 / 2,
    )


def geam(case: Case) -> Spellings:
    operands = [case.random(case.n, case.n) for _ in range(2)]
    own = case.own(alpha=ALPHA, beta=_BETA)
    return Spellings(operands, own, [lambda a, b: ALPHA * a + _BETA * b])


def dgmm(case: Case) -> Spellings:
    plain = [lambda a, x: a * (x if case.right else x[:, None])]
    return Spellings((case.random(case.n, case.n), case.random(case.n)), case.own(), plain)
