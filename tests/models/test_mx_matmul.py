"""`mx.matmul` and its derivatives against quantised products in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal
from quantized_oracle import assert_close, normal, rounded

import jblas
from jblas import mx
from jblas.primitives.mx.formats import FORMATS

E4M3, E5M2, FP4 = "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4"
PLAIN, QUANTIZED = mx.Recipe(E4M3, FP4), mx.Recipe(E4M3, FP4, E5M2)
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


def pull_back(product):
    def results(a, b, g, *rest):
        out, pull = jax.vjp(lambda a, b: product(a, b, *rest), a, b)
        return out, *pull(g)

    return jax.jit(results)


def with_recipe(recipe):
    return lambda a, b, key=None: mx.matmul(a, b, recipe, key)


def expected(a, b, g, recipe):
    """The product of two matrices and its two gradients."""
    q = functools.partial(rounded, scale_rule=recipe.scale_rule)
    qa, qb = q(a, recipe.lhs, 1), q(b, recipe.rhs, 0)
    if recipe.grad is None:
        return qa @ qb, g @ qb.T, qa.T @ g
    da = q(g, recipe.grad, 1) @ q(b, recipe.rhs, 1).T
    return qa @ qb, da, q(a, recipe.lhs, 0).T @ q(g, recipe.grad, 0)


def assert_all_close(got, wanted, tolerance=2e-6):
    for x, y in zip(got, wanted, strict=True):
        assert_close(x, y, tolerance)


@pytest.mark.parametrize(
    "recipe",
    [
        PLAIN,
        QUANTIZED,
        mx.Recipe(None, FP4, E4M3, scale_rule="floor"),
        *(thorough(mx.Recipe(format, format, format)) for format in FORMATS),
        thorough(mx.Recipe("nvfp4", None, scale_rule="best")),
    ],
    ids=lambda r: f"{r.lhs}-{r.rhs}-{r.grad}",
)
def test_values_and_gradients_at_ragged_sizes(recipe):
    arrays = normal((45, 70), (70, 37), (45, 37))
    assert_all_close(pull_back(with_recipe(recipe))(*arrays), expected(*arrays, recipe))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (0, 5, 3), (3, 0, 2)], ids=str)
def test_degenerate_sizes(sizes):
    m, k, n = sizes
    a, b, g = normal((m, k), (k, n), (m, n))
    assert_all_close(pull_back(with_recipe(QUANTIZED))(a, b, g), expected(a, b, g, QUANTIZED))
    shapes = jax.eval_shape(pull_back(with_recipe(mx.MXFP4_RECIPE)), a, b, g)
    assert [x.shape for x in shapes] == [g.shape, a.shape, b.shape]


@pytest.mark.parametrize("recipe", [PLAIN, QUANTIZED], ids=["plain", "quantized"])
def test_forward_mode_is_straight_through(recipe):
    a, b, da, db = normal((45, 70), (70, 37), (45, 70), (70, 37))
    _, tangent = jax.jit(lambda: jax.jvp(with_recipe(recipe), (a, b), (da, db)))()
    assert_close(tangent, da @ rounded(b, FP4, 0) + rounded(a, E4M3, 1) @ db)


def straight_through_in_jax(a, b):
    a, b = (
        x + jax.lax.stop_gradient(mx.dequantize(mx.quantize(x, format, axis)) - x)
        for x, format, axis in ((a, E4M3, -1), (b, FP4, -2))
    )
    return a @ b


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (jax.jacfwd, jax.jacrev),
        thorough(jax.jacrev, jax.jacrev),
        thorough(jax.jacrev, jax.jacfwd),
        thorough(jax.jacfwd, jax.jacfwd),
    ],
    ids=lambda f: f.__name__,
)
def test_hessians(outer, inner):
    arrays = normal((2, 2, 3), (3, 2))

    def hessian(product):
        return jax.jit(outer(inner(lambda xs: jnp.sin(product(*xs)).sum())))(arrays)

    with jblas.use_backend("xla"):
        got = hessian(with_recipe(PLAIN))
    assert_all_close(*map(jax.tree.leaves, (got, hessian(straight_through_in_jax))), 1e-5)


def test_a_quantized_backward_product_is_straight_through_too():
    a, b, g, db, dg, h = normal((45, 70), (70, 37), (45, 37), (70, 37), (45, 37), (45, 70))

    def da(g, b):
        return pull_back(with_recipe(QUANTIZED))(a, b, g)[1]

    _, tangent = jax.jit(lambda: jax.jvp(da, (g, b), (dg, db)))()
    assert_close(tangent, dg @ rounded(b, FP4, 1).T + rounded(g, E5M2, 1) @ db.T)
    _, to_g, to_b = pull_back(da)(g, b, h)
    assert_close(to_g, rounded(h, E5M2, 1) @ rounded(b, FP4, 0))
    assert_close(to_b, rounded(h, E5M2, 0).T @ rounded(g, E5M2, 0))


@pytest.mark.parametrize("recipe", [PLAIN, QUANTIZED], ids=["plain", "quantized"])
def test_a_shared_weight_gets_one_product_over_all_tokens(recipe):
    a, b, g = normal((45, 70), (70, 37), (45, 37))
    wanted = expected(a, b, g, recipe)
    product = with_recipe(recipe)
    for f, shape in ((product, (3, 15, -1)), (jax.vmap(product, (0, None)), (45, -1))):
        out, da, db = pull_back(f)(a.reshape(shape), b, g.reshape(shape))
        assert_all_close((out.reshape(g.shape), da.reshape(a.shape), db), wanted)


@pytest.mark.thorough
def test_a_shared_left_operand_and_a_vector():
    a, b, g = normal((45, 70), (70, 37), (45, 37))
    mapped = jax.vmap(with_recipe(QUANTIZED), (None, 1), 1)
    assert_all_close(pull_back(mapped)(a, b, g), expected(a, b, g, QUANTIZED))
    assert_close(mx.matmul(a[0], b[:, 0], PLAIN), expected(a, b, g, PLAIN)[0][0, 0])


def test_gradients_for_each_example():
    a, b, g = normal((3, 5, 40), (40, 7), (3, 5, 7))
    got = jax.vmap(pull_back(with_recipe(QUANTIZED)), (0, None, 0))(a, b, g)
    wanted = zip(*(expected(a[i], b, g[i], QUANTIZED) for i in range(3)), strict=True)
    assert_all_close(got, map(np.stack, wanted))


@pytest.mark.parametrize("recipe", [mx.MXFP8_RECIPE, mx.MXFP4_RECIPE], ids=["fp8", "fp4"])
def test_masked_tokens_have_zero_gradients(recipe):
    a, b, g = normal((45, 70), (70, 37), (45, 37))
    a[:33] = g[:33] = 0
    out, da, db = pull_back(with_recipe(recipe))(a, b, g)
    assert not out[:33].any() and not da[:33].any()
    assert_close(db, a.T @ g, 0.5)


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "recipe", [mx.MXFP4_RECIPE, thorough(mx.Recipe(FP4, FP4, FP4))], ids=["rotated", "by key"]
)
def test_stochastic_gradients_are_unbiased(recipe):
    a, b, g = normal((9, 40), (40, 35), (9, 35))
    keys = jax.random.split(jax.random.key(0), 400)
    run = jax.vmap(pull_back(with_recipe(recipe)), (None, None, None, 0))
    out, *gradients = run(a, b, g, keys)
    assert_close(out[7], rounded(a, FP4, 1) @ rounded(b, FP4, 0))
    for samples, exact in zip(gradients, (g @ b.T, a.T @ g), strict=True):
        single = relative_error(samples[0], exact)
        assert single > 0.1 and relative_error(samples.mean(0), exact) < 1.3 * single / 400**0.5


@pytest.mark.thorough
def test_without_a_key_the_data_seeds_the_noise():
    a, b, g = normal((9, 40), (40, 35), (9, 35))
    nudged = np.repeat(g[None], 400, 0)
    nudged[:, 0, 0] += np.arange(400) * 1e-6
    run = jax.vmap(pull_back(with_recipe(mx.MXFP4_RECIPE)), (None, None, 0))
    _, samples, _ = run(a, b, nudged)
    assert relative_error(samples.mean(0), g @ b.T) < 0.1 * relative_error(samples[0], g @ b.T)
    assert_array_equal(run(a, b, nudged)[1], samples)


def test_a_key_is_unused_if_the_recipe_says_so():
    arrays = normal((45, 70), (70, 37), (45, 37))
    recipe = dataclasses.replace(QUANTIZED, stochastic=False)
    got = pull_back(with_recipe(recipe))(*arrays, jax.random.PRNGKey(1))
    assert_all_close(got, expected(*arrays, recipe))


def test_the_rotation_spreads_outliers():
    a, b, g = normal((45, 70), (70, 37), (45, 37))
    # In each block, one large entry that meets a zero hides the others from a 4-bit format.
    g[:, ::32], b[:, ::32] = 20, 0
    errors = [
        relative_error(pull_back(with_recipe(recipe))(a, b, g)[1], g @ b.T)
        for recipe in (mx.Recipe(None, None, "mxint8", hadamard=flag) for flag in (False, True))
    ]
    assert errors[1] < 0.5 * errors[0] < 0.1


def test_dtypes_are_kept():
    a, b, g = (x.astype(jnp.bfloat16) for x in normal((45, 70), (70, 37), (45, 37)))
    got = pull_back(with_recipe(QUANTIZED))(a, b, g)
    assert [x.dtype for x in got] == [jnp.bfloat16] * 3
    assert_all_close([x.astype(np.float32) for x in got], expected(a, b, g, QUANTIZED), 2**-8)
    mixed = jax.eval_shape(pull_back(with_recipe(mx.MXFP4_RECIPE)), a, b.astype("f"), g.astype("f"))
    assert [x.dtype for x in mixed] == [np.float32, jnp.bfloat16, np.float32]


def test_under_scan_and_checkpoint():
    x, weights = normal((5, 40), (2, 40, 40))
    layer = with_recipe(QUANTIZED)

    def scanned(x, weights):
        body = jax.checkpoint(lambda x, w: (layer(x, w), None), policy=jblas.dots_saveable)
        return jax.lax.scan(body, x, weights)[0]

    wanted = pull_back(lambda x, w: layer(layer(x, w[0]), w[1]))(x, weights, x)
    assert_all_close(pull_back(scanned)(x, weights, x), map(np.asarray, wanted))


def test_the_backend_holds_for_the_backward_products():
    def loss(a, b):
        with jblas.use_backend("xla"):
            return mx.matmul(a, b, mx.MXFP4_RECIPE).sum()

    choices = jblas.explain(jax.grad(loss, (0, 1)), *normal((45, 70), (70, 37))).choices
    assert len(choices) > 3 and {choice.kernel for choice in choices} == {"xla"}


@pytest.mark.thorough
@pytest.mark.parametrize("specs", [(P("x"), P(None, "y")), (P(None, "x"), P("x"))])
def test_explicit_sharding(specs):
    a, b, g = normal((44, 70), (70, 36), (44, 36))
    recipe = dataclasses.replace(QUANTIZED, hadamard=True)
    wanted = pull_back(with_recipe(recipe))(a, b, g)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)):
        a, b = jax.device_put((a, b), specs)
        g = jax.device_put(g, jax.eval_shape(mx.matmul, a, b).sharding.spec)
        got = pull_back(with_recipe(recipe))(a, b, g)
        assert [jax.typeof(x) for x in got[1:]] == [jax.typeof(a), jax.typeof(b)]
        jax.eval_shape(pull_back(with_recipe(mx.MXFP4_RECIPE)), a, b, g)
    assert_all_close(got, map(np.asarray, wanted), 1e-5)


def test_shard_map_sums_the_weight_gradient():
    a, b, g = normal((128, 70), (70, 37), (128, 37))
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Auto,))):

        def run(recipe):
            specs = {"in_specs": (P("x"), P()), "out_specs": P("x")}
            return pull_back(jax.shard_map(with_recipe(recipe), **specs))

        got = run(QUANTIZED)(a, b, g)
        jax.eval_shape(run(mx.MXFP4_RECIPE), a, b, g)
    assert_all_close(got, expected(a, b, g, QUANTIZED))


ONES = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.Recipe("fp8"), "lhs must be one of"),
        (lambda: mx.Recipe(scale_rule="up"), "scale_rule must be one of"),
        (lambda: mx.Recipe(hadamard=True), "need a grad format"),
        (lambda: mx.matmul(ONES, ONES, "mxfp4"), "recipe must be an mx.Recipe"),
        (lambda: mx.matmul(ONES, ONES[:3]), "mx.matmul: size k is 4"),
        (lambda: mx.matmul(ONES, 2.0), "b must be a vector or a matrix"),
        (lambda: mx.matmul(ONES, ONES * 1j), "real and floating"),
        (lambda: mx.matmul(ONES, mx.quantize(ONES, FP4)), "b must be a JAX or NumPy array"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
