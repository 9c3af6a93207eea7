"""A vendor's constants, and how its C functions report a failure."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jblas.handle.errors import BlasError, Status, invalid
from jblas.handle.handle import Handle

_log = logging.getLogger("jblas")


class StatusCode(int):
    """A vendor's status integer that also says what went wrong.

    Attributes:
      name: its C name.
      argument: the argument at fault, or None.
      message: the whole explanation, which is empty on success.
    """

    name: str
    argument: str | None
    message: str

    def __repr__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name


@dataclasses.dataclass(frozen=True)
class Enumeration:
    """C constants, each with its integer and with what it means to jblas."""

    constants: Mapping[str, int]
    meanings: Mapping[int, Any]

    def meaning(self, argument: str, value: Any) -> Any:
        try:
            return self.meanings[value]
        except (KeyError, TypeError):
            names = [n for n, number in self.constants.items() if number in self.meanings]
            choices = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
            raise invalid(argument, f"must be one of {choices}, got {value!r}") from None

    def number(self, meaning: Any) -> int:
        return next(number for number, known in self.meanings.items() if known == meaning)


def enumeration(prefix: str, listing: str, meaning: Callable[[str], Any] = str) -> Enumeration:
    """Reads a listing such as "N=0 T C", in which a name with no integer follows the last.

    A name's `meaning` is None if it is only a constant, and otherwise the first one's counts.
    """
    constants, meanings, number = {}, {}, -1  # type: ignore[var-annotated]
    for word in listing.split():
        name, _, given = word.partition("=")
        constants[prefix + name] = number = int(given) if given else number + 1
        if (found := meaning(name)) is not None:
            meanings.setdefault(number, found)
    return Enumeration(constants, meanings)


def data_types(prefix: str, listing: Mapping[str, str]) -> Enumeration:
    """Each means a dtype, or its name where NumPy has no such complex type."""
    types = {
        word.partition("=")[0]: x if "complex_" in x else np.dtype(x) for word, x in listing.items()
    }
    return enumeration(prefix, " ".join(listing), types.get)


@dataclasses.dataclass(frozen=True, eq=False)
class Vendor:
    """`name` starts each C function, and `enumerations` has one for each kind of value."""

    name: str
    enumerations: Mapping[str, Enumeration]
    null_handle: Status

    def __getitem__(self, kind: str) -> Enumeration:
        return self.enumerations[kind]

    @functools.cached_property
    def success(self) -> StatusCode:
        return self.status(Status.SUCCESS)

    def status(self, status: Status, error: BlasError | None = None) -> StatusCode:
        code = StatusCode(self["status"].number(status.name))
        code.name = f"{self.name.upper()}_STATUS_{status.name}"
        code.argument, code.message = error.argument if error else None, str(error or "")
        return code

    def handle(self, handle: Any, status: Status | None = None) -> Handle:
        if not isinstance(handle, Handle):
            raise BlasError(status or self.null_handle, "handle", f"is {handle!r}, not a handle")
        handle.check_alive()
        return handle

    def c_function(self, name: str, function: Callable[..., Any], gives: bool = False) -> Any:
        """Wraps a function so that it returns a status, and if it `gives` one, then its value."""

        @functools.wraps(function)
        def wrapped(*arguments: Any, **named: Any) -> Any:
            try:
                value, status = function(*arguments, **named), self.success
            except BlasError as error:
                error.routine = name
                # As the C libraries do, so that a port that ignores the status is not silent.
                _log.error("%s", error)
                value, status = None, self.status(error.status, error)
            return (status, value) if gives else status

        wrapped.__name__ = wrapped.__qualname__ = name
        wrapped.__module__ = f"jblas.{self.name}"
        return wrapped

    def constants(self) -> dict[str, int]:
        return {n: x for found in self.enumerations.values() for n, x in found.constants.items()}


class Calls:
    """Its public methods are C functions, named as in C less the prefix, in snake case."""

    def __init__(self, vendor: Vendor) -> None:
        self._vendor = vendor

    def functions(self, prefix: str, listing: str) -> dict[str, Any]:
        """Those in `listing`. One whose method is marked `plain` returns no status."""
        found = {}
        for name in listing.split():
            method = getattr(self, name)
            c_name = prefix + name.title().replace("_", "")
            gives = method.__annotations__["return"] is not None
            is_plain = hasattr(method, "is_plain")
            found[c_name] = method if is_plain else self._vendor.c_function(c_name, method, gives)
        return found


def plain(method: Any) -> Any:
    method.is_plain = True
    return method
