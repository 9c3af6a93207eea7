"""Level 1, spelled for jblas, plain JAX and OpenBLAS.

SciPy's axpy, scal and swap overwrite their operands, so they get copies: jblas's are pure.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg.blas
from jax import Array

from jblas.bench.case import Case, Spellings

_ALPHA = 1.5
_COSINE, _SINE = 0.6, 0.8
# XLA sums millions of terms into a few running totals, and its result is the yardstick.
_LONG_SUM_TOLERANCE = {"float32": 1e-3, "complex64": 1e-3, "float64": 1e-11, "complex128": 1e-11}


def _vectors(case: Case, count: int) -> list[np.ndarray]:
    return [case.random(case.n) for _ in range(count)]


def _magnitude(x: Array) -> Array:
    return abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)


def axpy(case: Case) -> Spellings:
    blas = case.blas()
    return Spellings(
        _vectors(case, 2),
        case.own(_ALPHA),
        [lambda x, y: _ALPHA * x + y],
        lambda x, y: blas(x, y.copy(), a=_ALPHA),
    )


def scal(case: Case) -> Spellings:
    blas = case.blas()
    plain = [lambda x: _ALPHA * x]
    return Spellings(_vectors(case, 1), case.own(_ALPHA), plain, lambda x: blas(_ALPHA, x.copy()))


def copy(case: Case) -> Spellings:
    blas = case.blas()
    return Spellings(_vectors(case, 1), case.own(), [jnp.copy], lambda x: blas(x, np.empty_like(x)))


def swap(case: Case) -> Spellings:
    blas = case.blas()
    plain = [lambda x, y: (y, x)]
    return Spellings(_vectors(case, 2), case.own(), plain, lambda x, y: blas(x.copy(), y.copy()))


def dot(case: Case) -> Spellings:
    return Spellings(
        _vectors(case, 2),
        case.own(),
        [lambda x, y: (case.conj(x) * y).sum(), lambda x, y: case.conj(x) @ y],
        case.blas("dotu" if case.name == "dot" else "dotc"),
        tolerance=_LONG_SUM_TOLERANCE.get(case.dtype.name),
    )


def norm(case: Case) -> Spellings:
    plain = jnp.linalg.norm if case.name == "nrm2" else lambda x: _magnitude(x).sum()
    tolerance = _LONG_SUM_TOLERANCE.get(case.dtype.name)
    return Spellings(_vectors(case, 1), case.own(), [plain], case.blas(), tolerance=tolerance)


def extreme(case: Case) -> Spellings:
    if case.name == "iamin":
        return Spellings(_vectors(case, 1), case.own(), [lambda x: _magnitude(x).argmin()])
    prefix = scipy.linalg.blas.find_best_blas_type(dtype=case.dtype)[0]
    blas = getattr(scipy.linalg.blas, f"i{prefix}amax")
    return Spellings(_vectors(case, 1), case.own(), [lambda x: _magnitude(x).argmax()], blas)


def rot(case: Case) -> Spellings:
    def rotating(routine: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, y: routine(x, y, _COSINE, _SINE)

    plain = rotating(lambda x, y, c, s: (c * x + s * y, c * y - s * x))
    return Spellings(_vectors(case, 2), rotating(case.own()), [plain], rotating(case.blas()))


def rotm(case: Case) -> Spellings:
    def plain(x: Array, y: Array, param: Array) -> tuple[Array, Array]:
        return param[1] * x + param[3] * y, param[2] * x + param[4] * y

    all_stored = np.array([-1, 0.9, -0.3, 0.4, 1.1], case.dtype)
    return Spellings([*_vectors(case, 2), all_stored], case.own(), [plain], case.blas())


def rotg(case: Case) -> Spellings:
    """A batch of `n`, which OpenBLAS does not offer."""

    def plain(a: Array, b: Array) -> tuple[Array, ...]:
        a_larger = abs(a) > abs(b)
        r = jnp.copysign(jnp.hypot(a, b), jnp.where(a_larger, a, b))
        c, s = jnp.where(r == 0, 1, a / r), jnp.where(r == 0, 0, b / r)
        return r, jnp.where(a_larger | (r == 0), s, jnp.where(c == 0, 1, 1 / c)), c, s

    return Spellings(_vectors(case, 2), case.own(), [plain])


def rotmg(case: Case) -> Spellings:
    """A batch of `n`, with weights near 1, so that the peer can leave out rescaling."""

    def plain(d1: Array, d2: Array, x1: Array, y1: Array) -> tuple[Array, ...]:
        p1, p2, zero = d1 * x1, d2 * y1, jnp.zeros_like(d1)
        keep = abs(p1 * x1) > abs(p2 * y1)
        h11, h21, h12, h22 = p1 / p2, -y1 / x1, p2 / p1, x1 / y1
        u = jnp.where(keep, 1 - h12 * h21, 1 + h11 * h22)
        pairs = (zero, zero + 1), (zero, h11), (h21, zero), (h12, zero), (zero, h22)
        param = jnp.stack([jnp.where(keep, *pair) for pair in pairs], -1)
        d1, d2 = jnp.where(keep, d1, d2), jnp.where(keep, d2, d1)
        return d1 / u, d2 / u, jnp.where(keep, x1, y1) * u, param

    weights = [d + 1 for d in _vectors(case, 2)]
    return Spellings([*weights, *_vectors(case, 2)], case.own(), [plain])
