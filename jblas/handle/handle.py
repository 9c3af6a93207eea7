"""`Handle`."""

import functools
from typing import Any, Self

import jax
import numpy as np

from jblas.handle import tensors
from jblas.handle.errors import BlasError, invalid, unsupported
from jblas.handle.memory import Buffer, Pointer, keeping_64_bits
from jblas.handle.methods import Methods
from jblas.handle.transfers import move_matrix, move_vector
from jblas.handle.types import GEMM_EX


class Handle(Methods):
    """A cuBLAS handle. Its methods are cuBLAS's routines in snake case, with the same arguments.

    Matrices are column-major and results are written in place. A pointer is a `Buffer`, a
    contiguous NumPy array or, for input, a JAX array; an array of pointers is a list. Flags are
    letters. A call that is refused raises `BlasError` and writes nothing.

    Args:
      stream: where calls run; by default, on JAX's default device.
    """

    def __enter__(self) -> Self:
        self.check_alive()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_destroyed:
            self.destroy()

    def set_vector(self, n: int, x: Pointer, incx: int, y: Pointer, incy: int) -> None:
        """Copies `n` elements of any type from `x` to `y`."""
        move_vector(self, n, x, incx, y, incy)

    def set_matrix(self, rows: int, cols: int, A: Pointer, lda: int, B: Pointer, ldb: int) -> None:
        """Copies a matrix of any type from `A` to `B`."""
        move_matrix(self, rows, cols, A, lda, B, ldb)

    get_vector, get_matrix = set_vector, set_matrix

    def matmul(self, a: Any, b: Any, out: Any, transa: bool = False, transb: bool = False) -> None:
        """Writes `op(a) @ op(b)`, of shape `[m, n]`, into `out`.

        The tensors are NumPy arrays, or anything with DLPack such as PyTorch's, with any strides.
        `a` and `b` may be JAX arrays. The dtypes are those of `gemm_ex`.

        Args:
          transa: whether `a` is `[k, m]`, and not `[m, k]`.
          transb: whether `b` is `[n, k]`, and not `[k, n]`.
        """
        try:
            self.check_alive()
            self._matmul(a, b, out, _is_set("transa", transa), _is_set("transb", transb))
        except BlasError as error:
            error.routine = "matmul"
            raise

    def _matmul(self, a: Any, b: Any, out: Any, transa: bool, transb: bool) -> None:
        if isinstance(out, jax.Array) or (isinstance(out, np.ndarray) and not out.flags.writeable):
            raise invalid("out", "is written, so it cannot be a JAX array or a read-only one")
        a, b, result = map(tensors.as_matrix, ("a", "b", "out"), (a, b, out))
        (m, k), (depth, n) = (x.shape[:: -1 if t else 1] for x, t in ((a, transa), (b, transb)))
        if depth != k:
            raise invalid("b", f"gives {depth} rows for the {k} columns of op(a)")
        if result.shape != (m, n):
            raise invalid("out", f"must have shape {(m, n)}, got {result.shape}")
        compute = _compute_type(a.dtype, b.dtype, result.dtype)

        target = None if isinstance(result, jax.Array) else tensors.in_place(result)
        c = target or tensors.Stored(
            Buffer.zeros(m * n, result.dtype, self.stream.device), max(1, n)
        )
        # BLAS sees rows as the columns of a transpose, so for them it computes b^T a^T.
        flags: list[Any] = []
        operands: list[Any] = []
        for x, trans in ((a, transa), (b, transb))[:: 1 if c.by_columns else -1]:
            stored = tensors.in_place(x) or tensors.Stored(np.array(x, order="C"), x.shape[1])
            flags.append("T" if trans ^ stored.by_columns ^ c.by_columns else "N")
            operands += [stored.pointer, x.dtype, stored.ld]
        sizes = (m, n, k) if c.by_columns else (n, m, k)
        arguments: list[Any] = [*flags, *sizes, 1, *operands, 0, c.pointer, result.dtype, c.ld]
        arguments.append(compute)
        self.gemm_ex(*arguments)
        if isinstance(result, jax.Array):
            with keeping_64_bits(True):
                tensors.assign(out, c.pointer.array().reshape(m, n))
        elif target is None:
            result[...] = np.asarray(c.pointer).reshape(m, n)


def _is_set(name: str, flag: Any) -> bool:
    # The letter "N" would be true.
    if not isinstance(flag, int | np.bool_ | np.integer) or flag not in (0, 1):
        raise invalid(name, f"must be True or False, got {flag!r}")
    return bool(flag)


@functools.cache
def _compute_type(a: np.dtype, b: np.dtype, out: np.dtype) -> str:
    for row in GEMM_EX:
        if [row[x] for x in "*BC"] == [a, b, out] and not row["compute"].startswith("16F"):
            return row["compute"]
    raise unsupported(
        "out" if a == b else "b", f"has a dtype that does not fit: {a} x {b} -> {out}"
    )
