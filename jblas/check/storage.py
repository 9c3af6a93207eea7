"""The storage schemes of BLAS in NumPy: which entries are read, and the matrix that they mean."""

import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Plain:
    """An operand that is stored as it is. `prepare` turns random numbers into valid input."""

    shape: tuple[int, ...]
    real: bool = False
    read: np.ndarray | bool = True
    prepare: Callable[[np.ndarray], np.ndarray] = np.asarray

    def dense(self, x: np.ndarray) -> np.ndarray:
        return x


@dataclasses.dataclass(frozen=True)
class Structured:
    """A matrix of `size` whose entry `(rows[p], columns[p])` is stored at `p`, where `held[p]`.

    Attributes:
      mirrored: the other triangle is the transpose, conjugated if `real_diagonal`.
      unit: the diagonal is 1, and is not read.
      solvable: random input is made well conditioned.
    """

    size: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray
    held: np.ndarray
    mirrored: bool = False
    real_diagonal: bool = False
    unit: bool = False
    solvable: bool = False
    real = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.held.shape

    @property
    def diagonal(self) -> np.ndarray:
        return self.held & (self.rows == self.columns)

    @property
    def read(self) -> np.ndarray:
        return self.held & ~self.diagonal if self.unit else self.held

    def prepare(self, x: np.ndarray) -> np.ndarray:
        if not self.solvable:
            return x
        per_row = max(1, self.held.sum() / max(1, self.size[0]))
        return np.where(self.diagonal, x / np.abs(x) + x / 4, x / (3 * np.sqrt(per_row)))

    def dense(self, x: np.ndarray) -> np.ndarray:
        if self.real_diagonal:
            x = np.where(self.diagonal, x.real, x)
        if self.unit:
            x = np.where(self.diagonal, 1, x)
        values, rows, columns = x[..., self.held], self.rows[self.held], self.columns[self.held]
        matrix = np.zeros((*values.shape[:-1], *self.size), x.dtype)
        if self.mirrored:
            matrix[..., columns, rows] = values.conj() if self.real_diagonal else values
        matrix[..., rows, columns] = values
        return matrix

    def stored(self, matrix: np.ndarray) -> np.ndarray:
        """The inverse of `dense`, for storage without corners."""
        return matrix[..., self.rows, self.columns]


Storage = Plain | Structured


def band(m: int, n: int, kl: int, ku: int, **meaning: bool) -> Structured:
    bands, columns = np.indices((kl + ku + 1, n))
    rows = bands - ku + columns
    return Structured((m, n), rows, columns, (rows >= 0) & (rows < m), **meaning)


def triangle(routine: str, n: int, uplo: str | None, k: int = 0, **meaning: bool) -> Structured:
    """A triangle in the storage that the second letter of a routine's name stands for."""
    if routine[1] == "b":
        return band(n, n, *((k, 0) if uplo == "L" else (0, k)), **meaning)
    rows, columns = np.indices((n, n))
    held = {"L": rows >= columns, "U": rows <= columns, None: np.ones((n, n), bool)}[uplo]
    if routine[1] == "p":
        by_columns = held.T
        return Structured((n, n), rows.T[by_columns], columns.T[by_columns], held[held], **meaning)
    return Structured((n, n), rows, columns, held, **meaning)
