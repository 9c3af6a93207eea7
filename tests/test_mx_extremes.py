"""MX products at extreme scales and values."""

import itertools

import gfloat
import gfloat.formats
import jax.numpy as jnp
import numpy as np
import pytest
from mx_oracles import ELEMENTS, ORACLES
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import mx


def row(format, value, scales):
    code = np.uint8(gfloat.encode_float(ELEMENTS[format], value))
    return mx.from_codes(np.full((1, 32 * len(scales)), code), np.uint8([scales]), format)


@pytest.mark.parametrize(
    ("backend", "format"),
    [
        *itertools.product(["native", "xla"], ORACLES),
        ("interpret", "mxfp4"),
        ("interpret", "mxfp8_e4m3"),
    ],
)
@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([0, 0], [254, 254], 64),
        ([0, 254], [254, 0], 64),
        ([128, 128], [126, 126], 64),
        ([255, 127], [127, 127], np.nan),
        ([255, 0], [127, 254], np.nan),
    ],
)
def test_extreme_scale_bytes(backend, format, a, b, expected):
    with jblas.use_backend(backend):
        assert_array_equal(row(format, 1, a) @ row(format, 1, b).T, [[expected]])


@pytest.mark.parametrize("backend", ["native", "xla", "interpret"])
def test_values_outside_float32_meet_dense_ones(backend):
    x = jnp.zeros((1, 32)).at[0, 0]
    with jblas.use_backend(backend):
        assert x.set(1) @ row("mxfp8_e4m3", 448, [0]).T == 1.75 * 2.0**-119
        assert x.set(2.0**127) @ row("mxfp8_e4m3", 2.0**-9, [0]).T == 2.0**-9
        assert x.set(2.0**-126) @ row("mxfp8_e4m3", 448, [254]).T == 896
        assert x.set(-np.inf) @ row("mxfp8_e4m3", 2.0**-9, [0]).T == -np.inf
        assert x.set(3e38) @ row("mxfp8_e4m3", 1, [127]).T == np.float32(3e38)


@pytest.mark.parametrize(
    ("backend", "format"), [*itertools.product(["native", "xla"], ELEMENTS), ("interpret", "mxfp4")]
)
def test_a_zero_block_adds_nothing(backend, format):
    w = mx.quantize(jnp.repeat(jnp.arange(2.0), 32)[None], format)
    assert w.scales[0, 0] == 0
    with jblas.use_backend(backend):
        assert_allclose(jnp.ones((1, 64)) @ w.T, 32, rtol=2e-7 * (format == "nvfp4"))
