"""A gemm problem with random inputs, and its answer in float64 NumPy."""

import dataclasses
import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit

import jblas
from jblas import mx
from jblas.check.answer import Answer
from jblas.lowering.batches import fold_batch
from jblas.primitives.dtypes import F32, F64
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.formats import FORMATS, SCALE_BIAS

ACTIVATIONS_IN_FLOAT64: dict[str | None, Any] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x * expit(x),
    "sigmoid": expit,
}


def mx_values(
    codes: np.ndarray, scales: np.ndarray, format: str, axis: int, tensor_scale: Any = None
) -> np.ndarray:
    """Decodes MX to float64 with NumPy's own types, apart from jblas's decoders."""
    fmt = FORMATS[format]
    with np.errstate(invalid="ignore"):
        factors = scales.view(fmt.scale_dtype).astype(np.float64)
        factors = factors.take(np.arange(codes.shape[axis]) // fmt.block, axis)
        elements = codes.view(fmt.element).astype(np.float64) / (64 if fmt.is_integer else 1)
        return elements * factors * np.float64(1 if tensor_scale is None else tensor_scale)


@dataclasses.dataclass(frozen=True)
class Problem:
    """One call of `gemm`.

    Attributes:
      a: a dtype, or an MX format with blocks along k, or "<format>/free" for the other axis.
      b: likewise.
      trans: the flags of `a` and `b`.
      terms: which of alpha, c, beta and bias are given. "alpha=0" and "beta=0" also fill what
        they multiply with NaN. A trailing "*" gives one for each batch entry; `c` always is.
      batch_a: the batch shape of `a`.
      batch_b: likewise.
      special: "zeros" for all-zero MX blocks; "nonfinite" for some NaN and Inf, in scales too;
        "tiny" and "huge" for MX values past float32's normal range: `b` is so, `a` the opposite.
      draw: another number gives other values.
    """

    m: int
    n: int
    k: int
    a: str = "float32"
    b: str = "float32"
    trans: str = "NN"
    terms: str = ""
    activation: str | None = None
    out: str | None = None
    batch_a: tuple[int, ...] = ()
    batch_b: tuple[int, ...] = ()
    special: str = ""
    draw: int = 0

    def __str__(self) -> str:
        batch = f"{list(self.batch_a)}x{list(self.batch_b)}" if self.batch_a or self.batch_b else ""
        out = self.out and f"to {self.out}"
        words = [f"{self.m}x{self.n}x{self.k}", self.a, self.b, self.trans, batch, self.terms]
        return " ".join(filter(None, [*words, self.activation, out, self.special]))

    @property
    def needs_x64(self) -> bool:
        return bool({self.a, self.b, self.out} & {"float64", "complex128"})

    def inputs(self) -> dict[str, Any]:
        """Returns the array arguments of `gemm`."""
        return {name: argument for name, (argument, _) in self._data.items()}

    def compute(self, inputs: dict[str, Any]) -> Array:
        """Calls `gemm` on the current backend."""
        return jblas.gemm(
            **inputs,
            trans_a=self.trans[0],
            trans_b=self.trans[1],
            activation=self.activation,
            out_dtype=self.out,
        )

    def call(self) -> Gemm:
        """Returns the call as a kernel would receive it."""
        inputs = self.inputs()
        operands: dict[str, Any] = {
            name: x.storage if isinstance(x, mx.MXArray) else jnp.asarray(x)
            for name, x in inputs.items()
        }
        call = Gemm(
            **operands,
            trans_a=self.trans[0],
            trans_b=self.trans[1],
            activation=self.activation,
            out_dtype=jax.eval_shape(self.compute, inputs).dtype,
        )
        return fold_batch(call.with_one_batch_rank())

    def error(self, result: Any) -> float:
        """Returns the worst error of `result` as a share of what is allowed: at most 1 passes."""
        result = np.asarray(result)
        expected, magnitude = self._expected
        expected = expected.astype(np.complex128) if np.iscomplexobj(result) else expected
        result, special = result.reshape(expected.shape), ~np.isfinite(expected)
        # A real product also keeps the sign of an infinity, and tells it from NaN.
        if not np.iscomplexobj(expected) and not np.array_equal(
            result[special].astype(np.float64), expected[special], equal_nan=True
        ):
            return np.inf
        summed_in = F64 if {self.a, self.b} & {"float64", "complex128"} else F32
        magnitude = np.where(np.isnan(magnitude), 0, magnitude)
        return Answer(expected, magnitude, self.k, result.dtype, summed_in).error(result)

    @functools.cached_property
    def _expected(self) -> tuple[np.ndarray, np.ndarray]:
        """The answer, and the sum of the magnitudes of its terms."""
        values = {name: value for name, (_, value) in self._data.items()}
        a, b = (
            {"N": x, "T": x.mT, "C": x.mT.conj()}[flag]
            for x, flag in zip((values["a"], values["b"]), self.trans, strict=True)
        )
        alpha, beta = (np.asarray(values.get(n, 1.0))[..., None, None] for n in ("alpha", "beta"))
        c = values.get("c", 0.0)
        bias = values["bias"][..., None, :] if "bias" in values else 0.0

        def total(raw: Any, alpha: Any, c: Any, beta: Any, bias: Any) -> np.ndarray:
            return np.where(alpha == 0, 0, alpha * raw) + np.where(beta == 0, 0, beta * c) + bias

        with np.errstate(all="ignore"):
            return (
                ACTIVATIONS_IN_FLOAT64[self.activation](total(a @ b, alpha, c, beta, bias)),
                total(np.abs(a) @ np.abs(b), *map(np.abs, (alpha, c, beta, bias))),
            )

    @functools.cached_property
    def _data(self) -> dict[str, tuple[Any, np.ndarray]]:
        """Each argument, with its exact value."""
        rng = np.random.default_rng(zlib.crc32(str(self).encode()) + self.draw)
        terms = self.terms.split()
        data = {
            "a": self._matrix(rng, "a", self.batch_a, self.m, self.trans[0] == "N"),
            "b": self._matrix(rng, "b", self.batch_b, self.n, self.trans[1] != "N"),
        }
        dense = [kind for kind in (self.a, self.b) if kind.split("/")[0] not in FORMATS]
        wide = [kind for kind in dense if np.dtype(kind).itemsize > 1]
        dtype = "int32" if dense == ["int8", "int8"] else jnp.result_type(*wide or ["float32"]).name
        factor = "float32" if np.dtype(dtype).itemsize == 2 else dtype
        batch = np.broadcast_shapes(self.batch_a, self.batch_b)
        for term in terms:
            name = term.removesuffix("*").removesuffix("=0")
            core = {"c": (self.m, self.n), "bias": (self.n,)}.get(name, ())
            shape = (*(batch if term.endswith("*") or name == "c" else ()), *core)
            x = _random(rng, shape, dtype if core else factor)
            if term.endswith("=0"):
                x[...] = 0
            elif name == "c" and "beta=0" in terms and dtype != "int32":
                x[...] = np.nan
            data[name] = x, _exact(x)
        return data

    def _matrix(
        self, rng: np.random.Generator, name: str, batch: tuple[int, ...], free: int, k_last: bool
    ) -> tuple[Any, np.ndarray]:
        kind, _, along_free = getattr(self, name).partition("/")
        shape = (*batch, free, self.k) if k_last else (*batch, self.k, free)
        # Sums near 1 keep the activations away from their flat parts.
        exponent = -round(np.log2(max(self.k, 1)) / 2) if name == "b" else 0
        extreme = {"tiny": -1, "huge": 1}.get(self.special, 0) * (1 if name == "b" else -1)
        poisoned = "alpha=0" in self.terms or self.special == "nonfinite"
        if kind not in FORMATS:
            x = _random(rng, shape, kind, 2.0 ** (120 * extreme or exponent))
            if poisoned and x.size and kind != "int8":
                x.flat[rng.integers(x.size, size=2)] = np.array([np.nan, np.inf]).astype(kind)
            return x, _exact(x)

        fmt = FORMATS[kind]
        axis = -1 if k_last != bool(along_free) else -2
        codes = rng.integers(fmt.largest_code + 1, size=shape, dtype=np.uint8)
        codes |= rng.integers(2, size=shape, dtype=np.uint8) * np.uint8(fmt.sign_mask)
        blocks = list(shape)
        blocks[axis] = -(-shape[axis] // fmt.block)
        centre = SCALE_BIAS + exponent - fmt.max_exponent + 131 * extreme
        scales = (centre + rng.integers(-2, 3, size=blocks)).clip(0, 254).astype(np.uint8)
        tensor_scale = None
        if fmt.scale_format:
            scales = rng.integers(fmt.nan_scale, size=blocks, dtype=np.uint8)
            tensor_scale = np.float32(1.3 * 2.0 ** min(centre - SCALE_BIAS - 7, 127))
        if self.special == "zeros":
            is_zero = rng.random(blocks) < 0.3
            scales[is_zero] = 0
            codes[is_zero.take(np.arange(shape[axis]) // fmt.block, axis)] = 0
        if poisoned and codes.size:
            scales.flat[rng.integers(scales.size)] = fmt.nan_scale
            if fmt.bits == 8 and not fmt.is_integer:
                codes.flat[rng.integers(codes.size, size=2)] = fmt.largest_code + 1, 0xFF
        parts = codes, scales, kind, axis, tensor_scale
        return mx.from_codes(*parts), mx_values(*parts)


def _random(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1.0
) -> np.ndarray:
    if dtype.startswith("int"):
        return np.asarray(rng.integers(-128, 128, size=shape), dtype)

    def part() -> np.ndarray:
        x = rng.standard_normal(shape) * scale
        # Devices may flush subnormal inputs.
        return np.where(np.abs(x) < 2.0**-126, 0, x)

    return np.asarray(part() + 1j * part() if "complex" in dtype else part()).astype(dtype)


def _exact(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)
