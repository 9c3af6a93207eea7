"""The Python signature of a routine, for calls by keyword and for `help`."""

import inspect
from typing import Any

from jblas.handle.routine import Routine


def signature_of(first: str, routine: Routine) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [
            inspect.Parameter(
                name, kind, default=None if name == "algo" else inspect.Parameter.empty
            )
            for name in (first, *routine.parameters)
        ]
    )


def arguments_of(
    name: str, signature: inspect.Signature, /, *given: Any, **named: Any
) -> tuple[Any, ...]:
    """All the arguments after the handle, in order."""
    try:
        bound = signature.bind(*given, **named)
    except TypeError as error:
        raise TypeError(f"{name}{signature}: {error}") from None
    bound.apply_defaults()
    return bound.args[1:]
