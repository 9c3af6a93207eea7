"""OCP Microscaling (MX): arrays of small numbers, in blocks that share a scale."""

from jblas.mx.array import MXArray
from jblas.mx.checkpoints.reading import load
from jblas.mx.checkpoints.writing import save
from jblas.mx.convert import dequantize, from_codes, quantize
from jblas.mx.flax_layers import linen_interceptor, promote_dtype
from jblas.mx.layouts import (
    from_aclblas_scales,
    from_cublas_scales,
    pack_fp4,
    to_aclblas_scales,
    to_cublas_scales,
    unpack_fp4,
)
from jblas.mx.recipe import MXFP4_RECIPE, MXFP8_RECIPE, Recipe
from jblas.mx.training import matmul
from jblas.mx.trees import quantize_tree

__all__ = [
    "MXFP4_RECIPE",
    "MXFP8_RECIPE",
    "MXArray",
    "Recipe",
    "dequantize",
    "from_aclblas_scales",
    "from_codes",
    "from_cublas_scales",
    "linen_interceptor",
    "load",
    "matmul",
    "pack_fp4",
    "promote_dtype",
    "quantize",
    "quantize_tree",
    "save",
    "to_aclblas_scales",
    "to_cublas_scales",
    "unpack_fp4",
]
