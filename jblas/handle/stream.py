"""Where calls run, and how to wait for them."""

import weakref
from typing import Any

import jax

from jblas.handle.memory import Memory, device_or_default


class Stream:
    """The calls of a handle run on its stream's device, in order.

    Args:
      device: a `jax.Device`; by default, JAX's default device.
    """

    def __init__(self, device: Any = None) -> None:
        self.device = device_or_default("Stream", device)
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
