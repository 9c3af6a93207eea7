"""The benchmark's rows for `Handle`."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jblas
from jblas.bench.row import Row
from jblas.bench.timing import Contender, Workload
from jblas.bench.workloads import JAX, OPENBLAS
from jblas.lowering.scipy_routines import address_of

_BLOCK = 256


def handle_rows() -> list[Row]:
    return [
        *(Row(f"handle, tiny {x}", partial(_tiny, x), {JAX: 1 / 5}) for x in _TINY_CALLS),
        Row("handle, Cholesky 4096", partial(cholesky_workload, 4096), {OPENBLAS: 1 / 1.3}),
        Row("handle, Cholesky 1001", partial(cholesky_workload, 1001)),
    ]


_TINY_CALLS: dict[str, Callable[..., Any]] = {
    "sgemm": lambda h, a, c: h.sgemm("N", "N", 4, 4, 4, 1.0, a, 4, a, 4, 0.0, c, 4),
    "sdot": lambda h, a, c: h.sdot(4, a, 4, a, 1),
    "sgeam": lambda h, a, c: h.sgeam("N", "T", 4, 4, 2.0, a, 4, 2.0, a, 4, c, 4),
}


def _tiny(routine: str) -> Workload:
    """Each gives 4 for matrices of ones, as `jnp.matmul` does."""
    ones, handle, call = np.ones((4, 4), np.float32), jblas.Handle(), _TINY_CALLS[routine]
    a, c = jblas.Buffer(ones), jblas.Buffer.zeros(16)

    def own() -> Any:
        result = call(handle, a, c)
        return c if result is None else result

    peers = {JAX: [Contender(jnp.matmul, [(jnp.asarray(ones),) * 2])]}
    exact = np.full(() if routine == "sdot" else 16, 4.0)
    return Workload(Contender(own, [()], jit=False), peers, 0, lambda: exact, is_imperative=True)


def _factor(h: Any, n: int, a: Any, source: Any) -> Any:
    """Left-looking and blocked, with each diagonal block factored by LAPACK on the host."""
    h.dcopy(n * n, source, 1, a, 1)
    for j in range(0, n, _BLOCK):
        width, below = min(_BLOCK, n - j), max(0, n - j - _BLOCK)
        diagonal, block = a + j * (n + 1), np.empty((width, width), order="F")
        h.dsyrk("L", "N", width, j, -1.0, a + j, n, 1.0, diagonal, n)
        h.get_matrix(width, width, diagonal, n, block, width)
        scipy.linalg.lapack.dpotrf(block, lower=True, clean=False, overwrite_a=True)
        h.set_matrix(width, width, block, width, diagonal, n)
        panel = diagonal + width
        h.dgemm("N", "T", below, width, j, -1.0, a + j + width, n, a + j, n, 1.0, panel, n)
        h.dtrsm("R", "L", "T", "N", below, width, 1.0, diagonal, n, panel, n)
    return a


class _Address:
    """A pointer to doubles, for the same calls made straight to the library."""

    def __init__(self, flat: np.ndarray) -> None:
        self.flat = flat

    def __add__(self, offset: int) -> "_Address":
        return _Address(self.flat[offset:])


class _Library:
    def __init__(self) -> None:
        for name in ("dcopy", "dsyrk", "dgemm", "dtrsm"):
            setattr(self, name, partial(self._call, ctypes.CFUNCTYPE(None)(address_of(name) or 0)))

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        def by_reference(x: Any) -> Any:
            if isinstance(x, _Address):
                return ctypes.c_void_p(x.flat.ctypes.data)
            if isinstance(x, str):
                return x.encode()
            return ctypes.byref(ctypes.c_int(x) if isinstance(x, int) else ctypes.c_double(x))

        function(*map(by_reference, arguments))

    def get_matrix(
        self, rows: int, cols: int, a: _Address, lda: int, b: np.ndarray, _: int
    ) -> None:
        b[...] = np.lib.stride_tricks.as_strided(a.flat, (rows, cols), (8, 8 * lda))

    def set_matrix(
        self, rows: int, cols: int, a: np.ndarray, _: int, b: _Address, ldb: int
    ) -> None:
        np.lib.stride_tricks.as_strided(b.flat, (rows, cols), (8, 8 * ldb))[...] = a


def cholesky_workload(n: int) -> Workload:
    matrix = np.random.default_rng(0).uniform(-1, 1, (n, n))
    matrix = matrix + matrix.T + 2 * n * np.eye(n)
    own = jblas.Handle(), n, jblas.Buffer.zeros(n * n, "float64"), jblas.Buffer(matrix)
    peer = _Library(), n, _Address(np.zeros(n * n)), _Address(matrix.ravel())
    return Workload(
        Contender(_factor, [own], jit=False),
        {OPENBLAS: [Contender(_factor, [peer], jit=False)]},
        1e-13,
        lambda: (scipy.linalg.cholesky(matrix) + np.tril(matrix, -1)).ravel(),
        flops=n**3 / 3,
        unit="float64",
        is_imperative=True,
    )
