"""A symmetric or Hermitian update whose rows are split, still at half the work.

With p devices the result has p x p blocks. Each device computes the block on the diagonal and the
next p / 2 of its row, and gets the rest from the devices that have computed their mirror images.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblas.lowering.sharding.division import MeshAxes
from jblas.primitives.arrays import conjugate
from jblas.primitives.product import Update
from jblas.primitives.structure import HERMITIAN


def rows_of_update(call: Update, names: MeshAxes) -> Array:
    """Returns this device's rows of the whole matrix. `call` has its shards and no epilogue."""
    count, index = lax.axis_size(names), lax.axis_index(names)
    call = call.replace(structure=call.structure.replace(uplo=None))
    r_axis, length = call.layout.index("r") - 2, call.sizes["r"]

    def sent(x: Any, steps: int) -> Any:
        return lax.ppermute(x, names, [(i, (i + steps) % count) for i in range(count)])

    def mirrored(block: Array) -> Array:
        return conjugate(block.mT) if call.structure.kind == HERMITIAN else block.mT

    def product(own: Update, other: Update) -> Array:
        pairs = zip(own.pairs(), other.pairs(), strict=True)
        terms = (own.as_gemm(left, right).bind() for (left, _), (_, right) in pairs)
        return functools.reduce(operator.add, terms)

    def half(which: Array) -> Update:
        start = which.astype(jnp.int32) * (length // 2)
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length // 2, r_axis), call)

    blocks = {0: call.bind()}
    for steps in range(1, count // 2 + 1):
        if 2 * steps < count:
            blocks[steps] = product(call, sent(call, -steps))
            blocks[count - steps] = mirrored(sent(blocks[steps], steps))
        elif length % 2:
            blocks[steps] = product(call, sent(call, steps))
        else:
            # Opposite devices need the same block, so each sums over half of the vectors.
            part = product(half(index < steps), sent(half(index >= steps), steps))
            blocks[steps] = part + mirrored(sent(part, steps))

    width = blocks[0].shape[-1]
    rows = jnp.zeros((*blocks[0].shape[:-1], count * width), call.out_dtype)
    for steps, block in blocks.items():
        rows = lax.dynamic_update_slice_in_dim(rows, block, (index + steps) % count * width, -1)
    return rows
