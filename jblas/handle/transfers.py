"""Copies between any two pointers of one type: cuBLAS's Set and Get of vectors and matrices."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import get_opaque_trace_state

from jblas.handle.binding import bind
from jblas.handle.buffer import locate
from jblas.handle.calls import run
from jblas.handle.contexts import EAGER
from jblas.handle.operations.extensions import MOVE_MATRIX, MOVE_VECTOR
from jblas.handle.operations.operation import Operation
from jblas.handle.planner import planner_of
from jblas.handle.routine import Routine
from jblas.handle.state import State


@functools.cache
def _routine(operation: Operation, dtype: np.dtype) -> Routine:
    return Routine(operation.name, "", operation, operation.parameters, [{"*": dtype}])


def _move(operation: Operation, state: State, *arguments: Any) -> None:
    name = operation.writes[0]
    target, _ = locate(name, arguments[operation.parameters.index(name)], None)
    plan = planner_of(_routine(operation, target.dtype))("full", arguments)
    if plan.does_nothing or not _copied_on_host(plan, arguments, state):
        run([(plan, arguments)], state.stream, state.limits, is_batch=False)


def _copied_on_host(plan: Any, arguments: Sequence[Any], state: State) -> bool:
    if get_opaque_trace_state() != EAGER:
        return False
    places = bind(plan, arguments, state.stream.device, EAGER).places
    located = [(x.window, *places[x.name][0]) for x in plan.operands]
    if any(memory.address is None for _, memory, _ in located):
        return False
    source, target = (window.view(memory.data, offset) for window, memory, offset in located)
    target[...] = source
    return True


move_vector = functools.partial(_move, MOVE_VECTOR)
move_matrix = functools.partial(_move, MOVE_MATRIX)
