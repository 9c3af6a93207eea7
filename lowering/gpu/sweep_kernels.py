"""The GPU's map, reduce, matvec and solve kernels, by the family of routines that each serves."""

import dataclasses

from jblas.lowering.gpu.matmul_kernels import MATMUL_KERNELS
from jblas.lowering.gpu.support import mosaic_declines
from jblas.lowering.gpu.sweep_tiles import ThreadTiling, choose_tiling
from jblas.lowering.kernel import Target
from jblas.lowering.tiled.kernels import declines_dtypes, tiled_kernels
from jblas.lowering.tiled.sweep import Planes, Sweep, Tiling
from jblas.primitives.dtypes import BF16, F16, F32, F64
from jblas.primitives.routine import Call


@dataclasses.dataclass(frozen=True)
class GpuPlatform:
    """`thread_bytes` is how much each thread asks of memory before it waits for any."""

    thread_bytes: int
    row_length = None
    keeps_subnormals = True

    def tiling(self, sweep: Sweep) -> ThreadTiling:
        return choose_tiling(sweep, self.thread_bytes)

    def launch(self, tiling: Tiling, inputs: Planes) -> Planes:
        # On a JAX that is too old this import fails, and the kernels must still be able to say so.
        from jblas.lowering.gpu.sweep import launch

        assert isinstance(tiling, ThreadTiling)
        return launch(tiling, inputs)


# An H100 needs about 20 KB on their way to each multiprocessor: two blocks of the first kind.
# The second makes twice as many blocks of a small problem.
PLATFORMS = {"": GpuPlatform(128), "_small": GpuPlatform(64)}


def _declines(call: Call, target: Target) -> str | None:
    return declines_dtypes(call, (F32, BF16, F16, F64)) or mosaic_declines(target)


SWEEP_KERNELS = tiled_kernels("gpu", "pallas", PLATFORMS, MATMUL_KERNELS["gemm"], _declines)
