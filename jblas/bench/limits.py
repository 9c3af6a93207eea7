"""Measures the fastest that the device can compute and read, to put each time in proportion."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jblas
from jblas.bench.timing import Workload, time_turn
from jblas.device import present_device

_STEPS, _TOTALS, _TASKS = 50_000, 12, 64


def least_seconds(workload: Workload) -> float | None:
    """The time that the workload's arithmetic or its reads alone would take, if that is known."""
    if not workload.flops or isinstance(present_device().kernels, str):
        return None
    seconds = workload.flops / _flop_rate(workload.unit)
    return max(seconds, workload.bytes / _bandwidth()) if workload.bytes else seconds


def _best_seconds(fn: Callable[..., Any], *arguments: Any) -> float:
    call = jax.jit(fn)
    return min(min(time_turn(call, [arguments])) for _ in range(3))


@functools.cache
def _bandwidth() -> float:
    """Bytes per second from main memory, as the faster of two ways to read them."""
    x = jax.random.normal(jax.random.key(0), (1 << 15, 1 << 12), jnp.float32)
    reads = (jnp.max, lambda x: jblas.gemm(x[:1], x, trans_b="T"))
    return x.nbytes / min(_best_seconds(read, x) for read in reads)


@functools.cache
def _flop_rate(unit: str) -> float:
    if jax.default_backend() != "cpu":
        x = jax.random.normal(jax.random.key(0), (8192, 8192), jnp.bfloat16)
        return 2 * 8192**3 / _best_seconds(jnp.matmul, x, x)
    from jblas.lowering.cpu import machine

    host = machine.host()
    width = 8 if unit == "float64" else 2 if unit == "bfloat16" and host.has_bf16_dot else 4
    return 2 * _TASKS * _STEPS * _TOTALS * host.vector_bytes / width / _multiply_add_seconds()


@functools.cache
def _multiply_add_seconds() -> float:
    """Times vector multiply-adds that touch no memory, on all cores."""
    from jblas.lowering.cpu import machine, runtime
    from jblas.lowering.cpu.builder import Function, Variable
    from jblas.lowering.cpu.values import FLOAT, POINTER, vector

    f = Function(machine.host(), "multiply_adds", runtime.KERNEL_PARAMETERS)
    buffers, _, task, _ = f.arguments
    source, result = (f.load(buffers + 8 * i, POINTER) for i in range(2))
    wide = vector(FLOAT, f.machine.vector_bytes // 4)
    x = f.load(source, wide)
    totals = [Variable(f, x + i) for i in range(_TOTALS)]
    with f.range(0, _STEPS):
        for total in totals:
            total.value = f.multiply_add(x, x, total.value)
    f.store(result + task * f.machine.vector_bytes, sum((t.value for t in totals), start=x))
    target = runtime.register(f.machine, f.compile(), "multiply_adds", "")

    def launch(x: Array) -> Array:
        like = jax.ShapeDtypeStruct((_TASKS, wide.count), np.float32)
        cores = machine.core_count()
        return runtime.launch(target, [x], like, [], tasks=_TASKS, workers=cores, scratch_bytes=0)

    return _best_seconds(launch, jax.random.normal(jax.random.key(0), (wide.count,), jnp.float32))
