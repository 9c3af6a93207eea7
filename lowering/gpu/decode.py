"""Turns the bytes of MX blocks, held in registers, into bfloat16 values.

The interpreter cannot run PTX, so the tests put plain twins in the place of `fp4_times` and
`any_byte_outside`, and emulate the PTX to compare it with those.
"""

import functools
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from jblas.lowering.gpu.boxes import FRAGMENTS
from jblas.lowering.gpu.pieces import converted
from jblas.primitives.dtypes import BF16
from jblas.primitives.mx.formats import SCALE_BIAS, MXFormat, decode_elements

# `fp4_times` reads an element as a bfloat16 that is too small by this power of two.
FP4_SHORTFALL = 126
_BF16_MANTISSA_BITS = 7


def elements(data: Array, fmt: MXFormat, *, converts_fp8: bool) -> Array:
    """Returns the unscaled elements of one block in each line.

    Args:
      converts_fp8: whether the GPU has an instruction for that.
    """
    if fmt.bits == 4:
        factors = jnp.full(data.shape, 2.0**FP4_SHORTFALL, BF16)
        return fp4_times(data, plgpu.layout_cast(factors, FRAGMENTS))
    if fmt.bits == 8 and converts_fp8 and not fmt.is_integer:
        return converted(lax.bitcast_convert_type(data, fmt.element), BF16)
    planes, first_bit, data = [], 0, data.astype(jnp.int32)
    for width in fmt.planes:
        plane = data[:, fmt.block * first_bit // 8 : fmt.block * (first_bit + width) // 8]
        fields = [(plane >> shift) & ((1 << width) - 1) for shift in range(0, 8, width)]
        planes.append(jnp.concatenate(fields, axis=1) << first_bit)
        first_bit += width
    return decode_elements(functools.reduce(operator.or_, planes), fmt).astype(BF16)


def usual_scales(fmt: MXFormat) -> tuple[int, int]:
    """The least and greatest scale byte that `usual_values` takes, at most 127 apart."""
    least, greatest = fmt.ordinary_scales
    if fmt.bits == 4:
        return least, 2 * SCALE_BIAS - FP4_SHORTFALL
    # The middle of the range, moved down to hold the byte that stands for an all-zero block.
    return max(least, 56), min(greatest, 56 + 127)


def usual_values(data: Array, scales: Array, fmt: MXFormat, *, converts_fp8: bool) -> Array:
    """Returns the values of one block in each line, given one int32 scale byte for each."""
    exponents = scales + (FP4_SHORTFALL if fmt.bits == 4 else 0)
    bits = (exponents << _BF16_MANTISSA_BITS).astype(jnp.int16)
    factors = lax.bitcast_convert_type(bits, BF16)
    if fmt.bits == 4:
        return fp4_times(data, along_lines(factors, data.shape[1]))
    return elements(data, fmt, converts_fp8=converts_fp8) * along_lines(factors, fmt.block)


def along_lines(x: Array, length: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (x.shape[0], length), (0,)), FRAGMENTS)


# Maps the two low bytes of $2 to their low elements in $0 and their high ones in $1, each times the
# bfloat16 of $3. Each byte moves to its own half, with its sign spread above it. A shift or a
# multiplication then puts a code's magnitude in bits 6-8 and its sign in bit 15.
FP4_PTX = """{
    .reg .b32 halves, low, high, minus_zero;
    mov.b32 minus_zero, 0x80008000;
    prmt.b32 halves, $2, 0, 0x9180;
    and.b32 low, halves, 0x000f000f;
    mul.lo.u32 low, low, 0x1040;
    and.b32 low, low, 0x81c081c0;
    mul.lo.u32 high, halves, 4;
    and.b32 high, high, 0x81c081c0;
    fma.rn.bf16x2 $0, low, $3, minus_zero;
    fma.rn.bf16x2 $1, high, $3, minus_zero;
}"""


def fp4_times(data: Array, factors: Array) -> Array:
    """Returns the low and then the high elements of bytes, times `factors / 2^FP4_SHORTFALL`."""
    half_block = plgpu.ShapeDtypeStruct(data.shape, BF16, layout=FRAGMENTS)

    @plgpu.inline_mgpu(arg_types=(FRAGMENTS, FRAGMENTS), return_type=(half_block, half_block))
    def decode(_: Any, data: Any, factors: Any) -> Any:
        half, word = map(ir.IntegerType.get_signless, (16, 32))
        pair = ir.VectorType.get((2,), ir.BF16Type.get())
        results = data.registers.copy(), data.registers.copy()
        for index, two_bytes in enumerate(data.registers.flat):
            operands = [
                llvm.zext(word, llvm.bitcast(half, two_bytes)),
                llvm.bitcast(word, factors.registers.flat[index]),
            ]
            words = llvm.StructType.get_literal([word, word])
            both = llvm.inline_asm(words, operands, FP4_PTX, "=r,=r,r,r")
            for position, registers in enumerate(results):
                registers.flat[index] = llvm.bitcast(
                    pair, llvm.extractvalue(word, both, [position])
                )
        return tuple(
            mgpu.FragmentedArray(_registers=registers, _layout=data.layout, _is_signed=None)
            for registers in results
        )

    return jnp.concatenate(decode(data, factors), axis=1)


def outside_ptx(least: int, greatest: int) -> str:
    """Returns PTX that makes $0 non-zero if a byte of $1 lies outside a range of at most 128.

    A byte less `start` has its top bit clear just if it is one of the 128 from `start` on. Only a
    byte that is outside borrows from the next.
    """
    return f"""{{
        .reg .b32 above, below;
        sub.u32 above, $1, {0x01010101 * least:#x};
        sub.u32 below, $1, {0x01010101 * (greatest - 127):#x};
        or.b32 above, above, below;
        and.b32 $0, above, 0x80808080;
    }}"""


# Named barrier 1 + i is the one that Mosaic gives to warpgroup i.
_ANY_THREAD_PTX = """{
    .reg .b32 barrier;
    .reg .pred own;
    mov.u32 barrier, %tid.x;
    shr.u32 barrier, barrier, 7;
    add.u32 barrier, barrier, 1;
    setp.ne.b32 own, $1, 0;
    bar.red.or.pred $0, barrier, 128, own;
}"""


def any_byte_outside(buffer: Any, least: int, greatest: int) -> Array:
    """Returns the same answer in every thread. The buffer must have whole words for each."""
    layout = plgpu.Layout.WG_STRIDED(buffer.shape, vec_size=4)
    answer = plgpu.ShapeDtypeStruct((), jnp.dtype(bool), layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=answer)
    def test(_: Any, array: Any) -> Any:
        bit, word = map(ir.IntegerType.get_signless, (1, 32))
        marks = (
            llvm.inline_asm(word, [llvm.bitcast(word, x)], outside_ptx(least, greatest), "=r,r")
            for x in array.registers.flat
        )
        own = functools.reduce(llvm.or_, marks)
        found = llvm.inline_asm(bit, [own], _ANY_THREAD_PTX, "=b,r", has_side_effects=True)
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return test(plgpu.load(buffer, layout=layout, optimized=False))
