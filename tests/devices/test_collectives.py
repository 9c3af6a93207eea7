"""What moves between eight devices, beside plain JAX, and what each device computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collectives import assert_close, kernels, mesh_of, placed, random, run
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jblas
from jblas import mx

B, M, K, N = 4, 16, 256, 64
X, W, C, BIAS = random(B, M, K), random(K, N) / 4, random(B, M, N), random(N)
# The specs of x, w and the result, and the collectives of the forward pass with their bytes.
LAYOUTS = {
    "batch": (P("y"), P(), P("y"), {}),
    "batch and rows": (P("x", "y"), P(), P("x", "y"), {}),
    "rows and columns": (P(None, "x"), P(None, "y"), P(None, "x", "y"), {}),
    "contraction": (P("x", None, "y"), P("y"), P("x"), {"all-reduce": 4 * B * M * N // 2}),
    "two contractions": (
        P(None, None, ("x", "y")),
        P(("x", "y")),
        P(),
        {"all-reduce": 4 * B * M * N},
    ),
    "scattered": (P("x", None, "y"), P("y"), P("x", "y"), {"reduce-scatter": 4 * B * M * N // 8}),
}


def with_gradients(function):
    def both(*arguments):
        live = [i for i, x in enumerate(arguments) if not isinstance(x, mx.MXArray)]
        return jax.value_and_grad(lambda *xs: jnp.sin(function(*xs)).sum(), live)(*arguments)[1]

    return both


@pytest.mark.parametrize("format", [None, "mxfp4"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_under_explicit_sharding(layout, format):
    *specs, out, forward = LAYOUTS[layout]
    w = mx.quantize(W, format, 0) if format else W
    dense = np.asarray(mx.dequantize(w)) if format else W

    def layer(x, w, c, bias):
        return jblas.gemm(x, w, c, beta=2.0, bias=bias, activation="gelu", out_sharding=out)

    def plain(x, w, c, bias):
        return jax.nn.gelu(jnp.matmul(x, w, out_sharding=out) + 2 * c + bias)

    with jax.set_mesh(mesh := mesh_of()), jblas.use_backend("native"):
        specs = *specs, out, P(*out[2:])
        arguments, twins = (placed(mesh, (X, x, C, BIAS), specs) for x in (w, dense))
        result, moved = run(layer, *arguments)
        gradients, moved_back = run(with_gradients(layer), *arguments)
        live = (lambda g: (g[0], *g[2:])) if format else (lambda g: g)
        expected, plain_back = run(lambda *xs: live(with_gradients(plain)(*xs)), *twins)
        calls = kernels(with_gradients(layer), *arguments)
    exact = jax.nn.gelu((X.astype(float) @ dense + 2 * C + BIAS).astype(np.float32))
    assert_close(result, exact)
    assert_close(gradients, expected)
    assert moved == forward and result.sharding.is_equivalent_to(NamedSharding(mesh, out), 3)
    assert sum(moved_back.values()) <= sum(plain_back.values())
    assert "all-gather" not in moved_back or layout == "scattered"
    for gradient, x in zip(gradients, live(arguments), strict=True):
        assert gradient.sharding.is_equivalent_to(x.sharding, x.ndim)
    shard = ",".join(map(str, arguments[0].sharding.shard_shape(X.shape)))
    assert len(calls) == (2 if format else 3) and f"a=float32[{shard}]" in calls[0]


@pytest.mark.parametrize("format", [None, "mxfp4"])
@pytest.mark.parametrize("layout", ["batch and rows", "rows and columns", "contraction"])
def test_a_layer_under_automatic_sharding(layout, format):
    w = mx.quantize(W, format, 0) if format else W
    layer = with_gradients(lambda x, w: jblas.gemm(x, w, activation="gelu"))
    gradients, moved = run(layer, *placed(mesh_of(kind=AxisType.Auto), (X, w), LAYOUTS[layout][:2]))
    assert_close(gradients, layer(X, w))
    assert moved.keys() <= {"all-reduce"}


def test_a_sharded_weight_is_gathered_and_its_gradient_scattered():
    with jax.set_mesh(mesh := mesh_of((8,))):
        x, w = placed(mesh, (X.reshape(-1, K), W), (P("x"), P("x")))
        gradient, moved = run(jax.grad(lambda w, x: jnp.sin(jblas.gemm(x, w)).sum()), w, x)
    assert_close(gradient, np.einsum("bmk,bmn->kn", X, np.cos(X @ W)))
    assert moved == {"all-gather": W.nbytes, "reduce-scatter": W.nbytes // 8}


def test_second_order_and_vmap():
    def loss(gemm, w, x):
        each = jax.vmap(lambda x: gemm(x, w, out_sharding=P("y", None)))(x)
        return jnp.sin(gemm(x, w)).sum() + jnp.sin(each).sum()

    def curvature(gemm):
        return jax.jit(
            jax.grad(lambda w, x: jnp.square(jax.grad(loss, 1)(gemm, w, x)).sum(), (0, 1))
        )

    with jax.set_mesh(mesh := mesh_of()):
        arguments = placed(mesh, (W, X), (P(), P("x", "y")))
        assert_close(curvature(jblas.gemm)(*arguments), curvature(jnp.matmul)(*arguments))


@pytest.mark.parametrize("recipe", [None, mx.MXFP8_RECIPE])
def test_the_drop_ins_take_out_sharding(recipe):
    out = P("x", None, "y")
    product = lambda x, w, **more: jblas.einsum("bmk,kn->bmn", x, w, recipe=recipe, **more)  # noqa: E731
    with jax.set_mesh(mesh := mesh_of()):
        arguments = placed(mesh, (X, W), (P("x", None, "y"), P("y")))
        result, moved = run(lambda x, w: product(x, w, out_sharding=out), *arguments)
    assert_close(result, product(X, W))
    assert moved == {"reduce-scatter": 4 * B * M * N // 8} and result.sharding.spec == out


@pytest.mark.parametrize(
    ("out_sharding", "error"),
    [
        (P("z"), ValueError),
        (P(("x", "y")), ValueError),
        (P(None, None, None, "x"), ValueError),
        ("x", TypeError),
    ],
)
def test_a_bad_out_sharding(out_sharding, error):
    with jax.set_mesh(mesh_of()), pytest.raises(error, match="gemm: out_sharding"):
        jblas.gemm(X, W, out_sharding=out_sharding)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_reductions_combine_their_shards(dtype):
    x = np.stack([random(64, dtype=dtype)] * 6)
    x[1] *= 1e30
    x[2] *= 1e-30
    x[3, [21, 50]], x[4, [13, 60]], x[4, 3], x[5] = 9, np.nan, np.inf, 0

    def reductions(x):
        return (
            jblas.dotc(x[::3], x[::3]),
            jblas.nrm2(x),
            jblas.asum(x),
            jblas.iamax(x),
            jblas.iamin(x),
        )

    with (
        jax.set_mesh(mesh := mesh_of()),
        jblas.use_backend("native" if dtype != "complex64" else "auto"),
    ):
        results, moved = run(reductions, *placed(mesh, [x], [P(None, ("y", "x"))]))
    assert moved.keys() == {"all-reduce"}
    for found, expected in zip(results, reductions(x), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(
            *(np.asarray(v).astype(complex) for v in (found, expected)), 1e-6
        )
    assert_array_equal(results[3][3:], [21, 13, 0])


@pytest.mark.parametrize(
    ("devices", "routine", "k", "flags"),
    [
        (2, "syrk", 6, {}),
        (3, "syrk", 6, {"uplo": "L", "trans": "T"}),
        (4, "herk", 5, {"uplo": "U"}),
        (8, "her2k", 6, {"uplo": "L", "alpha": 1 + 2j}),
        (4, "syrkx", 6, {"uplo": "L"}),
    ],
)
def test_an_update_with_sharded_rows(devices, routine, k, flags):
    dtype, is_wide = "complex64" if routine[0] == "h" else "float32", "trans" in flags
    factors = [random(2, *((k, 24) if is_wide else (24, k)), dtype=dtype)[i] for i in range(2)]
    arrays = [*factors[: 1 + (routine[3:] != "k")], random(24, 24, dtype=dtype)]
    specs = [P(None, "x") if is_wide else P("x")] * (len(arrays) - 1) + [P("x")]
    update = lambda *xs: getattr(jblas, routine)(*xs, beta=0.5, **flags)  # noqa: E731
    with jax.set_mesh(mesh := mesh_of((devices,))):
        result, moved = run(update, *placed(mesh, arrays, specs))
    assert_close(result, update(*arrays))
    assert result.sharding.spec[0] == "x"
    assert moved.keys() == ({"all-gather"} if routine == "syrkx" else {"collective-permute"})


@pytest.mark.parametrize(
    ("routine", "specs", "expected"),
    [
        (lambda a, b: jblas.syrk(b, uplo="L"), (P(), P(None, "y")), {"all-reduce"}),
        (lambda a, b: jblas.gemv(a, b[0]), (P("x", "y"), P(None, "y")), {"all-reduce"}),
        (lambda a, b: jblas.ger(b[0], b[1], a), (P("x", "y"), P()), set()),
        (jblas.trsm, (P(), P(None, "y")), set()),
        (jblas.symm, (P(), P(None, ("x", "y"))), set()),
        (jblas.trmm, (P("x"), P(None, "y")), set()),
        (lambda a, b: jblas.trmv(a, b[0], trans="T"), (P("y"), P(None, "y")), {"all-reduce"}),
        (jblas.symm, (P("y"), P()), {"all-to-all"}),
        (jblas.trsm, (P("x"), P("y")), {"all-gather"}),
    ],
)
def test_structured_routines(routine, specs, expected):
    a, b = np.tril(random(32, 32)) + 3 * np.eye(32, dtype="float32"), random(32, 32)
    a[np.triu_indices(32, 1)] = np.nan if routine in (jblas.trsm, jblas.symm, jblas.trmm) else 1
    with jax.set_mesh(mesh := mesh_of()), jblas.use_backend("native"):
        result, moved = run(routine, *placed(mesh, (a, b), specs))
    assert_close(result, routine(a, b))
    assert moved.keys() == expected


@pytest.mark.parametrize(
    ("rows", "experts", "expected"),
    [
        (P("x"), P(None, None, "y"), set()),
        (P(None, "y"), P(None, "y"), {"all-reduce"}),
        (P("x"), P("y"), {"all-reduce"}),
    ],
    ids=["rows and columns", "contraction", "rows and experts"],
)
def test_a_layer_of_experts(rows, experts, expected):
    arrays = random(24, 128), random(8, 128, 16), random(8, 16)
    sizes = np.array([3, 0, 7, 1, 0, 0, 9, 2], np.int32)
    layer = lambda x, w, bias: jblas.grouped_gemm(x, w, sizes, bias=bias, activation="silu")  # noqa: E731
    with jax.set_mesh(mesh := mesh_of()), jblas.use_backend("native"):
        sharded = placed(mesh, arrays, (rows, experts, P(*(*experts, None, None)[:3:2])))
        result, moved = run(layer, *sharded)
        gradients, moved_back = run(with_gradients(layer), *sharded)
    assert_close((result, gradients), (layer(*arrays), with_gradients(layer)(*arrays)))
    assert moved.keys() == expected and moved_back.keys() == {"all-reduce"}


@pytest.mark.parametrize(("format", "k"), [("nvfp4", 128), ("mxfp6_e2m3", 96), ("mxfp4", 120)])
def test_an_mx_weight_quantised_where_it_lies(format, k):
    x, w = X[0, :, :k], W[:k]
    product = lambda x, w: x @ mx.quantize(w, format, 0)  # noqa: E731
    with jax.set_mesh(mesh := mesh_of()):
        result, moved = run(product, *placed(mesh, (x, w), (P(None, "y"), P("y", "x"))))
    assert_close(result, product(x, w))
    assert k != 128 or moved.keys() == {"all-reduce"}


def test_each_device_holds_only_its_share():
    w = jax.eval_shape(
        lambda w: mx.quantize(w, "mxfp4", 0), jax.ShapeDtypeStruct((8192, 8192), "f4")
    )
    with jax.set_mesh(mesh_of()):
        w = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=P("x", "y")), w)
        x = jax.ShapeDtypeStruct((4, 8192), "f4", sharding=P(None, "x"))
        memory = jax.jit(jblas.gemm).lower(x, w).compile().memory_analysis()
    assert memory.argument_size_in_bytes == w.nbytes // 8 + 4 * 4 * 8192 // 2
    assert memory.temp_size_in_bytes < w.nbytes // 8


def test_the_bytes_that_a_tensor_parallel_block_moves():
    """The formula in docs/devices.md."""
    tokens, width, hidden, data, model = 64, 128, 256, 2, 4

    def loss(x, up, down):
        return jnp.sin(jblas.gemm(jblas.gemm(x, up, activation="gelu"), down)).sum()

    arrays = random(tokens, width), random(width, hidden), random(hidden, width)
    with jax.set_mesh(mesh := mesh_of((data, model))):
        _, moved = run(
            jax.grad(loss, (0, 1, 2)), *placed(mesh, arrays, (P("x"), P(None, "y"), P("y")))
        )
    assert moved == {"all-reduce": 2 * 4 * tokens * width // data + 2 * 4 * width * hidden // model}


def test_a_mesh_that_is_partly_manual():
    def with_product(product):
        mapped = jax.shard_map(
            lambda x, w: jax.lax.psum(product(x, w), "x"),
            in_specs=(P(None, "x"), P("x")),
            out_specs=P(),
            axis_names={"x"},
        )
        return run(mapped, *placed(mesh, (X[0], W), (P("y", "x"), P("x"))))

    with jax.set_mesh(mesh := mesh_of()), jblas.use_backend("native"):
        (result, moved), (_, plainly_moved) = map(with_product, (jblas.gemm, jnp.matmul))
    assert_close(result, X[0] @ W)
    # JAX 0.10 gathers here, whatever the product.
    assert moved == plainly_moved and "all-reduce" in moved


@pytest.mark.parametrize(
    "routine", [jblas.dot, lambda x, w: jblas.syrk(x), lambda x, w: x @ mx.quantize(w, "mxfp4").T]
)
def test_a_missing_psum_is_an_error(routine):
    mapped = jax.shard_map(routine, mesh=mesh_of((2,)), in_specs=P(None, "x"), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        mapped(*placed(mesh_of((2,)), (X[0], X[1]), [P(None, "x")] * 2))


@pytest.mark.parametrize("activation", ["sigmoid", jax.nn.sigmoid])
def test_group_sizes_may_be_sharded_with_their_experts(activation):
    arrays, sizes = (random(8, 6), random(4, 6, 5), random(4, 5)), np.array([2, 0, 3, 1])

    def dense(x, w, bias):
        y = jax.lax.ragged_dot(x[:6], w, sizes) + bias[np.repeat(range(4), sizes)]
        return jnp.pad(jax.nn.sigmoid(y), ((0, 2), (0, 0)))

    *sharded, counts = placed(mesh_of(), [*arrays, sizes], [P("y"), P("x"), P("x"), P("x")])

    def layer(x, w, bias):
        return jblas.grouped_gemm(x, w, counts, bias=bias, activation=activation)

    assert_close(layer(*sharded), dense(*arrays))
    assert_close(jax.jit(with_gradients(layer))(*sharded), jax.jit(with_gradients(dense))(*arrays))
