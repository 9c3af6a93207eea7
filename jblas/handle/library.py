"""Eager calls on host memory go straight to SciPy's BLAS, so nothing is compiled or copied."""

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jblas.handle.binding import Bound, Place
from jblas.handle.plan import Operand
from jblas.lowering.scipy_routines import LARGEST_SIZE, address_of
from jblas.primitives.dtypes import C64, C128, F32, F64, INT32

# A batch of many smaller entries is faster as one compiled program.
_MOST_SMALL_ENTRIES, _LARGE_ENTRY = 32, 2048
# With the same vector twice, these still read each element before they write it.
_ELEMENTWISE = ("axpy", "copy", "swap")
# These may skip a 0 in x or y, and so would lose its product with NaN or Inf.
_SKIP_ZEROS = ("ger", "gerc", "syr", "spr", "her", "hpr", "syr2", "spr2", "her2", "hpr2")
_OVERLAP_EFFORT = 1000
_int32 = struct.Struct("i").pack


class _Complex64(ctypes.Structure):
    _fields_ = (("real", ctypes.c_float), ("imag", ctypes.c_float))


class _Complex128(ctypes.Structure):
    _fields_ = (("real", ctypes.c_double), ("imag", ctypes.c_double))


_C_TYPES: dict[np.dtype | None, Any] = {
    None: None,
    INT32: ctypes.c_int,
    F32: ctypes.c_float,
    F64: ctypes.c_double,
    C64: _Complex64,
    C128: _Complex128,
}


@functools.cache
def _function(name: str, arguments: int, returns: np.dtype | None) -> Callable[..., Any] | None:
    prototype = ctypes.CFUNCTYPE(_C_TYPES[returns], *[ctypes.c_void_p] * arguments)
    return prototype(address) if (address := address_of(name)) else None


def library_call(
    name: str,
    operation: str,
    parameters: Sequence[str],
    values: Mapping[str, Any],
    operands: Mapping[str, Operand],
    returns: np.dtype | None,
    batch: int | None,
) -> "LibraryCall | None":
    """Prepares the Fortran routine `name`, or returns None if the library cannot make the call.

    Args:
      parameters: in Fortran's order. Each is among `operands`, or is a flag or size in `values`.
      batch: the number of entries, each of which is a call of its own.
    """
    # SciPy has no iamin. Its preparation does the whole call.
    function = _function(name.replace("amin", "amax"), len(parameters), returns)
    largest = max(x.window.size // (1 if x.count else batch or 1) for x in operands.values())
    if function is None or (batch and batch > _MOST_SMALL_ENTRIES and largest < _LARGE_ENTRY):
        return None
    if any(x.high - x.low > LARGEST_SIZE for x in operands.values()):
        return None
    template: list[Any] = []
    for parameter in parameters:
        value = None if parameter in operands else values[parameter]
        if isinstance(value, int) and abs(value) > LARGEST_SIZE:
            return None
        template.append(_int32(value) if isinstance(value, int) else value and value.encode())
    return LibraryCall(function, operation, parameters, template, operands, batch)


class LibraryCall:
    """A Fortran routine with its flags and sizes filled in. It takes everything by reference."""

    def __init__(
        self,
        function: Callable[..., Any],
        operation: str,
        parameters: Sequence[str],
        template: list[Any],
        operands: Mapping[str, Operand],
        batch: int | None,
    ) -> None:
        self._function, self._operation, self._template = function, operation, template
        self._operands, self._batch = operands, batch
        slots = [(i, operands[name]) for i, name in enumerate(parameters) if name in operands]
        self._scalars = [(i, x.name, x.window.dtype) for i, x in slots if x.is_scalar]
        self._pointers = [(i, x) for i, x in slots if not x.is_scalar and not x.is_empty]
        # BLAS's gemm and its kin may multiply by an alpha of 0, and so let a NaN through.
        self._depth = parameters.index("k") if operation[-1] in "mk" and "k" in parameters else None
        inputs = [x for x in operands.values() if not x.is_scalar and not x.is_empty]
        self._arrays = {x.name for x in inputs}
        self._must_be_finite = self._arrays & {"x", "y"} if operation in _SKIP_ZEROS else ()
        self._pairs = [(x, y) for x in inputs if x.writes for y in inputs if y is not x]

    def takes(self, call: Bound) -> bool:
        """Whether all is on the host, and no input is overwritten, which BLAS leaves undefined."""
        places = call.places
        if len(call.numbers) < len(self._scalars) or not self._arrays <= places.keys():
            return False
        for entries in places.values():
            for memory, _ in entries:
                if memory.address is None:
                    return False
        for name in self._must_be_finite:
            if not np.isfinite(_view(self._operands[name], places[name][0])).all():
                return False
        return not any(self._collide(x, places[x.name], y, places[y.name]) for x, y in self._pairs)

    def _collide(self, x: Operand, xs: list[Place], y: Operand, ys: list[Place]) -> bool:
        x_bytes, y_bytes = _span_bytes(x), _span_bytes(y)
        if len(xs) > 1:
            x_lows, y_lows = (np.array([_lowest(z, p) for p in zs]) for z, zs in ((x, xs), (y, ys)))
            y_lows.sort()
            before = y_lows.searchsorted(x_lows - y_bytes, "right")
            return bool((before < y_lows.searchsorted(x_lows + x_bytes)).any())
        x_low, y_low = _lowest(x, xs[0]), _lowest(y, ys[0])
        if x_low + x_bytes <= y_low or y_low + y_bytes <= x_low:
            return False
        may_coincide = self._operation in _ELEMENTWISE or (self._operation, y.name) == ("trmm", "B")
        if may_coincide and x_low == y_low and x.window == y.window:
            return False
        try:
            return np.shares_memory(_view(x, xs[0]), _view(y, ys[0]), max_work=_OVERLAP_EFFORT)
        except np.exceptions.TooHardError:
            return True

    def __call__(self, call: Bound) -> Any:
        """Makes the call, and returns its scalar result if it has one."""
        arguments, places = self._template.copy(), call.places
        result: Any
        for slot, name, dtype in self._scalars:
            arguments[slot] = np.asarray(call.numbers[name], dtype).tobytes()
        if self._depth is not None and not call.numbers["alpha"]:
            arguments[self._depth] = _int32(0)
        if self._operation in _PREPARATIONS:
            result = _PREPARATIONS[self._operation](call, self._operands)
            if result is not None:
                return result
        for entry in range(self._batch or 1):
            for slot, operand in self._pointers:
                memory, offset = places[operand.name][entry if operand.count else 0]
                if entry and not operand.count:
                    offset += entry * operand.window.strides[0]
                arguments[slot] = (memory.address or 0) + offset * memory.dtype.itemsize
            result = self._function(*arguments)
        is_complex = isinstance(result, ctypes.Structure)
        return complex(result.real, result.imag) if is_complex else result


def _view(operand: Operand, place: Place) -> np.ndarray:
    return operand.window.view(place[0].data, place[1])


def _x(call: Bound, operands: Mapping[str, Operand]) -> np.ndarray:
    return _view(operands["x"], call.places["x"][0])


def _lowest(operand: Operand, place: Place) -> int:
    memory, offset = place
    return (memory.address or 0) + (offset + operand.low) * memory.dtype.itemsize


def _span_bytes(operand: Operand) -> int:
    return (operand.high - operand.low) * operand.window.dtype.itemsize


def _copy_b_to_c(call: Bound, operands: Mapping[str, Operand]) -> None:
    """Fortran's trmm works in place."""
    b, c = (_view(operands[name], call.places[name][0]) for name in "BC")
    if b.ctypes.data != c.ctypes.data:
        c[...] = b


def _scale_by_zero(call: Bound, operands: Mapping[str, Operand]) -> int | None:
    """Libraries differ in whether 0 times NaN is NaN."""
    if call.numbers["alpha"]:
        return None
    with np.errstate(invalid="ignore"):
        _x(call, operands)[...] *= np.asarray(call.numbers["alpha"])
    return 0


def _first_nan(call: Bound, operands: Mapping[str, Operand]) -> int | None:
    """Libraries differ in what they make of NaN."""
    is_nan = np.isnan(_x(call, operands))
    index = int(is_nan.argmax())
    return index + 1 if is_nan[index] else None


def _least(call: Bound, operands: Mapping[str, Operand]) -> int:
    x = _x(call, operands)
    with np.errstate(over="ignore"):
        return int((abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)).argmin()) + 1


# Each returns the result, if it has done the whole call.
_PREPARATIONS: dict[str, Callable[[Bound, Mapping[str, Operand]], int | None]] = {
    "trmm": _copy_b_to_c,
    "scal": _scale_by_zero,
    "iamax": _first_nan,
    "iamin": _least,
}
