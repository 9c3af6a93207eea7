"""A differentiable BLAS for JAX."""

import importlib as _importlib
from typing import TYPE_CHECKING

from jblas import mx
from jblas.contraction import dot_general
from jblas.experts import grouped_gemm
from jblas.explanation import explain
from jblas.extensions import dgmm, geam, tpttr, trttp
from jblas.handle.buffer import Buffer
from jblas.handle.errors import BlasError, Status
from jblas.handle.handle import Handle
from jblas.handle.stream import Stream
from jblas.level1 import (
    asum,
    axpy,
    copy,
    dot,
    dotc,
    iamax,
    iamin,
    nrm2,
    rot,
    rotg,
    rotm,
    rotmg,
    scal,
    swap,
)
from jblas.level2 import (
    gbmv,
    gemv,
    ger,
    gerc,
    hbmv,
    hemv,
    her,
    her2,
    hpmv,
    hpr,
    hpr2,
    sbmv,
    spmv,
    spr,
    spr2,
    symv,
    syr,
    syr2,
    tbmv,
    tbsv,
    tpmv,
    tpsv,
    trmv,
    trsv,
)
from jblas.level3 import hemm, her2k, herk, herkx, symm, syr2k, syrk, syrkx, trmm, trsm
from jblas.lowering.rules import register_lowerings as _register_lowerings
from jblas.matmul import epilogue, gemm
from jblas.primitives.settings import use_backend
from jblas.remat import dots_saveable
from jblas.subscripts import einsum

if TYPE_CHECKING:
    from jblas import aclblas, cublas
else:

    def __getattr__(name: str) -> object:
        # A thousand names that few programs need.
        if name in ("aclblas", "cublas"):
            return _importlib.import_module(f"jblas.{name}")
        raise AttributeError(f"module 'jblas' has no attribute {name!r}")


__all__ = [
    "BlasError",
    "Buffer",
    "Handle",
    "Status",
    "Stream",
    "aclblas",
    "asum",
    "axpy",
    "copy",
    "cublas",
    "dgmm",
    "dot",
    "dot_general",
    "dotc",
    "dots_saveable",
    "einsum",
    "epilogue",
    "explain",
    "gbmv",
    "geam",
    "gemm",
    "gemv",
    "ger",
    "gerc",
    "grouped_gemm",
    "hbmv",
    "hemm",
    "hemv",
    "her",
    "her2",
    "her2k",
    "herk",
    "herkx",
    "hpmv",
    "hpr",
    "hpr2",
    "iamax",
    "iamin",
    "mx",
    "nrm2",
    "rot",
    "rotg",
    "rotm",
    "rotmg",
    "sbmv",
    "scal",
    "spmv",
    "spr",
    "spr2",
    "swap",
    "symm",
    "symv",
    "syr",
    "syr2",
    "syr2k",
    "syrk",
    "syrkx",
    "tbmv",
    "tbsv",
    "tpmv",
    "tpsv",
    "tpttr",
    "trmm",
    "trmv",
    "trsm",
    "trsv",
    "trttp",
    "use_backend",
]

_register_lowerings()
