"""Chooses the kernel for a call on one device."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from jblas.lowering import tuning
from jblas.lowering.kernel import Kernel, Target
from jblas.lowering.limits import outside_limits
from jblas.primitives.mx.storage import BlockScaled
from jblas.primitives.routine import Call

REFERENCE = "xla"

# Each module has `KERNELS`, a list for each family with the most preferred first. They are
# imported on first use, as Pallas and LLVM are slow to load.
_KERNEL_MODULES = {
    ("cpu", "native"): "jblas.lowering.cpu",
    ("cuda", "pallas"): "jblas.lowering.gpu",
    ("tpu", "pallas"): "jblas.lowering.tpu",
    ("cpu", "interpret"): "jblas.lowering.tpu",
    ("cuda", "interpret"): "jblas.lowering.tpu",
    ("tpu", "interpret"): "jblas.lowering.tpu",
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """The kernel that one call gets, and why each of the others does not."""

    call: str
    platform: str
    kernel: str
    declined: dict[str, str]


_recorder: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar(
    "recorder", default=None
)


@contextlib.contextmanager
def record_choices() -> Iterator[list[Choice]]:
    """Collects the choices made for whatever is lowered inside the block."""
    choices: list[Choice] = []
    token = _recorder.set(choices)
    try:
        yield choices
    finally:
        _recorder.reset(token)


# Threads that arrive together must not each repeat an import that fails, and its warning.
_loading = threading.RLock()


@functools.cache
def _load(module: str) -> dict[str, list[Kernel]] | str:
    """Returns a module's kernels, or why there are none."""
    try:
        return importlib.import_module(module).KERNELS
    # llvmlite raises OSError if its shared library does not load.
    except (ImportError, OSError) as error:
        warnings.warn(f"jblas cannot load {module}, and will use XLA: {error}", stacklevel=1)
        return f"{module} cannot be loaded: {error}"


def kernels_by_family(platform: str, backend: str) -> dict[str, list[Kernel]] | str:
    """Returns all of a backend's kernels, or why it has none."""
    module = _KERNEL_MODULES.get((platform, backend))
    if module is None:
        return f"it does not run on the {platform} platform"
    with _loading:
        families = _load(module)
    if isinstance(families, str):
        return families
    return {
        name: [k for k in kernels if k.backend == backend] for name, kernels in families.items()
    }


def candidates(family: str, platform: str, backend: str) -> list[Kernel] | str:
    """Returns a backend's kernels for a family of routines, or why it has none."""
    families = kernels_by_family(platform, backend)
    if isinstance(families, str):
        return families
    return families.get(family) or "it has no kernel for this routine"


def choose(
    call: Call, target: Target, obstacle: str | None
) -> tuple[Kernel | None, dict[str, str]]:
    """Returns the kernel, or None for the reference, and the reasons of those passed over."""
    if REFERENCE in (call.backend, call.limits.kernel):
        return None, {}
    auto, is_pinned = call.backend == "auto", call.limits.kernel is not None
    backend = kernel_backend(target.platform) if auto else call.backend
    needs_table = auto and backend == "pallas" and (target.platform, backend) in _KERNEL_MODULES
    winners = _winners(call, target) if needs_table and not (obstacle or is_pinned) else None
    obstacle = winners if isinstance(winners, str) else obstacle
    kernels = obstacle or candidates(call.family or "", target.platform, backend)
    declined = {backend: kernels} if isinstance(kernels, str) else {}
    kernels = [] if isinstance(kernels, str) else kernels
    if winners:
        by_name = {kernel.name: kernel for kernel in kernels}
        kernels = [by_name[name] for name in winners if name in by_name]

    able, is_limited = [], False
    for kernel in kernels:
        reason = kernel.declines(call, target)
        if reason is None:
            reason = outside_limits(kernel, call, target)
            is_limited |= reason is not None
        if reason is None and not is_pinned:
            able.append(kernel)
            reason = kernel.declines_auto(call, target)
        if reason is None:
            return kernel, declined
        declined[kernel.name] = reason
    if able and not auto:
        del declined[able[0].name]
        return able[0], declined
    if auto or is_limited or is_pinned or call.falls_back or call.family == "map":
        return None, declined
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in declined.items())
    raise NotImplementedError(f"backend {backend!r} cannot run {_describe(call)}{reasons}")


def _winners(call: Call, target: Target) -> tuple[str, ...] | str:
    """Returns the kernels that `auto` may run on an accelerator, or why there are none."""
    table = tuning.table_for(target)
    if isinstance(table, str):
        return table
    winners = table.winners(call)
    if winners is None:
        return f"`tune` has timed no call as small as this of the kind {tuning.kind_of(call)!r}"
    return winners or "in the tuning table, no kernel is both right and faster than XLA for it"


def default_target() -> Target:
    """The device on which JAX computes unless it is told otherwise."""
    return target_of(jax.local_devices()[0])


def target_of(device: Any) -> Target:
    is_gpu = device.platform == "gpu"
    vendor = "rocm" if is_gpu and "rocm" in device.client.platform_version.lower() else "cuda"
    return Target(vendor if is_gpu else device.platform, device.device_kind)


def kernel_backend(platform: str) -> str:
    """The backend whose kernels run on a platform's own hardware."""
    return "native" if (platform, "native") in _KERNEL_MODULES else "pallas"


def _describe(call: Call) -> str:
    def type_of(x: Any) -> str:
        name = x.format if isinstance(x, BlockScaled) else x.dtype
        return f"{name}[{','.join(map(str, x.shape))}]"

    operands = [f"{call.argument_name(name)}={type_of(x)}" for name, x in call.operands.items()]
    flags = [
        f"{field.name}={getattr(call, field.name)}"
        for field in dataclasses.fields(call)
        if field.metadata.get("static")
        and field.name not in ("backend", "limits")
        and getattr(call, field.name) != field.default
    ]
    return f"{call.routine}({', '.join(operands + flags)})"


def record(call: Call, platform: str, kernel: Kernel | None, declined: dict[str, str]) -> None:
    if (choices := _recorder.get()) is not None:
        choices.append(
            Choice(_describe(call), platform, kernel.name if kernel else REFERENCE, declined)
        )
