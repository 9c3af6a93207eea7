"""Gemms that between them reach every tile size, arithmetic and loader of each GPU kernel."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from gpu_compiler import A100, B200, H100, RTX_4090, RTX_5090, Chip

import jblas
from jblas import mx
from jblas.check.problem import Problem
from jblas.lowering.gpu.matmul_kernels import STYLES
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.formats import FORMATS

BF16, F16, F32, F64, INT8 = "bfloat16", "float16", "float32", "float64", "int8"
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
MX4, MX6, MX8, MX8_E5M2 = "mxfp4", "mxfp6_e2m3", "mxfp8_e4m3", "mxfp8_e5m2"
MX_INT8, NV4 = "mxint8", "nvfp4"
EVERYTHING = "alpha c beta bias"


@functools.cache
def abstract_matrix(kind, lines, k, k_last, batch=()):
    name, _, along_lines = kind.partition("/")
    shape = (*batch, lines, k) if k_last else (*batch, k, lines)
    if name not in FORMATS:
        return jax.ShapeDtypeStruct(shape, name)
    quantize = functools.partial(mx.quantize, format=name, axis=-1 - (k_last == bool(along_lines)))
    return jax.eval_shape(quantize, jax.ShapeDtypeStruct(shape, F32))


@dataclasses.dataclass(frozen=True)
class Configuration:
    """A problem of a realistic size, which is too large to run here, for one kernel on one chip."""

    chip: Chip
    kernel: str
    problem: Problem
    precision: str = "full"

    def __str__(self):
        return f"{self.chip} {self.kernel} {self.problem} {self.precision}"

    @property
    def style(self):
        return STYLES[self.kernel.replace("_gemm", "")]

    def abstract_inputs(self):
        p = self.problem
        wide = "int32" if p.a == p.b == INT8 else F64 if p.a == F64 else F32
        narrow = p.a if p.a in (BF16, F16) else wide
        terms = {
            "alpha": jax.ShapeDtypeStruct((), wide),
            "c": jax.ShapeDtypeStruct((p.m, p.n), narrow),
            "beta": jax.ShapeDtypeStruct((), wide),
            "bias": jax.ShapeDtypeStruct((p.n,), narrow),
        }
        return {
            "a": abstract_matrix(p.a, p.m, p.k, p.trans[0] == "N"),
            "b": abstract_matrix(p.b, p.n, p.k, p.trans[1] != "N"),
            **{name: terms[name] for name in p.terms.split()},
        }

    def compute(self, inputs):
        p = self.problem
        return jblas.gemm(
            **inputs,
            trans_a=p.trans[0],
            trans_b=p.trans[1],
            activation=p.activation,
            out_dtype=p.out,
            precision=None if self.precision == "full" else self.precision,
        )

    def abstract_call(self):
        """The call with the largest epilogue buffers that it could have."""
        p, inputs = self.problem, self.abstract_inputs()
        a, b = (x.storage if isinstance(x, mx.MXArray) else x for x in (inputs["a"], inputs["b"]))
        dtype = jnp.dtype(F64 if p.needs_x64 else F32)
        flags = {"trans_a": p.trans[0], "trans_b": p.trans[1], "precision": self.precision}
        return Gemm(a=a, b=b, c=jax.ShapeDtypeStruct((p.m, p.n), dtype), out_dtype=dtype, **flags)

    def inspect(self, look):
        """Returns `look(launch)` for the launch that the call would make."""
        from jblas.lowering.gpu.gemm import Launch
        from jblas.lowering.gpu.support import current_gpu
        from jblas.lowering.structured import StructuredGemm

        seen = []

        def trace(call):
            seen.append(look(Launch(StructuredGemm(call), current_gpu(), self.style)))

        with self.chip.as_default_device(), jax.enable_x64(self.problem.needs_x64):
            jax.eval_shape(trace, self.abstract_call())
        return seen[0]


# The sizes (m, n, k).
LARGE, SHALLOW, SMALL, DEEP = (
    (4096, 8192, 4096),
    (8192, 8192, 1024),
    (1152, 1280, 512),
    (256, 256, 2**16),
)


def few(rows, columns=28672):
    return rows, columns, 8192


def _table(chip, kernel, rows):
    configurations = []
    for sizes, *fields in rows:
        precision = fields.pop() if fields[-1] in ("tf32", "bf16x3", "bf16") else "full"
        configurations.append(Configuration(chip, kernel, Problem(*sizes, *fields), precision))
    return configurations


_HOPPER = [
    # Straight from shared memory.
    (LARGE, BF16, BF16, "NT", EVERYTHING, "gelu"),
    (SHALLOW, F16, F16, "TN", "c bias", "gelu", F32),
    (SMALL, BF16, BF16, "NN", "bias"),
    (DEEP, BF16, BF16, "TN", "alpha c"),
    (SHALLOW, INT8, INT8, "NN", EVERYTHING, "relu"),
    (LARGE, E4M3, E5M2, "NT", "alpha", None, BF16, "tf32"),
    (few(1), BF16, BF16, "NT"),
    (few(7, 4096), F16, F16, "NN", EVERYTHING, "silu"),
    ((28672, 3, 512), BF16, BF16, "TN", "c"),
    ((60, 64, 512), BF16, BF16, "TN", "c bias"),
    (few(50), INT8, INT8, "NT"),
    # Converted in registers.
    (LARGE, F32, F32, "NT", EVERYTHING, "gelu"),
    (LARGE, F32, F32, "NN", "", None, None, "bf16x3"),
    (LARGE, F32, F32, "TN", "", None, None, "bf16"),
    (LARGE, F16, BF16, "TN"),
    (LARGE, E4M3, E4M3, "NT", "bias"),
    (few(12), F32, F32, "NN", "c"),
    (few(64), F32, F16, "NT"),
    (few(24), INT8, INT8, "NN", "bias"),
    # MX with blocks along k, decoded in registers.
    (LARGE, BF16, MX4, "NT", EVERYTHING, "gelu"),
    (LARGE, MX8, MX8, "NN", "", None, BF16),
    (LARGE, F32, MX8_E5M2, "NT"),
    (SMALL, MX6, BF16, "TN"),
    (few(16), BF16, MX4, "NT", "bias", "gelu"),
    (few(1, 4096), BF16, MX4, "NN"),
    (few(16), BF16, MX8, "NT"),
    (few(13), MX8, MX8_E5M2, "NN"),
    (few(64), BF16, MX_INT8, "NT"),
    (few(4), BF16, "mxfp6_e3m2", "NT"),
    (few(8), BF16, NV4, "NT", "bias"),
    ((28672, 30, 8192), MX4, F32, "NN", EVERYTHING, "sigmoid"),
    # MX with blocks along the other axis, decoded through shared memory.
    (LARGE, BF16, f"{MX4}/free", "NN"),
    (LARGE, BF16, f"{MX8}/free", "NT"),
    (few(5), F16, f"{MX6}/free", "NT"),
    (few(33), F32, f"{MX8_E5M2}/free", "NN"),
]
_BLACKWELL = [
    (LARGE, BF16, BF16, "NT", EVERYTHING, "gelu"),
    (SMALL, F16, F16, "TN", "c bias", None, F32),
    (LARGE, INT8, INT8, "NT", "bias"),
    (LARGE, E4M3, E5M2, "NT", "alpha", None, BF16, "tf32"),
    (LARGE, F32, F32, "NN", EVERYTHING, "gelu"),
    (DEEP, BF16, MX4, "NT"),
    (LARGE, MX8, MX8_E5M2, "NN", "bias", "relu", BF16),
    (LARGE, MX4, MX4, "NT"),
    (LARGE, NV4, NV4, "NT"),
]
_AMPERE = [
    (LARGE, BF16, BF16, "TN", EVERYTHING, "gelu"),
    (LARGE, INT8, INT8, "NN", "bias"),
    (LARGE, F32, F32, "NT", "c"),
    (LARGE, E4M3, E4M3, "NT"),
    (LARGE, BF16, f"{MX4}/free", "NN"),
    (few(1), BF16, MX4, "NT", EVERYTHING),
    (few(20, 4096), BF16, MX8, "NN"),
    ((64, 40, 512), F16, F16, "NN", "c"),
]
_SM_120 = [
    (LARGE, F16, F16, "NT", EVERYTHING, "gelu"),
    (LARGE, F32, F32, "NN", "c"),
    (LARGE, MX8, MX8, "NT"),
    (few(3), BF16, MX4, "NT"),
]

CONFIGURATIONS = [
    *_table(H100, "hopper_gemm", _HOPPER),
    *_table(H100, "hopper_gemm_unclustered", [(LARGE, BF16, BF16, "NN")]),
    *_table(H100, "hopper_gemm_unsplit", [(few(8, 16384), BF16, MX4, "NT")]),
    *_table(
        H100, "mma_gemm", [(LARGE, F64, F64, "NN", EVERYTHING, "relu"), (few(5), F64, MX4, "NT")]
    ),
    *_table(B200, "blackwell_gemm", _BLACKWELL),
    *_table(B200, "mma_gemm", [(few(16), BF16, MX4, "NT")]),
    *_table(A100, "mma_gemm", _AMPERE),
    *_table(RTX_4090, "mma_gemm", [(LARGE, MX_INT8, F32, "TN", "c")]),
    *_table(RTX_5090, "mma_gemm", _SM_120),
]
