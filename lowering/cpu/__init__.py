"""CPU kernels: generated vector code and OpenBLAS, called through XLA's FFI on its thread pool."""

from jblas.lowering.cpu.gemm import GEMM_KERNELS
from jblas.lowering.cpu.grouped import GROUPED_KERNELS
from jblas.lowering.cpu.quantize import QUANTIZE_KERNELS
from jblas.lowering.cpu.reductions import REDUCTION_KERNELS
from jblas.lowering.cpu.self_test import why_unusable
from jblas.lowering.cpu.structured import STRUCTURED_KERNELS

if reason := why_unusable():
    raise ImportError(reason)

KERNELS = {
    "gemm": GEMM_KERNELS,
    "quantize": QUANTIZE_KERNELS,
    "reduction": REDUCTION_KERNELS,
    **GROUPED_KERNELS,
    **STRUCTURED_KERNELS,
}
