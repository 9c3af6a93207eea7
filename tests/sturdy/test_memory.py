"""Calls and shapes leak no memory, and scratch memory grows no faster than the data."""

import ctypes
import functools
import gc
import sys

import jax
import numpy as np
import pytest

import jblas
from jblas import mx


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`, which unlike the resident size counts every byte."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


_libc = ctypes.CDLL(None)
needs_glibc = pytest.mark.skipif(not hasattr(_libc, "mallinfo2"), reason="needs glibc 2.33")


def _in_use():
    gc.collect()
    _libc.mallinfo2.restype = _Heap
    heap = _libc.mallinfo2()
    # Python keeps small objects, of at least 16 bytes each, outside that heap.
    return heap.mapped + heap.used + 16 * sys.getallocatedblocks()


def growth_over_handle_calls(calls):
    """Sizes, offsets and handles keep changing. A tenth of the calls run as JAX programs."""
    a = jblas.Buffer(np.ones(1 << 17, np.float32))

    def run(steps):
        for step in steps:
            c, n = jblas.Buffer.zeros(4096), step % 29 + 1
            with jblas.Handle() as handle:
                for lda in range(step + 32, step + 36):
                    handle.sgemm("N", "T", n, 2, 2, 1, a + step, lda, a, 2, 0, c, n)
                    handle.saxpy(n, step, a, lda % 1000, c + n, 1)
                handle.sdot(n, a, 1, c, 1)
                handle.sgeam("N", "T", 8, 8, 1, a, step + 8, step, a, 8, c, 8)

    # The first calls compile, and fill the bounded caches of plans.
    run(range(600))
    before = _in_use()
    run(range(600, 600 + calls // 10))
    return _in_use() - before


@needs_glibc
@pytest.mark.parametrize("calls", [5_000, pytest.param(100_000, marks=pytest.mark.thorough)])
def test_handle_calls_leak_nothing(in_child, calls):
    assert in_child(growth_over_handle_calls, calls) < 64_000


def growth_over_kernel_calls():
    """A call on several threads takes memory from the heap, which the last of them must free."""
    x = jax.numpy.ones(1 << 18)

    def run(calls):
        for _ in range(calls):
            jblas.dot(x, x).block_until_ready()
        return _in_use()

    before = run(500)
    return run(3000) - before


@needs_glibc
def test_kernel_calls_leak_nothing(in_child):
    assert in_child(growth_over_kernel_calls) < 64_000


def _call_with_a_new_shape(n):
    a, x = np.ones((n, 40), np.float32), np.ones(40, np.float32)
    calls = (
        lambda: jblas.gemm(a, a, trans_b="T"),
        lambda: jblas.gemm(a, x[:, None], bias=x[:1], activation="relu"),
        lambda: jblas.gbmv(a[:3], x, m=n, kl=1, ku=1),
        lambda: jblas.trsm(np.eye(40, dtype=np.float32), a, side="R"),
        lambda: jblas.Handle().sdgmm("L", n, 2, a, n, a, 1, a.copy(), n),
    )
    with jblas.use_backend("native"):
        jax.block_until_ready(calls[n % len(calls)]())


def growth_per_shape():
    """Over the last 750 of 1,000 shapes. The first span the same sizes, to generate each kernel."""

    def run(sizes):
        for n in sizes:
            _call_with_a_new_shape(n)
        jax.clear_caches()
        return _in_use()

    # The rounds are equal, so that JAX's tables have reached their full size after the first.
    first, *_, last = (run(range(200 + start, 1200, 4)) for start in range(4))
    return (last - first) / 750


@needs_glibc
@pytest.mark.thorough
def test_shapes_leave_little_once_jax_has_cleared_its_caches(in_child):
    # `jnp.matmul` leaves over 1 kB, and the handle's bounded cache of plans is still filling.
    assert in_child(growth_per_shape) < 3000


def _quantized_product(x, w):
    return x @ mx.quantize(w, "mxfp4").T


def _grouped(a, b):
    return jblas.grouped_gemm(a, b, np.full(len(b), len(a) // len(b)))


def _gradient(a, b):
    return jax.grad(lambda a, b: jblas.gemm(a, b, activation="gelu").sum(), (0, 1))(a, b)


# Each function with the shapes of its operands at size n.
GROWING = {
    "gemm": (jblas.gemm, lambda n: [(n, n)] * 2),
    "gemm's gradient": (_gradient, lambda n: [(n, n)] * 2),
    "batched gemm": (jblas.gemm, lambda n: [(n * 8, 16, 16)] * 2),
    "MX": (_quantized_product, lambda n: [(n, n)] * 2),
    "grouped_gemm": (_grouped, lambda n: [(n, 256), (n // 64, 256, 256)]),
    "syrk": (jblas.syrk, lambda n: [(n, n)]),
    "symm": (jblas.symm, lambda n: [(n, n)] * 2),
    "trsm": (jblas.trsm, lambda n: [(n, n)] * 2),
    "symv": (jblas.symv, lambda n: [(n, n), (n,)]),
    "tbsv": (functools.partial(jblas.tbsv, diag="U"), lambda n: [(8, 100 * n), (100 * n,)]),
    "nrm2": (jblas.nrm2, lambda n: [(1000 * n,)]),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", GROWING)
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_memory_at_ten_times_the_size(backend, name):
    function, shapes = GROWING[name]

    def scratch_per_byte(n):
        operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes(n)]
        with jblas.use_backend(backend):
            memory = jax.jit(function).lower(*operands).compile().memory_analysis()
        data = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return memory.temp_size_in_bytes / data

    assert scratch_per_byte(10240) <= 1.05 * scratch_per_byte(1024) + 0.01
