"""Elementwise routines with a large result: XLA's own loop, which fuses, writing to huge pages.

Faults on a fresh result take three quarters of such a loop's time. XLA gives no way to advise its
memory, but reuses a dead buffer for a later result of the same size. So a kernel advises buffers
that nothing reads, and the loop waits for it. If XLA places the result elsewhere, they are never
touched and cost only addresses.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jblas.lowering.cpu import batched, runtime
from jblas.lowering.cpu.batched import Task
from jblas.lowering.cpu.values import I8
from jblas.lowering.kernel import Kernel, Target
from jblas.primitives.routine import Call

# glibc reuses smaller blocks, whose pages are then already there.
_LEAST_BYTES = 32 << 20


def _buffers(call: Call) -> tuple[int, int]:
    """The number of arrays that the caller receives, and the bytes in each."""
    count = call.sizes.get("s", 1)
    return count, math.prod(call.shape) // count * call.out_dtype.itemsize


def _advise(task: Task) -> None:
    *buffers, done = task.pointers
    for buffer in buffers:
        runtime.advise_huge_pages(task.f, buffer, task.size(0))
    task.f.store(done, task.f.constant(1, I8))


def _run(call: Call, _: Target) -> Array:
    count, size = _buffers(call)
    results = [*[jax.ShapeDtypeStruct((size,), np.uint8)] * count, jax.ShapeDtypeStruct((), bool)]
    done = batched.run(_advise, (), [], results, batch_rank=0, sizes=[size], workers=1)[-1]
    return jax.tree.map(lambda x: jnp.where(done, x, 0), call).reference()


def _declines(call: Call, _: Target) -> str | None:
    if _buffers(call)[1] < _LEAST_BYTES:
        return f"it takes results of {_LEAST_BYTES >> 20} MiB or more"
    return None


HUGE_PAGES = Kernel("huge_pages", "native", _run, _declines)
