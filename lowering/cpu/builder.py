"""Builds one native function: control flow, memory and calls."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jblas.lowering.cpu import machine as compiler
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.values import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Value,
    bits_of,
    constant,
    element_of,
    vector,
)

CACHE_LINE = 64


@dataclasses.dataclass(frozen=True)
class Native:
    """Machine code that generated functions can call."""

    address: int
    returns: ir.Type = dataclasses.field(default_factory=ir.VoidType)


def libc(name: str, returns: ir.Type = VOID) -> Native:
    address = ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value
    assert address
    return Native(address, returns)


class Variable:
    """A value that loops and branches may change. It lives in a register."""

    def __init__(self, function: "Function", initial: Value) -> None:
        self._function, self._type = function, initial.type
        self._slot = function.stack(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._function.load(self._slot, self._type)

    @value.setter
    def value(self, new: Value) -> None:
        self._function.store(self._slot, new)


class Function:
    """A function under construction. Where a value is expected, a Python int is an int64."""

    def __init__(
        self, machine: Machine, name: str, parameters: Sequence[ir.Type], returns: ir.Type = VOID
    ) -> None:
        self.machine = machine
        self._function = ir.Function(ir.Module(name), ir.FunctionType(returns, parameters), name)
        self._function.attributes.add("nounwind")
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self.arguments = [Value(self._builder, argument) for argument in self._function.args]

    def compile(self, result: Value | None = None) -> Native:
        """Ends the function and compiles it."""
        self.return_(result)
        module, name = self._function.module, self._function.name
        address = compiler.compile_function(module, name, self.machine)
        return Native(address, self._function.return_value.type)

    def return_(self, result: Value | None = None) -> None:
        self._builder.ret_void() if result is None else self._builder.ret(result.raw)

    def constant(self, number: Any, type_: ir.Type = I64) -> Value:
        return number if isinstance(number, Value) else self._value(constant(type_, number))

    def address(self, target: int | Native | np.ndarray) -> Value:
        """Points at code, or at an array that the caller keeps alive."""
        if isinstance(target, np.ndarray):
            target = target.ctypes.data
        number = target.address if isinstance(target, Native) else target
        return self._value(self._builder.inttoptr(constant(I64, number), POINTER))

    def _value(self, raw: ir.Value) -> Value:
        return Value(self._builder, raw)

    # Control flow

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._builder.if_then(condition.raw):
            yield

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, end = (self._builder.append_basic_block() for _ in range(3))
        self._builder.branch(head)
        self._builder.position_at_end(head)
        self._builder.cbranch(condition().raw, body, end)
        self._builder.position_at_end(body)
        yield
        self._builder.branch(head)
        self._builder.position_at_end(end)

    @contextlib.contextmanager
    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        counter = Variable(self, self.constant(start))
        with self.while_(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def chunks(self, length: Value, size: int) -> Iterator[tuple[Value, Value | None]]:
        """Walks `length` items, `size` at a time, yielding (start, count).

        The caller's loop body is generated twice: for whole chunks, where the count is None, and
        for the short one at the end.
        """
        whole = length // size * size
        with self.range(0, whole, size) as start:
            yield start, None
        with self.when(whole < length):
            yield whole, length - whole

    # Memory

    def stack(self, type_: ir.Type, count: int = 1) -> Value:
        with self._builder.goto_entry_block():
            self._builder.position_at_start(self._builder.block)
            slot = self._builder.alloca(type_, count)
        slot.type, slot.align = POINTER, CACHE_LINE if count > 1 else None
        return self._value(slot)

    def load(self, pointer: Value, type_: ir.Type, count: Value | None = None) -> Value:
        """Loads a value, or only the first `count` lanes of a vector, with zeros in the rest."""
        if count is None:
            return self._value(self._builder.load(pointer.raw, typ=type_, align=1))
        zeros = self.constant(0, type_)
        if self.can_mask(type_):
            arguments = pointer, self.constant(1, I32), self.first_lanes(type_, count), zeros
            return self.intrinsic(f"masked.load.{_suffix(type_)}.p0", type_, *arguments)
        staging = self.stack(type_)
        self.store(staging, zeros)
        self._copy_lanes(staging, pointer, type_, count)
        return self.load(staging, type_)

    def store(self, pointer: Value, value: Value, count: Value | None = None) -> None:
        if count is None:
            self._builder.store(value.raw, pointer.raw, align=1)
        elif self.can_mask(value.type):
            arguments = value, pointer, self.constant(1, I32), self.first_lanes(value.type, count)
            self.intrinsic(f"masked.store.{_suffix(value.type)}.p0", VOID, *arguments)
        else:
            staging = self.stack(value.type)
            self.store(staging, value)
            self._copy_lanes(pointer, staging, value.type, count)

    def can_mask(self, type_: ir.Type) -> bool:
        return self.machine.has_avx512 or (self.machine.has_avx2 and bits_of(type_) >= 32)

    def first_lanes(self, type_: ir.VectorType, count: Value) -> Value:
        lanes = self.constant(range(type_.count), vector(I32, type_.count))
        return lanes < count.convert(I32).splat(type_.count)

    def _copy_lanes(self, to: Value, source: Value, type_: ir.Type, count: Value) -> None:
        self.call(libc("memcpy"), to, source, count * (bits_of(type_) // 8))

    def prefetch(self, pointer: Value, *, into_first_level: bool = True) -> None:
        """Hints a read. The address need not be valid."""
        locality = 3 if into_first_level else 2
        self.intrinsic(
            "prefetch.p0", VOID, pointer, *(self.constant(n, I32) for n in (0, locality, 1))
        )

    def atomic_add(self, pointer: Value, amount: int) -> Value:
        """Adds to an int64, with acquire and release ordering, and returns its old value."""
        return self._value(self._builder.atomic_rmw("add", pointer.raw, I64(amount), "acq_rel"))

    def atomic_load(self, pointer: Value) -> Value:
        return self._value(self._builder.load_atomic(pointer.raw, "acquire", 8, typ=I64))

    # Calls

    def call(self, callee: Native | Value, *arguments: Any, returns: ir.Type = VOID) -> Value:
        """Calls compiled code, or a function pointer that gives a `returns`."""
        if isinstance(callee, Native):
            returns, callee = callee.returns, self.address(callee)
        raws = [self.constant(argument).raw for argument in arguments]
        signature = ir.FunctionType(returns, [raw.type for raw in raws])
        # llvmlite takes the signature from the callee, and an opaque pointer has none.
        typed = ir.FormattedConstant(POINTER, callee.raw.get_reference())
        typed.function_type = signature
        return self._value(self._builder.call(typed, raws))

    def intrinsic(self, name: str, returns: ir.Type, *arguments: Value) -> Value:
        module, name = self._function.module, f"llvm.{name}"
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        declared = module.globals.get(name) or ir.Function(module, signature, name)
        return self._value(self._builder.call(declared, [argument.raw for argument in arguments]))

    def multiply_add(self, a: Value, b: Any, c: Any) -> Value:
        if not a.is_float:
            return a * b + c
        return self.intrinsic(f"fmuladd.{_suffix(a.type)}", a.type, a, a.like(b), a.like(c))

    def square_root(self, x: Value) -> Value:
        return self.intrinsic(f"sqrt.{_suffix(x.type)}", x.type, x)

    def any(self, conditions: Value) -> Value:
        return self.intrinsic(f"vector.reduce.or.{_suffix(conditions.type)}", I1, conditions)

    def byte(self, pointer: Value) -> Value:
        """Loads an unsigned byte as an int64."""
        return self.load(pointer, I8).convert(I64, unsigned=True)


def _suffix(type_: ir.Type) -> str:
    """How the name of an intrinsic spells a type."""
    scalar = element_of(type_).intrinsic_name
    return f"v{type_.count}{scalar}" if isinstance(type_, ir.VectorType) else scalar
