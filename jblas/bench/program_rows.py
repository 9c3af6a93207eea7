"""The benchmark's rows for whole programs, in which jblas and XLA take turns."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

import jblas
from jblas.bench.row import Row
from jblas.bench.timing import Contender, Workload
from jblas.bench.workloads import JAX, random, training_step

_CG_ITERATIONS = 20
# Muon's quintic, and the number of times that it is applied.
_LINEAR, _CUBIC, _QUINTIC, _MUON_ITERATIONS = 3.4445, -4.7750, 2.0315, 5


def program_rows() -> list[Row]:
    level = {JAX: 0.95}
    return [
        *(
            Row(f"training step {rows} x {width}", partial(training_step, rows, width), level)
            for rows, width in ((64, 256), (250, 600), (1024, 1536))
        ),
        *(
            Row(f"conjugate gradients {n}", partial(conjugate_gradients, n), level)
            for n in (100, 700, 4096)
        ),
        *(
            Row(f"Muon step {m} x {n} {name}", partial(newton_schulz, m, n, dtype), {JAX: target})
            for m, n, target in ((100, 300, 0.95), (768, 3072, 1.3), (1024, 1024, 1.3))
            for name, dtype in (("f32", "float32"), ("bf16", "bfloat16"))
        ),
    ]


def conjugate_gradients(n: int) -> Workload:
    """A fixed number of iterations on a dense system, too few to reach rounding error."""
    root = random(n, n)
    arguments = [((root + root.T) / (8 * n) ** 0.5 + 1.1 * jnp.eye(n), random(n))]

    def solving(product: Callable, dot: Callable, axpy: Callable) -> Contender:
        def solve(a: Array, b: Array) -> Array:
            def iterate(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
                x, residual, direction, size = state
                image = product(a, direction)
                step = size / dot(direction, image)
                x, residual = axpy(step, direction, x), axpy(-step, image, residual)
                new_size = dot(residual, residual)
                return x, residual, axpy(new_size / size, direction, residual), new_size

            start = jnp.zeros_like(b), b, b, dot(b, b)
            return lax.fori_loop(0, _CG_ITERATIONS, iterate, start)[0]

        return Contender(solve, arguments)

    plain = [
        solving(product, jnp.dot, lambda alpha, x, y: alpha * x + y)
        for product in (jnp.matmul, lambda a, x: x @ a)
    ]
    return Workload(solving(jblas.symv, jblas.dot, jblas.axpy), {JAX: plain}, 1e-4)


def newton_schulz(m: int, n: int, dtype: str) -> Workload:
    """Muon's orthogonalisation of an `[m, n]` gradient."""
    arguments = [(random(m, n, dtype=dtype),)]

    def own(x: Array) -> Array:
        gram = jblas.syrk(x)
        polynomial = jblas.syrk(gram, gram, alpha=_QUINTIC, beta=_CUBIC)
        return jblas.symm(polynomial, x, x, beta=_LINEAR)

    def plain(x: Array) -> Array:
        gram = x @ x.T
        return _LINEAR * x + (_CUBIC * gram + _QUINTIC * (gram @ gram)) @ x

    def iterating(step: Callable[[Array], Array]) -> Contender:
        def orthogonalise(x: Array) -> Array:
            x = (x / jnp.linalg.norm(x.astype("float32"))).astype(dtype)
            for _ in range(_MUON_ITERATIONS):
                x = step(x)
            return x

        return Contender(orthogonalise, arguments)

    # The iteration amplifies each rounding, and the two programs round in different places.
    tolerance = 1e-4 if dtype == "float32" else 0.1
    return Workload(iterating(own), {JAX: [iterating(plain)]}, tolerance)
