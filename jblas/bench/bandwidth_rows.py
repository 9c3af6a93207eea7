"""The accelerators' rows for levels 1 and 2 and the quantiser, beside a copy of as many bytes.

The targets are those for an H100.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jblas
from jblas import mx
from jblas.bench.blas_rows import ROUTINES
from jblas.bench.case import direct
from jblas.bench.matmul_rows import with_auto_rows
from jblas.bench.row import Row
from jblas.bench.timing import Contender, Workload
from jblas.bench.workloads import JAX
from jblas.lowering.choice import candidates, default_target
from jblas.primitives.settings import Limits, current_backend, within

COPY, GEMV = "copy", "gemv"

_LONG, _BAND, _ORDER = 1 << 26, 1 << 22, 16384
_SIZES = {
    **dict.fromkeys(("axpy", "scal", "copy", "swap", "rot", "rotm"), _LONG),
    **dict.fromkeys(("dot", "nrm2", "asum", "iamax", "iamin"), _LONG),
    **dict.fromkeys(("gemv", "symv", "trmv", "ger", "syr", "syr2", "geam", "dgmm"), _ORDER),
    **dict.fromkeys(("gbmv", "sbmv", "tbmv"), _BAND),
    # The peers' tables of indices would not fit at the full order.
    **dict.fromkeys(("spmv", "tpmv", "spr", "spr2", "tpttr", "trttp"), _ORDER // 2),
}
_HALF_READ = ("symv", "trmv", "trttp")
_IN_PLACE = ("axpy", "scal", "swap", "rot", "rotm", "ger", "syr", "syr2", "spr", "spr2")


def bandwidth_rows(shrink: int = 1) -> list[Row]:
    """`shrink` divides every size, for a trial of the rows themselves."""
    rows = []
    cases: list[tuple[str, str, dict[str, str]]] = [
        (name, "float32", {"uplo": "L"} if name.startswith("syr") else {}) for name in _SIZES
    ]
    cases += [(name, "bfloat16", {}) for name in ("axpy", "dot", "iamax", "gemv", "symv", "trmv")]
    cases += [(name, "float32", {"trans": "T"}) for name in ("gemv", "trmv")]
    for name, dtype, flags in cases:
        n = _SIZES[name] // shrink
        targets = {COPY: 0.85} | ({GEMV: 1.7} if name in ("symv", "trmv") else {})
        title = " ".join([name, str(n), dtype, *flags.values()])
        rows.append(Row(title, functools.partial(_routine, name, n, dtype, flags), targets))
    # Substitution is a chain of short steps, which no bandwidth shortens.
    for name, n in (("trsv", 8192), ("tpsv", 8192), ("tbsv", 100_000), ("trsm", 4096)):
        make = functools.partial(_routine, name, max(16, n // shrink), "float32", {})
        rows.append(Row(f"{name} {n // shrink} float32", make))
    for format, dtype, axis in (
        ("mxfp4", "float32", -1),
        ("mxfp4", "bfloat16", -1),
        ("mxfp8_e4m3", "bfloat16", -1),
        ("mxfp8_e4m3", "bfloat16", 0),
    ):
        make = functools.partial(_quantize, _ORDER // shrink, format, dtype, axis)
        rows.append(Row(f"quantize {dtype} to {format}, axis {axis}", make, {COPY: 0.85}))
    return with_auto_rows(rows)


def _routine(name: str, n: int, dtype: str, flags: dict[str, str]) -> Workload:
    workload = direct(ROUTINES[name][0], name, n, dtype, **flags)
    own, peers = workload.jblas, {JAX: workload.peers[JAX]}
    (operands,) = own.arguments
    if name in ("symv", "trmv"):
        peers[GEMV] = [Contender(jblas.gemv, [operands]), Contender(jnp.matmul, [operands])]
    if name in _IN_PLACE:
        own = Contender(_to_new_memory(own.fn), own.arguments)
    unread = operands[0].nbytes // 2 * (name in _HALF_READ)
    return _beside_copy(dataclasses.replace(workload, jblas=own, peers=peers), unread)


def _to_new_memory(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The benchmark keeps its operands, which XLA would copy for a kernel that works in place."""

    def pinned(*operands: Any) -> Any:
        kernels = candidates("map", default_target().platform, current_backend())
        names = [] if isinstance(kernels, str) else [k.name for k in kernels if "copying" in k.name]
        with within(Limits(kernel=next(iter(names), None))):
            return fn(*operands)

    return pinned


def _quantize(n: int, format: str, dtype: str, axis: int) -> Workload:
    def own(x: jax.Array) -> Any:
        return jax.tree.leaves(mx.quantize(x, format, axis))

    def reference(x: jax.Array) -> Any:
        with jblas.use_backend("xla"):
            return own(x)

    arguments = [(jax.random.normal(jax.random.key(0), (n, n), dtype),)]
    peers = {JAX: [Contender(reference, arguments)]}
    return _beside_copy(Workload(Contender(own, arguments), peers, tolerance=0, brief=True))


def _beside_copy(workload: Workload, unread_bytes: int = 0) -> Workload:
    (operands,) = workload.jblas.arguments
    arrays = jax.tree.leaves((operands, jax.eval_shape(workload.jblas.fn, *operands)))
    moved = sum(x.size * x.dtype.itemsize for x in arrays) - unread_bytes
    # It reads and writes each word of four bytes.
    words = jax.random.normal(jax.random.key(0), (moved // 8,), jnp.float32)
    peers = {**workload.peers, COPY: [Contender(jnp.copy, [(words,)])]}
    return dataclasses.replace(workload, peers=peers)
