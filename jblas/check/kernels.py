"""Finds the kernels of the present device that take a problem, and runs one of them by name."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jblas.check.routine_problem import RoutineProblem
from jblas.lowering.batches import fold_batch
from jblas.lowering.choice import (
    REFERENCE,
    candidates,
    default_target,
    kernel_backend,
    record_choices,
)
from jblas.lowering.kernel import Kernel
from jblas.primitives.routine import Call, Form
from jblas.primitives.settings import Limits, use_backend, within

# Has `needs_x64`, `inputs()`, `compute(inputs)` and `error(result)`, as `Problem` does.
Case = Any


def visit_calls(visit: Callable[[Call], None], fn: Callable[..., Any], *arguments: Any) -> None:
    """Traces `visit` on each call that `fn` offers to kernels, as a kernel would receive it."""

    def walk(jaxpr: Any) -> None:
        for equation in jaxpr.eqns:
            form = equation.params.get("form")
            if isinstance(form, Form):
                avals = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
                call = form.fill(avals)
                if call.family and all(call.sizes.values()):
                    jax.eval_shape(lambda call: visit(fold_batch(call)), call)
            for inner in jaxprs_in_params(equation.params):
                walk(inner)

    walk(jax.make_jaxpr(fn)(*arguments).jaxpr)


def takers(call: Call, *, by_default: bool = False) -> list[Kernel]:
    """The kernels that can compute a call, and with `by_default` also think that it suits them."""
    target = default_target()
    kernels = candidates(call.family or "", target.platform, kernel_backend(target.platform))

    def takes(kernel: Kernel) -> bool:
        try:
            reason = kernel.declines(call, target)
            return not (reason or (by_default and kernel.declines_auto(call, target)))
        except Exception:
            # It raises again when it is run, and is then reported under its own name.
            return True

    return [] if isinstance(kernels, str) else list(filter(takes, kernels))


def able_kernels(case: Case, all_of_them: bool) -> list[str]:
    """Names those that take a case. The fewer are those that `auto` or a named backend may pick."""
    names: list[str] = []

    def visit(call: Call) -> None:
        able = takers(call)
        kernels = able if all_of_them else takers(call, by_default=True) or able[:1]
        names.extend(kernel.name for kernel in kernels)

    with jax.enable_x64(case.needs_x64):
        visit_calls(visit, case.compute, case.inputs())
    return list(dict.fromkeys(names))


@contextlib.contextmanager
def only(kernel: str, backend: str | None = None) -> Iterator[None]:
    """Gives calls to one kernel, whatever `auto` would do, and those that it declines to XLA."""
    backend = backend or kernel_backend(default_target().platform)
    with use_backend(backend), within(Limits(kernel=kernel)):
        yield


def kernel_error(name: str, case: Case) -> float | None:
    """Returns the error as `Problem.error` does, or None if the kernel declines the case."""
    with jax.enable_x64(case.needs_x64):
        inputs = case.inputs()
        # A new function, so that JAX lowers it afresh.
        with only(name), record_choices() as choices:
            lowered = jax.jit(lambda inputs: case.compute(inputs)).lower(inputs)
        if name != REFERENCE and all(choice.kernel != name for choice in choices):
            return None
        result = lowered.compile()(inputs)
        return (
            case.error(result, inputs) if isinstance(case, RoutineProblem) else case.error(result)
        )
