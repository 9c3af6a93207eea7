"""OCP Microscaling (MX): arrays of small numbers, in blocks that share a scale."""

from jblas.mx.array import MXArray
from jblas.mx.convert import dequantize, from_codes, quantize
from jblas.mx.layouts import (
    from_aclblas_scales,
    from_cublas_scales,
    pack_fp4,
    to_aclblas_scales,
    to_cublas_scales,
    unpack_fp4,
)

__all__ = [
    "MXArray",
    "dequantize",
    "from_aclblas_scales",
    "from_codes",
    "from_cublas_scales",
    "pack_fp4",
    "quantize",
    "to_aclblas_scales",
    "to_cublas_scales",
    "unpack_fp4",
]
