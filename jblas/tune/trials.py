"""The calls that `tune` times. Each stands for larger calls of its kind, and slightly smaller."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jblas
from jblas import mx
from jblas.primitives.mx.formats import FORMATS

_BF16, _F32 = "bfloat16", "float32"
_TRAINING_TRANSPOSES = ("NN", "NT", "TN")


class Random(NamedTuple):
    """An operand. `kind` is a dtype, or an MX format with blocks along `axis`."""

    kind: str
    shape: tuple[int, ...]
    axis: int = -1
    scale: float = 1

    def __str__(self) -> str:
        return f"{self.kind}{list(self.shape)}".replace(" ", "") + "@-2" * (self.axis == -2)

    def make(self, seed: int) -> Any:
        # Drawn by the device's own generator, which is quick to compile.
        x = jax.random.uniform(jax.random.key(seed, impl="rbg"), self.shape, _F32, -1, 1)
        if self.kind in FORMATS:
            return mx.quantize(x, self.kind, self.axis)
        x = x * (100 if self.kind == "int8" else self.scale)
        return (x + 1j * x[::-1] if "complex" in self.kind else x).astype(self.kind)


def _even_groups(rows: int, groups: int) -> Array:
    return jnp.diff(jnp.arange(groups + 1) * rows // groups)


def _grouped_gemm(a: Array, b: Any, **options: Any) -> Array:
    return jblas.grouped_gemm(a, b, _even_groups(a.shape[0], b.shape[0]), **options)


def _grouped_gradient(a: Array, cotangent: Array, groups: int) -> Array:
    b = jax.ShapeDtypeStruct((groups, a.shape[1], cotangent.shape[1]), a.dtype)
    return jax.linear_transpose(functools.partial(_grouped_gemm, a), b)(cotangent)[0]


_FUNCTIONS: dict[str, Any] = {
    "grouped_gemm": _grouped_gemm,
    "grouped_gradient": _grouped_gradient,
    "quantize": mx.quantize,
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """One call of a public function, whose kernels all belong to one family."""

    function: str
    operands: tuple[Random, ...]
    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        options = (f"{name}={value}" for name, value in self.options)
        return " ".join([self.function, *map(str, self.operands), *options])

    @property
    def needs_x64(self) -> bool:
        return any(x.kind in ("float64", "complex128") for x in self.operands)

    @property
    def tolerance(self) -> float:
        """For a kernel's greatest difference from XLA, as a share of the greatest result."""
        is_wide = all(x.kind.startswith((_F32, "float64", "complex")) for x in self.operands)
        if not is_wide or "precision" in dict(self.options):
            return 2e-2
        return 1e-10 if self.needs_x64 else 2e-4

    def inputs(self) -> list[Any]:
        return [x.make(seed) for seed, x in enumerate(self.operands)]

    def compute(self, inputs: list[Any]) -> Any:
        function = _FUNCTIONS.get(self.function) or getattr(jblas, self.function)
        return function(*inputs, **dict(self.options))


def trial(function: str, *operands: Random, **options: Any) -> Trial:
    return Trial(function, operands, tuple(options.items()))


def _gemm(m: int, size: int, a: str, b: str, trans: str, axis: int = -1, **options: Any) -> Trial:
    left = Random(a, (m, size) if trans[0] == "N" else (size, m))
    right = Random(b, (size, size), axis)
    return trial("gemm", left, right, trans_a=trans[0], trans_b=trans[1], **options)


def _dense_products() -> Iterator[Trial]:
    for trans in _TRAINING_TRANSPOSES:
        for dtype, size in itertools.product((_BF16, _F32), (1024, 4096, 3001)):
            yield _gemm(size, size, dtype, dtype, trans)
        yield _gemm(4096, 4096, "float16", "float16", trans)
        yield _gemm(4096, 4096, _F32, _F32, trans, precision="default")
    for dtype, trans, m in itertools.product((_BF16, _F32), ("NN", "NT"), (1, 16, 128)):
        yield _gemm(m, 4096, dtype, dtype, trans)
    for dtype in ("float8_e4m3fn", "int8"):
        yield _gemm(4096, 4096, dtype, dtype, "NT")
    yield _gemm(4096, 4096, "float8_e4m3fn", "float8_e4m3fn", "NT", precision="default")
    for dtype in ("complex64", "float64"):
        yield _gemm(2048, 2048, dtype, dtype, "NN")


def _mx_products() -> Iterator[Trial]:
    for name in FORMATS:
        is_common = name in ("mxfp4", "mxfp8_e4m3")
        for m in (1, 16, 256, 4096) if is_common else (1, 4096):
            yield _gemm(m, 4096, _BF16, name, "NT")
            if is_common:
                yield _gemm(m, 4096, _BF16, name, "NN", -2)
        if is_common:
            yield from (_gemm(m, 4096, _F32, name, "NT") for m in (1, 4096))
            yield from (_gemm(m, 1024, _BF16, name, "NT") for m in (1, 1024))
            # The backward product of a frozen weight.
            yield _gemm(4096, 4096, _BF16, name, "NN")
            yield _gemm(4096, 4096, name, name, "NT")
        for dtype in (_BF16, _F32):
            for axis in (-1, -2) if is_common else (-1,):
                yield trial("quantize", Random(dtype, (2048, 4096)), format=name, axis=axis)


def _grouped_products() -> Iterator[Trial]:
    layouts = (_BF16, "N"), (_BF16, "T"), (_F32, "N"), (_F32, "T"), ("mxfp4", "T"), ("mxfp4", "N")
    for (kind, trans), m in itertools.product(layouts, (2, 128, 4096)):
        a, b = Random(_F32 if kind == _F32 else _BF16, (m, 2048)), Random(kind, (8, 2048, 2048))
        if m == 4096 or (kind, trans) in (layouts[0], layouts[1], layouts[4]):
            yield trial("grouped_gemm", a, b, trans_b=trans)
    for dtype in (_BF16, _F32):
        yield trial("grouped_gradient", *[Random(dtype, (4096, 2048))] * 2, groups=8)


def _level_3(dtype: str, n: int = 4096) -> Iterator[Trial]:
    # Small entries beside a unit diagonal keep a solve well conditioned.
    a, b = Random(dtype, (n, n), scale=1 / n), Random(dtype, (n, n))
    for side in "LR":
        yield trial("symm", a, b, side=side)
        for name, trans in itertools.product(("trmm", "trsm"), "NT"):
            diag = "U" if name == "trsm" else "N"
            yield trial(name, a, b, side=side, trans=trans, diag=diag)
    for trans in "NT":
        yield trial("syrk", b, trans=trans)
        yield trial("syr2k", a, b, trans=trans)


def _level_2(dtype: str, n: int = 4096) -> Iterator[Trial]:
    x, full = Random(dtype, (n,)), Random(dtype, (n, n), scale=1 / n)
    packed = Random(dtype, (n * (n + 1) // 2,), scale=1 / n)
    band = Random(dtype, (32, n), scale=1 / 32)
    stored = {"r": full, "p": packed, "b": band} if dtype == _F32 else {"r": full}
    for trans in "NT":
        yield trial("gemv", full, x, trans=trans)
        for letter, a in stored.items():
            yield trial(f"t{letter}mv", a, x, trans=trans)
            yield trial(f"t{letter}sv", a, x, trans=trans, diag="U")
    yield trial("symv", full, x)
    yield trial("ger", x, x, full)
    if dtype == _F32:
        yield from (trial("gbmv", band, x, m=n, kl=15, ku=16, trans=trans) for trans in "NT")
        yield from (trial("spmv", packed, x), trial("sbmv", band, x))
        yield from (trial("syr", x, full), trial("syr2", x, x, full))
        yield from (trial("spr", x, packed), trial("spr2", x, x, packed))
        yield from (trial("tpttr", packed), trial("trttp", full), trial("dgmm", full, x))
        yield from (trial("geam", full, full), trial("epilogue", full, full, activation="gelu"))


def _level_1(dtype: str) -> Iterator[Trial]:
    x, scalar = Random(dtype, (1 << 23,)), Random(_F32, ())
    yield from (trial(name, x) for name in ("nrm2", "asum", "iamax", "iamin"))
    yield from (trial("dot", x, x), trial("axpy", scalar, x, x))
    if dtype == _F32:
        yield from (trial("scal", scalar, x), trial("rot", x, x, scalar, scalar))


def _complex_routines() -> Iterator[Trial]:
    a, x = Random("complex64", (2048, 2048)), Random("complex64", (2048,))
    yield from (trial("hemm", a, a), trial("herk", a), trial("trmm", a, a), trial("hemv", a, x))


TRIALS = (
    *_dense_products(),
    *_mx_products(),
    *_grouped_products(),
    *(
        t
        for level in (_level_3, _level_2, _level_1)
        for dtype in (_F32, _BF16)
        for t in level(dtype)
    ),
    *_complex_routines(),
)
