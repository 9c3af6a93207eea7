"""Bad input gets a status and the argument's name, and nothing is written."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jblas
from jblas import Buffer, Status

ONES = np.ones(16, np.float32)
READ_ONLY = np.frombuffer(ONES.tobytes(), np.float32)
GEMM = {"transa": "N", "transb": "N", "m": 4, "n": 4, "k": 4, "alpha": 1, "beta": 0}
GEMM |= {"A": ONES, "lda": 4, "B": ONES, "ldb": 4, "ldc": 4}


def refusal(call):
    c = Buffer(np.arange(16, dtype=np.float32))
    with pytest.raises(jblas.BlasError) as raised:
        call(c)
    assert_array_equal(c, np.arange(16))
    assert raised.value.argument in str(raised.value)
    return raised.value.status, raised.value.argument


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("transa", "X"),
        ("transb", 0),
        ("m", -1),
        ("n", 4.0),
        ("k", np.ones(2)),
        ("lda", 3),
        ("ldc", 0),
        ("alpha", 1j),
        ("alpha", "1"),
        ("beta", None),
        ("beta", np.ones(1)),
        ("A", ONES[:15]),
        ("A", ONES.astype(np.float64)),
        ("A", np.ones(32, np.float32)[::2]),
        ("B", None),
        ("B", ONES.tolist()),
        ("B", Buffer(ONES) + 1),
        ("B", Buffer(ONES) - 1),
        ("C", jnp.asarray(ONES)),
        ("C", READ_ONLY),
    ],
)
def test_a_bad_argument(h, residence, argument, value):
    h.sgemm(**GEMM, C=Buffer(ONES))
    found = refusal(lambda c: h.sgemm(**{**GEMM, "C": c, argument: value}))
    assert found == (Status.INVALID_VALUE, argument)


def grouped(h, c, lda=(2, 2), sizes=(1, 1), second=4):
    both = [2, 2]
    arrays = [ONES] * 2, lda, [ONES] * 2, both, [0, 0], [c, c + second], both
    h.sgemm_grouped_batched("NN", "NN", both, both, both, [1, 1], *arrays, 2, sizes)


def batched(h, c, count=2):
    h.sgemm_batched("N", "N", 2, 2, 2, 1, [ONES] * 2, 2, [ONES] * 2, 2, 0, c, 4, count)


def strided(h, c, stride, count=2):
    h.sgemm_strided_batched("N", "N", 2, 2, 2, 1, ONES, 2, 0, ONES, 2, 0, 0, c, 4, stride, count)


@pytest.mark.parametrize(
    ("argument", "call"),
    [
        ("incx", lambda h, c: h.sgemv("N", 2, 2, 1, ONES, 2, ONES, 0, 0, c, 1)),
        ("y", lambda h, c: h.saxpy(9, 1, ONES, 1, c, -2)),
        ("y", lambda h, c: h.sswap(4, c, 1, Buffer.zeros(3), 1)),
        ("y", lambda h, c: h.saxpy(3, 1, ONES, 1, c, 2**62)),
        ("param", lambda h, c: h.srotm(2, c, 1, c + 2, 1, [-1, 0])),
        ("trans", lambda h, c: h.cherk("L", "T", 1, 1, 1, None, 1, 0, None, 1)),
        ("C", lambda h, c: strided(h, c, 0)),
        ("C", lambda h, c: strided(h, c, 3)),
        ("C", lambda h, c: strided(h, c, 2, count=3)),
        ("C", lambda h, c: strided(h, c, 2, count=10**15)),
        ("C", lambda h, c: strided(h, c, 0, count=10**15)),
        ("batch_count", lambda h, c: strided(h, c, 8, count=-1)),
        ("C", lambda h, c: batched(h, [c, c + 5])),
        ("C", lambda h, c: batched(h, [c, c + 11])),
        ("C", lambda h, c: batched(h, c)),
        ("C", lambda h, c: batched(h, [c])),
        ("C", lambda h, c: batched(h, [(x := ONES.copy()), x[1:]])),
        ("C", lambda h, c: grouped(h, c, second=3)),
        ("lda", lambda h, c: grouped(h, c, lda=(2, 1))),
        ("lda", lambda h, c: grouped(h, c, lda=2)),
        ("group_size", lambda h, c: grouped(h, c, sizes=(1, -1))),
        ("A", lambda h, c: grouped(h, c, sizes=(1, 2))),
        ("C", lambda h, c: jax.jit(lambda a: h.sgemm(**GEMM | {"A": a}, C=c))(ONES)),
        ("x", lambda h, c: jax.grad(lambda a: h.sscal(1, a, c, 1))(1.0)),
        ("x", lambda h, c: jax.jit(lambda: h.sscal(1, 2, ONES.copy(), 1))()),
        ("n", lambda h, c: jax.jit(lambda n: h.snrm2(n, c, 1))(1)),
        ("mode", lambda h, c: h.set_math_mode("fast")),
        ("nbytes", lambda h, c: h.set_workspace(-1)),
        ("stream", lambda h, c: h.set_stream(jax.devices()[0])),
        ("x", lambda h, c: h.set_vector(2, np.ones(2), 1, c, 1)),
    ],
)
def test_invalid_values(h, residence, argument, call):
    assert refusal(lambda c: call(h, c)) == (Status.INVALID_VALUE, argument)


def test_unsupported_types(h):
    def gemm_ex(c, b="float32", out="float32", compute="32F"):
        h.gemm_ex("N", "N", 1, 1, 1, 1, ONES, "float32", 1, ONES, b, 1, 0, c, out, 1, compute)

    assert refusal(lambda c: gemm_ex(c, b="float16")) == (Status.NOT_SUPPORTED, "B_type")
    assert refusal(lambda c: gemm_ex(c, out="float64")) == (Status.NOT_SUPPORTED, "C_type")
    assert refusal(lambda c: gemm_ex(c, compute="64F")) == (Status.NOT_SUPPORTED, "compute_type")
    assert refusal(lambda c: gemm_ex(c, compute="33F")) == (Status.INVALID_VALUE, "compute_type")
    assert refusal(lambda c: gemm_ex(c, b="floaty")) == (Status.INVALID_VALUE, "B_type")


def test_a_destroyed_handle():
    with jblas.Handle() as h:
        pass
    for call in (lambda c: h.sscal(1, 2, c, 1), lambda _: h.destroy(), lambda _: h.get_stream()):
        assert refusal(call) == (Status.NOT_INITIALIZED, "handle")


def test_a_backend_that_cannot_run_the_call_leaves_the_buffer(h, as_on_an_accelerator):
    c = Buffer(ONES)
    with jblas.use_backend("pallas"), pytest.raises(jblas.BlasError, match="pallas") as raised:
        h.sgemm(**GEMM, C=c)
    assert raised.value.status is Status.NOT_SUPPORTED
    assert_array_equal(c, ONES)


def test_a_buffer_that_has_outlived_its_jit(h):
    leaked = []
    jax.jit(lambda x: leaked.append(Buffer(x)))(ONES)
    assert refusal(lambda c: h.scopy(1, leaked[0], 1, c, 1)) == (Status.INVALID_VALUE, "x")


def test_the_error_names_the_routine_and_survives_pickling(h):
    with pytest.raises(jblas.BlasError) as raised:
        h.sgemm(**GEMM | {"lda": 1}, C=None)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert str(copy) == "sgemm: lda must be at least 4, got 1 (INVALID_VALUE)"
    with pytest.raises(TypeError, match=r"sscal\(.*missing.*incx"):
        h.sscal(1, 1, ONES)
