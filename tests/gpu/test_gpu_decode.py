"""The arithmetic that the matmul kernels do on operands: MX decoding and splitting."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from gpu_compiler import require_jax

require_jax()

import gpu_interpreter  # noqa: E402
from jax.experimental.pallas import mosaic_gpu as plgpu  # noqa: E402

from jblas.lowering.gpu import decode  # noqa: E402
from jblas.lowering.gpu.boxes import FRAGMENTS  # noqa: E402
from jblas.lowering.gpu.pieces import as_pieces  # noqa: E402
from jblas.primitives.dtypes import BF16  # noqa: E402
from jblas.primitives.mx.formats import FORMATS, decode_elements  # noqa: E402
from jblas.primitives.mx.storage import pack  # noqa: E402


def bf16_pairs(words):
    return words.view(BF16).astype(np.float64)


def permute_bytes(low, high, selector):
    pool = np.stack([low, high], axis=-1).view(np.int8)
    picks = [(int(selector[0]) >> shift) & 15 for shift in (0, 4, 8, 12)]
    # The top bit of a pick asks for the byte's sign, eight times.
    picked = [pool[:, pick & 7] >> (7 if pick & 8 else 0) for pick in picks]
    return np.stack(picked, axis=1).view(np.uint32)[:, 0]


def fused_multiply_add(x, y, z):
    # PTX keeps subnormals in this instruction.
    return (bf16_pairs(x) * bf16_pairs(y) + bf16_pairs(z)).astype(BF16).view(np.uint32)


PTX_INSTRUCTIONS = {
    "mov.b32": lambda x: x,
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "sub.u32": np.subtract,
    "mul.lo.u32": np.multiply,
    "prmt.b32": permute_bytes,
    "fma.rn.bf16x2": fused_multiply_add,
}


def run_ptx(ptx, registers):
    like = next(iter(registers.values()))
    for statement in re.findall(r"^\s*(\w.*);$", ptx, re.MULTILINE):
        opcode, result, *names = statement.replace(",", "").split()
        operands = [
            registers[name] if name in registers else np.full_like(like, int(name, 0))
            for name in names
        ]
        registers[result] = PTX_INSTRUCTIONS[opcode](*operands)
    return registers


def assert_fp4_ptx_matches_the_shared_decoder(pairs, scale):
    factor = np.full(2 * len(pairs), 2.0 ** (scale - 127 + decode.FP4_SHORTFALL), BF16)
    registers = run_ptx(decode.FP4_PTX, {"$2": pairs, "$3": factor.view(np.uint32)})
    result = np.stack([registers[name].view(BF16) for name in ("$0", "$1")], axis=1)
    data = pairs.astype(np.uint16).view(np.uint8)
    expected = np.asarray(gpu_interpreter.fp4_times(data[:, None], factor[:, None]))
    np.testing.assert_array_equal(result.view(np.uint16), expected.view(np.uint16))


def test_the_fp4_ptx_on_every_pair_of_bytes():
    assert_fp4_ptx_matches_the_shared_decoder(np.arange(2**16, dtype=np.uint32), 127)


def test_the_fp4_ptx_on_every_byte_at_every_usual_scale():
    least, greatest = decode.usual_scales(FORMATS["mxfp4"])
    for scale in range(least, greatest + 1):
        assert_fp4_ptx_matches_the_shared_decoder(np.arange(256, dtype=np.uint32) * 257, scale)


@pytest.mark.parametrize("fmt", [x for x in FORMATS.values() if not x.scale_format], ids=str)
def test_the_range_check_on_every_byte_beside_every_other(fmt):
    least, greatest = decode.usual_scales(fmt)
    assert fmt.ordinary_scales[0] <= least <= 61 <= greatest <= fmt.ordinary_scales[1]
    pairs = np.arange(2**16, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
    for place in range(3):
        words = np.full((len(pairs), 4), least, np.uint8)
        words[:, place : place + 2] = pairs
        marks = run_ptx(decode.outside_ptx(least, greatest), {"$1": words.view(np.uint32)[:, 0]})
        expected = ((words < least) | (words > greatest)).any(1)
        np.testing.assert_array_equal(marks["$0"] != 0, expected)


@pytest.mark.parametrize("converts_fp8", [False, True])
@pytest.mark.parametrize("fmt", [x for x in FORMATS.values() if x.bits != 4], ids=str)
def test_the_other_formats_match_the_shared_decoder_on_every_code(fmt, converts_fp8):
    codes = (jnp.arange(256 * fmt.block) * 37 // 32 % 2**fmt.bits).reshape(-1, fmt.block)
    assert len(np.unique(codes)) == 2**fmt.bits
    data = pack(codes.astype(jnp.uint8), fmt, 1)
    result = decode.elements(data, fmt, converts_fp8=converts_fp8).astype(jnp.float32)
    np.testing.assert_array_equal(result, decode_elements(codes, fmt))


def entries_by_thread(layout, shape):
    """Returns the flat index of each entry, as `[warp, lane, place in the thread's registers]`."""
    owners = [axis for axis in (*layout.warp_dims, *layout.lane_dims) if isinstance(axis, int)]
    entries = np.empty(layout.tiling.tile_shape(shape), int)
    for flat, index in enumerate(np.ndindex(shape)):
        entries[layout.tiling.tile_indices(index)] = flat
    return np.moveaxis(entries, owners, range(len(owners))).reshape(4, 32, -1)


def test_a_converted_factor_needs_no_move_to_suit_mma():
    layouts = FRAGMENTS.to_mgpu(), plgpu.Layout.MMA_LHS(BF16).to_mgpu()
    np.testing.assert_array_equal(*(entries_by_thread(layout, (64, 64)) for layout in layouts))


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
