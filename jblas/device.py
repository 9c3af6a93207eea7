"""Describes the present device for the command line."""

import dataclasses
import platform

import jax

from jblas.lowering.choice import candidates, default_target, kernel_backend


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    description: str
    # The names of the gemm kernels for this platform, or why there are none.
    kernels: tuple[str, ...] | str


def present_device() -> Device:
    target = default_target()
    kernels = candidates("gemm", target.platform, kernel_backend(target.platform))
    name = target.device_kind
    if target.platform == "cpu" and not isinstance(kernels, str):
        from jblas.lowering.cpu import machine

        host = machine.host()
        name = f"{host.cpu}, {machine.core_count()} cores, {8 * host.vector_bytes}-bit vectors"
    return Device(
        target.platform,
        f"{target.platform}: {name} (JAX {jax.__version__}, Python {platform.python_version()})",
        kernels if isinstance(kernels, str) else tuple(kernel.name for kernel in kernels),
    )
