"""`Handle.matmul`: a product of row-major tensors as one `gemm_ex`."""

import functools
from typing import Any

import jax
import numpy as np

from jblas.handle import tensors
from jblas.handle.buffer import Buffer
from jblas.handle.contexts import keeping_64_bits
from jblas.handle.errors import invalid, unsupported
from jblas.handle.methods import Methods
from jblas.handle.types import GEMM_EX


def matmul(handle: Methods, a: Any, b: Any, out: Any, transa: bool, transb: bool) -> None:
    transa, transb = _is_set("transa", transa), _is_set("transb", transb)
    if isinstance(out, jax.Array) or (isinstance(out, np.ndarray) and not out.flags.writeable):
        raise invalid("out", "is written, so it cannot be a JAX array or a read-only one")
    a, b, result = map(tensors.as_matrix, ("a", "b", "out"), (a, b, out))
    (m, k), (depth, n) = (x.shape[:: -1 if t else 1] for x, t in ((a, transa), (b, transb)))
    if depth != k:
        raise invalid("b", f"gives {depth} rows for the {k} columns of op(a)")
    if result.shape != (m, n):
        raise invalid("out", f"must have shape {(m, n)}, got {result.shape}")
    compute = _compute_type(a.dtype, b.dtype, result.dtype)

    target = None if isinstance(result, jax.Array) else tensors.in_place(result)
    c = target or tensors.Stored(Buffer.zeros(m * n, result.dtype, handle.stream.device), max(1, n))
    # BLAS sees rows as the columns of a transpose, so for them it computes b^T a^T.
    flags: list[Any] = []
    operands: list[Any] = []
    for x, trans in ((a, transa), (b, transb))[:: 1 if c.by_columns else -1]:
        stored = tensors.in_place(x) or tensors.Stored(np.array(x, order="C"), x.shape[1])
        flags.append("T" if trans ^ stored.by_columns ^ c.by_columns else "N")
        operands += [stored.pointer, x.dtype, stored.ld]
    sizes = (m, n, k) if c.by_columns else (n, m, k)
    arguments: list[Any] = [*flags, *sizes, 1, *operands, 0, c.pointer, result.dtype, c.ld]
    arguments.append(compute)
    handle.gemm_ex(*arguments)
    if isinstance(result, jax.Array):
        with keeping_64_bits(True):
            tensors.assign(out, c.pointer.array().reshape(m, n))
    elif target is None:
        result[...] = np.asarray(c.pointer).reshape(m, n)


def _is_set(name: str, flag: Any) -> bool:
    # The letter "N" would be true.
    if not isinstance(flag, int | np.bool_ | np.integer) or flag not in (0, 1):
        raise invalid(name, f"must be True or False, got {flag!r}")
    return bool(flag)


@functools.cache
def _compute_type(a: np.dtype, b: np.dtype, out: np.dtype) -> str:
    for row in GEMM_EX:
        if [row[x] for x in "*BC"] == [a, b, out] and not row["compute"].startswith("16F"):
            return row["compute"]
    raise unsupported(
        "out" if a == b else "b", f"has a dtype that does not fit: {a} x {b} -> {out}"
    )
