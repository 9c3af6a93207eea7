"""The "interpret" backend: under JAX's transformations, and on mixed real and complex calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jblas
from jblas import mx
from jblas.check.problem import Problem


def layer(x, w):
    return jblas.gemm(x, w, activation="gelu")


def loss_gradient(fn):
    return jax.grad(lambda x, w: (fn(x, w) ** 2).sum())


def sharded(fn):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))


TRANSFORMED = {
    "grad of checkpoint": loss_gradient(jax.checkpoint(layer)),
    "vmap of grad": jax.vmap(loss_gradient(layer), (0, None)),
    "grad of shard_map": loss_gradient(sharded(layer)),
}


@pytest.mark.parametrize("name", TRANSFORMED)
@pytest.mark.parametrize("quantized", [False, True])
def test_transformations(name, quantized):
    rng = np.random.default_rng(0)
    x, w = (jnp.asarray(rng.normal(size=shape) / 4, "float32") for shape in ((2, 9, 70), (70, 40)))
    w = mx.quantize(w, "mxfp4", axis=0) if quantized else w
    results = []
    for backend in ("interpret", "xla"):
        with jblas.use_backend(backend):
            results.append(jax.jit(TRANSFORMED[name])(x, w))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(9, 20, 40, "complex64", "complex64", "CC", "alpha c beta bias"),
        Problem(9, 20, 40, "complex64", "bfloat16", "CN"),
        Problem(9, 20, 40, "int8", "complex64", "TC", "alpha"),
        Problem(9, 20, 40, "complex64", "mxfp4", "CT", "bias"),
        Problem(9, 20, 40, "mxfp8_e4m3", "complex128", "NC"),
        Problem(9, 20, 40, "float32", "complex128"),
        Problem(9, 20, 40, "complex64", "complex64", terms="alpha=0 c"),
        Problem(9, 20, 40, "bfloat16", "mxfp4", terms="alpha bias", out="float64"),
    ],
    ids=str,
)
def test_mixed_types(problem):
    with jax.enable_x64(problem.needs_x64), jblas.use_backend("interpret"):
        assert problem.error(problem.compute(problem.inputs())) <= 1


@pytest.mark.thorough
def test_level_3_and_grouped_products_with_their_gradients():
    rng = np.random.default_rng(0)
    xs = [rng.standard_normal(shape, np.float32) / 4 for shape in ((20, 20), (20, 9), (2, 9, 5))]

    def loss(a, x, experts):
        y = jblas.trmm(jblas.syrk(x, a, uplo="L"), jblas.symm(a, x, x))
        return (jblas.grouped_gemm(y, experts, jnp.array([7, 11])) ** 2).sum()

    results = []
    for backend in ("interpret", "xla"):
        with jblas.use_backend(backend):
            results.append(jax.jit(jax.grad(loss, (0, 1, 2)))(*xs))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_real_operands_with_a_complex_epilogue():
    a = np.arange(12, dtype=np.int8).reshape(3, 4)
    with jblas.use_backend("interpret"):
        result = jblas.gemm(a, a, trans_b="T", alpha=2j)
    np.testing.assert_array_equal(result, 2j * (a.astype(int) @ a.T))
