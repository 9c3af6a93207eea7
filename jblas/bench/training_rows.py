"""The rows of the benchmark for training with an MX recipe."""

from functools import partial

import jax
from jax import Array

import jblas
from jblas import mx
from jblas.bench.row import Row
from jblas.bench.timing import Workload
from jblas.bench.workloads import JAX, training_step

# Relative to the float32 step, from which the rounding sets each recipe apart.
_TOLERANCES = {mx.MXFP8_RECIPE: 0.04, mx.MXFP4_RECIPE: 0.1}


def training_rows() -> list[Row]:
    sizes = [(64, 256), (250, 600), (2048, 256), (1024, 1536)]
    return [
        *(
            Row(
                f"MXFP8 recipe, step {rows} x {width}",
                partial(_step, rows, width, mx.MXFP8_RECIPE),
                {JAX: 1 / 1.3},
            )
            for rows, width in sizes
        ),
        Row("MXFP4 recipe, step 1024 x 1536", partial(_step, 1024, 1536, mx.MXFP4_RECIPE)),
    ]


def _step(rows: int, width: int, recipe: mx.Recipe) -> Workload:
    def linear(x: Array, w: Array, bias: Array, gelu: bool) -> Array:
        y = jblas.einsum("mk,nk->mn", x, w, recipe=recipe) + bias
        return jax.nn.gelu(y) if gelu else y

    return training_step(rows, width, linear, _TOLERANCES[recipe])
