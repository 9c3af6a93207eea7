"""Level 3. Each computes the transpose of its result from the transposes of its operands."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas import level3
from jblas.handle.errors import invalid
from jblas.handle.operations.operation import (
    OTHER,
    OTHER_SIDE,
    Operation,
    Shapes,
    operations_of,
    stored,
)
from jblas.matmul import gemm
from jblas.primitives.dtypes import INT8, is_complex

_operation = operations_of(3)
_GEMM = "transa transb m n k alpha A lda B ldb beta C ldc"


def _numbers(x: Array, like: Array) -> Array:
    """A complex int8 matrix has its real and imaginary parts along a last axis."""
    if x.dtype == INT8 and is_complex(like.dtype):
        return lax.complex(*jnp.unstack(x.astype(np.float32), axis=-1))
    return x


def _gemm(
    transa: str,
    transb: str,
    alpha: Array,
    A: Array,
    B: Array,
    beta: Array,
    C: Array,
    precision: str,
) -> Array:
    flags: dict[str, Any] = {"trans_a": transb, "trans_b": transa, "precision": precision}
    return gemm(
        _numbers(B, C), _numbers(A, C), C, alpha=alpha, beta=beta, out_dtype=C.dtype, **flags
    )


def _gemm_shapes(p: Any, k: int) -> Shapes:
    return {"A": stored(p.transa, p.m, k), "B": stored(p.transb, k, p.n), "C": (p.m, p.n)}


def _sided(p: Any) -> Shapes:
    order = p.m if p.side == "L" else p.n
    return {"A": (order, order), "B": (p.m, p.n), "C": (p.m, p.n)}


def _mirrored(name: str, kind: str) -> Operation:
    def compute(
        side: str,
        uplo: str,
        alpha: Array,
        A: Array,
        B: Array,
        beta: Array,
        C: Array,
        precision: str,
    ) -> Array:
        flags = {"side": OTHER_SIDE[side], "uplo": OTHER[uplo], "precision": precision}
        return getattr(level3, name)(A, B, C, alpha=alpha, beta=beta, **flags)

    summary = (
        f"C = alpha * A B + beta * C, or with B A for side R. A is {kind}, and B and C are m x n."
    )
    parameters = "side uplo m n alpha A lda B ldb beta C ldc"
    return _operation(name, summary, parameters, _sided, compute, "C")


def _triangular(name: str, summary: str, result: str, **options: Any) -> Operation:
    def compute(
        side: str,
        uplo: str,
        trans: str,
        diag: str,
        alpha: Array,
        A: Array,
        B: Array,
        precision: str,
    ) -> Array:
        flags = {"side": OTHER_SIDE[side], "uplo": OTHER[uplo], "trans": trans, "diag": diag}
        return getattr(level3, name)(A, B, alpha=alpha, precision=precision, **flags)

    parameters = "side uplo trans diag m n alpha A lda B ldb" + " C ldc" * (result == "C")
    return _operation(name, summary, parameters, _sided, compute, result, **options)


def _update(name: str, terms: str) -> Operation:
    flipped = "C" if name.startswith("her") else "T"

    def check(p: Any) -> None:
        if p.trans not in ("N", flipped) and is_complex(p.dtypes["C"]):
            raise invalid("trans", f"must be N or {flipped} for complex matrices, got {p.trans}")

    def compute(
        uplo: str,
        trans: str,
        alpha: Array,
        A: Array,
        beta: Array,
        C: Array,
        precision: str,
        B: Any = None,
    ) -> Array:
        factors = [_numbers(x, C) for x in (B, A) if x is not None]
        flags = {"trans": flipped if trans == "N" else "N", "uplo": OTHER[uplo]}
        return getattr(level3, name)(
            *factors, C, alpha=alpha, beta=beta, precision=precision, **flags
        )

    return _operation(
        name,
        f"C = {terms} + beta * C, in one triangle. C is n x n, and each factor is n x k after op.",
        f"uplo trans n k alpha A lda {'B ldb' * ('B' in terms)} beta C ldc",
        lambda p: {**dict.fromkeys("AB", stored(p.trans, p.n, p.k)), "C": (p.n, p.n)},
        compute,
        "C",
        check=check,
    )


GEMM = _operation(
    "gemm",
    "C = alpha * op(A) op(B) + beta * C. op(A) is m x k, op(B) is k x n and C is m x n.",
    _GEMM,
    lambda p: _gemm_shapes(p, p.k),
    _gemm,
    "C",
)
# aclblas gives this meaning to its real gemm3m.
GEMM_OF_THREE = _operation(
    "gemm3m",
    "C = alpha * (A1 B1 + A2 B2 + A3 B3) + beta * C. op(A) is m x 3 k, op(B) is 3 k x n "
    "and C is m x n.",
    _GEMM,
    lambda p: _gemm_shapes(p, 3 * p.k),
    _gemm,
    "C",
    fortran="",
)
SYMM, HEMM = _mirrored("symm", "symmetric"), _mirrored("hemm", "Hermitian")
SYRK, HERK = _update("syrk", "alpha * A A^T"), _update("herk", "alpha * A A^H")
SYRKX, HERKX = _update("syrkx", "alpha * A B^T"), _update("herkx", "alpha * A B^H")
SYR2K = _update("syr2k", "alpha * (A B^T + B A^T)")
HER2K = _update("her2k", "alpha * A B^H + conj(alpha) * B A^H")
TRSM = _triangular(
    "trsm",
    "B = alpha * op(A)^-1 B, or B op(A)^-1 for side R. A is triangular, and B is m x n.",
    "B",
    optional=(("A", "alpha"),),
)
TRMM = _triangular(
    "trmm",
    "C = alpha * op(A) B, or B op(A) for side R. A is triangular, B and C are m x n, and "
    "C may be B.",
    "C",
    optional=(("A", "alpha"), ("B", "alpha")),
    fortran="side uplo trans diag m n alpha A lda C ldc",
)
