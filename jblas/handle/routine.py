"""One routine of the table."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jblas.handle.operations.operation import Operation
from jblas.handle.types import (
    Row,
)

_BATCHING: dict[str | None, str] = {
    "strided": "There are batch_count problems, with each operand's entries its stride apart.",
    "pointers": "There are batch_count problems, with a list of pointers for each operand.",
    "grouped": "Group i has group_size[i] problems, entry i of each flag, size and scalar, and the "
    "next pointers of the lists A, B and C.",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Routine:
    """An operation with a name, types and a form of batching.

    Attributes:
      name: as a method of `Handle`.
      c_name: as both vendors have it, less their prefix.
      rows: the combinations of types that it takes.
      batching: None, "strided", "pointers", or "grouped", whose each group is a `base` call.
      returns: whether scalar results are returned, and have no pointer among `parameters`.
    """

    name: str
    c_name: str
    operation: Operation
    parameters: tuple[str, ...]
    rows: Sequence[Row]
    batching: str | None = None
    returns: bool = False

    def replace(self, **changes: Any) -> "Routine":
        return dataclasses.replace(self, **changes)

    def returning(self) -> "Routine":
        """The form in which `Handle` has it."""
        if not self.operation.returns:
            return self
        results = {*self.operation.writes} - {*self.operation.scalars}
        kept = tuple(name for name in self.parameters if name not in results)
        return self.replace(parameters=kept, returns=True)

    @property
    def doc(self) -> str:
        """The equation, shapes, types and batching, on one line."""
        sentences = [self.operation.summary]
        if len(self.rows) == 1:
            [row] = self.rows
            names = ["factor", *self.operation.parameters]
            others = [f"{n}: {row[n]}" for n in names if row.get(n, row["*"]) != row["*"]]
            exceptions = f" ({', '.join(others)})".replace("factor", "alpha and beta") * bool(
                others
            )
            sentences.append(f"The type is {row['*']}{exceptions}.")
        return " ".join(filter(None, [*sentences, _BATCHING.get(self.batching)]))
