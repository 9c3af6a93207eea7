"""LLVM values that take Python's operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()

_FLOAT_BITS = {HALF: 16, FLOAT: 32, DOUBLE: 64}


def vector(element: ir.Type, count: int) -> ir.VectorType:
    return ir.VectorType(element, count)


def element_of(type_: ir.Type) -> ir.Type:
    return type_.element if isinstance(type_, ir.VectorType) else type_


def bits_of(type_: ir.Type) -> int:
    """The width of a scalar type, or of one element of a vector type."""
    element = element_of(type_)
    return _FLOAT_BITS.get(element) or element.width


def type_for(dtype: np.dtype) -> ir.Type:
    """LLVM's type for a dtype. bf16 and the 8-bit floats are held as integers."""
    floats = {"float16": HALF, "float32": FLOAT, "float64": DOUBLE}
    return floats.get(dtype.name) or ir.IntType(8 * dtype.itemsize)


def constant(type_: ir.Type, number: Any) -> ir.Constant:
    """A scalar, or a vector that repeats one number or holds a list of them."""
    if not isinstance(type_, ir.VectorType):
        return ir.Constant(type_, float(number) if type_ in _FLOAT_BITS else int(number))
    numbers = number if isinstance(number, Sequence) else [number] * type_.count
    return ir.Constant(type_, [constant(type_.element, n) for n in numbers])


def _binary(integer: str, floating: str = "", *, swap: bool = False) -> Callable[..., "Value"]:
    def operate(self: "Value", other: Any) -> "Value":
        operands = self.raw, self.like(other).raw
        method = getattr(self.builder, floating if self.is_float else integer)
        return Value(self.builder, method(*(operands[::-1] if swap else operands)))

    return operate


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def compare(self: "Value", other: Any) -> "Value":
        method = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, method(symbol, self.raw, self.like(other).raw))

    return compare


class Value:
    """A scalar, a vector or a pointer. Integers are signed, and pointers count in bytes."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw, self.type = builder, raw, raw.type

    @property
    def is_float(self) -> bool:
        return element_of(self.type) in _FLOAT_BITS

    @property
    def lanes(self) -> int:
        return self.type.count

    def like(self, other: Any) -> "Value":
        """Returns `other`, as a constant of this type if it is a Python number."""
        return other if isinstance(other, Value) else self._new(constant(self.type, other))

    def _new(self, raw: ir.Value) -> "Value":
        return Value(self.builder, raw)

    def __add__(self, other: Any) -> "Value":
        if self.type != POINTER:
            return self._add(other)
        offset = other.raw if isinstance(other, Value) else constant(I64, other)
        return self._new(self.builder.gep(self.raw, [offset], source_etype=I8))

    _add = __radd__ = _binary("add", "fadd")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    # For sizes and indices, which are never negative.
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    # `>>` shifts zeros in.
    __lshift__, __rshift__, shift_signed = _binary("shl"), _binary("lshr"), _binary("ashr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        return self._new((self.builder.fneg if self.is_float else self.builder.neg)(self.raw))

    def __abs__(self) -> "Value":
        """Of floating values."""
        bits = bits_of(self.type)
        return (self.bitcast(ir.IntType(bits)) & (1 << bits - 1) - 1).bitcast(element_of(self.type))

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known until the kernel runs")

    def select(self, if_true: Any, if_false: Any) -> "Value":
        typed = next((x for x in (if_true, if_false) if isinstance(x, Value)), None)
        typed = self._new(constant(I64, 0)) if typed is None else typed
        choices = typed.like(if_true).raw, typed.like(if_false).raw
        return self._new(self.builder.select(self.raw, *choices))

    def min(self, other: Any) -> "Value":
        """The lesser; NaN in `self` stays."""
        return (self > other).select(other, self)

    def max(self, other: Any) -> "Value":
        return (self < other).select(other, self)

    def ceil_div(self, divisor: Any) -> "Value":
        return (self + divisor - 1) // divisor

    def as_integer(self) -> "Value":
        """The address that a pointer holds."""
        return self._new(self.builder.ptrtoint(self.raw, I64))

    def bitcast(self, element: ir.Type) -> "Value":
        """Reads the same bits as elements of another type."""
        if isinstance(self.type, ir.VectorType):
            element = vector(element, self.lanes * bits_of(self.type) // bits_of(element))
        return self._new(self.builder.bitcast(self.raw, element))

    def convert(self, element: ir.Type, *, unsigned: bool = False) -> "Value":
        """Converts each element to another width, or from integer to floating."""
        if element == element_of(self.type):
            return self
        wider = bits_of(element) > bits_of(self.type)
        if self.is_float:
            method = "fpext" if wider else "fptrunc"
        elif element in _FLOAT_BITS:
            method = "sitofp"
        else:
            method = "trunc" if not wider else "zext" if unsigned else "sext"
        type_ = vector(element, self.lanes) if isinstance(self.type, ir.VectorType) else element
        return self._new(getattr(self.builder, method)(self.raw, type_))

    def splat(self, lanes: int) -> "Value":
        single = ir.Constant(vector(self.type, 1), None)
        single = self.builder.insert_element(single, self.raw, I32(0))
        return self._new(single).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """Picks lanes of this vector followed by `other`."""
        mask = constant(vector(I32, len(indices)), indices)
        second = self if other is None else other
        return self._new(self.builder.shuffle_vector(self.raw, second.raw, mask))

    def split(self, lanes: int) -> list["Value"]:
        return [self.shuffle(range(i, i + lanes)) for i in range(0, self.lanes, lanes)]

    def lane(self, index: int) -> "Value":
        return self._new(self.builder.extract_element(self.raw, I32(index)))


def concatenate(parts: Sequence[Value]) -> Value:
    """Joins a power-of-two number of equal vectors."""
    if len(parts) == 1:
        return parts[0]
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Returns a vector whose lane i combines all the lanes of `vectors[i]`."""
    count, joined = len(vectors), concatenate(vectors)
    while (length := joined.lanes // count) > 1:
        first = [r * length + i for r in range(count) for i in range(length // 2)]
        joined = combine(joined.shuffle(first), joined.shuffle([i + length // 2 for i in first]))
    return joined
