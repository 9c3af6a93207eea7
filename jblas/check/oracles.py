"""What each routine of levels 1, 2 and 3 takes, and what it means in float64 NumPy.

Twins share an oracle: it sees dense matrices, whatever the storage.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from jblas.check import rotations
from jblas.check.storage import Plain, Storage, band, triangle


@dataclasses.dataclass(frozen=True)
class Oracle:
    """A call whose result is `value(alpha, *operands) + beta * op(addend)`.

    Attributes:
      operands: those that `alpha` multiplies, in the order of the arguments.
      depth: the number of terms in the longest sum.
      magnitude: what rounding errors are relative to; by default, `value` of the absolute values.
      addend: the last argument, which the problems call `c` whatever its name.
      keeps_addend: BLAS returns at once, whatever `beta` is.
    """

    operands: dict[str, Storage]
    value: Callable[..., Any]
    depth: int = 1
    magnitude: Callable[..., Any] | None = None
    addend: Storage | None = None
    addend_trans: str = "N"
    keeps_addend: bool = False


def op(a: np.ndarray, trans: str) -> np.ndarray:
    return a if trans == "N" else a.mT.conj() if trans == "C" else a.mT


def _matrix(m: int, n: int, trans: str = "N") -> Plain:
    return Plain((m, n) if trans == "N" else (n, m))


def _times_vector(a: np.ndarray, x: np.ndarray) -> np.ndarray:
    return (a @ x[..., None])[..., 0]


def _size(x: np.ndarray) -> np.ndarray:
    return np.abs(x.real) + np.abs(x.imag)


def _norm(x: np.ndarray) -> np.ndarray:
    return np.hypot.reduce(np.abs(x).astype(np.longdouble), -1, initial=0).astype(np.float64)


_VECTOR_FORMULAS: dict[str, Callable[..., Any]] = {
    "axpy": lambda alpha, x: alpha * x,
    "scal": lambda alpha, x: alpha * x,
    "copy": lambda _, x: x,
    "swap": lambda _, x, y: (y, x),
    "dot": lambda _, x, y: (x * y).sum(-1),
    "dotc": lambda _, x, y: (x.conj() * y).sum(-1),
    "nrm2": lambda _, x: _norm(x),
    "asum": lambda _, x: _size(x).sum(-1),
    "iamax": lambda _, x: _size(x).argmax(-1),
    "iamin": lambda _, x: _size(x).argmin(-1),
}


def _vector(routine: str, n: int) -> Oracle:
    names = "xy" if routine in ("swap", "dot", "dotc") else "x"
    return Oracle(
        dict.fromkeys(names, Plain((n,))),
        _VECTOR_FORMULAS[routine],
        depth=n if routine in ("dot", "dotc", "nrm2", "asum") else 1,
        addend=Plain((n,)) if routine == "axpy" else None,
    )


def _rotation(operands: dict[str, Storage], entries: Callable[..., Any]) -> Oracle:
    def apply(x: np.ndarray, y: np.ndarray, *h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        h11, h21, h12, h22 = (entry[..., None] for entry in h)
        return h11 * x + h12 * y, h21 * x + h22 * y

    return Oracle(
        operands,
        lambda _, x, y, *rest: apply(x, y, *entries(*rest)),
        magnitude=lambda _, x, y, *rest: apply(*map(np.abs, (x, y, *entries(*rest)))),
    )


def _rot(routine: str, n: int) -> Oracle:
    return _rotation(
        {"x": Plain((n,)), "y": Plain((n,)), "cosine": Plain((), real=True), "sine": Plain(())},
        lambda c, s: (c, -s.conj(), s, c),
    )


def _rotm(routine: str, n: int, flag: int) -> Oracle:
    implied = rotations.IMPLIED[flag]
    param = Plain(
        (5,),
        read=np.array([True, *np.isnan(implied)]),
        prepare=lambda x: np.where(np.arange(5) == 0, flag, x),
    )
    return _rotation(
        {"x": Plain((n,)), "y": Plain((n,)), "param": param},
        lambda param: np.moveaxis(np.where(np.isnan(implied), param[..., 1:], implied), -1, 0),
    )


def _new_rotation(routine: str) -> Oracle:
    operands: dict[str, Storage]
    if routine == "rotg":
        operands = dict.fromkeys("ab", Plain(()))
        each = np.vectorize(rotations.rotg)
    else:
        weight = Plain((), prepare=lambda x: np.abs(x) + 0.25)
        operands = {"d1": weight, "d2": weight, "x1": Plain(()), "y1": Plain(())}
        each = np.vectorize(rotations.rotmg, signature="(),(),(),()->(),(),(),(5)")
    return Oracle(
        operands, lambda _, *xs: each(*xs), magnitude=lambda _, *xs: tuple(map(np.abs, each(*xs)))
    )


def _matrix_vector(a: Storage, m: int, n: int, trans: str, depth: int) -> Oracle:
    m, n = (m, n) if trans == "N" else (n, m)
    return Oracle(
        {"a": a, "x": Plain((n,))},
        lambda alpha, a, x: alpha * _times_vector(op(a, trans), x),
        depth=min(n, depth),
        addend=Plain((m,)),
        keeps_addend=n == 0,
    )


def _gemv(routine: str, m: int, n: int, *, trans: str) -> Oracle:
    return _matrix_vector(_matrix(m, n), m, n, trans, max(m, n))


def _gbmv(routine: str, m: int, n: int, kl: int, ku: int, *, trans: str) -> Oracle:
    return _matrix_vector(band(m, n, kl, ku), m, n, trans, kl + ku + 1)


def _symv(routine: str, n: int, k: int | None = None, *, uplo: str) -> Oracle:
    a = triangle(routine, n, uplo, k or 0, mirrored=True, real_diagonal=routine[0] == "h")
    return _matrix_vector(a, n, n, "N", n if k is None else 2 * k + 1)


def _symm(routine: str, m: int, n: int, *, side: str, uplo: str) -> Oracle:
    order = m if side == "L" else n
    a = triangle(routine, order, uplo, mirrored=True, real_diagonal=routine[0] == "h")
    return Oracle(
        {"a": a, "b": _matrix(m, n)},
        lambda alpha, a, b: alpha * (a @ b if side == "L" else b @ a),
        depth=order,
        addend=_matrix(m, n),
    )


def _solve(a: np.ndarray, b: np.ndarray, lower: bool) -> np.ndarray:
    def one(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return solve_triangular(a, b, lower=lower, check_finite=False)

    return np.vectorize(one, [np.result_type(a, b)], signature="(n,n),(n,k)->(n,k)")(a, b)


def _triangular(
    routine: str, m: int, n: int = 0, *, side: str = "L", uplo: str, trans: str, diag: str
) -> Oracle:
    """For level 2, `m` is the order and `n` the number of off-diagonals of a band."""
    solves, is_vector = routine[2] == "s", routine[3] == "v"
    order, lower = m if side == "L" else n, ((uplo == "L") == (trans == "N")) == (side == "L")

    def from_the_left(formula: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        def value(alpha: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
            a = op(a, trans)
            if is_vector:
                return formula(a, b[..., None])[..., 0]
            return alpha * (formula(a, b) if side == "L" else formula(a.mT, b.mT).mT)

        return value

    @from_the_left
    def sensitivity(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.abs(_solve(a, np.eye(order), lower)) @ (np.abs(a) @ np.abs(_solve(a, b, lower)))

    a = triangle(routine, order, uplo, n, unit=diag == "U", solvable=solves)
    return Oracle(
        {"a": a, "b": Plain((m,) if is_vector else (m, n))},
        from_the_left((lambda a, b: _solve(a, b, lower)) if solves else np.matmul),
        depth=min(order, n + 1) if routine[1] == "b" else order,
        magnitude=(lambda *xs: np.abs(sensitivity(*xs))) if solves else None,
    )


def _ger(routine: str, m: int, n: int) -> Oracle:
    trans = "C" if routine == "gerc" else "T"
    return Oracle(
        {"x": Plain((m,)), "y": Plain((n,))},
        lambda alpha, x, y: alpha * x[..., None] * op(y[..., None], trans),
        addend=_matrix(m, n),
    )


def _update(
    routine: str, n: int, k: int | None = None, *, trans: str = "N", uplo: str | None
) -> Oracle:
    """The symmetric and Hermitian updates; those of level 2 have no `k`."""
    hermitian, both_ways = routine[0] == "h", "2" in routine
    adjoint = "C" if hermitian else "T"

    def value(alpha: np.ndarray, *factors: np.ndarray) -> np.ndarray:
        tall = [x[..., None] if k is None else op(x, trans) for x in factors]
        product = alpha * (tall[0] @ op(tall[-1], adjoint))
        return product + op(product, adjoint) if both_ways else product

    names = ("xy" if k is None else "ab")[: 1 + (both_ways or routine.endswith("x"))]
    return Oracle(
        dict.fromkeys(names, Plain((n,)) if k is None else _matrix(n, k, trans)),
        value,
        depth=1 if k is None else k,
        addend=triangle(routine, n, uplo, real_diagonal=hermitian),
    )


def _geam(routine: str, m: int, n: int, *, trans_a: str, trans_b: str) -> Oracle:
    return Oracle(
        {"a": _matrix(m, n, trans_a)},
        lambda alpha, a: alpha * op(a, trans_a),
        addend=_matrix(m, n, trans_b),
        addend_trans=trans_b,
    )


def _dgmm(routine: str, m: int, n: int, *, side: str) -> Oracle:
    return Oracle(
        {"a": _matrix(m, n), "x": Plain((m if side == "L" else n,))},
        lambda _, a, x: a * np.expand_dims(x, -1 if side == "L" else -2),
    )


def _repack(routine: str, n: int, *, uplo: str) -> Oracle:
    source, target = triangle(routine, n, uplo), triangle(routine[-2:], n, uplo)
    return Oracle({"a": source}, lambda _, a: target.stored(a))


@dataclasses.dataclass(frozen=True)
class Signature:
    """A routine's sizes, its factors, and the letters of each flag; "-" stands for None."""

    oracle: Callable[..., Oracle]
    sizes: tuple[str, ...]
    factors: tuple[str, ...]
    flags: dict[str, str]


def _family(
    names: str, oracle: Callable[..., Oracle], sizes: str, factors: str = "", **flags: str
) -> dict[str, Signature]:
    signature = Signature(oracle, tuple(sizes.split()), tuple(factors.split()), flags)
    return dict.fromkeys(names.split(), signature)


_BOTH = "alpha beta"
_TRIANGULAR = {"uplo": "LU", "trans": "NTC", "diag": "NU"}
ROUTINES = {
    **_family("axpy scal", _vector, "n", "alpha"),
    **_family("copy swap dot dotc nrm2 asum iamax iamin", _vector, "n"),
    **_family("rot", _rot, "n"),
    **_family("rotm", _rotm, "n flag"),
    **_family("rotg rotmg", _new_rotation, ""),
    **_family("gemv", _gemv, "m n", _BOTH, trans="NTC"),
    **_family("gbmv", _gbmv, "m n kl ku", _BOTH, trans="NTC"),
    **_family("symv hemv spmv hpmv", _symv, "n", _BOTH, uplo="LU"),
    **_family("sbmv hbmv", _symv, "n k", _BOTH, uplo="LU"),
    **_family("trmv tpmv trsv tpsv", _triangular, "n", **_TRIANGULAR),
    **_family("tbmv tbsv", _triangular, "n k", **_TRIANGULAR),
    **_family("ger gerc", _ger, "m n", "alpha"),
    **_family("syr her syr2 her2", _update, "n", "alpha", uplo="LU-"),
    **_family("spr hpr spr2 hpr2", _update, "n", "alpha", uplo="LU"),
    **_family("symm hemm", _symm, "m n", _BOTH, side="LR", uplo="LU"),
    **_family("syrk syr2k", _update, "n k", _BOTH, trans="NT", uplo="LU-"),
    **_family("herk her2k", _update, "n k", _BOTH, trans="NC", uplo="LU-"),
    **_family("syrkx", _update, "n k", _BOTH, trans="NT", uplo="LU"),
    **_family("herkx", _update, "n k", _BOTH, trans="NC", uplo="LU"),
    **_family("trmm trsm", _triangular, "m n", "alpha", side="LR", **_TRIANGULAR),
    **_family("geam", _geam, "m n", _BOTH, trans_a="NTC", trans_b="NTC"),
    **_family("dgmm", _dgmm, "m n", side="LR"),
    **_family("tpttr trttp", _repack, "n", uplo="LU"),
}
REAL_ONLY = ("rotm", "rotmg")
REAL_FACTORS = {
    "alpha": ("her", "hpr", "herk"),
    "beta": ("herk", "her2k", "herkx"),
}
