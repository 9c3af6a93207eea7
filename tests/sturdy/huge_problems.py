"""Calls on arrays of more than 2^31 entries, nearly all of them 0.

Pages that are only read take no memory, so an operand costs little more than the time to read it.
The few other entries lie at both ends, and on either side of where a 32-bit index would wrap.
"""

import dataclasses
import functools
import math
import mmap
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jblas
from jblas import mx
from jblas.check.kernels import only
from jblas.lowering.choice import record_choices

LONG, SIDE, BF16 = 2**31 + 69, 46368, jnp.bfloat16
_MOST_BYTES = 7e9


def sparse(shape, dtype, entries):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    x = np.ndarray(shape, dtype, memory)
    for index, value in entries.items():
        x[index] = value
    return x


def vector(dtype="float32", n=LONG):
    return sparse((n,), dtype, {3: 1, 2**31 - 2: 2, n - 9: -4, n - 1: 2})


# A lower triangle. Its last rows lie past entry 2^31.
_ENTRIES = {(7, 2): 1, (SIDE - 3, 40): 2, (SIDE - 1, 5): -4, (SIDE - 1, SIDE - 2): 3}


def matrix(dtype="float32"):
    return sparse((SIDE, SIDE), dtype, _ENTRIES)


def ramp(*shape, dtype="float32"):
    return (np.arange(math.prod(shape)) % 7 + 1).reshape(shape).astype(dtype)


def times(x, transposed=False):
    """The product with `matrix()`."""
    y = np.zeros(x.shape)
    for index, value in _ENTRIES.items():
        i, j = index[::-1] if transposed else index
        y[i] += value * x[j]
    return y


@dataclasses.dataclass(frozen=True)
class Huge:
    """`answer` is an array, or a dictionary of all the entries that are not 0."""

    function: Callable
    operands: Callable
    answer: object
    # XLA would make a dense or a wider copy in the others.
    routes: tuple[str, ...] = ("auto",)

    def check(self, route):
        """`route` is a backend or a kernel."""
        operands, is_backend = self.operands(), route in ("auto", "xla")
        with jblas.use_backend(route) if is_backend else only(route), record_choices() as choices:
            compiled = jax.jit(lambda *xs: self.function(*xs)).lower(*operands).compile()
        assert is_backend or route in [choice.kernel for choice in choices]
        memory = compiled.memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < _MOST_BYTES
        result = np.asarray(compiled(*operands))
        if not isinstance(self.answer, dict):
            return assert_allclose(result.astype(float), self.answer, rtol=1e-7)
        assert {index: result[index] for index in self.answer} == self.answer
        assert np.count_nonzero(result.view(f"u{result.itemsize}")) == len(self.answer)


def _with_vector(dtype="float32"):
    return lambda: (matrix(dtype), ramp(SIDE, dtype=dtype))


def _two_ends(*shape):
    """Positive, so that no product is -0."""
    last = tuple(size - 1 for size in shape)
    return sparse(shape, BF16, {(0, *last[1:]): 2, last: 3})


_X, _XS, _BOTH, _LAST = ramp(SIDE), ramp(SIDE, 32), ("auto", "xla"), SIDE - 1
_OUTER = {(0, 0): 4, (0, _LAST): 6, (_LAST, 0): 6, (_LAST, _LAST): 9}
_ORDER, _BATCH, _GROUPS = 65535, 2**21 + 1, 2**11 + 1

PROBLEMS = {
    "dot": Huge(jblas.dot, lambda: [vector()] * 2, 25),
    "asum": Huge(jblas.asum, lambda: [vector(BF16)], 9),
    "nrm2": Huge(jblas.nrm2, lambda: [vector("float16")], 5),
    "iamax": Huge(jblas.iamax, lambda: [vector(BF16, 2**31 - 1)], 2**31 - 10, _BOTH),
    "scal": Huge(functools.partial(jblas.scal, 2), lambda: [_two_ends(LONG)], {0: 4, LONG - 1: 6}),
    "gemv": Huge(jblas.gemv, _with_vector(), times(_X), _BOTH),
    "gemv T": Huge(
        functools.partial(jblas.gemv, trans="T"), _with_vector(), times(_X, True), _BOTH
    ),
    "symv": Huge(jblas.symv, _with_vector(BF16), times(_X) + times(_X, True)),
    "trmv": Huge(jblas.trmv, _with_vector(BF16), times(_X)),
    "trsv": Huge(functools.partial(jblas.trsv, diag="U"), _with_vector(BF16), _X - times(_X)),
    "trsm": Huge(
        functools.partial(jblas.trsm, diag="U"),
        lambda: (matrix(), _XS),
        _XS - times(_XS),
        ("triangular", "openblas"),
    ),
    "spmv": Huge(
        jblas.spmv,
        lambda: (_two_ends(_ORDER * (_ORDER + 1) // 2), np.ones(_ORDER, BF16)),
        {0: 2, _ORDER - 1: 3},
    ),
    "gbmv": Huge(
        functools.partial(jblas.gbmv, m=2 * SIDE, kl=_LAST, ku=0),
        _with_vector(BF16),
        {i + j: value * _X[j] for (i, j), value in _ENTRIES.items()},
    ),
    "trttp": Huge(
        jblas.trttp,
        lambda: [matrix(BF16)],
        {j * SIDE - j * (j + 1) // 2 + i: value for (i, j), value in _ENTRIES.items()},
    ),
    "gemm": Huge(jblas.gemm, lambda: (matrix(), _XS), times(_XS), ("blocked", "openblas", "xla")),
    "gemm, long k": Huge(
        jblas.gemm, lambda: (vector()[None], vector()[:, None]), [[25]], ("auto", "skinny")
    ),
    "gemm, long n": Huge(
        jblas.gemm,
        lambda: (np.ones((1, 1), BF16), _two_ends(LONG)[None]),
        {(0, 0): 2, (0, LONG - 1): 3},
        ("skinny",),
    ),
    "gemm, large result": Huge(
        functools.partial(jblas.gemm, trans_b="T"), lambda: [_two_ends(SIDE, 32)] * 2, _OUTER
    ),
    "gemm, large batch": Huge(
        jblas.gemm,
        lambda: (np.ones((1, 32), BF16), _two_ends(_BATCH, 32, 32)),
        {(0, 0, 31): 2, (_BATCH - 1, 0, 31): 3},
    ),
    "MX along rows": Huge(
        lambda a, x: jblas.gemm(mx.quantize(a, "mxfp4", 1), x[:, None])[:, 0],
        lambda: (matrix(BF16), _X),
        times(_X),
    ),
    "MX down columns": Huge(
        lambda a, x: jblas.gemm(mx.quantize(a, "mxfp8_e4m3", 0), x, trans_a="T"),
        lambda: (matrix(BF16), _XS),
        times(_XS, True),
    ),
    "grouped_gemm": Huge(
        jblas.grouped_gemm,
        lambda: (
            np.ones((2, 1024), BF16),
            _two_ends(_GROUPS, 1024, 1024),
            np.bincount([0, _GROUPS - 1]),
        ),
        {(0, 1023): 2, (1, 1023): 3},
    ),
}
