"""Makes the calls of the table: plans, binds, and runs in the library or as a JAX program."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from jblas.handle.binding import Bound, bind, check_outputs_are_apart
from jblas.handle.contexts import EAGER, computing_on, is_64_bit, keeping_64_bits, off_the_mesh
from jblas.handle.errors import invalid
from jblas.handle.execute import execute
from jblas.handle.memory import is_host
from jblas.handle.parameters import integer, kind_of
from jblas.handle.plan import Plan
from jblas.handle.planner import planner_of
from jblas.handle.routine import Routine
from jblas.handle.state import State
from jblas.handle.stream import Stream
from jblas.handle.table import one_group
from jblas.primitives.settings import Limits, current_backend

# The quickest way from a NumPy scalar to a JAX array.
_to_array = jax.jit(lambda x: x)
_one_group = functools.cache(one_group)


def call_routine(state: State, routine: Routine, arguments: Sequence[Any]) -> Any:
    state.check_alive()
    plans: list[tuple[Plan, Sequence[Any]]]
    if routine.batching == "grouped":
        plans = [
            (planner_of(_one_group(routine))(state.precision, group), group)
            for group in _groups(routine, arguments)
        ]
    else:
        plans = [(planner_of(routine)(state.precision, arguments), arguments)]
    return run(plans, state.stream, state.limits, is_batch=routine.batching is not None)


def run(
    plans: Sequence[tuple[Plan, Sequence[Any]]], stream: Stream, limits: Limits, is_batch: bool
) -> Any:
    """Checks every plan's arguments, and only then runs them. Returns the last one's scalars."""
    trace = get_opaque_trace_state()
    device = stream.device if trace == EAGER else None
    calls = [bind(plan, given, device, trace) for plan, given in plans if not plan.does_nothing]
    if is_batch:
        check_outputs_are_apart(calls)
    may_use_library = (
        device is not None
        and limits.kernel is None
        and is_host(device)
        and current_backend() in ("auto", "native")
    )
    result = None
    for call in calls:
        library = call.plan.library
        if may_use_library and library and library.takes(call):
            result = _deliver(call, library(call), device)
        else:
            found = execute(call, device and stream, limits)
            scalars = tuple(found[name] for name in call.plan.returned)
            result = scalars[0] if len(scalars) == 1 else scalars or None
    return result


def _deliver(call: Bound, result: Any, device: Any) -> Any:
    """Returns a library routine's scalar as a JAX array, or writes it through its pointer."""
    name, dtype = call.plan.program.results[0]
    if name != "result":
        return None
    if not call.plan.returned:
        [(memory, offset)] = call.places[name]
        memory.data[offset] = result
        return None
    with keeping_64_bits(is_64_bit(dtype)), computing_on(device), off_the_mesh():
        return _to_array(dtype.type(result))


def _groups(routine: Routine, arguments: Sequence[Any]) -> list[list[Any]]:
    """Splits the arguments of a grouped call into those of one batched call for each group."""
    named = dict(zip(routine.parameters, arguments, strict=True))
    count = integer("group_count", named.pop("group_count"))
    if count < 0:
        raise invalid("group_count", f"must not be negative, got {count}")
    columns: dict[str, Sequence[Any]] = {}
    for name, value in named.items():
        if kind_of(name) in ("type", "compute_type"):
            columns[name] = [value] * count
        elif name not in ("A", "B", "C"):
            columns[name] = _leading(name, value, count)
    sizes = [integer("group_size", size) for size in columns["group_size"]]
    if min(sizes, default=0) < 0:
        raise invalid("group_size", f"must not be negative, got {min(sizes)}")
    ends = list(itertools.accumulate(sizes, initial=0))
    for name in "ABC":
        pointers = _leading(name, named[name], ends[-1])
        columns[name] = [pointers[start:end] for start, end in itertools.pairwise(ends)]
    return [[columns[name][group] for name in named] for group in range(count)]


def _leading(name: str, values: Any, count: int) -> Sequence[Any]:
    if count and (not hasattr(values, "__len__") or getattr(values, "shape", None) == ()):
        raise invalid(name, f"must be a sequence of {count}, got {type(values).__name__}")
    if count and len(values) < count:
        raise invalid(name, f"must have {count} entries, got {len(values)}")
    return [values[i] for i in range(count)]
