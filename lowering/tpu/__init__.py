"""The Pallas Mosaic TPU kernels, which are also what the "interpret" backend runs."""

import functools

from jblas.lowering.kernel import Kernel, only_where_verified
from jblas.lowering.tpu import gemm

KERNELS: dict[str, list[Kernel]] = {
    "gemm": [
        Kernel(
            name="tpu_matmul",
            backend="pallas",
            run=gemm.run,
            declines=gemm.declines,
            declines_auto=only_where_verified(),
        ),
        Kernel(
            name="tpu_matmul_interpreted",
            backend="interpret",
            run=functools.partial(gemm.run, interpret=True),
            declines=lambda call, target: None,
            declines_auto=lambda call, target: "the interpreter is for checking, and slow",
        ),
    ]
}
