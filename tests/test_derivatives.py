"""Derivatives against finite differences, and against JAX's own for the same formula."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import mx
from jblas.primitives.mx.formats import FORMATS

NAMES = ("a", "b", "c", "alpha", "beta", "bias")
SHAPES = ((3, 4), (4, 5), (3, 5), (), (), (5,))
EVERY = tuple(range(len(NAMES)))


def operands(dtype="float32", batches=((),) * 6, trans="NN"):
    rng = np.random.default_rng(0)
    shapes = [s[::-1] if t != "N" else s for s, t in zip(SHAPES, trans + "NNNN", strict=True)]
    values = [rng.standard_normal((2, *b, *s)) for b, s in zip(batches, shapes, strict=True)]
    return [jnp.asarray(x + 1j * y if "complex" in dtype else x, dtype) for x, y in values]


def fused(*arguments, trans="NN", **options):
    named = dict(zip(NAMES, arguments, strict=True))
    return jblas.gemm(**named, trans_a=trans[0], trans_b=trans[1], **options)


def plain(a, b, c, alpha, beta, bias, activation=None):
    total = alpha[..., None, None] * (a @ b) + beta[..., None, None] * c + bias[..., None, :]
    return getattr(jax.nn, activation)(total) if activation else total


def gradients(f, argnums=EVERY):
    return jax.jit(jax.grad(lambda *xs: jnp.sin(f(*xs).astype("float32")).sum(), argnums))


def assert_close(got, wanted, tolerance=2e-5):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert x.shape == y.shape
        assert_allclose(x.astype(y.dtype), y, atol=tolerance * (1 + np.abs(y).max()))


@pytest.mark.parametrize("trans", ["NN", "NC", "CT", "TN", "CC"])
def test_complex_to_second_order(x64, trans):
    check_grads(
        jax.jit(functools.partial(fused, trans=trans)), operands("complex128", trans=trans), 2
    )


@pytest.mark.parametrize(
    ("activation", "trans"), [("relu", "NN"), ("gelu", "NT"), ("silu", "TN"), ("sigmoid", "TT")]
)
def test_activations_to_second_order(x64, activation, trans):
    f = jax.jit(functools.partial(fused, trans=trans, activation=activation))
    check_grads(f, operands("float64", trans=trans), 2)


def test_third_order(x64):
    def along_a_line(f):
        line = lambda t: f(*(t * x for x in operands("float64")), activation="gelu").sum()  # noqa: E731
        return jax.jit(jax.grad(jax.jacfwd(jax.grad(line))))(0.7)

    assert_allclose(along_a_line(fused), along_a_line(plain), rtol=1e-10)


def test_real_operand_with_a_complex_one(x64):
    a, *rest = operands("complex128")
    check_grads(jax.jit(fused), [a.real, *rest], 1)


def test_epilogue_to_second_order(x64):
    def f(raw, c, alpha, beta, bias):
        return jblas.epilogue(raw, c, alpha=alpha, beta=beta, bias=bias, activation="gelu")

    _, _, c, *rest = operands("float64")
    check_grads(jax.jit(f), [jnp.stack([c**2, -c]), c, *rest], 2)


@pytest.mark.parametrize("backend", ["auto", "xla", "native", "interpret"])
@pytest.mark.parametrize(
    "batches",
    [
        ((2, 3), (), (), (), (), ()),
        ((2, 1), (3,), (2, 3), (3,), (2, 1), (3,)),
        ((2,), (), (), (2,), (), ()),
        ((), (), (2,), (), (), ()),
    ],
)
def test_broadcast_batches(backend, batches):
    arguments = operands(batches=batches)
    with jblas.use_backend(backend):
        got = gradients(functools.partial(fused, activation="gelu"))(*arguments)
    assert_close(got, gradients(functools.partial(plain, activation="gelu"))(*arguments))


def test_factors_of_zero_have_their_true_derivatives():
    a, b, c, _, _, bias = operands()
    arguments = a, b, c, jnp.float32(0), jnp.float32(0), bias
    assert_close(gradients(fused)(*arguments), gradients(plain)(*arguments))
    mixed = [jax.jit(jax.jacfwd(gradients(f, (0, 2)), (3, 4)))(*arguments) for f in (fused, plain)]
    assert_close(*mixed)


def test_entries_that_are_not_read_have_zero_gradient():
    a, b, c, alpha, _, bias = operands()
    found = gradients(fused, (0, 2))(a, b, c * jnp.nan, alpha, 0.0, bias)
    assert np.isfinite(found[0]).all()
    assert_array_equal(found[1], 0)
    found = gradients(fused, (0, 1))(a * jnp.nan, b, c, 0.0, 1.0, bias)
    assert not any(x.any() for x in found)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_narrow_gradients_keep_their_dtype(dtype):
    arguments = [(x / 2).astype(dtype) for x in operands()]
    got = gradients(functools.partial(fused, activation="silu"))(*arguments)
    wide = [x.astype("float32") for x in arguments]
    assert {x.dtype for x in got} == {np.dtype(dtype)}
    wanted = gradients(functools.partial(plain, activation="silu"))(*wide)
    assert_close(got, wanted, 2 * float(jnp.finfo(dtype).eps))


def test_int8_product_is_differentiable_in_alpha():
    a = jnp.full((2, 2), 3, "int8")
    assert jax.grad(lambda alpha: jblas.gemm(a, a, alpha=alpha).sum())(2.0) == 72


@pytest.mark.parametrize("linear", [(0, 2, 5), (1,), (3, 4)])
def test_linear_transpose(linear):
    arguments = operands()

    def transposed(f):
        def restricted(*xs):
            given = dict(zip(linear, xs, strict=True))
            return f(*(given.get(i, x) for i, x in enumerate(arguments)))

        return jax.linear_transpose(restricted, *(arguments[i] for i in linear))(arguments[2])

    assert_close(transposed(fused), transposed(plain))


def test_linear_transpose_refuses_an_activation():
    a, b, c, *_ = operands()
    with pytest.raises(TypeError, match="not linear in a"):
        jax.linear_transpose(lambda a: jblas.gemm(a, b, activation="relu"), a)(c)


@pytest.mark.parametrize(
    ("format", "axis", "side", "backend"),
    [
        (format, axis, side, backend)
        for format, (axis, side), backend in zip(
            itertools.cycle(FORMATS),
            2 * list(itertools.product((0, 1), (0, 1))),
            ["auto"] * 5 + ["xla", "xla", "interpret"],
        )
    ],
)
def test_gradient_reaches_all_but_the_mx_operand(format, axis, side, backend):
    batches = [()] * 6
    batches[1 - side] = (2,)
    arguments = operands(batches=batches)
    w = mx.quantize(arguments[side], format, axis)
    others = tuple(i for i in EVERY if i != side)
    with jblas.use_backend(backend):
        arguments[side] = w
        got = gradients(functools.partial(fused, activation="gelu"), others)(*arguments)
    arguments[side] = mx.dequantize(w)
    assert_close(got, gradients(functools.partial(plain, activation="gelu"), others)(*arguments))


def test_hessian_through_an_mx_weight():
    x, w = operands()[:2]
    w = mx.quantize(w, "mxfp4", 0)
    got, wanted = (
        jax.jit(jax.hessian(lambda x, w: jnp.sin(x @ w).sum()))(x, v) for v in (w, mx.dequantize(w))
    )
    assert_close(got, wanted)


def test_backward_pass_stays_on_the_primitive():
    text = str(jax.make_jaxpr(gradients(fused, (0, 1)))(*operands()))
    assert text.count("jblas_gemm") == 3
    assert "dot_general" not in text


def test_shared_weight_has_one_gradient_not_one_for_each_entry():
    x, w = jnp.ones((64, 2, 256)), jnp.ones((256, 256))
    program = gradients(jax.vmap(jblas.gemm, (0, None)), 1).lower(x, w).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16 * w.nbytes


def test_checkpoint_policy_saves_the_product():
    a, b = operands()[:2]

    def products(policy):
        f = jax.checkpoint(lambda a: jnp.sin(jblas.gemm(a, b)).sum(), policy=policy)
        assert_close(jax.grad(f)(a), jnp.cos(a @ b) @ b.T)
        with jblas.use_backend("xla"):
            return jax.jit(jax.value_and_grad(f)).lower(a).as_text().count("dot_general")

    assert (products(None), products(jblas.dots_saveable)) == (3, 2)


@pytest.mark.parametrize("mapped", [*itertools.combinations(EVERY, 1), (0, 1), (1, 3), EVERY])
def test_vmap(mapped):
    arguments = operands(batches=[(2,) * (i in mapped) for i in EVERY])
    arguments = [jnp.moveaxis(x, 0, -1) if i in mapped else x for i, x in enumerate(arguments)]
    axes = tuple(-1 if i in mapped else None for i in EVERY)
    got, wanted = (jax.vmap(f, axes) for f in (fused, plain))
    assert_close(got(*arguments), wanted(*arguments))
    assert_close(gradients(got)(*arguments), gradients(wanted)(*arguments))


def test_scan_of_checkpointed_layers():
    def network(matmul):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(matmul(x, w)), None))
        return lambda x, ws: jax.lax.scan(layer, x, ws)[0]

    x, ws = operands()[0], np.random.default_rng(1).standard_normal((3, 4, 4), np.float32)
    with jblas.use_backend("native"):
        got = gradients(network(jblas.gemm), (0, 1))(x, ws)
    assert_close(got, gradients(network(jnp.matmul), (0, 1))(x, ws))
