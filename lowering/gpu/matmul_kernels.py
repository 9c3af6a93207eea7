"""The GPU's matmul kernels, by the family of routines that each serves."""

from jax import Array

from jblas.lowering.gpu.support import hopper_declines
from jblas.lowering.kernel import Kernel, Target
from jblas.primitives.gemm import Gemm


def _run_on_hopper(call: Gemm, _: Target) -> Array:
    # On a JAX that is too old this import fails, and the kernel must still be able to say so.
    from jblas.lowering.gpu.gemm import hopper_gemm, multiprocessor_count

    return hopper_gemm(call, multiprocessor_count())


MATMUL_KERNELS = {
    "gemm": [
        Kernel(
            name="hopper_gemm",
            backend="pallas",
            run=_run_on_hopper,
            declines=hopper_declines,
        )
    ]
}
