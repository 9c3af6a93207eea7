"""`MXArray` as an array and a pytree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import mx


def test_a_stack_of_nvfp4_arrays_keeps_each_tensor_scale():
    x = np.random.default_rng(0).standard_normal((3, 20, 5), np.float32) * np.float32(
        [1, 9, 99, 1, 1]
    )
    singles = [mx.quantize(x[..., i], "nvfp4") for i in range(5)]
    w = jax.vmap(lambda x: mx.quantize(x, "nvfp4"), 2, 2)(x)
    assert_array_equal(w.tensor_scale[0, 0], [single.tensor_scale for single in singles])
    assert np.isnan(jax.jit(lambda w: w.tensor_scale)(w))
    values = np.stack([mx.dequantize(single) for single in singles], -1)
    same = mx.from_codes(w.codes, w.scales, "nvfp4", 1, w.tensor_scale)
    assert_array_equal(mx.dequantize(same), values)
    assert_allclose(x[0].T @ w, x[0].T @ values, rtol=1e-4, atol=1e-3)
    assert_allclose(w @ x[0].T, values @ x[0].T, rtol=1e-4, atol=1e-3)


def test_nvfp4_arrays_joined_along_their_blocks_are_refused():
    w = mx.quantize(jnp.ones((2, 16)), "nvfp4")
    joined = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf], 1), w)
    with pytest.raises(ValueError, match="cannot be joined along their block axis"):
        jnp.ones((1, 32)) @ joined.T


def test_storage_is_packed():
    x = jnp.ones((64, 128))
    assert mx.quantize(x, "mxfp4").nbytes == 64 * 128 * 17 // 32
    assert mx.quantize(x, "mxfp8_e4m3", 0).nbytes == 64 * 128 * 33 // 32
    assert mx.quantize(x, "mxfp6_e2m3").nbytes == 64 * 128 * 25 // 32
    assert mx.quantize(x, "nvfp4").nbytes == 64 * (128 * 9 // 16 + 4)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_vmap_and_scan_see_the_axes_of_the_array(format):
    x = np.random.default_rng(0).standard_normal((3, 40, 5), np.float32)
    x[0, 0] = 5  # Every slice then has the same tensor scale.
    w = mx.quantize(x, format, axis=1)
    values = mx.dequantize(w)
    for axis in (0, 2):
        assert_array_equal(jax.vmap(mx.dequantize, axis, axis)(w), values)
    mapped = jax.vmap(lambda x: mx.quantize(x, format), 2, 2)(x)
    assert_array_equal(mx.dequantize(mapped), values)
    rows = x[0].T
    assert_allclose(jax.lax.map(lambda w: rows @ w, w), rows @ values, atol=1e-5)
    assert_allclose(jax.vmap(lambda w: rows @ w)(w), rows @ values, atol=1e-5)


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4"])
def test_indexing_leaves_the_blocks_whole(format):
    w = mx.quantize(np.random.default_rng(0).standard_normal((3, 40, 4), "f"), format, axis=1)
    dense, rows = np.asarray(mx.dequantize(w)), np.array([[2, 0], [0, 1]])
    for index in [1, ..., np.s_[..., None, ::2], np.s_[rows, :, 3], np.array([True, False, True])]:
        assert_array_equal(mx.dequantize(w[index]), dense[index], strict=True)
    assert_array_equal(mx.dequantize(w.mT[0, 1:]), dense.mT[0, 1:], strict=True)
    for index in [np.s_[:, 0], np.s_[..., :32, :], np.s_[None, 0, rows], np.ones((3, 40), bool)]:
        with pytest.raises(IndexError, match="along axis 1, which has its blocks"):
            w[index]
    with pytest.raises(TypeError, match="not iterable"):
        list(w)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "nvfp4"])
@pytest.mark.parametrize("change", [lambda x: x.astype(jnp.bfloat16), lambda x: x[..., :8]])
def test_leaves_that_were_cast_or_cut_are_refused(format, change):
    x = np.ones((2, 64), "f")
    w = jax.tree.map(change, mx.quantize(x[None], format))
    for function in (
        lambda: x @ w.mT,
        lambda: jblas.einsum("mk,gnk->gmn", x, w),
        lambda: jblas.grouped_gemm(x, w, np.array([2]), trans_b="T"),
        lambda: mx.dequantize(w),
        lambda: w.codes,
        lambda: w.scales,
    ):
        with pytest.raises(ValueError, match="have been cast, or cut along its blocks"):
            function()


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_an_mx_array_does_not_pass_for_a_dense_one(convert):
    with pytest.raises(TypeError, match=r"call mx\.dequantize"):
        convert(mx.quantize(np.ones(32, "f"), "mxfp4"))


def test_matmul_operator():
    x = np.random.default_rng(0).standard_normal((6, 40), np.float32)
    w, v = mx.quantize(x, "mxfp8_e4m3"), mx.quantize(x[0], "mxfp4")
    dense = {id(q): np.asarray(mx.dequantize(q)) for q in (w, v)}
    for a, b in [(w, x.T), (w, x[0]), (x[:, 0], w), (jnp.asarray(x.T), w), (w, v), (x, v), (v, v)]:
        wanted = dense.get(id(a), a) @ dense.get(id(b), b)
        assert (a @ b).shape == wanted.shape
        assert_allclose(a @ b, wanted, atol=1e-4)
    assert_allclose(x @ w.T, x @ dense[id(w)].T, atol=1e-4)


def test_transposing_a_weight_copies_nothing():
    x, w = jnp.ones((1, 512)), mx.quantize(jnp.ones((256, 512)), "mxfp4")
    assert "transpose" not in jax.jit(lambda x, w: x @ w.T).lower(x, w).as_text()
