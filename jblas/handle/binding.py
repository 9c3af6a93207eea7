"""Checks a call's pointers and scalars against its plan."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jblas.handle.buffer import Buffer, locate
from jblas.handle.errors import invalid
from jblas.handle.memory import Memory
from jblas.handle.plan import Operand, Plan
from jblas.handle.window import any_overlap
from jblas.primitives.dtypes import E4M3, E5M2

Place = tuple[Memory, int]
_OVERLAP = "has batch entries that overlap, and each one is written"
_NUMBERS = (float, int, complex, np.number)


class Bound(NamedTuple):
    """A call that has passed every check.

    Attributes:
      places: of each operand that is in memory: one, or one for each entry of a pointer array.
      numbers: the scalars that are not.
    """

    plan: Plan
    places: dict[str, list[Place]]
    numbers: dict[str, Any]


def bind(plan: Plan, arguments: Sequence[Any], device: Any, trace: Any) -> Bound:
    """`device` is None under a JAX transformation."""
    places: dict[str, list[Place]] = {}
    numbers: dict[str, Any] = {}
    for operand in plan.operands:
        name, value = operand.name, arguments[operand.position]
        if operand.is_scalar:
            if (number := _number(operand, value)) is not None:
                numbers[name] = number
                continue
        elif operand.is_empty or (value is None and _is_unread(operand, numbers)):
            continue
        if operand.count is not None:
            places[name] = [_place(operand, x, device, trace) for x in _entries(operand, value)]
            continue
        memory, offset = place = _place(operand, value, device, trace)
        if operand.is_scalar and memory.address is not None:
            # A copy, as the call may overwrite it.
            numbers[name] = operand.window.view(memory.data, offset).copy()
        else:
            places[name] = [place]
    return Bound(plan, places, numbers)


def _number(operand: Operand, value: Any) -> Any:
    """Returns a scalar that is given by value, or None if it is given by a pointer."""
    dtype, shape = operand.window.dtype, operand.window.shape
    if type(value) is float and not shape and dtype.kind != "i":
        return dtype.type(value)
    if (isinstance(value, list | tuple) and shape) or isinstance(value, _NUMBERS):
        value = np.array(value)
    elif isinstance(value, Buffer) or getattr(value, "shape", None) != ():
        return None
    if value.shape != shape:
        raise invalid(operand.name, f"must have {operand.window.size} entries, got {value.size}")
    kind = value.dtype.kind
    if kind not in "biufcV" or (kind == "c" != dtype.kind):
        raise invalid(operand.name, f"must be a number that fits {dtype}, got {value.dtype}")
    if dtype.kind == "i" and not _is_whole(value, dtype):
        raise invalid(operand.name, f"must be an integer that fits {dtype}, got {value}")
    return value if isinstance(value, Array) else value.astype(dtype)


def _is_whole(value: Any, dtype: np.dtype) -> bool:
    if isinstance(value, Array):
        return value.dtype.kind in "iu"
    return bool(value % 1 == 0 and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)


def _is_unread(operand: Operand, numbers: dict[str, Any]) -> bool:
    factor = numbers.get(operand.unread_if_zero or "")
    return isinstance(factor, np.ndarray | np.generic) and not factor.any()


def _entries(operand: Operand, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise invalid(operand.name, f"must be a list of pointers, got {type(value).__name__}")
    if len(value) < (operand.count or 0):
        raise invalid(operand.name, f"must have {operand.count} pointers, got {len(value)}")
    return value[: operand.count]


def _place(operand: Operand, pointer: Any, device: Any, trace: Any) -> Place:
    name, dtype = operand.name, operand.window.dtype
    memory, offset = place = locate(name, pointer, device)
    if memory.dtype != dtype and not (memory.dtype == np.uint8 and dtype in (E4M3, E5M2)):
        raise invalid(name, f"must point at {dtype}, but points at {memory.dtype}")
    if offset + operand.low < 0 or offset + operand.high > memory.size:
        reach = f"elements {offset + operand.low} to {offset + operand.high - 1}"
        raise invalid(name, f"would reach {reach} of a buffer that has {memory.size}")
    if operand.writes and (memory.trace is None or memory.trace != trace):
        if memory.trace is None:
            raise invalid(name, "is written, so it cannot be a JAX array or a read-only one")
        raise invalid(
            name,
            "was made outside the present jit, grad, vmap or loop body, which cannot write to it; "
            "make a Buffer inside and return its array()",
        )
    return place


def check_outputs_are_apart(calls: Sequence[Bound]) -> None:
    """Refuses the entries of a batch, or of several, if they would write to the same element."""
    outputs = [operand for call in calls for operand in call.plan.outputs]
    names = {x.name for x in outputs if x.count or not x.window.is_nested}
    for name in sorted(names):
        spaces = collections.defaultdict(list)
        for plan, places, _ in calls:
            for window in (x.window for x in plan.outputs if x.name == name):
                # This keeps the work below to the size of the buffer.
                if window.size > window.span[1] - window.span[0]:
                    raise invalid(name, _OVERLAP)
                for space, offsets in _by_address_space(places[name]).items():
                    starts = np.asarray(window.line_starts(np.array(offsets)))
                    spaces[space].append((starts, np.full(starts.size, window.line_length)))
        for lines in spaces.values():
            if any_overlap(*map(np.concatenate, zip(*lines, strict=True))):
                raise invalid(name, _OVERLAP)


def _by_address_space(places: list[Place]) -> dict[Memory | None, list[int]]:
    """NumPy arrays can be views of one another, so all host memory is one space."""
    offsets: dict[Memory | None, list[int]] = collections.defaultdict(list)
    for memory, offset in places:
        if memory.address is None:
            offsets[memory].append(offset)
        else:
            offsets[None].append(memory.address // memory.dtype.itemsize + offset)
    return offsets
