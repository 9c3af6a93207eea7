"""`mx.save`."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jblas.mx.array import MXArray
from jblas.mx.checkpoints import own_format
from jblas.mx.checkpoints.blocks import Blocks
from jblas.mx.checkpoints.tensors import DTYPES


def save(path: str | os.PathLike[str], tensors: Mapping[str, ArrayLike | MXArray]) -> None:
    """Writes `MXArray`s and dense arrays, by name, to one safetensors file that `mx.load` reads.

    Shapes, dtypes and bits are kept. The save is atomic: `path` has either its old contents or
    all of the new ones.
    """
    import safetensors.numpy

    if not isinstance(tensors, Mapping):
        raise TypeError(f"mx.save: tensors must map names to arrays, got {type(tensors).__name__}")
    plain, metadata = own_format.encode({name: _on_host(name, x) for name, x in tensors.items()})
    with _replacing(Path(path)) as draft:
        try:
            safetensors.numpy.save_file(plain, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"mx.save: cannot write {path}: {error}") from error


def _on_host(name: Any, x: Any) -> np.ndarray | Blocks:
    if not isinstance(name, str) or name == "__metadata__":
        raise ValueError(f"mx.save: {name!r} cannot be the name of a tensor")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        raise TypeError(f"mx.save: {name!r} is traced; save it outside jit, grad and vmap")
    if isinstance(x, MXArray):
        # Off its mesh, it can be cut into blocks however it was sharded.
        with jax.set_mesh(None):
            return jax.tree.map(_contiguous, Blocks.of(jax.device_get(x)))
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"mx.save: {name!r} must be an array or an MXArray, got {type(x).__name__}")
    array = x if isinstance(x, jax.Array) else _contiguous(x)
    if array.dtype not in tuple(DTYPES.values()):
        raise TypeError(f"mx.save: {name!r} has dtype {array.dtype}, which safetensors cannot hold")
    return _contiguous(array)


def _contiguous(x: Any) -> np.ndarray:
    """`safetensors` writes an array's memory as it lies, whatever its strides."""
    x = np.asarray(x, order="C")
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path`, and its permissions."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"mx.save: the folder of {path} does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"mx.save: {path} is not a regular file")
    with tempfile.TemporaryDirectory(prefix=".jblas-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        # `safetensors` makes files that only their owner can read, so note what a new file gets.
        draft.touch()
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("r+b") as file:
            draft.chmod(mode)
            os.fsync(file.fileno())
        draft.replace(target)
