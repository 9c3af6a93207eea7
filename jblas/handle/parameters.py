"""What the name of a routine's parameter says about it."""

import functools
import operator
from typing import Any

from jblas.handle.errors import invalid

FLAGS = {"trans": "NTC", "transa": "NTC", "transb": "NTC", "uplo": "LU", "side": "LR", "diag": "NU"}
SIZES = ("m", "n", "k", "kl", "ku", "nrhs", "rows", "cols", "batch_count")


@functools.cache
def kind_of(parameter: str) -> str:
    """Tells the parameters that make a plan from "operand", the pointers and scalars."""
    if parameter in FLAGS:
        return "flag"
    if parameter in SIZES or parameter.startswith(("ld", "inc", "stride", "group")):
        return "integer"
    if parameter in ("compute_type", "algo"):
        return parameter
    return "type" if parameter.endswith("_type") else "operand"


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise invalid(name, f"must be an integer that is not traced, got {value!r}") from None
