"""The quantiser and the integer product on each instruction set, and reads at the edges."""

import ctypes
import mmap

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import mx
from jblas.check.kernels import kernel_error, only
from jblas.check.problem import Problem, mx_values
from jblas.check.quantize import QUANTIZE_CASES
from jblas.lowering.cpu import integer, machine

each_byte_machine = pytest.mark.parametrize(
    "each_machine", ["host", "no AVX-512", "no byte dots", "only AVX2"], indirect=True
)


@pytest.mark.thorough
@pytest.mark.parametrize("each_machine", ["no AVX-512", "portable"], indirect=True)
@pytest.mark.parametrize("problem", QUANTIZE_CASES[1::3], ids=str)
def test_quantizer(each_machine, problem):
    assert kernel_error("quantize", problem) <= 1


def product(x, w):
    with only("integer"):
        return np.asarray(jax.jit(lambda x, w: x @ w.T)(x, w))


@each_byte_machine
@pytest.mark.parametrize("format", ["mxfp4", "mxint8"])
def test_whole_blocks_of_every_code_are_exact(each_machine, format):
    """Blocks of the extreme codes would saturate sums of 16 bits."""
    parts = [
        (
            np.arange(n, dtype=np.uint8).repeat(32).reshape(n, 32),
            np.full((n, 1), 127, np.uint8),
            name,
        )
        for name, n in (("mxint8", 256), (format, 16 if format == "mxfp4" else 256))
    ]
    x, w = (mx_values(*part, 1) for part in parts)
    assert_array_equal(product(*(mx.from_codes(*part) for part in parts)), x @ w.T)


@pytest.mark.thorough
@each_byte_machine
@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 203, 2500, "mxint8", "mxfp4", "NT", special="nonfinite"),
        Problem(1100, 99, 333, "mxfp4", "mxint8", "NN", special="zeros"),
        Problem(95, 33, 5000, "mxint8", "mxfp4", "NT"),
    ],
    ids=str,
)
def test_integer_cases(each_machine, problem):
    assert kernel_error("integer", problem) <= 1


# Without a byte dot product, the kernel does not take MXINT8 weights.
@pytest.mark.parametrize("format", ["mxfp4"] + ["mxint8"] * machine.host().has_byte_dot)
def test_integer_product_at_the_edges_of_its_scales(format):
    least, greatest = integer._ORDINARY_SCALES
    edges = [0, least - 1, least, 127, greatest, greatest + 1, 200, 254]
    for x_scale, w_scale in np.ndindex(len(edges), len(edges)):
        parts = [
            (np.full((1, 64), code, np.uint8), np.full((1, 2), edges[scale], np.uint8), name)
            for code, scale, name in ((127, x_scale, "mxint8"), (7, w_scale, format))
        ]
        x, w = (mx_values(*part, 1) for part in parts)
        with np.errstate(over="ignore"), only("integer"):
            got = mx.from_codes(*parts[0]) @ mx.from_codes(*parts[1]).T
            assert_allclose(got, np.float32(x @ w.T), rtol=0, atol=2.0**-126)


def before_a_guard_page(x):
    """Copies an array so that reading past its end ends the process."""
    x, page = np.asarray(x), mmap.PAGESIZE
    assert x.nbytes % 64 == 0, "JAX would copy memory that is less well aligned"
    end = -(-x.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, end + page), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + end), page, 0) == 0
    copy = memory[end - x.nbytes : end].view(x.dtype).reshape(x.shape)
    copy[...] = x
    placed = jax.device_put(copy)
    assert placed.unsafe_buffer_pointer() == copy.ctypes.data
    return placed


@pytest.mark.thorough
@pytest.mark.parametrize("each_machine", ["host", "no AVX-512"], indirect=True)
@pytest.mark.parametrize(
    ("kernel", "a", "b", "trans"),
    [
        ("integer", "mxint8", "mxfp4", "NT"),
        ("skinny", "mxfp6_e2m3", "nvfp4", "NT"),
        ("skinny", "nvfp4", "mxfp6_e3m2", "NN"),
        ("small", "float32", "float32", "NN"),
        ("small", "bfloat16", "float16", "TT"),
        ("blocked", "nvfp4/free", "nvfp4", "TN"),
    ],
)
def test_products_read_nothing_past_their_operands(each_machine, kernel, a, b, trans):
    problem = Problem(3, 37, 70, a, b, trans, batch_a=(64,), batch_b=(64,))
    with only(kernel):
        inputs = jax.tree.map(before_a_guard_page, problem.inputs())
        assert problem.error(jax.jit(lambda x: problem.compute(x))(inputs)) <= 1


@pytest.mark.parametrize("shape", [(3, 32), (3, 32, 5)])
def test_the_quantizer_reads_nothing_past_its_operand(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    with jblas.use_backend("xla"):
        wanted = mx.quantize(x, "mxfp4", 1)
    assert_array_equal(mx.quantize(before_a_guard_page(x), "mxfp4", 1).codes, wanted.codes)


def test_mxint8_rows_get_the_integer_kernel():
    x, w = (mx.quantize(np.ones((16, 64), "float32"), name) for name in ("mxint8", "mxfp4"))
    (choice,) = jblas.explain(lambda x, w: x @ w.T, x, w).choices
    host = machine.host()
    assert (choice.kernel == "integer") == (host.has_avx2 or host.has_byte_dot)
