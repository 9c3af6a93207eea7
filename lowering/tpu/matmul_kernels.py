"""The TPU's matmul kernels, by the family of routines that each serves."""

from jblas.lowering.kernel import Kernel, Target
from jblas.lowering.tpu.gemm import Matmul, MatmulCall, declines, declines_anywhere

_LARGE, _SMALL = Matmul(), Matmul(small=True)


def _adds_nothing(call: MatmulCall, target: Target) -> str | None:
    large, small = ([s.tiles for s, _ in x.plans(call, target)] for x in (_LARGE, _SMALL))
    return "tpu_matmul has the same tiles for this call" if large == small else None


_KERNELS: list[Kernel] = [
    Kernel("tpu_matmul", "pallas", _LARGE, declines),
    Kernel("tpu_matmul_small", "pallas", _SMALL, declines, _adds_nothing),
    Kernel("tpu_matmul_interpreted", "interpret", Matmul(interpret=True), declines_anywhere),
]

MATMUL_KERNELS = dict.fromkeys(("gemm", "product", "update", "grouped", "grouped_outer"), _KERNELS)
