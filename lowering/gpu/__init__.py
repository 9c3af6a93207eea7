"""Pallas Mosaic GPU kernels for NVIDIA GPUs."""

from jblas.lowering.gpu.matmul_kernels import MATMUL_KERNELS
from jblas.lowering.gpu.sweep_kernels import SWEEP_KERNELS
from jblas.lowering.tiled.kernels import merged

KERNELS = merged(MATMUL_KERNELS, SWEEP_KERNELS)
