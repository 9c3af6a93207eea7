"""The memory behind every kind of pointer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jblas.handle.contexts import EAGER, is_64_bit, keeping_64_bits, off_the_mesh
from jblas.handle.errors import invalid

# Buffers on these platforms are NumPy memory, which a call can change without XLA.
HOST_PLATFORMS = ("cpu",)
# XLA reads host memory in place if it is aligned like this.
_ALIGNMENT = 64


def device_or_default(owner: str, device: Any) -> Any:
    if device is None:
        device = jax.config.jax_default_device
        return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
    if not isinstance(device, jax.Device):
        raise invalid("device", f"of a {owner} must be a jax.Device, got {device!r}")
    return device


def is_host(device: Any) -> bool:
    return device.platform in HOST_PLATFORMS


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
        if not is_host(device) or self.address is None:
            moved = Memory(copy_to(self.data, device), device, self.trace)
            self.data, self.address = moved.data, moved.address
        self.device = device


def on_device(x: Any, device: Any) -> Array:
    """`jax.device_put` with a bare device would leave an array's mesh in its type."""
    return jax.device_put(x, jax.sharding.make_single_device_sharding(device))


def host_zeros(size: int, dtype: np.dtype) -> np.ndarray:
    raw = np.zeros(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size * dtype.itemsize].view(dtype)


def copy_to(flat: Any, device: Any) -> Any:
    if not is_host(device):
        return snapshot(flat, device)
    data = host_zeros(flat.size, flat.dtype)
    data[:] = flat
    return data


def snapshot(data: Any, device: Any) -> Array:
    """Returns a JAX array that shares no memory with `data`."""
    if isinstance(data, np.ndarray | np.generic):
        # A transfer is asynchronous, and on a CPU it may be no copy at all.
        source, data = data, host_zeros(data.size, data.dtype).reshape(data.shape)
        data[...] = source
    elif get_opaque_trace_state() != EAGER:
        return data
    with keeping_64_bits(is_64_bit(data.dtype)):
        if get_opaque_trace_state() != EAGER:
            return jnp.asarray(data)
        with off_the_mesh():
            return on_device(data if type(data) is np.ndarray else jnp.copy(data), device)
