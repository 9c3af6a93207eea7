"""The problems for `grouped_gemm` and its gradient, with their answers in float64 NumPy."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jblas
from jblas.check.answer import Answer
from jblas.check.problem import Problem
from jblas.primitives.mx.formats import FORMATS


def groups_of_rows(sizes: Any, m: int) -> np.ndarray:
    """Returns the group of each row, or -1 past the last group."""
    groups = np.repeat(np.arange(len(sizes)), np.clip(sizes, 0, m))[:m]
    return np.pad(groups, (0, m - len(groups)), constant_values=-1)


@dataclasses.dataclass(frozen=True)
class GroupedProblem(Problem):
    """One call of `grouped_gemm`. Its rows are picked from a gemm with a batch of all matrices."""

    sizes: tuple[int, ...] = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_b", (len(self.sizes),))

    def __str__(self) -> str:
        sizes = list(self.sizes) if len(self.sizes) <= 8 else f"{len(self.sizes)} groups"
        return f"grouped_gemm {super().__str__()} {sizes}"

    def inputs(self) -> dict[str, Any]:
        return {**super().inputs(), "group_sizes": jnp.array(self.sizes, jnp.int32)}

    def compute(self, inputs: dict[str, Any]) -> Array:
        return jblas.grouped_gemm(
            **inputs, trans_b=self.trans[1], activation=self.activation, out_dtype=self.out
        )

    @functools.cached_property
    def _expected(self) -> tuple[np.ndarray, np.ndarray]:
        groups = groups_of_rows(self.sizes, self.m)
        value, magnitude = (
            np.where(groups[:, None] < 0, 0, x[groups, np.arange(self.m)])
            for x in super()._expected
        )
        return value, magnitude


@dataclasses.dataclass(frozen=True)
class GroupedGradientProblem:
    """The gradient of `grouped_gemm` in its matrices, with NaN in the rows past the last group."""

    m: int
    n: int
    k: int
    dtype: str
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"grouped_gemm gradient {self.m}x{self.n}x{self.k} {self.dtype} {list(self.sizes)}"

    @property
    def needs_x64(self) -> bool:
        return self.dtype in ("float64", "complex128")

    def inputs(self) -> dict[str, Any]:
        rng = np.random.default_rng(self.m)
        x = rng.standard_normal((2, self.m, self.k + self.n))
        x[:, groups_of_rows(self.sizes, self.m) < 0] = np.nan
        rows = (x[0] + 1j * x[1] if "complex" in self.dtype else x[0]).astype(self.dtype)
        sizes = jnp.array(self.sizes, jnp.int32)
        return {"a": rows[:, : self.k], "cotangent": rows[:, self.k :], "sizes": sizes}

    def compute(self, inputs: dict[str, Any]) -> Array:
        layer = functools.partial(jblas.grouped_gemm, inputs["a"], group_sizes=inputs["sizes"])
        b = jax.ShapeDtypeStruct((len(self.sizes), self.k, self.n), self.dtype)
        return jax.linear_transpose(layer, b)(inputs["cotangent"])[0]

    def error(self, result: Any) -> float:
        inputs, groups = self.inputs(), groups_of_rows(self.sizes, self.m)
        wide = complex if "complex" in self.dtype else float
        a, b = (inputs[name].astype(wide) for name in ("a", "cotangent"))
        value, magnitude = (
            np.stack([x[groups == i].T @ y[groups == i] for i in range(len(self.sizes))])
            for x, y in ((a, b), (np.abs(a), np.abs(b)))
        )
        return Answer(value, magnitude, self.m, np.dtype(self.dtype)).error(result)


def _cases() -> list[GroupedProblem | GroupedGradientProblem]:
    uneven, sparse = (3, 0, 140, 1, 0, 37, 9, 90), (0, 1, 0, 0, 2, 0, 1, 0)
    hostile = (5, -7, 20, -(2**31), 2**31 - 1, 2**31 - 1, 4)
    case = GroupedProblem
    problems = [
        case(300, 200, 330, terms="bias*", activation="gelu", sizes=uneven),
        case(280, 136, 256, "bfloat16", "bfloat16", "NT", "bias", "sigmoid", sizes=uneven),
        case(290, 256, 128, "bfloat16", "bfloat16", out="float32", sizes=uneven),
        case(4, 261, 300, "float32", "bfloat16", "NT", "bias*", sizes=sparse),
        case(70, 130, 90, trans="NT", terms="bias*", sizes=hostile),
        case(40, 70, 90, terms="bias", activation="sigmoid", sizes=(0, 0, 0)),
        case(1300, 600, 300, "bfloat16", "bfloat16", sizes=(1200, 100)),
        case(60, 70, 90, special="nonfinite", sizes=(20, 0, 30, 0)),
        case(60, 70, 90, "float16", "float16", terms="bias*", sizes=(20, 3, 30)),
        case(60, 70, 90, "float64", "float64", "NT", "bias*", "silu", sizes=(20, 3, 30)),
        case(60, 70, 90, "complex64", "complex64", "NC", "bias*", sizes=(20, 3, 30)),
        case(60, 70, 96, "int8", "int8", "NT", sizes=(20, 3, 30)),
        case(4, 512, 1024, "bfloat16", "mxfp4", "NT", "bias*", sizes=sparse),
        case(290, 136, 200, "bfloat16", "mxfp4/free", sizes=uneven, special="zeros"),
        case(40, 70, 200, "float32", "mxfp4", "NT", "bias*", special="tiny", sizes=(30, 0, 3)),
        case(4, 70, 200, "float32", "mxfp8_e5m2", special="huge", sizes=sparse),
    ]
    for index, name in enumerate(FORMATS):
        dense, trans = ("float32", "bfloat16")[index % 2], ("NT", "NN")[index // 2 % 2]
        problems.append(case(290, 203, 333, dense, name, trans, "bias*", "silu", sizes=uneven))
    return [
        *problems,
        GroupedGradientProblem(300, 200, 136, "float32", uneven),
        GroupedGradientProblem(700, 128, 256, "bfloat16", (600, 0, 77)),
        GroupedGradientProblem(70, 130, 90, "float32", hostile),
        GroupedGradientProblem(60, 70, 33, "complex64", (20, 0, 30)),
        GroupedGradientProblem(60, 70, 33, "float64", (1, 0, 30)),
    ]


GROUPED_CASES = tuple(_cases())
