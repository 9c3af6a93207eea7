"""Results and gradients on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import mx

rng = np.random.default_rng(0)
X, W, C, BIAS = (
    rng.standard_normal(shape, np.float32) / 3 for shape in ((2, 8, 128), (128, 64), (2, 8, 64), 64)
)
# The specs of x, w and c.
LAYOUTS = {
    "batch and rows": (P("x", "y"), P(), P("x", "y")),
    "rows and columns": (P(None, "x"), P(None, "y"), P()),
    "contraction": (P("x", None, "y"), P("y"), P("x")),
    "one mesh axis twice": (P(None, "x"), P("y", "x"), P(None, "y")),
}
KINDS = {
    "explicit": (AxisType.Explicit,) * 2,
    "automatic": (AxisType.Auto,) * 2,
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=KINDS[kind])


def placed(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def layer(x, w, c, bias, alpha):
    return jblas.gemm(x, w, c, alpha=alpha, beta=alpha, bias=bias, activation="gelu")


def plain_layer(x, w, c, bias, alpha):
    w = mx.dequantize(w) if isinstance(w, mx.MXArray) else w
    return jax.nn.gelu(alpha * (x @ w + c) + bias)


def result_and_gradients(f, *arguments):
    argnums = [i for i, x in enumerate(arguments) if not isinstance(x, mx.MXArray)]
    return f(*arguments), jax.jit(jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), argnums))(*arguments)


def assert_close(got, wanted):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-4, atol=1e-4), got, wanted)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_sharded_operands(kind, layout, format):
    arguments = X, mx.quantize(W, format, 0) if format else W, C, BIAS, np.float32(0.5)
    mesh = mesh_of(kind)
    sharded = placed(mesh, arguments, (*LAYOUTS[layout], P(), P()))
    with jax.set_mesh(mesh):
        got = result_and_gradients(layer, *sharded)
    assert_close(got, result_and_gradients(plain_layer, *arguments))


@pytest.mark.parametrize("kind", ["explicit", "automatic"])
def test_without_a_current_mesh(kind):
    x, w = placed(mesh_of(kind), (X, W), (P("x"), P(None, "y")))
    for weight, dense in (
        (w, W),
        (mx.quantize(w, "mxfp4"), mx.dequantize(mx.quantize(W, "mxfp4"))),
    ):
        result = jblas.gemm(x, weight)
        assert result.sharding.is_equivalent_to(
            NamedSharding(x.sharding.mesh, P("x", None, "y")), 3
        )
        assert_close(result, X @ dense)


@pytest.mark.parametrize("kind", ["explicit", "automatic"])
@pytest.mark.parametrize("length", [128, 96, 40])
def test_quantising_a_sharded_array(kind, length):
    mesh, wanted = mesh_of(kind), mx.quantize(W[:length], "mxfp4", 0)
    with jax.set_mesh(mesh):
        w = mx.quantize(*placed(mesh, [W[:length]], [P("x", "y")]), "mxfp4", 0)
        got = w.codes, w.scales, mx.dequantize(w), jnp.ones((1, length)) @ w
    assert_array_equal(got[0], wanted.codes)
    assert_array_equal(got[1], wanted.scales)
    assert_array_equal(got[2], mx.dequantize(wanted))
    assert_close(got[3], mx.dequantize(wanted).sum(0, keepdims=True))


@pytest.mark.parametrize("backend", ["native", "xla", "interpret"])
@pytest.mark.parametrize("format", [None, "mxfp8_e4m3"])
def test_kernels_inside_shard_map(backend, format):
    arguments = X, mx.quantize(W, format, 0) if format else W, C, BIAS, np.float32(0.5)
    mesh, specs = mesh_of("explicit"), (P("x"), P(None, "y"), P("x", None, "y"), P("y"), P())
    mapped = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=specs[2]))
    with jax.set_mesh(mesh), jblas.use_backend(backend):
        got = result_and_gradients(mapped, *placed(mesh, arguments, specs))
    assert_close(got, result_and_gradients(plain_layer, *arguments))


def test_shard_map_notices_a_missing_psum():
    mesh, specs = mesh_of("explicit"), (P(None, "x"), P("x"))
    arguments = placed(mesh, (X[0], W), specs)

    def mapped(f):
        return jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P())(*arguments)

    assert_close(mapped(lambda x, w: jax.lax.psum(jblas.gemm(x, w), "x")), X[0] @ W)
    with pytest.raises(ValueError, match="replicat"):
        mapped(jblas.gemm)


def test_a_named_backend_refuses_automatic_sharding():
    x, w = placed(mesh_of("automatic"), (X, W), (P("x"), P()))
    with jblas.use_backend("native"), pytest.raises(NotImplementedError, match="several devices"):
        jblas.gemm(x, w)
