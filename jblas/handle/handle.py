"""`Handle`."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from jblas.handle import row_major
from jblas.handle.buffer import Pointer
from jblas.handle.errors import BlasError
from jblas.handle.methods import Methods
from jblas.handle.transfers import move_matrix, move_vector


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
        """y = x, for `n` elements of any type."""
        with self._calling("set_vector"):
            move_vector(self, n, x, incx, y, incy)

    def set_matrix(self, rows: int, cols: int, A: Pointer, lda: int, B: Pointer, ldb: int) -> None:
        """B = A, for `rows` x `cols` matrices of any type."""
        with self._calling("set_matrix"):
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
        with self._calling("matmul"):
            row_major.matmul(self, a, b, out, transa, transb)

    @contextlib.contextmanager
    def _calling(self, routine: str) -> Iterator[None]:
        try:
            self.check_alive()
            yield
        except BlasError as error:
            error.routine = routine
            raise
