"""The problems for `mx.quantize`, whose kernels must give the very bytes of the reference."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

import jblas
from jblas import mx
from jblas.check.problem import mx_values
from jblas.primitives.mx.formats import FORMATS


@dataclasses.dataclass(frozen=True)
class QuantizeProblem:
    """With `special`, lines span the dtype's range, and some entries are 0, NaN or Inf."""

    shape: tuple[int, ...]
    dtype: str
    format: str
    axis: int
    rule: str
    stochastic: bool = False
    special: bool = False

    needs_x64 = False

    def __str__(self) -> str:
        words = "x".join(map(str, self.shape)), self.dtype, self.format, f"axis={self.axis}"
        extras = "stochastic" * self.stochastic, "special" * self.special
        return " ".join(filter(None, ["quantize", *words, self.rule, *extras]))

    def inputs(self) -> np.ndarray:
        rng = np.random.default_rng(self.shape)
        x = rng.standard_normal(self.shape)
        if self.special:
            lines = np.take(x, [0], self.axis).shape
            x *= 2.0 ** rng.integers(-140, 125, lines) * (rng.random(lines) < 0.9)
            x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -0.0
        return x.astype(self.dtype)

    def compute(self, x: Any) -> mx.MXArray:
        key = jax.random.key(0) if self.stochastic else None
        return mx.quantize(x, self.format, self.axis, self.rule, key)

    def error(self, result: mx.MXArray) -> float:
        x = self.inputs()
        with jblas.use_backend("xla"):
            expected = self.compute(x)
        pairs = zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True)
        if not all(np.array_equal(*pair) for pair in pairs):
            return np.inf
        if self.special:
            return 0.0
        # This checks the reference. No rule clips or rounds by half of the greatest value.
        parts = np.asarray(result.codes), np.asarray(result.scales), self.format, self.axis
        exact = x.astype(float)
        errors = np.abs(mx_values(*parts, result.tensor_scale) - exact)
        return float(2 * (errors.max(self.axis) / np.abs(exact).max(self.axis)).max())


def _cases() -> list[QuantizeProblem]:
    problems = []
    for index, (name, axis) in enumerate(itertools.product(FORMATS, (-1, -2))):
        dtypes = ("float32", "bfloat16")[:: 1 if (index + index // 2) % 2 else -1]
        rule = ("rceil", "floor", "best")[index % 3]
        problems.append(QuantizeProblem((256, 512), dtypes[0], name, axis, "rceil", special=True))
        problems.append(QuantizeProblem((2, 77, 203), dtypes[1], name, axis, rule, index % 4 == 1))
    return [*problems, QuantizeProblem((100,), "float16", "mxfp4", -1, "rceil")]


QUANTIZE_CASES = tuple(_cases())
