"""The plane rotations of BLAS in float64, one at a time."""

import numpy as np

_GAMMA = 4096.0
# What each flag of `rotm` implies for h11, h21, h12 and h22; NaN where `param` holds the entry.
IMPLIED = {
    -2: np.array([1.0, 0, 0, 1]),
    -1: np.full(4, np.nan),
    0: np.array([1, np.nan, np.nan, 1]),
    1: np.array([np.nan, -1, 1, np.nan]),
}


def rotg(a: complex, b: complex) -> tuple[complex, complex, float, complex]:
    norm = np.hypot(abs(a), abs(b))
    if b == 0:
        return a, b, 1.0, b
    if isinstance(a, complex):
        phase = a / abs(a) if a else 1 + 0j
        return phase * norm, b, abs(a) / norm, phase * b.conjugate() / norm
    r = norm * np.sign(a if abs(a) > abs(b) else b)
    c, s = a / r, b / r
    return r, s if abs(a) > abs(b) else 1 / c if c else 1.0, c, s


def rotmg(d1: float, d2: float, x1: float, y1: float) -> tuple[float, float, float, np.ndarray]:
    p1, p2 = d1 * x1, d2 * y1
    first_is_larger = abs(p1 * x1) > abs(p2 * y1)
    if d1 < 0 or (p2 * y1 < 0 and not first_is_larger):
        return 0.0, 0.0, 0.0, np.array([-1.0, 0, 0, 0, 0])
    if p2 == 0:
        return d1, d2, x1, np.array([-2.0, 0, 0, 0, 0])
    if first_is_larger:
        flag, h = 0, np.array([[1, p2 / p1], [-y1 / x1, 1]])
    else:
        flag, h = 1, np.array([[p1 / p2, 1], [-1, x1 / y1]])
    d = np.array([d2, d1] if flag else [d1, d2]) / np.linalg.det(h)
    for row in range(2):
        while d[row] and not _GAMMA**-2 < abs(d[row]) < _GAMMA**2:
            step = _GAMMA if abs(d[row]) > 1 else 1 / _GAMMA
            flag, d[row], h[row] = -1, d[row] / step**2, h[row] * step
    entries = np.where(np.isnan(IMPLIED[flag]), h.T.ravel(), 0)
    return d[0], d[1], h[0] @ (x1, y1), np.array([flag, *entries])
