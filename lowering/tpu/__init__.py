"""The Pallas Mosaic TPU kernels, which are also what the "interpret" backend runs."""

from jblas.lowering.tiled.kernels import merged
from jblas.lowering.tpu.matmul_kernels import MATMUL_KERNELS
from jblas.lowering.tpu.sweep_kernels import SWEEP_KERNELS

KERNELS = merged(MATMUL_KERNELS, SWEEP_KERNELS)
