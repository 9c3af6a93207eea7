"""`Buffer`, and the other kinds of pointer."""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

from jblas.handle.contexts import (
    EAGER,
    UNCHANGED,
    apply_whole,
    is_64_bit,
    keeping_64_bits,
    off_the_mesh,
)
from jblas.handle.errors import invalid
from jblas.handle.memory import (
    Memory,
    copy_to,
    device_or_default,
    host_zeros,
    is_host,
    on_device,
    snapshot,
)
from jblas.handle.parameters import integer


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
            device = device_or_default("Buffer", device)
            self.memory = Memory(copy_to(flat, device), device, trace)
        else:
            self.memory = Memory(snapshot(flat, None), None, trace)
        self.offset = 0

    @classmethod
    def zeros(cls, size: int, dtype: DTypeLike = "float32", device: Any = None) -> "Buffer":
        """Returns a buffer of `size` zeros, as from `cudaMalloc` and `cudaMemset`."""
        size, dtype, trace = integer("size", size), _checked_dtype(dtype), get_opaque_trace_state()
        if size < 0:
            raise invalid("size", f"of a Buffer must not be negative, got {size}")
        device = device_or_default("Buffer", device) if trace == EAGER else None
        if device and is_host(device):
            return _pointer(Memory(host_zeros(size, dtype), device, trace), 0)
        with (
            keeping_64_bits(is_64_bit(dtype)),
            off_the_mesh() if device else UNCHANGED,
        ):
            return _pointer(Memory(jnp.zeros(size, dtype, device=device), device, trace), 0)

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements."""
        return self.memory.dtype

    @property
    def size(self) -> int:
        """The number of elements from this pointer to the end of its memory."""
        return max(0, self.memory.size - self.offset)

    @property
    def nbytes(self) -> int:
        """`size * dtype.itemsize`."""
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Any:
        """Where it is now, or None under a JAX transformation."""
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
        """Returns the elements from here on, as an array `[size]` that no later call changes."""
        return self[:]

    def __getitem__(self, index: int | slice) -> Array:
        """Returns a copy of one element or of a slice."""
        return snapshot(self._part(index), self.device)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a Buffer can only be copied to a NumPy array")
        return np.array(self._part(slice(None)), dtype)

    def _part(self, index: int | slice) -> Any:
        memory = self.memory
        if not 0 <= self.offset <= memory.size:
            raise invalid("offset", f"{self.offset} is outside a buffer of {memory.size} elements")
        # A range raises IndexError where JAX would clamp.
        try:
            chosen: Any = range(self.offset, memory.size)[index]
        except IndexError:
            raise IndexError(f"index {index} is outside a Buffer of {self.size} elements") from None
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
    if is_host(device):
        return Memory(np.asarray(pointer).ravel(), device, None), 0
    with keeping_64_bits(is_64_bit(pointer.dtype)):
        return Memory(on_device(pointer, device), device, None), 0
