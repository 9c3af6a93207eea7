"""The problems for `epilogue`: those of a gemm whose product is given."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

import jblas
from jblas.check.problem import Problem


@dataclasses.dataclass(frozen=True)
class EpilogueProblem(Problem):
    def __str__(self) -> str:
        return f"epilogue {super().__str__()}"

    def inputs(self) -> dict[str, Any]:
        terms = super().inputs()
        a, b = (np.asarray(terms.pop(name), np.float64) for name in "ab")
        return {"raw": (a @ b).astype(np.float32), **terms}

    def compute(self, inputs: dict[str, Any]) -> Array:
        return jblas.epilogue(**inputs, activation=self.activation, out_dtype=self.out)


EPILOGUE_CASES = (
    EpilogueProblem(67, 130, 4, terms="alpha c beta bias", activation="gelu"),
    EpilogueProblem(70, 264, 4, terms="bias", activation="silu", out="bfloat16"),
    EpilogueProblem(33, 20, 4, terms="alpha=0 c", activation="sigmoid"),
    EpilogueProblem(9, 20, 4, terms="alpha* c beta* bias*", activation="relu", batch_a=(2, 3)),
)
