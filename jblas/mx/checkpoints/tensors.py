"""What the readers of both kinds of file share: unread tensors, and errors that name them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from jblas.mx.checkpoints.blocks import Blocks

# By safetensors' names, which are also GGUF's for the types that it has.
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype("complex64"),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
}


class Entry(NamedTuple):
    """A tensor that has not been read. `open` maps it, or raises `ValueError` with the reason."""

    path: Path
    open: Callable[[], np.ndarray | Blocks]


def map_array(file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Maps one tensor, so that its pages are let go of as soon as it has been read."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.memmap(file, np.uint8, "r", offset, size) if size else np.empty(0, np.uint8)
    return raw.view(dtype).reshape(shape)


class CheckpointError(ValueError):
    """A file that is damaged, inconsistent or of a kind that cannot be read."""

    def __init__(self, path: Path | str, tensor: str | None = None, reason: object = None) -> None:
        self.args = path, tensor, reason

    def __str__(self) -> str:
        path, tensor, reason = self.args
        return f"{path}: {reason}" if tensor is None else f"{path}: tensor {tensor!r}: {reason}"


def truncated(missing: int) -> ValueError:
    return ValueError(f"the file is truncated: it ends {missing} bytes before this tensor does")


def unreadable(kind: str) -> ValueError:
    return ValueError(f"its type, {kind}, cannot be read")


@contextlib.contextmanager
def blaming(path: Path, tensor: str | None, *errors: type[Exception]) -> Iterator[None]:
    """Adds the file and the tensor to a `ValueError`, or to one of `errors`."""
    caught: tuple[type[Exception], ...] = ValueError, *errors
    try:
        yield
    except CheckpointError:
        raise
    except caught as error:
        raise CheckpointError(path, tensor, error) from error


def merged(catalogues: list[dict[str, Entry]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for catalogue in catalogues:
        for name, entry in catalogue.items():
            if (first := entries.setdefault(name, entry)) is not entry:
                raise CheckpointError(entry.path, name, f"{first.path} has that name too")
    return entries
