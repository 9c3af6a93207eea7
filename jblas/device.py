"""Describes the present device for the command line."""

import dataclasses
import platform

import jax

from jblas.lowering.choice import default_target, kernel_backend, kernels_by_family


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    description: str
    # The names of the kernels for this platform, or why there are none.
    kernels: tuple[str, ...] | str
    kind: str
    # None where JAX does not tell.
    memory_bytes: int | None


def present_device() -> Device:
    target = default_target()
    kernels = kernels_by_family(target.platform, kernel_backend(target.platform))
    name = target.device_kind
    if target.platform == "cpu" and not isinstance(kernels, str):
        from jblas.lowering.cpu import machine

        host = machine.host()
        name = f"{host.cpu}, {machine.core_count()} cores, {8 * host.vector_bytes}-bit vectors"
    return Device(
        target.platform,
        f"{target.platform}: {name} (JAX {jax.__version__}, Python {platform.python_version()})",
        kernels
        if isinstance(kernels, str)
        else tuple({kernel.name: None for family in kernels.values() for kernel in family}),
        target.device_kind or "",
        (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"),
    )
