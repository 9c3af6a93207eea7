"""The routines of the table as C functions."""

from collections.abc import Callable, Mapping
from typing import Any

from jblas.handle.calls import call_routine
from jblas.handle.parameters import FLAGS, kind_of
from jblas.handle.routine import Routine
from jblas.handle.signatures import arguments_of, signature_of
from jblas.handle.vendors.vendor import Enumeration, Vendor


def c_routine(
    vendor: Vendor,
    name: str,
    routine: Routine,
    check: Callable[[Mapping[str, Any]], None] | None = None,
) -> Callable[..., Any]:
    """`check` sees the arguments by name, and refuses what only this vendor does."""
    rows = [row for row in routine.rows if row.get("only", vendor.name) == vendor.name]
    routine = routine.replace(rows=rows)
    translated = [
        (position, parameter, vendor[parameter.rstrip("ab") if parameter in FLAGS else kind])
        for position, parameter in enumerate(routine.parameters)
        if (kind := kind_of(parameter)) not in ("integer", "operand")
    ]
    signature, count = signature_of("handle", routine), len(routine.parameters)

    def function(handle: Any, *arguments: Any, **named: Any) -> None:
        if named or len(arguments) != count:
            arguments = arguments_of(name, signature, handle, *arguments, **named)
        handle, values = vendor.handle(handle), list(arguments)
        for position, parameter, enumeration in translated:
            if parameter != "algo" or values[position] is not None:
                values[position] = _meaning(enumeration, parameter, values[position], routine)
        if check:
            check(dict(zip(routine.parameters, values, strict=True)))
        call_routine(handle, routine, values)

    function.__doc__, function.__signature__ = routine.doc, signature  # type: ignore[attr-defined]
    function.routine = routine  # type: ignore[attr-defined]
    return vendor.c_function(name, function)


def _meaning(enumeration: Enumeration, parameter: str, value: Any, routine: Routine) -> Any:
    if routine.batching == "grouped" and parameter in FLAGS and hasattr(value, "__len__"):
        return [enumeration.meaning(parameter, int(x) if hasattr(x, "dtype") else x) for x in value]
    return enumeration.meaning(parameter, value)
