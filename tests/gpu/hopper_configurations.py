"""Calls that between them reach every tile shape, arithmetic and loader of the Hopper kernel."""

import dataclasses
import functools

import jax
import pytest

import jblas
from jblas import mx
from jblas.check.problem import Problem
from jblas.lowering.gpu.plan import plan_gemm
from jblas.lowering.gpu.support import OLDEST_JAX
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.formats import FORMATS

H100_MULTIPROCESSORS = 132
BF16, F16, F32, INT8 = "bfloat16", "float16", "float32", "int8"
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
MX4, MX8, MX8_E5M2 = "mxfp4", "mxfp8_e4m3", "mxfp8_e5m2"
MANY = 140
EVERYTHING = "alpha c beta bias"


def require_jax(version=OLDEST_JAX):
    if jax.__version_info__ < version:
        pytest.skip(f"needs JAX {version}", allow_module_level=True)
    pytest.importorskip("absl")


@functools.cache
def abstract_matrix(kind, free, k, k_last):
    name, _, along_free = kind.partition("/")
    shape = (free, k) if k_last else (k, free)
    if name not in FORMATS:
        return jax.ShapeDtypeStruct(shape, name)
    quantize = functools.partial(mx.quantize, format=name, axis=-1 - (k_last == bool(along_free)))
    return jax.eval_shape(quantize, jax.ShapeDtypeStruct(shape, F32))


@dataclasses.dataclass(frozen=True)
class Configuration:
    """A `Problem` less its sizes.

    Attributes:
      rows: of `a`, if it has few. If negative, it is `b` that has so few columns.
      fills_gpu: whether there is enough work for the larger of the two tiles on offer.
    """

    rows: int
    fills_gpu: bool
    a: str
    b: str
    trans: str
    terms: str = ""
    activation: str | None = None
    out: str | None = None
    precision: str = "full"

    def __str__(self):
        size = f"{self.rows} {'large' if self.fills_gpu else 'small'}"
        return " ".join(filter(None, [size, *dataclasses.astuple(self)[2:]]))

    def problem(self, few, many, k):
        m, n = (few, many) if self.rows > 0 else (many, few)
        return Problem(m, n, k, self.a, self.b, self.trans, self.terms, self.activation, self.out)

    def realistic(self):
        if self.rows == MANY:
            return (
                self.problem(4096, 8192, 4096) if self.fills_gpu else self.problem(512, 1024, 4096)
            )
        return self.problem(abs(self.rows), 28672 if self.fills_gpu else 4096, 8192)

    def abstract_inputs(self):
        p = self.realistic()
        wide = "int32" if p.a == p.b == INT8 else F32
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
            **{name: terms[name] for name in self.terms.split()},
        }

    def compute(self, inputs):
        with jblas.use_backend("pallas"):
            return jblas.gemm(
                **inputs,
                trans_a=self.trans[0],
                trans_b=self.trans[1],
                activation=self.activation,
                out_dtype=self.out,
                precision=None if self.precision == "full" else self.precision,
            )

    def abstract_call(self):
        """The realistic call, with the largest epilogue buffers that it could have."""
        inputs = self.abstract_inputs()
        a, b = (x.storage if isinstance(x, mx.MXArray) else x for x in (inputs["a"], inputs["b"]))
        p, dtype = self.realistic(), jax.numpy.dtype(F32)
        return Gemm(
            a=a,
            b=b,
            c=jax.ShapeDtypeStruct((p.m, p.n), dtype),
            trans_a=self.trans[0],
            trans_b=self.trans[1],
            out_dtype=dtype,
            precision=self.precision,
        )

    def plan(self):
        return plan_gemm(self.abstract_call(), H100_MULTIPROCESSORS)


CONFIGURATIONS = [
    Configuration(*fields)
    for fields in [
        # Straight from shared memory.
        (MANY, True, BF16, BF16, "NT", EVERYTHING, "gelu"),
        (MANY, True, F16, F16, "TN", "c", None, F32),
        (MANY, False, BF16, BF16, "NN", "bias"),
        (MANY, True, INT8, INT8, "NN", EVERYTHING, "relu"),
        (MANY, False, INT8, INT8, "TT"),
        (MANY, True, E4M3, E5M2, "NT", "alpha", None, BF16, "tf32"),
        (1, True, BF16, BF16, "NT"),
        (7, False, F16, F16, "NN", EVERYTHING, "silu"),
        (-3, False, BF16, BF16, "TN", "c"),
        (60, True, BF16, BF16, "TN", "c bias"),
        (50, False, INT8, INT8, "NT"),
        (40, True, E4M3, E5M2, "NT", "", None, None, "bf16"),
        # Converted in registers.
        (MANY, True, F32, F32, "NT", EVERYTHING, "gelu"),
        (MANY, True, F32, F32, "NN", "", None, None, "bf16x3"),
        (MANY, True, F32, F32, "TN", "", None, None, "bf16"),
        (MANY, True, F16, BF16, "TN"),
        (MANY, True, E4M3, E4M3, "NT", "bias"),
        (12, True, F32, F32, "NN", "c"),
        (64, False, F32, F32, "NT"),
        (20, False, F32, F16, "NT"),
        (3, False, INT8, INT8, "NN", "bias"),
        (24, True, BF16, E5M2, "NN"),
        (9, False, F16, INT8, "NT"),
        # MX with blocks along k, decoded in registers.
        (MANY, True, BF16, MX4, "NT", EVERYTHING, "gelu"),
        (MANY, True, BF16, MX8, "NN", "c", None, F32),
        (MANY, True, MX8, MX8, "NT", "", None, BF16),
        (MANY, False, MX4, BF16, "TN"),
        (MANY, True, F32, MX8_E5M2, "NT"),
        (1, True, BF16, MX4, "NT"),
        (8, False, BF16, MX4, "NN", "bias", "gelu"),
        (16, True, BF16, MX4, "NN"),
        (13, False, MX8, MX4, "NT"),
        (2, True, BF16, MX8, "NT"),
        (16, True, BF16, MX8_E5M2, "NN"),
        (32, False, BF16, MX8, "NN"),
        (-30, True, MX4, F32, "NN", EVERYTHING, "sigmoid"),
        # MX with blocks along the other axis, decoded through shared memory.
        (MANY, True, BF16, f"{MX4}/free", "NN"),
        (MANY, True, BF16, f"{MX8}/free", "NT"),
        (5, False, F16, f"{MX4}/free", "NT"),
        (33, False, F32, f"{MX8_E5M2}/free", "NN"),
    ]
]
