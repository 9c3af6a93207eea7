"""Level 2. Packed storage is the same in both APIs, and a band is small enough to transpose."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jblas import level2
from jblas.handle.operations.operation import (
    OTHER,
    Operation,
    Shapes,
    operations_of,
    stored,
    with_conjugate_matrix,
)

_operation = operations_of(2)
_X, _Y = "x incx", "y incy"
# By the second letter of a routine's name.
_STORAGE = {"b": "band", "p": "packed"}


def _by_transpose(
    function: Callable[..., Array], trans: str, *arrays: Array, **terms: Any
) -> Array:
    if trans == "C":
        return with_conjugate_matrix(function, *arrays, trans="N", **terms)
    return function(*arrays, trans="T" if trans == "N" else "N", **terms)


def _gemv(trans: str, alpha: Array, A: Array, x: Array, beta: Array, y: Array) -> Array:
    # 16-bit operands may have a float32 y.
    return _by_transpose(level2.gemv, trans, A, x, y, alpha=alpha, beta=beta)


def _gbmv(
    trans: str, m: int, kl: int, ku: int, alpha: Array, A: Array, x: Array, beta: Array, y: Array
) -> Array:
    return level2.gbmv(A.mT, x, y, m=m, kl=kl, ku=ku, alpha=alpha, beta=beta, trans=trans)


def _general(p: Any, rows: int) -> Shapes:
    y, x = stored(p.trans, p.m, p.n)
    # With nothing to sum, y stays as it is.
    return {"A": (rows, p.n), "x": x, "y": y if x else 0}


def _square(name: str) -> tuple[str, str, Callable[[Any], Shapes]]:
    """The size and matrix parameters of a routine on one triangle, and the matrix's shape."""
    storage = _STORAGE.get(name[1])
    if storage == "packed":
        return "n", "AP", lambda p: {"AP": p.n * (p.n + 1) // 2}
    if storage == "band":
        return "n k", "A lda", lambda p: {"A": (p.k + 1, p.n)}
    return "n", "A lda", lambda p: {"A": (p.n, p.n)}


def _described(name: str) -> str:
    kind = {"s": "symmetric", "h": "Hermitian", "t": "triangular"}[name[0]]
    storage = {"b": ", in k + 1 rows of band storage", "p": ", packed in AP"}.get(name[1], "")
    vectors = "x and y have" if name[0] != "t" and name.endswith(("mv", "2")) else "x has"
    return f"A is {kind} and n x n{storage}, and {vectors} n elements."


def _mirrored(name: str) -> Operation:
    function, (sizes, matrix, shape) = getattr(level2, name), _square(name)

    def compute(
        uplo: str, alpha: Array, x: Array, beta: Array, y: Array, A: Any = None, AP: Any = None
    ) -> Array:
        terms = {"alpha": alpha, "beta": beta}
        if name[1] in _STORAGE:
            return function(AP if A is None else A.mT, x, y, uplo=uplo, **terms)
        if name == "hemv":
            return with_conjugate_matrix(function, A, x, y, uplo=OTHER[uplo], **terms)
        return function(A, x, y, uplo=OTHER[uplo], **terms)

    return _operation(
        name,
        f"y = alpha * A x + beta * y. {_described(name)}",
        f"uplo {sizes} alpha {matrix} {_X} beta {_Y}",
        lambda p: {**shape(p), "x": p.n, "y": p.n},
        compute,
        "y",
    )


def _triangular(name: str) -> Operation:
    function, (sizes, matrix, shape) = getattr(level2, name), _square(name)

    def compute(uplo: str, trans: str, diag: str, x: Array, A: Any = None, AP: Any = None) -> Array:
        if name[1] in _STORAGE:
            return function(AP if A is None else A.mT, x, uplo=uplo, trans=trans, diag=diag)
        return _by_transpose(function, trans, A, x, uplo=OTHER[uplo], diag=diag)

    return _operation(
        name,
        f"x = op(A){'^-1' * name.endswith('sv')} x. {_described(name)}",
        f"uplo trans diag {sizes} {matrix} {_X}",
        lambda p: {**shape(p), "x": p.n},
        compute,
        "x",
    )


def _update(name: str) -> Operation:
    function, (_, matrix, shape) = getattr(level2, name), _square(name)
    is_rank_2, is_hermitian = name.endswith("2"), name.startswith("h")

    def compute(
        uplo: str, alpha: Array, x: Array, y: Any = None, A: Any = None, AP: Any = None
    ) -> Array:
        vectors = (x, y) if is_rank_2 else (x,)
        if A is None:
            return function(*vectors, AP, alpha=alpha, uplo=uplo)
        flipped = [v.conj() for v in reversed(vectors)] if is_hermitian else vectors
        return function(*flipped, A, alpha=alpha, uplo=OTHER[uplo])

    t, twin = ("H", "conj(alpha)") if is_hermitian else ("T", "alpha")
    terms = f"alpha * x y^{t} + {twin} * y x^{t}" if is_rank_2 else f"alpha * x x^{t}"
    return _operation(
        name,
        f"A += {terms}, in one triangle. {_described(name)}",
        f"uplo n alpha {_X} {_Y * is_rank_2} {matrix}",
        lambda p: {**shape(p), "x": p.n, "y": p.n},
        compute,
        matrix.split()[0],
    )


def _outer(name: str, conjugates: bool) -> Operation:
    def compute(alpha: Array, x: Array, y: Array, A: Array) -> Array:
        return level2.ger(y.conj() if conjugates else y, x, A, alpha=alpha)

    return _operation(
        name,
        f"A += alpha * x y^{'H' if conjugates else 'T'}. A is m x n, x has m elements and y has n.",
        f"m n alpha {_X} {_Y} A lda",
        lambda p: {"x": p.m, "y": p.n, "A": (p.m, p.n)},
        compute,
        "A",
    )


GEMV = _operation(
    "gemv",
    "y = alpha * op(A) x + beta * y. A is m x n.",
    f"trans m n alpha A lda {_X} beta {_Y}",
    lambda p: _general(p, p.m),
    _gemv,
    "y",
)
GBMV = _operation(
    "gbmv",
    "y = alpha * op(A) x + beta * y. A is m x n, in kl + ku + 1 rows of band storage.",
    f"trans m n kl ku alpha A lda {_X} beta {_Y}",
    lambda p: _general(p, p.kl + p.ku + 1),
    _gbmv,
    "y",
)
GER, GERC = _outer("ger", conjugates=False), _outer("gerc", conjugates=True)
SYMV, SBMV, SPMV, HEMV, HBMV, HPMV = map(
    _mirrored, ("symv", "sbmv", "spmv", "hemv", "hbmv", "hpmv")
)
TRIANGULAR = [_triangular(name) for name in ("trmv", "tbmv", "tpmv", "trsv", "tbsv", "tpsv")]
SYR, SYR2, SPR, SPR2 = map(_update, ("syr", "syr2", "spr", "spr2"))
HER, HER2, HPR, HPR2 = map(_update, ("her", "her2", "hpr", "hpr2"))
