"""What all the kernels know of a TPU: the shape of a register, and which chips are too small."""

from jblas.lowering.kernel import Target

SUBLANES, LANES = 8, 128

_SMALL_VMEM_KINDS = ("TPU v2", "TPU v3", "TPU v4", "TPU v4 lite")


def declines_chip(target: Target, vmem_bytes: int) -> str | None:
    if target.device_kind in _SMALL_VMEM_KINDS:
        return f"it needs {vmem_bytes >> 20} MiB of VMEM, and a {target.device_kind} has 16 MiB"
    return None
