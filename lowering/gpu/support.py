"""Which GPU a kernel is built for, and which versions of JAX can build it."""

import dataclasses
import importlib.util
import re

import jax
import jax.extend.backend

from jblas.lowering.kernel import Target

OLDEST_JAX = (0, 11, 2)
AMPERE, HOPPER = (8, 0), (9, 0)

_HOPPER_NAME = re.compile(r"\b(G?H[128]00|H20)(?!\d)")
_H100_MULTIPROCESSORS = 132
# The most shared memory of a block, in KiB, by compute capability. Every other GPU has 99.
_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}


@dataclasses.dataclass(frozen=True)
class Gpu:
    capability: tuple[int, ...] = HOPPER
    multiprocessors: int = _H100_MULTIPROCESSORS

    def __str__(self) -> str:
        return "compute capability {}.{}".format(*self.capability)

    @property
    def has_tma(self) -> bool:
        """Whether it has the copy engine, which stops at the edges of a matrix."""
        return self.capability >= HOPPER

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KIB.get(self.capability[:2], 99)  # type: ignore[arg-type]

    @property
    def has_little_shared_memory(self) -> bool:
        return self.capability not in _SHARED_KIB


def current_gpu() -> Gpu:
    """Returns what Mosaic GPU compiles for: the default device, or with no GPU at hand an H100."""
    device = jax.extend.backend.get_default_device()
    if not hasattr(device, "compute_capability"):
        return Gpu()
    return Gpu(tuple(map(int, device.compute_capability.split("."))), device.core_count)


def mosaic_declines(target: Target) -> str | None:
    """Returns why Mosaic GPU can compile nothing for `target`."""
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs JAX {'.'.join(map(str, OLDEST_JAX))} or later, not {jax.__version__}"
    if importlib.util.find_spec("absl") is None:
        return "Mosaic GPU needs the package absl-py, which is not installed"
    kind, gpu = target.device_kind, current_gpu()
    is_at_hand = kind in (None, jax.extend.backend.get_default_device().device_kind)
    if not is_at_hand and not (gpu.capability == HOPPER and _HOPPER_NAME.search(kind or "")):
        return f"Mosaic GPU compiles for the default device or for a Hopper, and {kind} is neither"
    if gpu.capability < AMPERE:
        return f"it needs an Ampere GPU or a later one, not {gpu}"
    return None
