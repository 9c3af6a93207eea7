"""Quantisation and its inverse, bit for bit against gfloat."""

import math
import pickle
from fractions import Fraction

import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mx_oracles import ELEMENTS, ORACLES
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import mx
from jblas.check.problem import mx_values

each_ocp_format = pytest.mark.parametrize("format", ORACLES)
each_format = pytest.mark.parametrize("format", ELEMENTS)
each_quantizer = pytest.mark.parametrize(
    "backend", ["native", pytest.param("xla", marks=pytest.mark.thorough)]
)


def block_of(format):
    return 16 if format == "nvfp4" else 32


def thorough(*values):
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


def oracle_scale(block, element, rule):
    if rule == "floor":
        return gfloat.compute_scale_amax(element.emax, block)
    ratio = Fraction(np.abs(block).max()) / Fraction(element.max)
    return next((2.0**e for e in range(-127, 127) if ratio <= Fraction(2) ** e), 2.0**127)


def samples(format, dtype):
    """Rows of 70: random ones across the whole range, then every element value and every tie."""
    rng, element, info = np.random.default_rng(0), ELEMENTS[format], jnp.finfo(dtype)
    exponents = rng.integers(max(info.minexp - info.nmant, -160), min(info.maxexp, 128) - 4, 40)
    spread = 2.0 ** rng.integers(-12, 1, (40, 70))
    random = rng.standard_normal((40, 70)) * spread * 2.0 ** exponents[:, None]
    values = gfloat.decode_ndarray(element, np.arange(2**element.k))
    values = np.unique(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    nudged = [ties * (1 + sign * float(info.eps)) for sign in (-1, 1)]
    exact = np.resize(np.concatenate([values, ties, *nudged, [-0.0]]), (16, 70))
    exact[:, ::32] = element.max
    exact[::5, ::32] = element.max * (1 + float(info.eps))
    return np.concatenate([random, exact / 4, np.zeros((1, 70))]).astype(dtype)


@each_ocp_format
@pytest.mark.parametrize("rule", ["floor", "rceil"])
@pytest.mark.parametrize("dtype", ["float32", *thorough("bfloat16", "float16", "float64")])
@each_quantizer
def test_quantize_matches_gfloat(backend, format, rule, dtype):
    x, oracle = samples(format, dtype), ORACLES[format]
    with jax.enable_x64(dtype == "float64"), jblas.use_backend(backend):
        w = mx.quantize(x, format, scale_rule=rule)
        codes, scales, values = map(np.asarray, (w.codes, w.scales, mx.dequantize(w)))
    for row, start in np.ndindex(len(x), 3):
        where = row, slice(32 * start, 32 * start + 32)
        block = x[where].astype(np.float64)
        scale = oracle_scale(block, oracle.etype, rule)
        encoded = list(gfloat.encode_block(oracle, scale, block / scale))
        assert [scales[row, start], *codes[where]] == encoded
        decoded = np.array(list(gfloat.decode_block(oracle, encoded)), np.float32)
        assert_array_equal(values[where].view("uint32"), decoded.view("uint32"))


def every_code_at_every_scale(format):
    count = 2 ** ORACLES[format].etype.k
    codes = np.tile(np.resize(np.arange(count, dtype=np.uint8), 256), (256, 1))
    return codes, np.tile(np.arange(256, dtype=np.uint8)[:, None], 8)


@each_ocp_format
def test_dequantize_every_code_at_every_scale(format, x64):
    codes, scales = every_code_at_every_scale(format)
    oracle, w = ORACLES[format], mx.from_codes(codes, scales, format)
    elements = gfloat.decode_ndarray(oracle.etype, codes.astype(int))
    exact = elements * gfloat.decode_ndarray(oracle.stype, scales[:, :1].astype(int))
    assert_array_equal(mx_values(codes, scales, format, 1), exact)
    assert_array_equal(mx.dequantize(w, jnp.float64), exact)
    with np.errstate(over="ignore"):
        assert_array_equal(mx.dequantize(w), exact.astype(np.float32))


@pytest.mark.parametrize(
    ("rule", "exponents"), [("floor", [0, 0, 0]), ("rceil", [0, 1, 1])], ids=["floor", "rceil"]
)
def test_scale_rules_on_known_values(rule, exponents):
    w = mx.quantize(np.float32([[5], [6.5], [7.5]]), "mxfp4", scale_rule=rule)
    assert_array_equal(w.scales[:, 0].astype(int) - 127, exponents)


@each_format
@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        ("rceil", "float32"),
        *(
            pytest.param(*pair, marks=pytest.mark.thorough)
            for pair in [("floor", "float32"), ("rceil", "float16"), ("best", "bfloat16")]
        ),
    ],
)
def test_finite_input_stays_finite(format, rule, dtype):
    x = jnp.array([1, -1], dtype) * jnp.finfo(dtype).max
    values = mx.dequantize(mx.quantize(x, format, scale_rule=rule), dtype)
    assert_allclose(values.astype("float32"), x.astype("float32"), rtol=0.25)


@each_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_input_spoils_only_its_block(format, bad):
    w, block = mx.quantize(jnp.full(64, 21 / 16).at[3].set(bad), format), block_of(format)
    assert w.scales[0] == (0x7F if format == "nvfp4" else 255)
    assert_allclose(mx.dequantize(w), [np.nan] * block + [21 / 16] * (64 - block), rtol=0.15)


@each_format
@pytest.mark.parametrize("axis", [1, *thorough(0, -1)])
def test_codes_and_scales_round_trip(format, axis):
    rng, shape = np.random.default_rng(0), [33, 70, 5]
    codes = rng.integers(0, 2 ** ELEMENTS[format].k, shape, np.uint8)
    codes[..., :2] = codes[:20] = codes[:, :40] = 0
    shape[axis] = math.ceil(shape[axis] / block_of(format))
    scales = rng.integers(0, 256, shape, np.uint8)
    w = mx.from_codes(codes, scales, format, axis)
    assert (w.shape, w.format, w.axis) == (codes.shape, format, axis % 3)
    for same in (w, jax.jit(lambda w: w)(w), pickle.loads(pickle.dumps(w)), w.T.T, w.mT.mT):
        assert_array_equal(same.codes, codes)
        assert_array_equal(same.scales, scales)
    assert_array_equal(w.T.codes, codes.T)
    assert_array_equal(w.mT.scales, scales.mT)
    assert (w.T.axis, w.mT.axis) == (2 - w.axis, [0, 2, 1][w.axis])


@each_format
@each_quantizer
def test_stochastic_rounding_is_unbiased(backend, format):
    element, count = ELEMENTS[format], 20_000
    step = element.smallest_subnormal
    x = np.float32([element.max, 0, 1.5, -1.3, -1.3, 0.77, step * 0.4, -step / 20, step * 1e-9])
    with jblas.use_backend(backend):
        w = mx.quantize(np.tile(x, (count, 1)), format, key=jax.random.key(0))
    values = gfloat.decode_ndarray(element, np.asarray(w.codes, int))
    assert_allclose(mx.dequantize(w), values, rtol=2e-7)
    neighbours = (gfloat.RoundMode.TowardNegative, gfloat.RoundMode.TowardPositive)
    low, high = (gfloat.round_ndarray(element, x.astype(np.float64), mode) for mode in neighbours)
    assert ((values == low) | (values == high)).all()
    # Five standard errors, at most.
    assert (np.abs(values.mean(0) - x) <= 2.5 * (high - low) / count**0.5).all()
    assert abs(np.corrcoef(values[:, 3], values[:, 4])[0, 1]) < 5 / count**0.5


@pytest.mark.parametrize("format", ["mxfp4", "mxint8", "nvfp4"])
def test_stochastic_rounding_of_a_largest_element_is_unbiased(format):
    """No block saturates under the default rule, whatever its scale."""
    x, count = np.float32(2 ** np.linspace(0, 1, 23))[:, None], 20_000
    w = mx.quantize(np.tile(x, (count, 1, 1)), format, key=jax.random.key(1))
    values = np.asarray(mx.dequantize(w), np.float64)
    assert (np.abs(values.mean(0) - x) <= 2.5 * np.ptp(values, 0) / count**0.5 + 1e-6).all()


def blocks_to_search(block):
    """Normal, uniform and heavy-tailed blocks, and some with one value that barely leads."""
    rng = np.random.default_rng(0)
    shape = 60, block
    nearly_flat = rng.uniform(0, 0.2, shape) + (np.arange(block) == 0)
    kinds = [rng.normal(size=shape), rng.uniform(-1, 1, shape), rng.standard_t(3, shape)]
    scaled = np.concatenate(kinds) * 2 ** rng.uniform(-3, 3, (180, 1))
    return np.float32(np.concatenate([scaled, nearly_flat]))


@each_format
@each_quantizer
def test_best_has_the_least_error_of_all_scales(backend, format):
    x, element = blocks_to_search(block_of(format)), ELEMENTS[format]
    with jblas.use_backend(backend):
        w = mx.quantize(x, format, scale_rule="best")
    if format == "nvfp4":
        scales = gfloat.decode_ndarray(ELEMENTS["mxfp8_e4m3"], np.arange(8, 127))
        scales *= float(w.tensor_scale)
    else:
        scales = 2.0 ** np.arange(-30, 12)
    scales = scales[:, None, None]
    tried = gfloat.round_ndarray(element, x / scales, sat=True) * scales
    found = mx_values(np.asarray(w.codes), np.asarray(w.scales), format, 1, w.tensor_scale)
    assert_allclose(((found - x) ** 2).sum(-1), ((tried - x) ** 2).sum(-1).min(0), rtol=1e-5)


@each_quantizer
@pytest.mark.parametrize("dtype", ["float32", *thorough("bfloat16", "float16", "float64")])
def test_nvfp4_follows_nvidias_recipe(backend, dtype):
    rng, e4m3, e2m1 = np.random.default_rng(0), ELEMENTS["mxfp8_e4m3"], ELEMENTS["nvfp4"]
    x = (rng.standard_normal((50, 5, 16)) * 2 ** rng.uniform(-14, 8, (50, 5, 1))).astype(dtype)
    x[0, 1] = x[:, 4, 6:] = 0
    with jax.enable_x64(dtype == "float64"), jblas.use_backend(backend):
        w = mx.quantize(x.reshape(50, 80)[:, :70], "nvfp4")
    exact = x.astype(np.float64)
    tensor_scale = np.float32(np.abs(exact).max() / (6 * 448))
    assert w.tensor_scale.shape == () and w.tensor_scale == tensor_scale

    largest = np.abs(exact).max(-1, keepdims=True)
    wanted = largest / 6 / tensor_scale
    scales = np.asarray(w.scales).view(jnp.float8_e4m3fn).astype(np.float64)[..., None]
    codes = gfloat.decode_ndarray(e2m1, np.asarray(w.codes, int))
    quotients = (exact / np.maximum(scales, 2.0**-6) / tensor_scale).reshape(50, 80)[:, :70]
    # The divisions are in float32, which may move a near tie to either side.
    for element, got, x in [
        (e4m3, scales, np.where(largest == 0, 0, wanted.clip(2.0**-6, 448))),
        (e2m1, codes, quotients),
    ]:
        low, high = (gfloat.round_ndarray(element, x * (1 + e), sat=True) for e in (-2e-7, 2e-7))
        assert ((got == low) | (got == high)).all()


@pytest.mark.parametrize("tensor_scale", [1, -0.3, 1e-42, 3e-38, 2e37, 0, np.inf])
def test_nvfp4_every_code_at_every_scale(tensor_scale, x64):
    codes = np.tile(np.arange(16, dtype=np.uint8), (256, 1))
    scales = np.arange(256, dtype=np.uint8)[:, None]
    w = mx.from_codes(codes, scales, "nvfp4", tensor_scale=np.float32(tensor_scale))
    assert np.asarray(w.tensor_scale) == np.float32(tensor_scale)
    factors = gfloat.decode_ndarray(ELEMENTS["mxfp8_e4m3"], scales.astype(int))
    with np.errstate(over="ignore", invalid="ignore"):
        exact = gfloat.decode_ndarray(ELEMENTS["nvfp4"], codes.astype(int)) * factors
        exact *= float(np.float32(tensor_scale))
        assert_array_equal(mx.dequantize(w, jnp.float64), exact)
        assert_allclose(mx.dequantize(w), exact.astype(np.float32), rtol=2e-7, atol=2.0**-149)


@pytest.mark.parametrize("size", [0, 1e-40, 1e-36, 1e37])
def test_nvfp4_of_any_size(size):
    x = np.float32(np.linspace(-1, 1, 32) * size)
    assert_allclose(mx.dequantize(mx.quantize(x, "nvfp4")), x, atol=max(size / 5, 2.0**-133))


@pytest.mark.thorough
@pytest.mark.parametrize("format", ["mxfp6_e3m2", "mxint8", "nvfp4"])
@pytest.mark.parametrize(("dtype", "rule"), [("float64", "best"), ("float8_e4m3fn", "rceil")])
def test_the_cpu_kernel_rounds_as_the_reference_does(x64, format, dtype, rule):
    x, results = np.random.default_rng(0).standard_normal((70, 19)).astype(dtype), []
    for backend in ("native", "xla"):
        with jblas.use_backend(backend):
            w = mx.quantize(x, format, int(format != "nvfp4"), rule, jax.random.key(0))
            results.append(jax.tree.leaves(w))
    for got, wanted in zip(*results, strict=True):
        assert_array_equal(got, wanted)


@pytest.mark.parametrize("backend", ["auto", "xla", "native", "pallas", "interpret"])
def test_quantize_runs_under_every_backend(backend):
    with jblas.use_backend(backend):
        w = mx.quantize(np.float32([[6, -1.1, 0]]), "mxfp4")
    assert_array_equal(w.codes, [[7, 10, 0]])


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4"])
@pytest.mark.parametrize("shape", [(0, 40), (3, 0)])
def test_empty_arrays(format, shape):
    w = mx.quantize(np.ones(shape, "float32"), format, key=jax.random.key(0))
    assert w.shape == w.codes.shape == mx.dequantize(w).shape == shape


def test_vmap_over_keys():
    x, keys = jnp.linspace(0, 1, 70), jax.random.split(jax.random.key(0), 3)
    mapped = jax.vmap(lambda key: mx.quantize(x, "mxfp4", key=key))(keys)
    assert_array_equal(mapped.codes, [mx.quantize(x, "mxfp4", key=key).codes for key in keys])
    assert (mapped.codes[0] != mapped.codes[1]).any()


def test_zero_blocks_keep_any_scale_byte():
    scales = np.arange(256, dtype=np.uint8)[:, None]
    w = mx.from_codes(np.zeros((256, 32), np.uint8), scales, "mxfp4")
    assert_array_equal(w.scales, scales)
    assert_array_equal(mx.dequantize(w)[:, 0], [0] * 255 + [np.nan])


def test_from_codes_takes_the_element_types():
    codes = jnp.array([[0.5, -6, 3]], jnp.float4_e2m1fn)
    w = mx.from_codes(codes, jnp.array([[4]], jnp.float8_e8m0fnu), "mxfp4")
    assert_array_equal(mx.dequantize(w), [[2, -24, 12]])
    w = mx.from_codes(codes, jnp.array([[1.5]], jnp.float8_e4m3fn), "nvfp4", tensor_scale=2)
    assert_array_equal(mx.dequantize(w), [[1.5, -18, 9]])
    for format, codes in [
        ("mxint8", jnp.int8([-128, 96])),
        ("mxfp6_e3m2", np.array([-2, 1.5], jnp.float6_e3m2fn)),
    ]:
        assert_array_equal(mx.dequantize(mx.from_codes(codes, np.uint8([127]), format)), [-2, 1.5])


def test_a_traced_code_that_is_too_large_gives_nan():
    build = jax.jit(lambda codes: mx.from_codes(codes, np.uint8([127]), "mxfp4"))
    assert np.isnan(mx.dequantize(build(np.uint8([0x21, 1])))).all()


@pytest.mark.parametrize("key", [0, "a", jax.random.split(jax.random.key(0)), np.ones(2)])
def test_a_key_must_be_one_key(key):
    x = np.ones((32, 32), "f")
    for function in (
        lambda: mx.quantize(x, "mxfp4", key=key),
        lambda: mx.matmul(x, x, key=key),
        lambda: jblas.einsum("ab,bc", x, x, key=key),
        lambda: jblas.dot_general(x, x, ((1, 0), ((), ())), key=key),
    ):
        with pytest.raises(TypeError, match="key must be one key"):
            function()


def test_quantize_passes_no_gradient():
    f = jax.grad(lambda x: mx.dequantize(mx.quantize(x, "mxfp4")).sum())
    assert_array_equal(f(jnp.ones(4)), 0)


ONES, BYTES = np.ones((2, 40), "float32"), np.ones((2, 40), "uint8")


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (mx.quantize, (ONES, "fp4"), ValueError, "format must be one of 'mxfp8_e4m3'"),
        (mx.quantize, (ONES, "mxfp4", 2), ValueError, "axis 2 is not an axis of a 2-D"),
        (mx.quantize, (1.0, "mxfp4"), ValueError, "axis -1 is not an axis of a 0-D"),
        (mx.quantize, (ONES, "mxfp4", 0, "ceil"), ValueError, "scale_rule must be"),
        (mx.quantize, (BYTES, "mxfp4"), TypeError, "real and floating, got uint8"),
        (mx.quantize, (ONES * 1j, "mxfp4"), TypeError, "real and floating, got complex64"),
        (mx.dequantize, (ONES,), TypeError, "must be an MXArray"),
        (mx.from_codes, (BYTES, BYTES, "mxfp4"), ValueError, r"scales must have shape \(2, 2\)"),
        (mx.from_codes, (ONES, BYTES[:, :2], "mxfp4"), TypeError, "codes must be uint8"),
        (mx.from_codes, (16 * BYTES, BYTES[:, :2], "mxfp4"), ValueError, "not packed bytes"),
        (mx.from_codes, (BYTES, BYTES[:, :2], "mxfp4", 1, 2.0), ValueError, "no tensor_scale"),
        (mx.from_codes, (BYTES, BYTES[:, :3], "nvfp4", 1, ONES), ValueError, "must be a scalar"),
    ],
)
def test_errors(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
