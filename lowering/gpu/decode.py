"""Turns the bytes of MX blocks, held in registers, into bfloat16 elements."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from jblas.lowering.gpu.boxes import WGMMA
from jblas.lowering.gpu.pieces import converted
from jblas.primitives.dtypes import BF16
from jblas.primitives.mx.formats import MXFormat, decode_elements

# Takes uint8 bytes, and returns the element that starts at the given bit of each.
Decoder = Callable[[Array, MXFormat, int], Array]


def shared_decoder(data: Array, fmt: MXFormat, first_bit: int) -> Array:
    return decode_elements(data.astype(jnp.int32) >> first_bit, fmt).astype(BF16)


def packed_decoder(data: Array, fmt: MXFormat, first_bit: int) -> Array:
    """Gives the same values two at a time. The interpreter cannot run its 4-bit form."""
    if fmt.bits == 8:
        return converted(lax.bitcast_convert_type(data, fmt.element), BF16)
    if fmt.bits == 4:
        return _on_each_pair(fp4_pair_ptx(first_bit), data)
    return shared_decoder(data, fmt, first_bit)


def fp4_pair_ptx(first_bit: int) -> str:
    """Returns PTX that maps the two low bytes of `$1` to two bfloat16 in `$0`.

    Each byte moves to its own half, where one multiplication copies the code to bits 6-9 and 12-15.
    The mask keeps the magnitude of the first copy and the sign of the second. As a bfloat16, that
    is 2^-126 times the element.
    """
    return f"""{{
        .reg .b32 bits, rebias;
        prmt.b32 bits, $1, 0, 0x4140;
        and.b32 bits, bits, {0x000F000F << first_bit:#x};
        mul.lo.u32 bits, bits, {0x1040 >> first_bit:#x};
        and.b32 bits, bits, 0x81c081c0;
        mov.b32 rebias, 0x7e807e80;
        mul.rn.bf16x2 $0, bits, rebias;
    }}"""


def _on_each_pair(ptx: str, data: Array) -> Array:
    result_type = plgpu.ShapeDtypeStruct(data.shape, BF16, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result_type)
    def apply(_: Any, array: Any) -> Any:
        half, word = map(ir.IntegerType.get_signless, (16, 32))
        pair = ir.VectorType.get((2,), ir.BF16Type.get())
        registers = array.registers.copy()
        for index, register in enumerate(array.registers.flat):
            two_bytes = llvm.zext(word, llvm.bitcast(half, register))
            result = llvm.inline_asm(word, [two_bytes], ptx, "=r,r")
            registers.flat[index] = llvm.bitcast(pair, result)
        return mgpu.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=None)

    return apply(data)
