"""The Pallas Mosaic TPU kernels, which are also what the "interpret" backend runs."""

from jblas.lowering.tpu.matmul_kernels import MATMUL_KERNELS

KERNELS = MATMUL_KERNELS
