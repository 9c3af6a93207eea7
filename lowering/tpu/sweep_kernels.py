"""The TPU's map, reduce, matvec and solve kernels, by the family of routines that each serves."""

from jblas.lowering.kernel import Kernel, Target
from jblas.lowering.tiled.kernels import declines_dtypes, merged, tiled_kernels
from jblas.lowering.tpu.matmul_kernels import MATMUL_KERNELS
from jblas.lowering.tpu.support import declines_chip
from jblas.lowering.tpu.sweep import VMEM_LIMIT, Tpu
from jblas.primitives.dtypes import BF16, F16, F32, F64
from jblas.primitives.routine import Call

# A step of 2 MiB takes longer than its fixed cost on every chip. Shorter ones start sooner.
PLATFORMS = {"": Tpu(2 << 20), "_small": Tpu(1 << 19)}


def _declines(call: Call, target: Target) -> str | None:
    return declines_chip(target, VMEM_LIMIT) or declines_dtypes(call, (F32, BF16))


def _matmuls(backend: str) -> list[Kernel]:
    return [kernel for kernel in MATMUL_KERNELS["gemm"] if kernel.backend == backend]


SWEEP_KERNELS = merged(
    tiled_kernels("tpu", "pallas", PLATFORMS, _matmuls("pallas"), _declines),
    tiled_kernels(
        "tpu",
        "interpret",
        {"_interpreted": Tpu(PLATFORMS[""].tile_bytes, interpret=True)},
        _matmuls("interpret"),
        lambda call, target: declines_dtypes(call, (F32, BF16, F16, F64)),
        declines_auto=lambda call, target: "the interpreter is for checking, and slow",
    ),
)
