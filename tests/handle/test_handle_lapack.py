"""The batched factorisations against SciPy's LAPACK."""

import numpy as np
import pytest
import scipy.linalg
from handle_oracle import op
from numpy.testing import assert_allclose, assert_array_equal

from jblas import Buffer

COUNT = 3
DTYPES = {"s": np.float32, "d": np.float64, "c": np.complex64, "z": np.complex128}
LETTERS = ["z", *(pytest.param(letter, marks=pytest.mark.thorough) for letter in "sdc")]


def random(letter, rows, columns):
    x = np.random.default_rng(rows).standard_normal((2, COUNT, rows, columns))
    return (x[0] + 1j * x[1] if letter in "cz" else x[0]).astype(DTYPES[letter])


def pointers(matrices):
    """Column-major, with one row of padding."""
    return [Buffer(np.asfortranarray(np.pad(x, ((0, 1), (0, 0))))) for x in matrices]


def matrices(buffers, rows):
    return np.stack([np.asarray(x).reshape(-1, rows + 1).T[:rows] for x in buffers])


def close(found, expected):
    assert_allclose(found, expected, 0, 200 * np.finfo(found.dtype).eps * abs(expected).max())


@pytest.mark.parametrize("letter", LETTERS)
@pytest.mark.parametrize("has_pivots", [True, False])
def test_lu_and_what_follows_from_it(h, letter, has_pivots):
    n = 5
    a, b = random(letter, n, n), random(letter, n, 2)
    a = a if has_pivots else a + 5 * np.eye(n, dtype=a.dtype)
    lu, info = pointers(a), Buffer(np.full(COUNT, 9, np.int32))
    pivots = Buffer.zeros(n * COUNT, "int32") if has_pivots else None
    getattr(h, f"{letter}getrf_batched")(n, lu, n + 1, pivots, info, COUNT)
    assert not np.asarray(info).any()
    factors = matrices(lu, n)
    if has_pivots:
        wanted = [scipy.linalg.lu_factor(x) for x in a]
        close(factors, np.stack([x for x, _ in wanted]))
        assert_array_equal(pivots, np.concatenate([p + 1 for _, p in wanted]))
    else:
        close((np.tril(factors, -1) + np.eye(n, dtype=a.dtype)) @ np.triu(factors), a)
    for trans in "NTC":
        x, status = pointers(b), np.array(9, np.int32)
        getattr(h, f"{letter}getrs_batched")(
            trans, n, 2, lu, n + 1, pivots, x, n + 1, status, COUNT
        )
        close(matrices(x, n), np.linalg.solve([op(m, trans).astype(complex) for m in a], b))
        assert status == 0
    inverses = [pointers(0 * a), pointers(0 * a)]
    getattr(h, f"{letter}getri_batched")(n, lu, n + 1, pivots, inverses[0], n + 1, info, COUNT)
    getattr(h, f"{letter}matinv_batched")(n, pointers(a), n + 1, inverses[1], n + 1, info, COUNT)
    for inverse in inverses:
        close(matrices(inverse, n), np.linalg.inv(a.astype(complex)))


def test_info_finds_a_singular_matrix(h, residence):
    a = np.stack([np.eye(3), np.diag([1, 0, 1.0]), np.diag([1, 1, 0.0])])
    info, pivots = np.zeros(COUNT, np.int32), Buffer.zeros(9, "int32")
    for call in (
        lambda: h.dgetrf_batched(3, pointers(a), 4, pivots, info, COUNT),
        lambda: h.dgetrf_batched(3, pointers(a), 4, None, info, COUNT),
        lambda: h.dmatinv_batched(3, pointers(a), 4, pointers(a), 4, info, COUNT),
        lambda: h.dgels_batched("N", 3, 3, 3, pointers(a), 4, pointers(a), 4, None, info, COUNT),
    ):
        info[:] = 9
        call()
        assert_array_equal(info, [0, 2, 3])
    h.dgeqrf_batched(0, 3, [], 1, [], info, 0)
    h.dgetrs_batched("N", 0, 1, [], 1, None, [], 1, info[1:], 0)
    assert_array_equal(info, [0, 0, 3])


@pytest.mark.parametrize("letter", LETTERS)
@pytest.mark.parametrize(("m", "n"), [(6, 4), (3, 5)])
def test_qr_and_least_squares(h, letter, m, n):
    a = random(letter, m, n)
    qr, tau = pointers(a), [Buffer.zeros(min(m, n), a.dtype) for _ in a]
    getattr(h, f"{letter}geqrf_batched")(m, n, qr, m + 1, tau, None, COUNT)
    for x, found, scales in zip(a, matrices(qr, m), tau, strict=True):
        (wanted, wanted_scales), _ = scipy.linalg.qr(x, mode="raw")
        close(found, wanted)
        close(np.asarray(scales), wanted_scales)

    rows = max(m, n)
    for trans in "NC":
        c, factors = pointers(b := random(letter, rows, 2)), pointers(a)
        getattr(h, f"{letter}gels_batched")(
            trans, m, n, 2, factors, m + 1, c, rows + 1, None, None, COUNT
        )
        gels = scipy.linalg.get_lapack_funcs("gels", dtype=a.dtype)
        flag = "T" if trans == "C" and letter in "sd" else trans
        wanted = [gels(x, y, trans=flag) for x, y in zip(a, b, strict=True)]
        close(matrices(factors, m), np.stack([x[0] for x in wanted]))
        close(matrices(c, rows), np.stack([x[1] for x in wanted]))
