"""What a kernel tells the chooser about itself."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
from jax import Array

from jblas.primitives.routine import Call

C = TypeVar("C", bound=Call)


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that a call is lowered for."""

    platform: str
    # As in `jax.Device.device_kind`. None when lowering for a device that is not at hand.
    device_kind: str | None = None


@dataclasses.dataclass(frozen=True)
class Kernel(Generic[C]):
    """One way to compute a routine on one device. It sees static shapes with no empty axis.

    Attributes:
      name: how `explain`, `check` and tuning tables refer to it.
      backend: the name under which `use_backend` selects it.
      run: traces the computation.
      declines: returns why it cannot compute a call, or None if it can.
      declines_auto: returns why `auto` should not use it for a call that it can compute. A named
        backend prefers a kernel that has no such reason. On an accelerator, `auto` also needs the
        kernel to have won in the device's tuning table.
    """

    name: str
    backend: str
    run: Callable[[C, Target], Array]
    declines: Callable[[C, Target], str | None]
    declines_auto: Callable[[C, Target], str | None] = lambda call, target: None


def result_type(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """Describes a kernel's output in a way that Pallas also accepts inside `shard_map`."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.sharding.ManualAxisType())
