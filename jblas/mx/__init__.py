"""OCP Microscaling (MX): arrays of 8- or 4-bit floats, in blocks of 32 that share a scale."""

from jblas.mx.array import MXArray
from jblas.mx.convert import dequantize, from_codes, quantize

__all__ = ["MXArray", "dequantize", "from_codes", "quantize"]
