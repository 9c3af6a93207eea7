"""Trains a tensor-parallel MXFP8 block on the devices of one or several processes.

python examples/tensor_parallel.py
python examples/tensor_parallel.py --coordinator 127.0.0.1:9876 --processes 2 --rank 0 &
python examples/tensor_parallel.py --coordinator 127.0.0.1:9876 --processes 2 --rank 1
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jblas import mx

TOKENS, WIDTH, HIDDEN, STEPS, RATE = 128, 64, 256, 40, 0.1


def loss(weights: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    up, down = weights
    hidden = jax.nn.gelu(mx.matmul(x, up, recipe=mx.MXFP8_RECIPE))
    return jnp.square(mx.matmul(hidden, down, recipe=mx.MXFP8_RECIPE) - y).sum(-1).mean()


@jax.jit
def step(weights: list[jax.Array], x: jax.Array, y: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    value, gradients = jax.value_and_grad(loss)(weights, x, y)
    return [w - RATE * g for w, g in zip(weights, gradients, strict=True)], value


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--coordinator", metavar="HOST:PORT")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--rank", type=int)
    options = parser.parse_args()
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
        )
    mesh = jax.make_mesh((jax.device_count(),), ("model",))
    rng = np.random.default_rng(0)

    def sharded(values: np.ndarray, spec: P) -> jax.Array:
        sharding, values = jax.NamedSharding(mesh, spec), values.astype(np.float32)
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    x = rng.standard_normal((TOKENS, WIDTH))
    data = sharded(x, P()), sharded(np.sin(x[:, ::-1]), P())
    weights = [
        sharded(rng.standard_normal((WIDTH, HIDDEN)) / WIDTH**0.5, P(None, "model")),
        sharded(rng.standard_normal((HIDDEN, WIDTH)) / HIDDEN**0.5, P("model")),
    ]
    with jax.set_mesh(mesh):
        for index in range(STEPS):
            weights, value = step(weights, *data)
            print(f"step {index} on {mesh.size} devices: loss {float(value):.6f}")


if __name__ == "__main__":
    main()
