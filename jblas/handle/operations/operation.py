"""The description of an operation, and what the descriptions share.

An operation computes with each column-major matrix as the row-major array of its transpose, so
that nothing is transposed in memory.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

OTHER = {"L": "U", "U": "L"}
OTHER_SIDE = {"L": "R", "R": "L"}

Shapes = Mapping[str, int | tuple[int, int] | tuple[()]]


@dataclasses.dataclass(frozen=True)
class Operation:
    """One of cuBLAS's operations.

    Attributes:
      parameters: cuBLAS's arguments in its order, less the handle.
      shapes: gives each vector's length and each matrix's (rows, columns), from flags and sizes.
      compute: takes the operands that it reads, and any flags and sizes, by name.
      writes: the arguments that receive its results.
      returns: whether those are scalars, which a `Handle` returns.
      scalars: the arguments that may be numbers.
      optional: pointers that may be None, each with the scalar that must then be 0, or "".
      fortran: the arguments of the BLAS routine, if they are not `parameters`.
      check: refuses flags and sizes that only this operation cannot take.
    """

    name: str
    summary: str
    parameters: tuple[str, ...]
    shapes: Callable[[Any], Shapes]
    compute: Callable[..., Any]
    writes: tuple[str, ...]
    level: int
    returns: bool = False
    scalars: tuple[str, ...] = ("alpha", "beta")
    optional: tuple[tuple[str, str], ...] = ()
    fortran: tuple[str, ...] | None = None
    check: Callable[[Any], None] | None = None


def operations_of(level: int) -> Callable[..., Operation]:
    """Returns a short way to write an `Operation`, with its lists of names as strings."""

    def operation(
        name: str,
        summary: str,
        parameters: str,
        shapes: Callable[[Any], Shapes],
        compute: Callable[..., Any],
        writes: str,
        **options: Any,
    ) -> Operation:
        options = {k: tuple(v.split()) if isinstance(v, str) else v for k, v in options.items()}
        names, written = tuple(parameters.split()), tuple(writes.split())
        return Operation(name, summary, names, shapes, compute, written, level, **options)

    return operation


def stored(trans: str, rows: int, columns: int) -> tuple[int, int]:
    """The shape of a matrix for which op(matrix) has this shape."""
    return (rows, columns) if trans == "N" else (columns, rows)


def with_conjugate_matrix(
    function: Callable[..., Array], a: Array, *x: Array, **terms: Any
) -> Array:
    """Returns `function(conj(a), *x, **terms)`, conjugating all but the matrix."""
    terms = {name: t if isinstance(t, str) else t.conj() for name, t in terms.items()}
    return function(a, *(vector.conj() for vector in x), **terms).conj()
