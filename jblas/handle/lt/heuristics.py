"""Which kernels can serve an Lt matmul."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from jblas.explanation import explain
from jblas.handle.contexts import keeping_64_bits
from jblas.handle.plan import Plan
from jblas.lowering.batches import fold_batch
from jblas.lowering.choice import REFERENCE, candidates, kernel_backend, target_of
from jblas.lowering.kernel import Kernel
from jblas.lowering.limits import scratch_bytes
from jblas.primitives.gemm import Gemm
from jblas.primitives.routine import PRIMITIVES
from jblas.primitives.settings import current_backend


def _kernels(device: Any) -> list[Kernel]:
    backend, platform = current_backend(), target_of(device).platform
    found = candidates("gemm", platform, kernel_backend(platform) if backend == "auto" else backend)
    return [] if isinstance(found, str) else found


def kernel_names(device: Any) -> list[str]:
    """Every matmul kernel of the device and backend. An algorithm's id is its index here."""
    return [REFERENCE, *(kernel.name for kernel in _kernels(device))]


def usable_kernels(plan: Plan, device: Any) -> dict[str, int]:
    """The scratch bytes of each kernel that can run a plan, with the usual choice first."""
    return _usable_kernels(plan, device, current_backend())


@functools.lru_cache(maxsize=1024)
def _usable_kernels(plan: Plan, device: Any, backend: str) -> dict[str, int]:
    if plan.does_nothing:
        return {REFERENCE: 0}
    values = {
        x.name: jax.ShapeDtypeStruct(x.shape, x.window.dtype) for x in plan.operands if x.reads
    }
    target, found = target_of(device), {}

    def measure(call: Gemm) -> None:
        call = fold_batch(call)
        for kernel in _kernels(device) if 0 not in call.sizes.values() else []:
            # Only `auto`'s choice is known to be safe on an accelerator.
            is_offered = target.platform == "cpu" or backend != "auto" or kernel.name == first
            if is_offered and kernel.declines(call, target) is None:
                found[kernel.name] = scratch_bytes(kernel, call, target)

    with keeping_64_bits(plan.has_64_bits), jax.default_device(device):
        choices = explain(plan.program, values).choices
        first = next(choice.kernel for choice in choices if choice.call.startswith("gemm"))
        jax.eval_shape(measure, next(_gemms(jax.make_jaxpr(plan.program)(values).jaxpr)))
    if backend in ("auto", REFERENCE):
        found[REFERENCE] = 0
    return {first: found.get(first, 0), **found}


def _gemms(jaxpr: Any) -> Iterator[Gemm]:
    for equation in jaxpr.eqns:
        if equation.primitive is PRIMITIVES["gemm"]:
            avals = (variable.aval for variable in equation.invars)
            yield equation.params["form"].fill(
                [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
            )
        elif equation.primitive.name == "jit":
            yield from _gemms(equation.params["jaxpr"].jaxpr)
