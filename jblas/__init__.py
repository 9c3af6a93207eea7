"""A differentiable BLAS for JAX."""

from jblas import mx
from jblas.explanation import explain
from jblas.lowering.choice import register_lowerings as _register_lowerings
from jblas.matmul import dots_saveable, epilogue, gemm
from jblas.primitives.settings import use_backend

__all__ = ["dots_saveable", "epilogue", "explain", "gemm", "mx", "use_backend"]

_register_lowerings()
