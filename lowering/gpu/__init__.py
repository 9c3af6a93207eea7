"""Pallas Mosaic GPU kernels for NVIDIA GPUs."""

from jblas.lowering.gpu.matmul_kernels import MATMUL_KERNELS

KERNELS = MATMUL_KERNELS
