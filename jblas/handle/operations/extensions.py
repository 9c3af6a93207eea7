"""The vendors' elementwise extensions, and their copies between host and device."""

import jax.numpy as jnp
from jax import Array

from jblas import extensions
from jblas.handle.operations.operation import OTHER_SIDE, operations_of, stored

_operation = operations_of(3)


def _geam(transa: str, transb: str, alpha: Array, A: Array, beta: Array, B: Array) -> Array:
    return extensions.geam(A, B, alpha=alpha, beta=beta, trans_a=transa, trans_b=transb)


def _tpttr(uplo: str, AP: Array, A: Array) -> Array:
    is_written = jnp.tri(len(A), dtype=bool)
    return jnp.where(
        is_written.T if uplo == "L" else is_written, extensions.tpttr(AP, uplo=uplo).T, A
    )


GEAM = _operation(
    "geam",
    "C = alpha * op(A) + beta * op(B). All three are m x n.",
    "transa transb m n alpha A lda beta B ldb C ldc",
    lambda p: {"A": stored(p.transa, p.m, p.n), "B": stored(p.transb, p.m, p.n), "C": (p.m, p.n)},
    _geam,
    "C",
    optional=(("A", "alpha"), ("B", "beta")),
)
DGMM = _operation(
    "dgmm",
    "C = diag(x) A, or A diag(x) for side R. A and C are m x n.",
    "side m n A lda x incx C ldc",
    lambda p: {"A": (p.m, p.n), "x": p.m if p.side == "L" else p.n, "C": (p.m, p.n)},
    lambda side, A, x: extensions.dgmm(A, x, side=OTHER_SIDE[side]),
    "C",
)
TPTTR = _operation(
    "tpttr",
    "A = AP in one triangle, and the other stays. A is n x n, and AP is packed.",
    "uplo n AP A lda",
    lambda p: {"AP": p.n * (p.n + 1) // 2, "A": (p.n, p.n)},
    _tpttr,
    "A",
    fortran="uplo n AP A lda info",
)
TRTTP = _operation(
    "trttp",
    "AP = one triangle of A. A is n x n, and AP is packed.",
    "uplo n A lda AP",
    TPTTR.shapes,
    lambda uplo, A: extensions.trttp(A.T, uplo=uplo),
    "AP",
    fortran="uplo n A lda AP info",
)
COLWISE_MUL = _operation(
    "colwise_mul",
    "result[i, j] = vec[i] * mat[i, j], for row-major m x n matrices.",
    "m n mat vec result",
    lambda p: {"mat": (p.n, p.m), "vec": p.m, "result": (p.n, p.m)},
    lambda mat, vec: extensions.dgmm(mat, vec),
    "result",
)
COMPLEX_MAT_DOT = _operation(
    "complex_mat_dot",
    "result = matx * maty, elementwise, for contiguous m x n matrices.",
    "m n matx maty result",
    lambda p: dict.fromkeys(("matx", "maty", "result"), p.m * p.n),
    lambda matx, maty: extensions.dgmm(matx[None], maty, side="R")[0],
    "result",
)
MOVE_VECTOR = operations_of(2)(
    "move_vector", "y = x.", "n x incx y incy", lambda p: {"x": p.n, "y": p.n}, lambda x: x, "y"
)
MOVE_MATRIX = _operation(
    "move_matrix",
    "B = A.",
    "rows cols A lda B ldb",
    lambda p: dict.fromkeys("AB", (p.rows, p.cols)),
    lambda A: A,
    "B",
)
