"""The routines of the table as methods. `methods.pyi`, which is generated, shows them."""

from collections.abc import Callable
from typing import Any

from jblas.handle.calls import call_routine
from jblas.handle.errors import BlasError
from jblas.handle.routine import Routine
from jblas.handle.signatures import arguments_of, signature_of
from jblas.handle.state import State
from jblas.handle.table import ROUTINES


def _method(routine: Routine) -> Callable[..., Any]:
    signature, count = signature_of("self", routine), len(routine.parameters)

    def method(self: State, *arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != count:
            arguments = arguments_of(routine.name, signature, self, *arguments, **named)
        try:
            return call_routine(self, routine, arguments)
        except BlasError as error:
            error.routine = routine.name
            raise

    method.__name__, method.__qualname__ = routine.name, f"Handle.{routine.name}"
    method.__doc__, method.__signature__ = routine.doc, signature  # type: ignore[attr-defined]
    return method


Methods = type("Methods", (State,), {n: _method(x.returning()) for n, x in ROUTINES.items()})
