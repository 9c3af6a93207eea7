"""Holds kernels to the limits that a handle sets: one named kernel, or a cap on scratch memory."""

from typing import Any

import jax

from jblas.lowering.kernel import Kernel, Target
from jblas.primitives.routine import Call


def outside_limits(kernel: Kernel, call: Call, target: Target) -> str | None:
    """Returns why the call's limits rule out a kernel that could compute it, or None."""
    name, workspace = call.limits
    if name not in (None, kernel.name):
        return f"the call asks for {name}"
    if workspace is not None and (needed := scratch_bytes(kernel, call, target)) > workspace:
        return f"it needs {needed} bytes of scratch memory, and the workspace has {workspace}"
    return None


def scratch_bytes(kernel: Kernel, call: Call, target: Target) -> int:
    """An upper bound on the memory that a kernel takes besides its operands and its result."""
    return _temporaries(jax.make_jaxpr(lambda call: kernel.run(call, target))(call).jaxpr)


def _temporaries(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name != "reshape":
            total += sum(_bytes(v.aval) for v in equation.outvars)
        # Not the body of a Pallas kernel, whose values stay on the chip.
        inner = [equation.params["jaxpr"]] if equation.primitive.name == "jit" else []
        branches = equation.params.get("branches", inner)
        total += max((_temporaries(branch.jaxpr) for branch in branches), default=0)
    return max(0, total - sum(_bytes(v.aval) for v in jaxpr.outvars))


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize
