"""Quantising a sharded array."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jblas import mx

X = np.random.default_rng(0).standard_normal((128, 128), np.float32)
COLLECTIVES = r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize(
    ("format", "axis", "length", "is_stochastic"),
    [
        ("nvfp4", 1, 128, False),
        pytest.param("mxfp6_e2m3", 0, 128, True, marks=pytest.mark.thorough),
        pytest.param("nvfp4", 0, 40, True, marks=pytest.mark.thorough),
    ],
)
def test_shards_of_whole_blocks_move_no_data(kind, format, axis, length, is_stochastic):
    def quantize(x):
        return mx.quantize(x, format, axis, key=jax.random.key(0) if is_stochastic else None)

    wanted = quantize(X[:length])
    values = np.asarray(mx.dequantize(wanted))
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    x = jax.device_put(X[:length], NamedSharding(mesh, P("x", "y")))
    for w in (quantize(x), jax.jit(quantize)(x)):
        assert_array_equal(w.codes, wanted.codes)
        assert_array_equal(w.scales, wanted.scales)
        assert_array_equal(mx.dequantize(w), values)
    with jax.set_mesh(mesh):
        assert_allclose(np.ones((1, length), "float32") @ w, [values.sum(0)], atol=1e-4)
        program = jax.jit(quantize).lower(x).compile().as_text()
    if length == 128:
        assert w.storage.data.sharding.is_equivalent_to(x.sharding, 2)
        # The tensor scale takes one maximum.
        assert set(re.findall(COLLECTIVES, program)) <= (
            {"all-reduce"} if format == "nvfp4" else set()
        )


def test_each_device_quantizes_its_own_shard():
    mesh = jax.make_mesh((2,), ("x",))
    quantize = jax.shard_map(
        lambda x: mx.quantize(x, "mxfp4", key=jax.random.key(0)), mesh=mesh, out_specs=P("x")
    )
    w = jax.jit(quantize)(jax.device_put(X, NamedSharding(mesh, P("x"))))
    assert_array_equal(
        np.asarray(w.codes)[64:], mx.quantize(X[64:], "mxfp4", key=jax.random.key(0)).codes
    )


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_an_array_is_placed_like_its_matrix(format):
    w, mesh = mx.quantize(X, format), jax.make_mesh((2, 4), ("x", "y"))
    placed = w.to_device(sharding := NamedSharding(mesh, P("x", "y")))
    assert placed.sharding == placed.scales.sharding == sharding
    assert_array_equal(mx.dequantize(placed), mx.dequantize(w))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="splits its blocks"):
        mx.quantize(X[:, :96], format).to_device(P(None, "y"))
