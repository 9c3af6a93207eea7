"""The TPU's matmul kernels, by the family of routines that each serves."""

import functools

from jblas.lowering.kernel import Kernel
from jblas.lowering.tpu import gemm

MATMUL_KERNELS: dict[str, list[Kernel]] = {
    "gemm": [
        Kernel(
            name="tpu_matmul",
            backend="pallas",
            run=gemm.run,
            declines=gemm.declines,
        ),
        Kernel(
            name="tpu_matmul_interpreted",
            backend="interpret",
            run=functools.partial(gemm.run, interpret=True),
            declines=gemm.lacks_decoder,
            declines_auto=lambda call, target: "the interpreter is for checking, and slow",
        ),
    ]
}
