"""Level 1. As in BLAS, a negative length is empty and an increment may be 0."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jblas import level1
from jblas.handle.operations.operation import Operation, Shapes, operations_of
from jblas.primitives.dtypes import F32

_operation = operations_of(1)


def _two_vectors(p: Any) -> Shapes:
    return {"x": p.n, "y": p.n}


def _one_vector(p: Any) -> Shapes:
    """cuBLAS takes one vector with an increment that is not positive to be empty."""
    return {"x": p.n if p.incx > 0 else 0}


def _reduction(name: str, summary: str, function: Any) -> Operation:
    def compute(result_dtype: np.dtype, x: Array, y: Array | None = None) -> Array:
        # 16-bit vectors may have a float32 result, which must not be rounded to 16 bits first.
        is_widened = x.dtype.itemsize == 2 and result_dtype == F32
        return function(*(v.astype(F32) if is_widened else v for v in (x, y) if v is not None))

    is_binary = name.startswith("dot")
    vectors = "n x incx y incy" if is_binary else "n x incx"
    shapes = _two_vectors if is_binary else _one_vector
    return _operation(
        name, summary, f"{vectors} result", shapes, compute, "result", returns=True, fortran=vectors
    )


def _iamax(x: Array) -> Any:
    return level1.iamax(x) + 1 if x.size else 0


def _iamin(x: Array) -> Any:
    return level1.iamin(x) + 1 if x.size else 0


def _rotg(a: Array, b: Array) -> tuple[Array, ...]:
    return level1.rotg(a, b)


def _rotmg(d1: Array, d2: Array, x1: Array, y1: Array, param: Any = 0) -> tuple[Array, ...]:
    *scalars, found = level1.rotmg(d1, d2, x1, y1)
    # The entries that the flag implies are not written.
    flag, entry = found[0], jnp.arange(5)
    is_diagonal = (entry == 1) | (entry == 4)
    is_written = (entry == 0) | (flag == -1) | (flag == is_diagonal)
    return (*scalars, jnp.where(is_written, found, param))


_XY = "x incx y incy"
DOT = _reduction("dot", "Returns sum(x * y). x and y have n elements.", level1.dot)
DOTC = _reduction("dotc", "Returns sum(conj(x) * y). x and y have n elements.", level1.dotc)
NRM2 = _reduction("nrm2", "Returns sqrt(sum(|x|^2)). x has n elements.", level1.nrm2)
ASUM = _reduction("asum", "Returns sum(|re(x)| + |im(x)|). x has n elements.", level1.asum)
IAMAX = _reduction(
    "iamax", "Returns the index, from 1, of the greatest |re| + |im|. x has n elements.", _iamax
)
IAMIN = _reduction(
    "iamin", "Returns the index, from 1, of the least |re| + |im|. x has n elements.", _iamin
)
AXPY = _operation(
    "axpy",
    "y = alpha * x + y. x and y have n elements.",
    f"n alpha {_XY}",
    _two_vectors,
    level1.axpy,
    "y",
)
SCAL = _operation(
    "scal", "x = alpha * x. x has n elements.", "n alpha x incx", _one_vector, level1.scal, "x"
)
COPY = _operation(
    "copy", "y = x. x and y have n elements.", f"n {_XY}", _two_vectors, level1.copy, "y"
)
SWAP = _operation(
    "swap", "x, y = y, x. x and y have n elements.", f"n {_XY}", _two_vectors, level1.swap, "x y"
)
ROT = _operation(
    "rot",
    "x, y = c * x + s * y, c * y - conj(s) * x. x and y have n elements.",
    f"n {_XY} c s",
    _two_vectors,
    level1.rot,
    "x y",
    scalars="c s",
)
ROTM = _operation(
    "rotm",
    "x, y = h11 * x + h12 * y, h21 * x + h22 * y. x and y have n elements, and param is "
    "(flag, h11, h21, h12, h22).",
    f"n {_XY} param",
    lambda p: {**_two_vectors(p), "param": 5},
    level1.rotm,
    "x y",
    scalars="param",
)
ROTG = _operation(
    "rotg",
    "Gives (r, z, c, s) with c * a + s * b = r and c * b - conj(s) * a = 0. All are scalars.",
    "a b c s",
    lambda p: {},
    _rotg,
    "a b c s",
    returns=True,
    scalars="a b",
    fortran="",
)
ROTMG = _operation(
    "rotmg",
    "Gives (d1, d2, x1, param), a modified rotation with h21 * x1 + h22 * y1 = 0. param has 5 "
    "elements, and the others are scalars.",
    "d1 d2 x1 y1 param",
    lambda p: {"param": 5},
    _rotmg,
    "d1 d2 x1 param",
    returns=True,
    scalars="d1 d2 x1 y1",
    fortran="",
)
