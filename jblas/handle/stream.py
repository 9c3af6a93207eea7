"""Where calls run, and how to wait for them."""

import weakref
from typing import Any

import jax

from jblas.handle.errors import invalid
from jblas.handle.memory import Memory, default_device


class Stream:
    """The calls of a handle run on its stream's device, in order.

    Args:
      device: a `jax.Device`; by default, JAX's default device.
    """

    def __init__(self, device: Any = None) -> None:
        if device is not None and not isinstance(device, jax.Device):
            raise invalid("device", f"of a Stream must be a jax.Device, got {device!r}")
        self.device = device or default_device()
        self._written: weakref.WeakSet[Memory] = weakref.WeakSet()
        self._results: list[Any] = []

    def record(self, written: list[Memory], results: list[Any]) -> None:
        """Notes what the latest call is still computing."""
        self._written.update(written)
        self._results = results or self._results

    def synchronize(self) -> None:
        """Waits until every call made so far has finished."""
        pending = [*(memory.data for memory in list(self._written)), *self._results]
        jax.block_until_ready(
            [x for x in pending if isinstance(x, jax.Array) and not x.is_deleted()]
        )

    def __repr__(self) -> str:
        return f"Stream({self.device!r})"
