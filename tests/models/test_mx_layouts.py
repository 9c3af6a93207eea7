"""The vendors' scale layouts and FP4 packing, against their index formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jblas import mx

SHAPES = [(1, 1), (130, 5), (128, 8), (0, 3)]


def random_bytes(*shape):
    return np.random.default_rng(0).integers(1, 256, shape, np.uint8)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("lines", "blocks"), SHAPES)
def test_cublas_tiles(lines, blocks, axis):
    by_line = random_bytes(2, lines, blocks)
    scales = by_line if axis == -1 else by_line.swapaxes(1, 2)
    across = -(-blocks // 4)
    expected = np.zeros((2, 512 * across * -(-lines // 128)), np.uint8)
    r, c = np.indices((lines, blocks))
    index = 512 * (across * (r // 128) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    expected[:, index] = by_line

    tiled = jax.jit(mx.to_cublas_scales, static_argnums=1)(scales, axis)
    np.testing.assert_array_equal(tiled, expected, strict=True)
    back = jax.jit(mx.from_cublas_scales, static_argnums=(1, 2))(expected, scales.shape[1:], axis)
    np.testing.assert_array_equal(back, scales, strict=True)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("lines", "blocks"), SHAPES)
def test_aclblas_pairs(lines, blocks, axis):
    by_line = random_bytes(2, lines, blocks)
    scales = by_line if axis == -1 else by_line.swapaxes(1, 2)
    expected = np.zeros((2, lines, -(-blocks // 2), 2), np.uint8)
    r, c = np.indices((lines, blocks))
    expected[:, r, c // 2, c % 2] = by_line
    expected = expected if axis == -1 else expected.swapaxes(1, 2)

    paired = jax.jit(mx.to_aclblas_scales, static_argnums=1)(scales, axis)
    np.testing.assert_array_equal(paired, expected, strict=True)
    back = jax.jit(mx.from_aclblas_scales, static_argnums=(1, 2))(expected, scales.shape[1:], axis)
    np.testing.assert_array_equal(back, scales, strict=True)


@pytest.mark.parametrize("vendor", ["cublas", "aclblas"])
@pytest.mark.parametrize("axis", [1, 2])
def test_the_axis_may_count_from_0_as_an_mx_arrays_does(vendor, axis):
    there, back = (getattr(mx, f"{way}_{vendor}_scales") for way in ("to", "from"))
    scales = random_bytes(2, 3, 3)
    np.testing.assert_array_equal(there(scales, axis), there(scales, axis - 3), strict=True)
    np.testing.assert_array_equal(back(there(scales, axis), (3, 3), axis), scales, strict=True)


def test_typed_scales_are_padded_with_zero_bytes():
    scales = random_bytes(3, 3) // 2
    typed = mx.to_aclblas_scales(scales.view(jnp.float8_e8m0fnu))
    np.testing.assert_array_equal(np.asarray(typed).view(np.uint8), mx.to_aclblas_scales(scales))


def test_packing_sharded_codes():
    codes, mesh = random_bytes(3, 8), jax.make_mesh((2,), ("x",))
    sharded = jax.device_put(codes, jax.NamedSharding(mesh, jax.P(None, "x")))
    np.testing.assert_array_equal(mx.pack_fp4(sharded), codes[:, ::2] & 15 | codes[:, 1::2] << 4)


def test_the_even_index_takes_the_low_nibble():
    codes = np.array([[1, 2, 15], [0, 7, 8]], np.uint8)
    packed = mx.pack_fp4(codes)
    np.testing.assert_array_equal(packed, [[0x21, 0x0F], [0x70, 0x08]])
    np.testing.assert_array_equal(mx.unpack_fp4(packed, 3), codes, strict=True)
    assert mx.unpack_fp4(packed).shape == (2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.to_cublas_scales(random_bytes(4)), "two axes"),
        (lambda: mx.to_aclblas_scales(random_bytes(2, 4, 4), 0), "axis must be"),
        (lambda: mx.from_cublas_scales(random_bytes(511), (4, 4)), r"end in \(512,\)"),
        (lambda: mx.from_aclblas_scales(random_bytes(2, 4, 2), (4, 4)), r"end in \(4, 2, 2\)"),
        (lambda: mx.from_aclblas_scales(random_bytes(4, 2, 2), (1, 4, 4)), "two sizes"),
        (lambda: mx.pack_fp4(np.zeros(4, np.int32)), "must be uint8"),
        (lambda: mx.unpack_fp4(random_bytes(4), 9), "length 9"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
