"""Loads and stores of global memory at any offsets, each under its own predicate.

Mosaic's own are for whole rectangles, and the copy engine needs Hopper and aligned rows. These two
serve ragged edges, bands and packed triangles on every GPU.
"""

from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jblas.lowering.gpu.sweep_tiles import ACCESS_BYTES

_GLOBAL = "!llvm.ptr<1>"
# JAX 0.11 cannot say that a reference is only read, and does not need to.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def gather(ref: Any, offsets: list[Array], mask: Array | None, layout: Any, run: int) -> Array:
    """Returns `where(mask, ref[sum(offsets)], 0)` for a flat `ref`.

    Each thread holds its entries in groups of `run`. The offsets of a group must be consecutive
    from a multiple of `run`, and its mask all one way.
    """
    masks = [] if mask is None else [mask]

    @plgpu.inline_mgpu(
        arg_types=(_READ_ONLY, [layout] * len(offsets), [layout] * len(masks)),
        return_type=plgpu.ShapeDtypeStruct(offsets[0].shape, ref.dtype, layout=layout),
    )
    def load(_: Any, memory: Any, offsets: Any, masks: list[Any]) -> Any:
        access, entries = _Access(memory, ref.dtype, run), []
        for place in access.places(offsets, masks):
            entries += access.load(*place)
        length = offsets[0].layout.vector_length
        registers = np.empty(offsets[0].registers.shape, object)
        for i in range(registers.size):
            registers.flat[i] = _vector(entries[i * length : (i + 1) * length])
        is_signed = {"i": True, "u": False}.get(ref.dtype.kind)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=offsets[0].layout, _is_signed=is_signed
        )

    return load(ref, offsets, masks)


def scatter(
    ref: Any, offsets: list[Array], mask: Array | None, x: Array, layout: Any, run: int
) -> None:
    """Sets `ref[sum(offsets)] = x` where `mask` holds, on the terms of `gather`."""
    masks = [] if mask is None else [mask]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), [layout] * len(offsets), [layout] * len(masks), layout)
    )
    def store(_: Any, memory: Any, offsets: Any, masks: list[Any], x: Any) -> None:
        access, entries = _Access(memory, ref.dtype, run), _entries(x)
        for i, place in enumerate(access.places(offsets, masks)):
            access.store(*place, entries[i * access.count : (i + 1) * access.count])

    store(ref, offsets, masks, x)


def _entries(array: Any) -> list[Any]:
    """A thread's entries of an array, in order."""
    registers, length = array.registers.flat, array.layout.vector_length
    return [vector.extract(register, [], [i]) for register in registers for i in range(length)]


def _vector(entries: list[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get((len(entries),), entries[0].type), entries)


class _Access:
    """One instruction, which moves `count` entries as one, two or four words."""

    def __init__(self, memory: Any, dtype: np.dtype, run: int) -> None:
        self.base = llvm.addrspacecast(ir.Type.parse(_GLOBAL), mgpu.utils.memref_ptr(memory))
        self.element = memory.type.element_type
        self.count = min(run, ACCESS_BYTES // dtype.itemsize)
        self.bits = min(32, 8 * dtype.itemsize * self.count)
        self.words = 8 * dtype.itemsize * self.count // self.bits
        self.word = ir.IntegerType.get_signless(self.bits)
        # PTX has no 8-bit registers.
        self.register = ir.IntegerType.get_signless(max(16, self.bits))
        self.constraint = "r" if self.bits == 32 else "h"
        self.suffix = f"global{f'.v{self.words}' * (self.words > 1)}.b{self.bits}"
        self.registers = ", ".join(f"${i}" for i in range(self.words))

    def places(self, offsets: Any, masks: list[Any]) -> list[tuple[Any, Any]]:
        """Returns the address and the predicate of each instruction."""
        terms = [_entries(term)[:: self.count] for term in offsets]
        addresses = [self.base] * len(terms[0])
        for term in terms:
            pairs = zip(addresses, term, strict=True)
            addresses = [mgpu.utils.getelementptr(at, [i], self.element) for at, i in pairs]
        always = [mgpu.c(1, ir.IntegerType.get_signless(1))] * len(addresses)
        predicates = _entries(masks[0])[:: self.count] if masks else always
        return list(zip(addresses, predicates, strict=True))

    def load(self, address: Any, predicate: Any) -> list[Any]:
        n = self.words
        zeros = "".join(f"mov.b{self.register.width} ${i}, 0; " for i in range(n))
        result = llvm.inline_asm(
            llvm.StructType.get_literal([self.register] * n) if n > 1 else self.register,
            [address, predicate],
            f"{zeros}@${n + 1} ld.{self.suffix} {{{self.registers}}}, [${n}];",
            f"={self.constraint}," * n + "l,b",
            # This keeps it before a store to the same place.
            has_side_effects=True,
        )
        words = (
            [llvm.extractvalue(self.register, result, [i]) for i in range(n)] if n > 1 else [result]
        )
        if self.word != self.register:
            words = [llvm.trunc(self.word, word, llvm.IntegerOverflowFlags.none) for word in words]
        entries = llvm.bitcast(ir.VectorType.get((self.count,), self.element), _vector(words))
        return [vector.extract(entries, [], [i]) for i in range(self.count)]

    def store(self, address: Any, predicate: Any, entries: list[Any]) -> None:
        n = self.words
        packed = llvm.bitcast(ir.VectorType.get((n,), self.word), _vector(entries))
        words = [vector.extract(packed, [], [i]) for i in range(n)]
        if self.word != self.register:
            words = [llvm.zext(self.register, word) for word in words]
        llvm.inline_asm(
            ir.Type.parse("!llvm.void"),
            [*words, address, predicate],
            f"@${n + 1} st.{self.suffix} [${n}], {{{self.registers}}};",
            f"{self.constraint}," * n + "l,b",
            has_side_effects=True,
        )
