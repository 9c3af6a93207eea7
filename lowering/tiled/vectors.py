"""Lays the operands of level 1, which are batches of vectors and scalars, over a matrix."""

import dataclasses
import math
from collections.abc import Mapping

from jax import Array

from jblas.lowering.tiled.sweep import Platform, Read


@dataclasses.dataclass(frozen=True)
class Vectors:
    """Each row is a vector or, if `is_folded`, all the rows together are one."""

    batch: tuple[int, ...]
    shape: tuple[int, int]
    reads: dict[str, Read]
    is_folded: bool = False


def lay_out(batch: tuple[int, ...], operands: Mapping[str, Array], platform: Platform) -> Vectors:
    """Each operand has the rank of `batch` if it is a scalar, and one more if it is a vector."""
    entries, rank, width = math.prod(batch), len(batch), platform.row_length
    n = next(x.shape[-1] for x in operands.values() if x.ndim > rank)
    if any(math.prod(x.shape[:rank]) not in (1, entries) for x in operands.values()):
        # Rows cannot broadcast along only some axes of a batch.
        reads = {
            name: Read(x[..., None, :], "rc") if x.ndim > rank else Read(x, "")
            for name, x in operands.items()
        }
        return Vectors(batch, (1, n), reads)
    is_folded = entries == 1 and width is not None and n % width == 0
    shape = (n // width, width) if is_folded and width else (entries, n)

    def read(x: Array) -> Read:
        is_shared = math.prod(x.shape[:rank]) == 1
        if x.ndim == rank:
            return Read(x.reshape(()), "") if is_shared else Read(x.reshape(entries), "r")
        return (
            Read(x.reshape(n), "c") if is_shared and entries > 1 else Read(x.reshape(shape), "rc")
        )

    return Vectors((), shape, {name: read(x) for name, x in operands.items()}, is_folded)
