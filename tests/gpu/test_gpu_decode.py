"""The arithmetic that the Hopper kernel does on operands: MX decoding and splitting."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from hopper_configurations import require_jax

require_jax()

from jblas.lowering.gpu.decode import fp4_pair_ptx, packed_decoder, shared_decoder  # noqa: E402
from jblas.lowering.gpu.pieces import as_pieces  # noqa: E402
from jblas.primitives.dtypes import BF16  # noqa: E402
from jblas.primitives.mx.formats import FORMATS, decode_elements, decode_scales  # noqa: E402


def bf16_pairs(words):
    return words.view(BF16).astype(np.float64)


def permute_bytes(low, high, selector):
    pool = np.stack([low, high], axis=-1).view(np.uint8)
    picks = [(int(selector[0]) >> shift) & 15 for shift in (0, 4, 8, 12)]
    return np.ascontiguousarray(pool[:, picks]).view(np.uint32)[:, 0]


PTX_INSTRUCTIONS = {
    "mov.b32": lambda x: x,
    "and.b32": np.bitwise_and,
    "mul.lo.u32": np.multiply,
    "prmt.b32": permute_bytes,
    # PTX keeps subnormals in this instruction.
    "mul.rn.bf16x2": lambda x, y: (bf16_pairs(x) * bf16_pairs(y)).astype(BF16).view(np.uint32),
}


def run_ptx(ptx, argument):
    registers = {"$1": argument}
    for statement in re.findall(r"^\s*(\w.*);$", ptx, re.MULTILINE):
        opcode, result, *names = statement.replace(",", "").split()
        operands = [
            registers[name] if name in registers else np.full_like(argument, int(name, 0))
            for name in names
        ]
        registers[result] = PTX_INSTRUCTIONS[opcode](*operands)
    return registers["$0"]


def assert_same_at_every_scale(elements, codes, fmt):
    least, greatest = fmt.ordinary_scales
    scales = decode_scales(jnp.array([*range(least, greatest + 1), 255], jnp.int32))[:, None]
    result = np.asarray(jnp.asarray(elements) * scales.astype(BF16)).astype(np.float32)
    expected = np.asarray(decode_elements(jnp.asarray(codes, jnp.int32), fmt) * scales)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(
        np.signbit(result[expected == 0]), np.signbit(expected[expected == 0])
    )


@pytest.mark.parametrize("first_bit", [0, 4])
def test_the_fp4_ptx_matches_the_shared_decoder_on_every_pair_of_bytes(first_bit):
    pairs = np.arange(2**16, dtype=np.uint32)
    elements = run_ptx(fp4_pair_ptx(first_bit), pairs).view(BF16)
    data = pairs.astype(np.uint16).view(np.uint8)
    expected = np.asarray(shared_decoder(jnp.asarray(data), FORMATS["mxfp4"], first_bit))
    np.testing.assert_array_equal(elements.view(np.uint16), expected.view(np.uint16))
    assert_same_at_every_scale(elements[:512], data[:512] >> first_bit, FORMATS["mxfp4"])


@pytest.mark.parametrize("name", ["mxfp8_e4m3", "mxfp8_e5m2"])
def test_the_fp8_conversion_matches_the_shared_decoder(name):
    codes = jnp.arange(256, dtype=jnp.uint8)
    assert_same_at_every_scale(packed_decoder(codes, FORMATS[name], 0), codes, FORMATS[name])


def summed_pieces(x, count):
    return sum(np.asarray(piece).astype(np.float64) for piece in as_pieces(x, BF16, count))


def test_three_pieces_hold_a_float32_or_give_nan():
    bits = np.random.default_rng(0).integers(2**32, size=2**18, dtype=np.uint32)
    edges = np.array([0, np.inf, -np.inf, np.nan, 2.0**-103, np.finfo(np.float32).max], np.float32)
    x = np.concatenate([bits.view(np.float32), edges, np.uint32([2**31 - 1]).view(np.float32)])
    with np.errstate(invalid="ignore"):
        x = np.where(np.abs(x) < 2.0**-126, 0, x)
        total = summed_pieces(jnp.asarray(x), 3)
        ordinary = (x == 0) | ((np.abs(x) >= 2.0**-103) & (np.abs(x) < 2.0**127))
        assert (total == x)[ordinary].all()
        assert ((total == x) | np.isnan(total)).all()
    assert np.isnan(total[~np.isfinite(x)]).all()


def test_two_pieces_hold_every_finite_float16():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    np.testing.assert_array_equal(summed_pieces(jnp.asarray(x), 2), x)
