"""Buffers, pointers, handle state and BLAS's edge cases."""

import concurrent.futures
import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import Buffer

NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


@pytest.fixture(params=["library", "xla", "device"])
def route(request):
    if request.param == "device":
        request.getfixturevalue("as_on_an_accelerator")
    with jblas.use_backend("xla" if request.param == "xla" else "auto"):
        yield


def test_a_current_mesh_does_not_move_an_eager_call(route):
    device = jax.devices()[1]
    with jax.set_mesh(jax.make_mesh((4,), ("x",))), jblas.Handle(jblas.Stream(device)) as h:
        x, y = Buffer(jnp.ones(4)), Buffer.zeros(4)
        h.saxpy(4, jnp.float32(2), x, 1, y, 1)
        norm, values = h.snrm2(4, y, 1), y.array()
    assert norm == 4 and values.tolist() == [2] * 4
    assert norm.devices() == values.devices() == {device}


def test_a_buffer_names_what_it_refuses():
    with pytest.raises(jblas.BlasError, match=r"device of a Buffer must be a jax\.Device"):
        Buffer(f32(1), device="cpu")
    with pytest.raises(jblas.BlasError, match="size must be an integer"):
        Buffer.zeros((3, 4))
    with pytest.raises(IndexError, match="index 3 is outside a Buffer of 3"):
        Buffer.zeros(3)[3]


@pytest.fixture
def compilations():
    seen = []

    def listen(event, seconds, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_buffer_and_the_arrays_around_it_are_independent(h, residence):
    for source in (f32(1, 2, 3), jnp.array([1.0, 2, 3])):
        x = Buffer(source)
        before, on_host = x.array(), np.asarray(x)
        h.sscal(3, 2.0, x, 1)
        h.sscal(2, 2.0, 1 + x, 1)
        for unchanged in (source, before, on_host):
            assert_array_equal(unchanged, [1, 2, 3])
        assert isinstance(x.array(), jax.Array)
        assert_array_equal(x.array(), [2, 8, 12])
    source = np.zeros(1024, np.float32)
    x = Buffer(source)
    source += 1
    assert not np.asarray(x).any()


def test_pointer_arithmetic_and_reading(residence):
    x = Buffer(np.arange(6, dtype=np.int32))
    assert (len(x + 2), (x + 2).nbytes, x + np.int64(3) - 1) == (4, 16, x + 2)
    assert ((x + 2)[1], x[-1], len(x + 6)) == (3, 5, 0)
    assert_array_equal((x + 2)[::-1], [5, 4, 3, 2])
    assert_array_equal(x[::-2], [5, 3, 1])
    with pytest.raises(IndexError):
        x[6]
    with pytest.raises(jblas.BlasError, match="outside"):
        (x - 1).array()


def test_a_buffer_copies_numpy_memory_in_its_own_order():
    a = np.arange(6.0).reshape(2, 3)
    assert_array_equal(Buffer(a), a.ravel())
    assert_array_equal(Buffer(np.asfortranarray(a)), a.T.ravel())
    assert_array_equal(Buffer(a.astype(">f8")), a.ravel())


def test_double_precision_needs_no_setting(h, route):
    assert not jax.config.jax_enable_x64
    x, y = Buffer(np.array([1 + 2.0**-40])), Buffer.zeros(1, "float64")
    h.daxpy(1, 1 + 2.0**-45, x, 1, y, 1)
    assert y.array().dtype == np.float64 and np.asarray(y)[0] == (1 + 2.0**-40) * (1 + 2.0**-45)
    total = h.ddot(1, x.array(), 1, np.ones(1), 1)
    assert total.dtype == np.float64 and float(total) == 1 + 2.0**-40
    assert (
        h.zdotc(1, np.array([1j]), 1, np.array([1 + 2.0**-40 + 0j]), 1).item().imag == -1 - 2.0**-40
    )


def test_every_kind_of_pointer_and_scalar(h, route):
    alphas = [
        2,
        2.0,
        np.float64(2),
        f32(2),
        jnp.float32(2),
        jnp.array([2.0]),
        Buffer(f32(0, 2)) + 1,
    ]
    for alpha in alphas:
        y = np.ones((2, 2), np.float32, order="F")
        h.saxpy(n=2, alpha=alpha, x=jnp.array([[1.0, 2], [3, 4]]), incx=2, y=y, incy=1)
        assert_array_equal(y, [[3, 1], [7, 1]])


def test_a_scalar_may_lie_in_the_vector_that_it_scales(h, route):
    x = Buffer(np.full(100, 2, np.float32))
    h.sscal(100, x, x, 1)
    assert_array_equal(x, np.full(100, 4))


def test_inputs_are_read_before_an_overlapping_output_is_written(h, route):
    x = Buffer(np.arange(40, dtype=np.float32))
    h.scopy(39, x, 1, x + 1, 1)
    assert_array_equal(x, [0, *range(39)])
    h.sswap(40, x, 1, x, 1)
    h.saxpy(40, 1.0, x, 1, x, 1)
    assert_array_equal(x, [0, *range(0, 78, 2)])
    a = np.arange(16, dtype=np.float32).reshape(4, 4)
    square = Buffer(a)
    h.sgemm("N", "N", 4, 4, 4, 1, square, 4, square, 4, 0, square, 4)
    assert_array_equal(square, (a @ a).ravel())
    h.sgeam("T", "N", 4, 4, 1, square, 4, 0, None, 4, square, 4)
    assert_array_equal(square, (a @ a).T.ravel())


def test_two_rows_of_one_matrix_swap(h, route):
    a = Buffer(np.arange(6, dtype=np.float32))
    h.sswap(2, a, 3, a + 2, 3)
    assert_array_equal(a, [2, 1, 0, 5, 4, 3])


def test_level_1_with_no_elements_or_no_increment(h, route):
    x, y = Buffer(f32(1, 2, 3)), Buffer(f32(10, 20, 30))
    h.saxpy(-1, 1.0, x, 1, y, 1)
    h.sscal(3, 5.0, x, -1)
    assert [h.isamax(0, None, 1), h.isamin(3, x, 0), h.sasum(3, x, -1), h.snrm2(3, x, 0)] == [0] * 4
    assert (h.sdot(-2, x, 1, y, 1), h.sdot(3, x + 1, 0, y, 1)) == (0, 120)
    h.saxpy(3, 1.0, x, 1, y, 0)
    assert_array_equal(y, [16, 20, 30])
    h.scopy(3, x, 1, y + 1, 0)
    assert_array_equal(y, [16, 3, 30])
    h.sswap(3, x, 1, y, 0)
    assert_array_equal([x, y], [[16, 1, 2], [3, 3, 30]])
    h.scopy(3, x, 0, y, 1)
    h.saxpy(3, 1.0, x + 1, 0, y, 0)
    assert_array_equal(y, [19, 16, 16])


@pytest.mark.parametrize("letter", "sz")
def test_what_a_zero_factor_multiplies_is_not_read(h, route, letter):
    dtype, n = {"s": np.float32, "z": np.complex128}[letter], 4
    nan, ones = np.full(n * n, NAN, dtype), np.ones(n * n, dtype)

    def results(call):
        dropped, kept = Buffer(nan), Buffer(ones)
        call(1, ones, 0, dropped)
        call(0, nan, 2, kept)
        return dropped[0].item(), kept[0].item()

    def f(name):
        return getattr(h, letter + name)

    for call in (
        lambda alpha, a, beta, c: f("gemm")("N", "T", n, n, n, alpha, a, n, a, n, beta, c, n),
        lambda alpha, a, beta, c: f("symm")("L", "U", n, n, alpha, a, n, a, n, beta, c, n),
        lambda alpha, a, beta, c: f("syrk")("L", "N", n, n, alpha, a, n, beta, c, n),
        lambda alpha, a, beta, c: f("gemv")("T", n, n, alpha, a, n, a, 1, beta, c, 1),
        lambda alpha, a, beta, c: f("gbmv")("N", n, n, 0, 3, alpha, a, n, a, 1, beta, c, 2),
        lambda alpha, a, beta, c: f("symv")("L", n, alpha, a, n, a, 1, beta, c, 1),
    ):
        assert results(call) == (n, 2)
    for matrix in (nan, None):
        b, c = Buffer(nan), Buffer(nan)
        f("trsm")("L", "L", "N", "N", n, n, 0, matrix, n, b, n)
        f("trmm")("R", "L", "T", "N", n, n, 0, matrix, n, matrix, n, c, n)
        assert not np.asarray(b).any() and not np.asarray(c).any()
    y = Buffer(ones)
    f("axpy")(n, 0, nan, 1, y, 1)
    f("syr")("L", n, 0, nan, 1, y, n)
    assert_array_equal(y, ones)


def test_nan_and_range_in_level_1(h, route):
    x = Buffer(f32(NAN, INF, 1))
    h.sscal(3, 0.0, x, 1)
    assert_array_equal(x, [NAN, NAN, 0])
    x = f32(5, NAN, INF, 0, NAN)
    assert (h.isamax(5, x, 1), h.isamin(5, x, 1), h.isamax(2, x[2:], 1)) == (2, 2, 1)
    assert h.icamax(2, np.array([5, 3 + 3j], np.complex64), 1) == 2
    assert np.isnan(h.snrm2(5, x, 1)) and h.snrm2(2, x[2:], 1) == INF
    for scale in (1e20, 1e-30):
        assert_allclose(h.snrm2(2, f32(3 * scale, 4 * scale), 1), 5 * scale, 1e-6)
    assert_allclose(h.dnrm2(2, np.array([3e200, 4e200]), 1), 5e200, 1e-15)
    half = np.full(4, 300, np.float16)
    assert h.dot_ex(4, half, "float16", 1, half, "float16", 1, "float32", "float32") == 360000


@pytest.mark.parametrize(
    "call",
    [
        lambda h, a, x: h.sger(2, 2, 1, f32(NAN, NAN), 1, x, 1, a, 2) or a[0],
        lambda h, a, x: h.ssyr("L", 2, 1, f32(0, NAN), 1, a, 2) or a[1],
        lambda h, a, x: h.sspr("L", 2, 1, f32(0, NAN), 1, a) or a[1],
        lambda h, a, x: h.ssyr2("L", 2, 1, x, 1, f32(1, NAN), 1, a, 2) or a[1],
        lambda h, a, x: h.sspr2("U", 2, 1, f32(NAN, 0), 1, f32(0, 0), 1, a) or a[1],
        lambda h, a, x: h.ssyr2("U", 2, 1, f32(0, 0), -1, f32(0, NAN), -1, a, 2) or a[2],
        lambda h, a, x: h.sgemv("N", 2, 2, 1, f32(NAN, 1, 1, 1), 2, x, 1, 0, a, 1) or a[0],
        lambda h, a, x: h.sgbmv("N", 2, 2, 0, 0, 1, f32(NAN, 1), 1, x, 1, 0, a, 1) or a[0],
        lambda h, a, x: h.sspmv("L", 2, 1, f32(1, NAN, 1), x, 1, 0, a, 1) or a[1],
        lambda h, a, x: h.strmv("L", "N", "N", 2, f32(1, NAN, 0, 1), 2, x, 1) or x[1],
        lambda h, a, x: h.stbsv("L", "N", "N", 2, 1, f32(1, NAN, 1, 0), 2, x, 1) or x[1],
        lambda h, a, x: h.strsm("L", "L", "N", "N", 2, 1, 1, f32(1, NAN, 0, 1), 2, x, 2) or x[1],
    ],
)
def test_nan_that_meets_a_zero_reaches_the_result(h, route, call):
    assert np.isnan(call(h, Buffer.zeros(4), Buffer(f32(0, 1))))


def test_empty_sums(h, route):
    y = Buffer(f32(7, 7))
    h.sgemv("N", 2, 0, 1, None, 2, None, 1, 0, y, 1)
    assert_array_equal(y, [7, 7])
    h.sgemm("N", "N", 2, 1, 0, 1, None, 2, None, 1, 2, y, 2)
    assert_array_equal(y, [14, 14])
    h.sgemm_batched("N", "N", 2, 1, 1, 1, [], 2, [], 1, 2, [], 2, 0)


def test_rotations(h):
    assert_allclose(h.srotg(3, -4.0), (-5, -5 / 3, -0.6, 0.8), 1e-6)
    assert_allclose(h.zrotg(Buffer(np.array([3j])), 4)[2:], (0.6, 0.8j), 1e-15)
    *_, param = h.drotmg(1.6e9, 8e8, 8, 7)
    assert_array_equal(param, [-1, 4096, -3584, 1792, 4096])
    x, y = np.array([8.0]), np.array([7.0])
    h.drotm(1, x, 1, y, 1, param)
    assert y[0] == 0
    h.drotm(1, x, 1, y, 1, [-1, 0, 1, 1, 0])
    assert x[0] == 0 != y[0]
    assert h.rotg_ex(3, 4, "float16", "float32", "float32")[2].dtype == np.float32


@pytest.mark.parametrize("count", [3, 40])
def test_strided_batches_share_inputs_and_interleave_outputs(h, route, count):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((4, 2)), rng.standard_normal((count, 3, 4))
    c = Buffer.zeros(2 * 3 * count, "float64")
    last = Buffer(b) + 12 * (count - 1)
    h.dgemm_strided_batched("N", "N", 2, 3, 4, 1, a, 2, 0, last, 4, -12, 0, c, 2 * count, 2, count)
    assert_allclose(np.asarray(c).reshape(3, count, 2), (b[::-1] @ a).transpose(1, 0, 2), 0, 1e-14)


def test_a_pointer_array_may_mix_buffers_and_numpy(h, route):
    shared, alone, on_host = Buffer.zeros(4), Buffer.zeros(1), f32(0)
    b = [f32(1), Buffer(f32(2)), jnp.array([3.0]), f32(4)]
    h.sgemm_batched(
        "N", "N", 1, 1, 1, 1, [f32(2)] * 4, 1, b, 1, 0, [shared + 3, on_host, alone, shared], 1, 4
    )
    assert_array_equal([*np.asarray(shared), on_host[0], alone[0]], [8, 0, 0, 2, 4, 6])


@pytest.mark.parametrize("is_ex", [False, True])
def test_grouped_batches(h, route, is_ex):
    rng = np.random.default_rng(1)
    m, n, k, sizes = [2, 5, 3], [3, 1, 2], [4, 2, 2], np.array([2, 0, 1], np.int32)
    groups = np.repeat(range(3), sizes)
    a = [rng.standard_normal((k[g], m[g]), np.float32) for g in groups]
    b = [rng.standard_normal((k[g], n[g]), np.float32) for g in groups]
    c = [Buffer(np.ones(m[g] * n[g], np.float32)) for g in groups]
    first = "NNN", "TTT", m, n, k, f32(1, 2, 3)
    if is_ex:
        matrices = a, "float32", m, b, "float32", n, [0, 1, 2], c, "float32", m
        h.gemm_grouped_batched_ex(*first, *matrices, 3, sizes, "32F")
    else:
        h.sgemm_grouped_batched(*first, a, m, b, n, [0, 1, 2], c, m, 3, sizes)
    for g, x, y, found in zip(groups, a, b, c, strict=True):
        assert_allclose(found, ((g + 1) * y.T.astype(float) @ x + g).ravel(), 0, 1e-5)


def test_copies_between_host_and_device(h, residence):
    a, x = np.arange(6, dtype=np.int16), Buffer.zeros(8, "int16")
    h.set_matrix(2, 2, a, 3, x + 1, 4)
    assert_array_equal(x, [0, 0, 1, 0, 0, 3, 4, 0])
    h.get_vector(3, x + 2, 2, a, 1)
    assert_array_equal(a, [1, 0, 4, 3, 4, 5])


def layer(a, x, alpha, letter="s"):
    with jblas.Handle() as h:
        matrix, y = Buffer(a), Buffer.zeros(7, a.dtype)
        getattr(h, f"{letter}gemv")("T", 2, 3, alpha, matrix + 1, 3, x, -1, 0, y, 2)
        getattr(h, f"{letter}trsv")("L", "N", "U", 3, matrix, 3, y, 2)
        return getattr(h, f"{letter}nrm2")(3, y, 2)


def plain_layer(a, x, alpha):
    a = a.reshape(3, 3).T
    return jnp.linalg.norm(
        jnp.linalg.solve(jnp.tril(a, -1) + jnp.eye(3), alpha * a[1:].T @ x[::-1])
    )


def test_the_same_code_runs_eagerly_and_under_transformations():
    a, x = jnp.arange(9.0) / 9, jnp.array([1.0, -2.0])
    expected = plain_layer(a, x, 0.5)
    for function in (layer, jax.jit(layer)):
        assert_allclose(function(a, x, 0.5), expected, 1e-6)
    assert_allclose(jax.vmap(layer, (None, None, 0))(a, x, jnp.array([0.5, 1]))[0], expected, 1e-6)
    found, wanted = (jax.grad(f, (0, 1, 2))(a, x, 0.5) for f in (layer, plain_layer))
    for got, want in zip(found, wanted, strict=True):
        assert_allclose(got, want, 1e-5, 1e-6)


@pytest.mark.filterwarnings("error")
def test_double_precision_under_transformations():
    a, x = Buffer(np.arange(9) / 9).array(), Buffer(np.array([1.0, -2.0])).array()
    found = [jax.jit(lambda a: layer(a, x, 0.5, "d"))(a)]
    found.append(jax.jit(jax.grad(lambda a: layer(a, x, 0.5, "d")))(a))
    found.append(jax.grad(lambda a: layer(a, x, 0.5, "d"))(a))
    found.append(jax.vmap(lambda s: layer(a, x, s, "d"))(jnp.array([0.5])))
    with jax.enable_x64(True):
        value, gradient = jax.value_and_grad(plain_layer)(a, x, 0.5)
    for got, want in zip(found, (value, gradient, gradient, value), strict=True):
        assert got.dtype == np.float64
        assert_allclose(got, want, 0, 1e-14)


def test_an_outer_buffer_can_be_read_under_jit(h, residence):
    outer = Buffer(f32(1, 2))
    assert jax.jit(lambda x: h.sdot(2, outer, 1, x, 1))(jnp.ones(2)) == 3


def test_the_math_mode_sets_the_precision(h):
    def precision(call=lambda a, c: h.sgemm("N", "N", 2, 2, 2, 1, a, 2, a, 2, 0, c, 2)):
        text = str(jax.make_jaxpr(lambda a: call(a, Buffer(a)))(jnp.ones(4)))
        return text.split("precision=")[1].split(")")[0].split(",")[0]

    def ex(compute):
        t = "float32"
        return lambda a, c: h.gemm_ex("N", "N", 2, 2, 2, 1, a, t, 2, a, t, 2, 0, c, t, 2, compute)

    with jax.default_matmul_precision("bfloat16"):
        assert (h.get_math_mode(), precision()) == ("DEFAULT_MATH", "full")
    assert precision(ex("32F_FAST_16BF")) == "bf16"
    h.set_math_mode("tf32")
    assert (h.get_math_mode(), precision()) == ("TF32_TENSOR_OP_MATH", "tf32")
    assert (precision(ex("32F")), precision(ex("32F_PEDANTIC"))) == ("tf32", "full")


def test_the_stream_sets_the_device(h, residence):
    device, x = jax.devices()[2], Buffer(f32(3, 4))
    assert h.get_stream().device == x.device == jax.devices()[0]
    h.set_stream(stream := jblas.Stream(device))
    h.sscal(2, jnp.float32(2), x, 1)
    norm = h.snrm2(2, x, 1)
    stream.synchronize()
    assert norm.is_ready() and norm == 10 and h.get_stream() is stream
    assert norm.devices() == x.array().devices() == {device}


def test_the_workspace_caps_scratch_memory(h):
    def product(a):
        c = Buffer(a)
        h.sgemm("N", "N", 256, 256, 256, 1, a, 256, a, 256, 0, c, 256)
        return c.array()

    a = jnp.ones(256 * 256)
    scratch = {}
    for cap in (None, 0):
        h.set_workspace(cap)
        compiled = jax.jit(lambda a: product(a)).lower(a).compile()
        scratch[cap] = compiled.memory_analysis().temp_size_in_bytes
        assert_array_equal(compiled(a), 256 * a)
    [choice] = jblas.explain(product, a).choices
    is_library = choice.kernel == "openblas"
    assert is_library or (scratch[0] < scratch[None] and "scratch" in choice.declined["blocked"])
    h.set_stream(None)
    assert h.get_workspace() is None


def test_new_sizes_and_offsets_compile_nothing(h, compilations):
    a = Buffer(np.eye(64) + 1)
    h.dnrm2(1, a, 1), h.idamax(1, a, 1)
    del compilations[:]
    for n in range(2, 12):
        h.dgemm("N", "T", n, n, n + 1, 1, a + n, 64, a + 32, 64, 1, a + 50, 64)
        h.dtrsm("R", "L", "T", "U", n, n, 1, a, 64, a + 16, 64)
        h.dsyrk("L", "N", n, 3, 1, a + 20, 64, 1, a + 40, 64)
        h.dger(n, n, 1, a, 1, a + 64 * 63, 1, a + 64 * 20, 64)
        h.dnrm2(n, a + n, n), h.idamax(n, a, 2), h.idamin(n, a, 2)
    assert not compilations


def test_new_offsets_compile_nothing_on_a_device(h, as_on_an_accelerator, compilations):
    x = Buffer.zeros(1 << 16)
    h.saxpy(5, 2.0, x, 2, x + 100, 3)
    del compilations[:]
    address = x.memory.data.unsafe_buffer_pointer()
    h.saxpy(5, 3.0, x + 7, 2, x + 1000, 3)
    assert not compilations and x.memory.data.unsafe_buffer_pointer() == address


def test_a_call_copies_only_its_part_of_a_large_buffer(h):
    a = Buffer.zeros(2048 * 2048)

    def calls():
        h.sgemm("N", "N", 4, 4, 4, 1, a, 2048, a + 4, 2048, 1, a + 8, 2048)
        h.sdgmm("L", 4, 2048, a, 2048, a + 5, 1, a + 16, 2048)

    calls()
    tracemalloc.start()
    calls()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 100


def test_handles_on_several_threads(residence):
    shared = Buffer(np.ones(64 * 64))

    def work(number):
        c, twice = Buffer.zeros(64 * 64, "float64"), Buffer.zeros(64 * 64, "float64")
        with jblas.Handle() as h:
            for _ in range(20):
                h.dgemm("N", "N", 64, 64, 64, number, shared, 64, shared, 64, 1, c, 64)
                h.dgeam("N", "T", 64, 64, 1, c, 64, 1, c, 64, twice, 64)
            return float(h.dasum(64 * 64, twice, 1))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [40 * 64**3 * number for number in range(8)]


@pytest.mark.thorough
def test_many_calls_and_shapes_leak_nothing(h):
    x = Buffer.zeros(4096)

    def calls(sizes):
        for n in sizes:
            h.saxpy(n, 1.0, x, 1, x + 2048, 1)
            h.sdot(n, x, 1, x, 1)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before, after = calls(range(300, 1000)), calls(1000 + i // 50 for i in range(50_000))
    tracemalloc.stop()
    assert after - before < 200_000
