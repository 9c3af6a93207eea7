"""`grouped_gemm`: values, what it does not read, transformations and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import mx
from jblas.check.grouped import GROUPED_CASES, groups_of_rows
from jblas.primitives.grouped import group_offsets

BACKENDS = ["xla", "auto"]
SIZES = np.array([3, 0, 5, 1], np.int32)
M, N, K = 11, 6, 5


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def layer(a, b, bias, sizes=SIZES):
    return jblas.grouped_gemm(a, b, sizes, bias=bias, activation="sigmoid")


def plain_layer(a, b, bias, sizes=SIZES):
    groups = (jnp.arange(len(a))[:, None] >= jnp.cumsum(sizes)).sum(-1)
    b, bias = jnp.asarray(b)[groups], bias if bias.ndim == 1 else jnp.asarray(bias)[groups]
    rows = jnp.einsum("mk,mkn->mn", a, b) + bias
    return jnp.where(groups[:, None] < len(sizes), jax.nn.sigmoid(rows), 0)


def assert_trees_close(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(x, y, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(p, marks=[pytest.mark.thorough] if i % 6 else [])
        for i, p in enumerate(GROUPED_CASES)
    ],
    ids=str,
)
def test_cases_against_float64(problem, backend):
    with jax.enable_x64(problem.needs_x64), jblas.use_backend(backend):
        assert problem.error(jax.jit(problem.compute)(problem.inputs())) <= 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_traced_sizes_give_the_documented_rows(backend):
    rng, m = np.random.default_rng(0), 90
    a, b = normal(m, 40), normal(6, 40, 70)
    choices = [0, 0, 1, 2, 7, 33, m, m + 1, -1, -(2**31), 2**31 - 1, 2**30]
    for sizes in rng.choice(choices, (60, 6), p=np.array([3] * 6 + [1] * 6) / 24):
        groups = groups_of_rows(sizes, m)
        expected = np.einsum("mk,mkn->mn", a.astype(float), b[groups]) * (groups >= 0)[:, None]
        with jblas.use_backend(backend):
            assert_allclose(jblas.grouped_gemm(a, b, jnp.asarray(sizes)), expected, atol=2e-5)


def test_offsets_do_not_wrap_around():
    most = 2**31 - 1
    assert_array_equal(group_offsets(jnp.array([5, *[most] * 4]), most), [0, 5, *[most] * 4])


@pytest.mark.parametrize("backend", BACKENDS)
def test_unused_experts_and_rows_reach_neither_result_nor_gradient(backend):
    clean = normal(M, K), normal(4, K, N), normal(4, N)
    a, b, bias = (x.copy() for x in clean)
    a[9:] = b[1] = bias[1] = np.nan

    def both(f):
        return jax.jit(lambda *xs: (f(*xs), jax.grad(lambda xs: (f(*xs) ** 2).sum())(xs)))

    with jblas.use_backend(backend):
        assert_trees_close(both(layer)(a, b, bias), both(plain_layer)(*clean))


@pytest.mark.parametrize("bias_shape", [(N,), (4, N)])
def test_forward_and_second_derivatives(bias_shape):
    point, direction = (
        (normal(M, K, seed=s), normal(4, K, N, seed=s), normal(*bias_shape, seed=s)) for s in (0, 1)
    )

    def derivatives(f):
        gradient = jax.grad(lambda xs: (f(*xs) ** 2).sum())
        return jax.jit(
            lambda xs: (
                jax.jvp(f, xs, direction),
                jax.grad(lambda xs: sum(map(jnp.vdot, gradient(xs), direction)))(xs),
            )
        )(point)

    assert_trees_close(derivatives(layer), derivatives(plain_layer))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "axes",
    [
        (0, None, None, 0),
        pytest.param((None, 0, 0, None), marks=pytest.mark.thorough),
        pytest.param((None, None, None, 0), marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_vmap_and_its_gradient(axes, backend):
    sizes = np.array([SIZES, [0, 11, 0, 0], [2, 2, 2, 2]], np.int32)
    batched = normal(3, M, K), normal(3, 4, K, N), normal(3, 4, N), sizes
    *xs, sizes = [x if axis == 0 else x[0] for x, axis in zip(batched, axes, strict=True)]

    def looped(*xs):
        entries = [[x if axis is None else x[i] for x, axis in zip(xs, axes)] for i in range(3)]  # noqa: B905
        return jnp.stack([plain_layer(*entry) for entry in entries])

    def both(f):
        return jax.jit(jax.value_and_grad(lambda xs: (f(*xs, sizes) * normal(3, M, N)).sum()))(xs)

    with jblas.use_backend(backend):
        assert_trees_close(both(jax.vmap(layer, axes)), both(looped))


def test_a_batch_that_shares_its_experts_makes_one_gradient():
    def loss(b):
        return jblas.grouped_gemm(normal(7, M, K), b, np.tile(SIZES, (7, 1))).sum()

    assert f"[7,4,{K},{N}]" not in str(jax.make_jaxpr(jax.grad(loss))(normal(4, K, N)))


def test_mx_experts_pass_gradients_to_rows_and_bias():
    w = mx.quantize(normal(4, N, 40), "mxfp4").mT
    xs = normal(M, 40), normal(4, N)
    found, expected = (
        jax.jit(jax.value_and_grad(lambda xs: f(xs[0], b, xs[1]).sum()))(xs)  # noqa: B023
        for f, b in ((layer, w), (plain_layer, mx.dequantize(w)))
    )
    assert_trees_close(found, expected)


def test_complex_gradients():
    xs = normal(M, K) + 1j * normal(M, K, seed=1), normal(4, N, K) + 1j * normal(4, N, K, seed=1)
    found, expected = (
        jax.jit(jax.grad(lambda xs: (f(*xs) ** 2).real.sum()))(xs)  # noqa: B023
        for f in (
            lambda a, b: jblas.grouped_gemm(a, b, SIZES, trans_b="C"),
            lambda a, b: lax.ragged_dot(a, b.mT.conj(), SIZES),
        )
    )
    assert_trees_close(found, expected)


def test_a_callable_activation_leaves_the_last_rows_zero():
    a, b, bias = normal(M, K), normal(4, K, N), normal(N)
    found = jblas.grouped_gemm(a, b, SIZES.astype("uint8"), bias=bias, activation=jax.nn.sigmoid)
    assert_trees_close(found, plain_layer(a, b, bias))


@pytest.mark.parametrize(
    ("m", "n", "k", "g"), [(0, 3, 2, 2), (4, 0, 2, 2), (4, 3, 0, 2), (4, 3, 2, 0)]
)
def test_empty_sizes(m, n, k, g):
    def total(b, bias):
        return jblas.grouped_gemm(normal(m, k), b, jnp.ones(g, int), bias=bias).sum()

    value, (_, by_bias) = jax.value_and_grad(total, (0, 1))(normal(g, k, n), np.ones((g, n)))
    assert value == by_bias.sum() == min(m, g) * n


def test_a_sharded_batch_and_its_gradient():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,))
    a, xs, sizes = normal(2, M, K), (normal(4, K, N), normal(4, N)), np.array([SIZES, SIZES[::-1]])
    step = jax.jit(jax.value_and_grad(lambda xs, a, sizes: layer(a, *xs, sizes).sum()))
    expected = step(xs, a, sizes)
    with jax.set_mesh(mesh):
        assert_trees_close(
            step(xs, *jax.device_put((a, sizes), NamedSharding(mesh, P("data")))), expected
        )


def test_export_with_any_number_of_rows():
    b, bias = normal(4, K, N), normal(4, N)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"m, {K}"), np.float32)
    exported = jax.export.export(jax.jit(lambda a: layer(a, b, bias)))(rows)
    assert_trees_close(exported.call(normal(M, K)), plain_layer(normal(M, K), b, bias))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_sizes": np.array([3, -1, 0, 0])}, ValueError, "must not be negative"),
        ({"group_sizes": np.array([3, 9, 0, 0])}, ValueError, "add up to 12, but a has 11 rows"),
        ({"group_sizes": SIZES[:3]}, ValueError, "size g is 4 in b"),
        ({"group_sizes": SIZES * 1.0}, TypeError, "group_sizes must be integers"),
        ({"group_sizes": [3, 0, 5, 1]}, TypeError, "group_sizes must be a JAX or NumPy array"),
        ({"b": normal(K, N)}, ValueError, r"b must have shape \[\.\.\., g, k, n\]"),
        ({"bias": normal(M, N)}, ValueError, "size g is 4 in b .* but 11 in bias"),
        ({"trans_b": "X"}, ValueError, "trans_b must be one of"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    arguments = {"a": normal(M, K), "b": normal(4, K, N), "group_sizes": SIZES} | change
    with pytest.raises(error, match=f"grouped_gemm: .*{message}"):
        jblas.grouped_gemm(**arguments)
