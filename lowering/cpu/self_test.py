"""Checks once that generated code can run under this XLA on this machine."""

import concurrent.futures
import os

import jax
import numpy as np

from jblas.lowering.cpu import ffi, machine, runtime
from jblas.lowering.cpu.builder import Function
from jblas.lowering.cpu.values import I32, I64, POINTER

_TASKS, _FACTOR = 16, 7


def why_unusable() -> str | None:
    """Returns why the CPU kernels cannot be used, or None if they can."""
    host, (major, minor) = machine.host(), ffi.version()
    if os.name != "posix" or not (host.has_avx2 or host.is_arm):
        return "the CPU kernels need a POSIX system on 64-bit Arm or on x86-64 with AVX2"
    if major != ffi.MAJOR_VERSION or minor < ffi.FIRST_MINOR_VERSION:
        return f"the CPU kernels do not know version {major}.{minor} of XLA's FFI"
    # This thread may be in the middle of a trace, and a new one is not.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            result = thread.submit(_run_sample_kernel).result()
        # Another version of llvmlite or of XLA may fail in any way.
        except Exception as error:
            return f"the self-test of the CPU kernels failed: {error!r}"
    if not np.array_equal(result, np.arange(_TASKS) * (_FACTOR + 1)):
        return "the self-test of the CPU kernels gave a wrong result"
    return None


def _run_sample_kernel() -> np.ndarray:
    f = Function(machine.host(), "sample", runtime.KERNEL_PARAMETERS)
    buffers, plan, task, _ = f.arguments
    source, result = (f.load(buffers + 8 * i, POINTER) + 4 * task for i in range(2))
    f.store(result, f.load(source, I32) + (task * f.load(plan, I64)).convert(I32))
    target = runtime.register(f.machine, f.compile(), "self_test", "")

    def launch(x: jax.Array) -> jax.Array:
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return runtime.launch(
            target, [x], like, [_FACTOR], tasks=_TASKS, workers=2, scratch_bytes=0
        )

    x = jax.device_put(np.arange(_TASKS, dtype=np.int32), jax.local_devices(backend="cpu")[0])
    return jax.device_get(jax.jit(launch)(x))
