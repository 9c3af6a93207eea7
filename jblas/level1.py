"""Level 1: vectors of shape `[..., n]`, and scalars of shape `[...]`."""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jblas.arguments import require_real
from jblas.dispatch import dispatch
from jblas.primitives.dtypes import INT32, real_dtype
from jblas.primitives.elementwise import Copy, Scale, Swap
from jblas.primitives.epilogue import Epilogue
from jblas.primitives.reductions import Asum, Dot, Extremum, Nrm2
from jblas.primitives.rotations import Rot, Rotg, Rotm, Rotmg
from jblas.primitives.routine import Call


def axpy(alpha: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `alpha * x + y` for vectors `[..., n]`. Where `alpha` is 0, `x` is not read."""
    return dispatch("axpy", _axpy, scalars={"alpha": alpha}, x=x, y=y)


def _axpy(dtype: np.dtype, alpha: Array, x: Array, y: Array) -> Array:
    return Epilogue(raw=x, c=y, alpha=alpha, name="axpy", axes="n", out_dtype=dtype).bind()


def scal(alpha: ArrayLike, x: ArrayLike) -> Array:
    """Returns `alpha * x` for a vector `[..., n]`. As in BLAS, 0 times NaN or Inf is NaN."""
    return dispatch("scal", _scal, scalars={"alpha": alpha}, x=x)


def _scal(dtype: np.dtype, alpha: Array, x: Array) -> Array:
    return Scale(factors=alpha, x=x, out_dtype=dtype).bind()


def copy(x: ArrayLike) -> Array:
    """Returns a copy, `y = x`, of the vector `x`, of shape `[..., n]`."""
    return dispatch("copy", _bind, (Copy,), x=x)


def swap(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """Returns `(y, x)` for vectors `[..., n]`."""
    return dispatch("swap", _two_vectors, (Swap,), x=x, y=y)


def dot(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `sum(x * y)`, of shape `[...]`, for vectors `[..., n]`."""
    return dispatch("dot", _dot, (False,), x=x, y=y)


def dotc(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `sum(conj(x) * y)`, of shape `[...]`, for vectors `[..., n]`."""
    return dispatch("dotc", _dot, (True,), x=x, y=y)


def _dot(dtype: np.dtype, conjugates: bool, x: Array, y: Array) -> Array:
    return Dot(x=x, y=y, conjugates=conjugates, out_dtype=dtype).bind()


def nrm2(x: ArrayLike) -> Array:
    """Returns `sqrt(sum(|x|^2))`, of shape `[...]`, for a vector `[..., n]`.

    It never overflows on the way. Its gradient at 0 is 0.
    """
    return dispatch("nrm2", _size, (Nrm2,), x=x)


def asum(x: ArrayLike) -> Array:
    """Returns `sum(|re(x)| + |im(x)|)`, of shape `[...]`, for a vector `[..., n]`."""
    return dispatch("asum", _size, (Asum,), x=x)


def _size(dtype: np.dtype, routine: type[Call], x: Array) -> Array:
    return _bind(real_dtype(dtype), routine, x=x)


def iamax(x: ArrayLike) -> Array:
    """Returns `argmax(|re(x)| + |im(x)|)`: the first index, from 0, and the first NaN if any.

    `x` is `[..., n]` with n > 0, and the result int32 `[...]`.
    """
    return dispatch("iamax", _extremum, (True,), x=x)


def iamin(x: ArrayLike) -> Array:
    """Returns `argmin(|re(x)| + |im(x)|)`: the first index, from 0, and the first NaN if any.

    `x` is `[..., n]` with n > 0, and the result int32 `[...]`.
    """
    return dispatch("iamin", _extremum, (False,), x=x)


def _extremum(_: np.dtype, greatest: bool, x: Array) -> Array:
    call = Extremum(x=x, greatest=greatest, out_dtype=INT32)
    if x.ndim and isinstance(n := x.shape[-1], int) and not 0 < n < 2**31:
        problem = "is empty" if n == 0 else "is too long for an int32 index"
        raise ValueError(f"{call.routine}: x of shape {x.shape} {problem}")
    return call.bind()


def rot(x: ArrayLike, y: ArrayLike, c: ArrayLike, s: ArrayLike) -> tuple[Array, Array]:
    """Returns `(c * x + s * y, c * y - conj(s) * x)` for vectors `[..., n]` and scalars `[...]`."""
    return dispatch("rot", _two_vectors, (Rot,), scalars={"c": c, "s": s}, x=x, y=y)


def rotm(x: ArrayLike, y: ArrayLike, param: ArrayLike) -> tuple[Array, Array]:
    """Returns `(h11 * x + h12 * y, h21 * x + h22 * y)` for real vectors `[..., n]`.

    `param` is `[..., 5]`: flag, h11, h21, h12, h22. Flag -1 reads all four entries; 0 implies
    h11 = h22 = 1; 1 implies h12 = 1 and h21 = -1; -2 is the identity.
    """
    return dispatch("rotm", _rotm, scalars={"param": param}, x=x, y=y)


def _rotm(dtype: np.dtype, **named: Array) -> tuple[Array, Array]:
    require_real("rotm", **named)
    return _two_vectors(dtype, Rotm, **named)


def rotg(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array, Array, Array]:
    """Returns `(r, z, c, s)` such that `rot` turns the scalars `(a, b)` into `(r, 0)`.

    For real input, `r` has the sign of the larger one, and `z` encodes the rotation as in BLAS.
    For complex input, `r` has the phase of `a`, `c` is real and `z` is `b`.
    All have shape `[...]`.
    """
    return dispatch("rotg", _rotg, a=_as_float(a), b=_as_float(b))


def _rotg(dtype: np.dtype, **named: Array) -> tuple[Array, ...]:
    results = _bind(dtype, Rotg, **named)
    return results[..., 0], results[..., 1], results[..., 2].real, results[..., 3]


def rotmg(
    d1: ArrayLike, d2: ArrayLike, x1: ArrayLike, y1: ArrayLike
) -> tuple[Array, Array, Array, Array]:
    """Returns `(d1, d2, x1, param)`: the `rotm` that zeroes the second of the real scalars
    `(sqrt(d1) * x1, sqrt(d2) * y1)`, with the new weights and first entry.

    Scalars are `[...]` and `param` is `[..., 5]`. The entries that its flag implies are 0.
    """
    named = {"d1": d1, "d2": d2, "x1": x1, "y1": y1}
    return dispatch("rotmg", _rotmg, **{name: _as_float(x) for name, x in named.items()})


def _rotmg(dtype: np.dtype, **named: Array) -> tuple[Array, ...]:
    require_real("rotmg", **named)
    results = _bind(dtype, Rotmg, **named)
    return results[..., 0], results[..., 1], results[..., 2], results[..., 3:]


def _as_float(scalar: Any) -> Any:
    return float(scalar) if type(scalar) is int else scalar


def _bind(dtype: np.dtype, routine: type[Call], **named: Any) -> Array:
    return routine(**named, out_dtype=dtype).bind()


def _two_vectors(dtype: np.dtype, routine: type[Call], **named: Array) -> tuple[Array, Array]:
    results = _bind(dtype, routine, **named)
    return results[..., 0, :], results[..., 1, :]
