"""Dot products of bytes, and the table look-up that feeds them, on each instruction set."""

import functools
import operator
from collections.abc import Sequence

from jblas.lowering.cpu.builder import Function
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.values import I8, I16, I32, Value, vector

# Without a byte dot product, x86 adds in 16 bits, which hold this many pairs of products if the
# unsigned bytes are below 32.
_PAIRS_IN_16_BITS = 4


def is_unsigned(machine: Machine) -> bool:
    """Whether `add_dots` reads its weights as unsigned. The other bytes are always signed."""
    return not machine.is_arm


def add_dots(f: Function, total: Value, weights: Sequence[Value], xs: Sequence[Value]) -> Value:
    """Adds to each int32 lane the products of its four bytes in each pair of vectors."""
    machine, bits = f.machine, 8 * f.machine.vector_bytes
    pairs = list(zip(weights, xs, strict=True))
    if machine.is_arm:
        for w, x in pairs:
            name = "aarch64.neon.sdot.v4i32.v16i8"
            total = f.intrinsic(name, total.type, total, w.bitcast(I8), x.bitcast(I8))
    elif machine.has_byte_dot:
        for w, x in pairs:
            total = f.intrinsic(f"x86.avx512.vpdpbusd.{bits}", total.type, total, w, x)
    else:
        prefix, suffix = ("x86.avx512", "512") if machine.has_avx512 else ("x86.avx2", "")
        bytes_name = f"{prefix}.pmaddubs.w.512" if suffix else f"{prefix}.pmadd.ub.sw"
        words_name = f"{prefix}.pmaddw.d.512" if suffix else f"{prefix}.pmadd.wd"
        words = vector(I16, bits // 16)
        sums = [f.intrinsic(bytes_name, words, w.bitcast(I8), x.bitcast(I8)) for w, x in pairs]
        for i in range(0, len(sums), _PAIRS_IN_16_BITS):
            some = functools.reduce(operator.add, sums[i : i + _PAIRS_IN_16_BITS])
            total += f.intrinsic(words_name, total.type, some, some.like(1))
    return total


def look_up(f: Function, table: Sequence[int], codes: Value) -> Value:
    """Replaces each byte of an int32 vector with the entry of `table` at its low four bits."""
    machine, codes = f.machine, codes.bitcast(I8)
    entries = codes.like([*table] * (codes.lanes // 16))
    if machine.has_avx512 and "avx512vbmi" in machine.features:
        return f.intrinsic("x86.avx512.permvar.qi.512", codes.type, entries, codes).bitcast(I32)
    x86 = "x86.avx512.pshuf.b.512" if machine.has_avx512 else "x86.avx2.pshuf.b"
    name = "aarch64.neon.tbl1.v16i8" if machine.is_arm else x86
    return f.intrinsic(name, codes.type, entries, codes & 15).bitcast(I32)
