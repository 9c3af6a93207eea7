"""Buffers, and the memory behind every kind of pointer."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

from jblas.handle.errors import invalid
from jblas.primitives.wide import in_64_bits

# Buffers on these platforms are NumPy memory, which a call can change without XLA.
HOST_PLATFORMS = ("cpu",)
# XLA reads host memory in place if it is aligned like this.
_ALIGNMENT = 64

with jax.core.eval_context():
    EAGER = get_opaque_trace_state()


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    is_device = isinstance(chosen, jax.Device)
    return chosen if is_device else jax.local_devices(backend=chosen)[0]


def keeping_64_bits(needed: bool) -> AbstractContextManager[Any]:
    return jax.enable_x64(True) if needed else contextlib.nullcontext()


def apply_whole(function: Callable[..., Any], *arguments: Any, is_wide: bool) -> Any:
    """Applies a JAX function. If `is_wide`, neither it nor its derivatives are ever narrowed."""
    if is_wide and not jax.config.jax_enable_x64 and get_opaque_trace_state() != EAGER:
        return in_64_bits(function, *arguments)
    with keeping_64_bits(is_wide):
        return function(*arguments)


def is_64_bit(dtype: np.dtype) -> bool:
    return dtype.itemsize >= (16 if dtype.kind == "c" else 8)


class Memory:
    """A flat allocation.

    Attributes:
      data: a NumPy array that calls change in place, or a JAX array that they replace.
      address: that of NumPy data, and otherwise None.
      device: None for the user's own NumPy array, which never moves, and under a trace.
      trace: the only JAX trace under which it may be written, or None if it is read-only.
    """

    __slots__ = ("__weakref__", "address", "data", "device", "dtype", "size", "trace")

    def __init__(self, data: Any, device: Any, trace: Any) -> None:
        self.data, self.device, self.trace = data, device, trace
        self.dtype, self.size = data.dtype, data.size
        self.address: int | None = data.ctypes.data if type(data) is np.ndarray else None

    @property
    def is_huge(self) -> bool:
        """Whether offsets into it need 64 bits."""
        return self.size >= 2**31

    def move_to(self, device: Any) -> None:
        if device.platform not in HOST_PLATFORMS or self.address is None:
            moved = Memory(_copy_to(self.data, device), device, self.trace)
            self.data, self.address = moved.data, moved.address
        self.device = device


def _host_zeros(size: int, dtype: np.dtype) -> np.ndarray:
    raw = np.zeros(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size * dtype.itemsize].view(dtype)


def _copy_to(flat: Any, device: Any) -> Any:
    if device.platform not in HOST_PLATFORMS:
        return _snapshot(flat, device)
    data = _host_zeros(flat.size, flat.dtype)
    data[:] = flat
    return data


def _snapshot(data: Any, device: Any) -> Array:
    """Returns a JAX array that shares no memory with `data`."""
    if isinstance(data, np.ndarray | np.generic):
        # A transfer is asynchronous, and on a CPU it may be no copy at all.
        source, data = data, _host_zeros(data.size, data.dtype).reshape(data.shape)
        data[...] = source
    elif get_opaque_trace_state() != EAGER:
        return data
    with keeping_64_bits(is_64_bit(data.dtype)):
        if get_opaque_trace_state() != EAGER:
            return jnp.asarray(data)
        return jax.device_put(data if type(data) is np.ndarray else jnp.copy(data), device)


def _checked_dtype(dtype: DTypeLike) -> np.dtype:
    dtype = np.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.number):
        raise invalid("dtype", f"of a Buffer must be a type of number, got {dtype}")
    return dtype.newbyteorder("=") if dtype.kind in "iufc" else dtype


class Buffer:
    """A pointer to flat memory on a device, as from `cudaMalloc`.

    `buffer + offset` points `offset` elements further into the same memory. 64-bit types are kept
    whatever `jax_enable_x64` says. A buffer moves to the device of the stream that uses it.

    Args:
      values: they are copied: a NumPy array in the order of its memory, so that one in Fortran
        order is a column-major matrix, and any other array in row-major order.
      device: by default that of a JAX array, or else JAX's default device.
    """

    __slots__ = ("memory", "offset")
    # So that a NumPy integer on the left of `+` defers to `__radd__`.
    __array_priority__ = 100

    memory: Memory
    offset: int

    def __init__(self, values: ArrayLike, device: Any = None) -> None:
        trace, flat = get_opaque_trace_state(), values
        if isinstance(flat, Array):
            is_wide = is_64_bit(_checked_dtype(flat.dtype))
            flat = apply_whole(lambda x: x.ravel().astype(x.dtype), flat, is_wide=is_wide)
            if trace == EAGER and device is None and len(flat.devices()) == 1:
                [device] = flat.devices()
        else:
            flat = np.asarray(flat).ravel("K")
            flat = flat.astype(_checked_dtype(flat.dtype), copy=False)
        if trace == EAGER:
            device = device or default_device()
            self.memory = Memory(_copy_to(flat, device), device, trace)
        else:
            self.memory = Memory(_snapshot(flat, None), None, trace)
        self.offset = 0

    @classmethod
    def zeros(cls, size: int, dtype: DTypeLike = "float32", device: Any = None) -> "Buffer":
        """Returns a buffer of `size` zeros."""
        size, dtype, trace = operator.index(size), _checked_dtype(dtype), get_opaque_trace_state()
        if size < 0:
            raise invalid("size", f"of a Buffer must not be negative, got {size}")
        device = (device or default_device()) if trace == EAGER else None
        if device and device.platform in HOST_PLATFORMS:
            return _pointer(Memory(_host_zeros(size, dtype), device, trace), 0)
        with keeping_64_bits(is_64_bit(dtype)):
            return _pointer(Memory(jnp.zeros(size, dtype, device=device), device, trace), 0)

    @property
    def dtype(self) -> np.dtype:
        return self.memory.dtype

    @property
    def size(self) -> int:
        """The number of elements from this pointer to the end of its memory."""
        return max(0, self.memory.size - self.offset)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Any:
        return self.memory.device

    def __len__(self) -> int:
        return self.size

    def __add__(self, offset: int) -> "Buffer":
        return _pointer(self.memory, self.offset + operator.index(offset))

    __radd__ = __add__

    def __sub__(self, offset: int) -> "Buffer":
        return self + -operator.index(offset)

    def __eq__(self, other: object) -> bool:
        is_buffer = isinstance(other, Buffer)
        return is_buffer and (self.memory, self.offset) == (other.memory, other.offset)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.memory, self.offset))

    def array(self) -> Array:
        """Returns the elements from this pointer on, as an array that later calls do not change."""
        return self[:]

    def __getitem__(self, index: int | slice) -> Array:
        """Returns a copy of one element or of a slice."""
        return _snapshot(self._part(index), self.device)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a Buffer can only be copied to a NumPy array")
        return np.array(self._part(slice(None)), dtype)

    def _part(self, index: int | slice) -> Any:
        memory = self.memory
        if not 0 <= self.offset <= memory.size:
            raise invalid("offset", f"{self.offset} is outside a buffer of {memory.size} elements")
        # A range raises IndexError where JAX would clamp.
        chosen: Any = range(self.offset, memory.size)[index]
        if isinstance(chosen, range):
            stop = chosen.stop if chosen.stop >= 0 else None
            chosen = slice(chosen.start, stop, chosen.step) if chosen else slice(0, 0)
        if memory.address is not None:
            return memory.data[chosen]
        is_wide = is_64_bit(memory.dtype) or memory.is_huge
        return apply_whole(lambda data: data[chosen], memory.data, is_wide=is_wide)

    def __repr__(self) -> str:
        whole = f"Buffer({self.dtype}[{self.memory.size}] on {self.device or 'a JAX trace'})"
        return f"{whole} + {self.offset}" if self.offset else whole


def _pointer(memory: Memory, offset: int) -> Buffer:
    pointer = object.__new__(Buffer)
    pointer.memory, pointer.offset = memory, offset
    return pointer


Pointer = Buffer | np.ndarray | Array
Scalar = complex | np.number | Sequence[float] | Pointer


def locate(name: str, pointer: Any, device: Any) -> tuple[Memory, int]:
    """Returns the memory and offset of a pointer, for a call on `device`, or None under a trace."""
    if isinstance(pointer, Buffer):
        memory = pointer.memory
        if memory.device is not device and device is not None:
            if memory.trace != EAGER:
                raise invalid(name, "was made under a JAX transformation that has ended")
            memory.move_to(device)
        return memory, pointer.offset
    if isinstance(pointer, np.ndarray):
        flags = pointer.flags
        if not (flags.forc and flags.aligned):
            raise invalid(name, "must be contiguous and aligned, as a pointer to its memory")
        flat = np.asarray(pointer).ravel("K")
        return Memory(flat, None, EAGER if flags.writeable else None), 0
    if not isinstance(pointer, Array):
        found = "None" if pointer is None else type(pointer).__name__
        raise invalid(name, f"must be a Buffer, a NumPy array or a JAX array, got {found}")
    if device is None:
        return Memory(pointer, None, None), 0
    if device.platform in HOST_PLATFORMS:
        return Memory(np.asarray(pointer).ravel(), device, None), 0
    with keeping_64_bits(is_64_bit(pointer.dtype)):
        return Memory(jax.device_put(pointer, device), device, None), 0
