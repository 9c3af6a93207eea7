"""Level 2 on band and packed matrices, spelled for jblas, plain JAX and OpenBLAS.

The peers are written for the default flags: the lower triangle, not transposed.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg.lapack
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jblas.bench.case import Case, Function, Spellings
from jblas.bench.dense_routines import ALPHA, update_entries, update_vectors

# On each side of the diagonal.
_BANDS = 8


def _band_operands(case: Case, above: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rows = above + 1 + _BANDS
    return case.structured((rows, case.n), above, rows), case.random(case.n)


def _shift(x: Array, by: int) -> Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(by, -by, 0)])


def _band_product(ab: Array, x: Array, above: int = 0) -> Array:
    return functools.reduce(jnp.add, (_shift(ab[d] * x, d - above) for d in range(len(ab))))


def _band_solve(ab: Array, x: Array) -> Array:
    def step(owed: Array, column_and_entry: tuple[Array, Array]) -> tuple[Array, Array]:
        column, entry = column_and_entry
        solved = (entry - owed[0]) / column[0]
        return _shift(owed, -1) + solved * column[1:], solved

    return lax.scan(step, jnp.zeros(_BANDS, x.dtype), (ab.T, x))[1]


def gbmv(case: Case) -> Spellings:
    return Spellings(
        _band_operands(case, above=_BANDS),
        case.own(m=case.n, kl=_BANDS, ku=_BANDS),
        [functools.partial(_band_product, above=_BANDS)],
        functools.partial(case.blas(), case.n, case.n, _BANDS, _BANDS, 1),
    )


def sbmv(case: Case) -> Spellings:
    def plain(ab: Array, x: Array) -> Array:
        mirrored = (case.conj(ab[d]) * _shift(x, -d) for d in range(1, len(ab)))
        return sum(mirrored, start=_band_product(ab, x))

    blas = functools.partial(case.blas(), _BANDS, 1, lower=True)
    return Spellings(_band_operands(case), case.own(), [plain], blas)


def triangular_band(case: Case) -> Spellings:
    plain: Function = _band_product if case.name == "tbmv" else _band_solve
    blas = functools.partial(case.blas(), _BANDS, lower=True)
    return Spellings(_band_operands(case), case.own(), [plain], blas)


def _position(n: int, row: Any, column: Any) -> Any:
    return row + column * (2 * n - column - 1) // 2


def _packed(case: Case) -> np.ndarray:
    n, diagonal = case.n, np.arange(case.n)
    return case.structured((n * (n + 1) // 2,), _position(n, diagonal, diagonal), n)


def _rows_and_columns(n: int) -> list[np.ndarray]:
    return [index.astype(np.int32) for index in reversed(np.triu_indices(n))]


def _unpack(case: Case, ap: Array, mirror: bool = False) -> Array:
    i, j = jnp.arange(case.n)[:, None], jnp.arange(case.n)
    entries = ap[_position(case.n, jnp.maximum(i, j), jnp.minimum(i, j))]
    return jnp.where(i >= j, entries, case.conj(entries) if mirror else 0)


def spmv(case: Case) -> Spellings:
    plain = [lambda ap, x: _unpack(case, ap, mirror=True) @ x]
    blas = functools.partial(case.blas(), case.n, 1, lower=True)
    return Spellings((_packed(case), case.random(case.n)), case.own(), plain, blas)


def triangular_packed(case: Case) -> Spellings:
    def plain(ap: Array, x: Array) -> Array:
        a = _unpack(case, ap)
        return a @ x if case.name == "tpmv" else solve_triangular(a, x, lower=True)

    blas = functools.partial(case.blas(), case.n, lower=True)
    return Spellings((_packed(case), case.random(case.n)), case.own(), [plain], blas)


def spr(case: Case) -> Spellings:
    def plain(*arguments: Array) -> Array:
        *vectors, ap, rows, columns = arguments
        return ap + update_entries(case, vectors, rows, columns)

    return Spellings(
        (*update_vectors(case), _packed(case)),
        case.own(alpha=ALPHA),
        [plain],
        functools.partial(case.blas(), case.n, ALPHA, lower=True),
        indices=_rows_and_columns(case.n),
    )


def _lapack(case: Case) -> Function:
    routine: Any = scipy.linalg.lapack.get_lapack_funcs(case.name, dtype=case.dtype)
    return lambda *arguments: routine(*arguments, uplo="L")[0]


def tpttr(case: Case) -> Spellings:
    lapack = functools.partial(_lapack(case), case.n)
    return Spellings([_packed(case)], case.own(), [functools.partial(_unpack, case)], lapack)


def trttp(case: Case) -> Spellings:
    return Spellings(
        [case.random(case.n, case.n)],
        case.own(),
        [lambda a, rows, columns: a[rows, columns]],
        _lapack(case),
        indices=_rows_and_columns(case.n),
    )
