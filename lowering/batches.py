"""Batch handling that the kernels of all platforms share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jblas.lowering.kernel import C
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.storage import BlockScaled
from jblas.primitives.on_vectors import OnVectors


def fold_batch(call: C) -> C:
    """Returns one call on all rows or vectors if a batch shares its matrix, to read that once.

    No data moves. The result differs from that of `call` by a reshape.
    """
    if isinstance(call, Gemm):
        if (rows := _columns_as_rows(call)) and (stacked := _stack(rows, "a")) is not rows:
            return stacked  # type: ignore[return-value]
        has_blocks_down = isinstance(call.a, BlockScaled) and call.a.matrix_axis != -1
        return call if call.trans_a != "N" or has_blocks_down else _stack(call, "a")
    if isinstance(call, OnVectors) and call.layout != "nr":
        return _stack(call, "x", layout="rn")
    return call


def _columns_as_rows(call: Gemm) -> Gemm | None:
    """Returns the transpose of a batch of products with one column, as `vmap(W @ x)` makes."""
    m, n, _ = call.mnk
    has_blocks_across = isinstance(call.b, BlockScaled) and call.b.matrix_axis != call.k_axes[1]
    is_conjugated = "C" in (call.trans_a, call.trans_b)
    if n != 1 or m == 1 or call.bias is not None or has_blocks_across or is_conjugated:
        return None
    row, c = jax.tree.map(lambda x: x.reshape(*x.shape[:-2], 1, -1), (call.b, call.c))
    return call.replace(a=row, b=call.a, c=c, trans_a="N", trans_b="TN"[call.trans_a == "T"])


def _stack(call: C, rows: str, **flags: Any) -> C:
    batch = call.batch_shape
    stacked = {name: x for name, x in call.operands.items() if name in (rows, "c")}
    shared = {name: x for name, x in call.operands.items() if name not in stacked}
    if (
        not batch
        or any(x.shape[: len(batch)] != batch for x in stacked.values())
        or any(math.prod(x.shape[: len(batch)]) != 1 for x in shared.values())
    ):
        return call
    tall = jax.tree.map(lambda x: lax.collapse(x, 0, x.ndim - 1), stacked)
    shared = jax.tree.map(lambda x: x.reshape(x.shape[len(batch) :]), shared)
    return call.replace(**tall, **shared, **flags)


def batch_strides(operand_batch: tuple[int, ...]) -> list[int]:
    """Returns how many entries of an operand each batch axis steps over: 0 where it broadcasts."""
    return [
        0 if size == 1 else math.prod(operand_batch[axis + 1 :])
        for axis, size in enumerate(operand_batch)
    ]


def batch_entry(flat: Any, batch: tuple[int, ...], operand_batch: tuple[int, ...]) -> Any:
    """Maps an int32 index into the flattened batch to one into an operand's flattened batch."""
    if operand_batch == batch:
        return flat
    entry: Any = 0
    for axis, stride in enumerate(batch_strides(operand_batch)):
        if stride:
            outer = lax.div(flat, jnp.int32(math.prod(batch[axis + 1 :])))
            entry += lax.rem(outer, jnp.int32(batch[axis])) * stride
    return entry
