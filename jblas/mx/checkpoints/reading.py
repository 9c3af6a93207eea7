"""`mx.load`."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding

from jblas.mx.array import MXArray
from jblas.mx.checkpoints.blocks import Blocks, to_mx_array
from jblas.mx.checkpoints.tensors import CheckpointError, Entry, blaming
from jblas.mx.placement import as_sharding, check_whole_blocks, leaf_sharding
from jblas.mx.selection import Selection, select

# A device, a sharding, a `PartitionSpec` or None.
Place = Any


def load(
    path: str | os.PathLike[str],
    names: Selection | None = None,
    *,
    device: Place | Callable[[str, tuple[int, ...]], Place] = None,
) -> dict[str, Any]:
    """Reads a checkpoint, one tensor at a time, and returns `{name: tensor}` in the stored shapes.

    It reads what `mx.save` writes, other safetensors and GGUF. A gpt-oss pair, `w.blocks` and
    `w.scales` or `w_blocks` and `w_scales`, becomes the `MXArray` `w`, as does GGUF's MXFP4.
    GGUF's other quantised types become float32. Dense tensors keep their dtype, so 64-bit ones
    stay NumPy arrays unless `jax_enable_x64` is set.

    Args:
      path: a file, a `*.safetensors.index.json`, or a folder that holds one checkpoint.
      names: which tensors to read: a shell pattern, several, or a function that says whether to
        take a name. By default, all.
      device: a device, a sharding or a `PartitionSpec` of the current mesh, or a function of a
        tensor's name and shape that gives one, or None for the default device. Each process
        copies only its own shards. Those of an `MXArray` must hold whole blocks.

    Raises:
      ValueError: naming the file and the tensor, if one is truncated, inconsistent, of a type
        that cannot be read, or cannot be placed as asked.
    """
    with contextlib.ExitStack() as stack:
        entries = _open(Path(path), stack)
        chosen = entries if names is None else select(f"mx.load: {path}", entries, names)
        return {name: _read(name, entries[name], device) for name in sorted(chosen)}


def _open(path: Path, stack: contextlib.ExitStack) -> dict[str, Entry]:
    paths = _files_in(path) if path.is_dir() else [path]
    with paths[0].open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    if is_gguf:
        from jblas.mx.checkpoints import gguf_files

        return gguf_files.open_files(paths, stack)
    from jblas.mx.checkpoints import safetensors_files

    if paths[0].suffix == ".json":
        return safetensors_files.open_index(paths[0], stack)
    return safetensors_files.open_files(paths, stack)


def _files_in(folder: Path) -> list[Path]:
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.gguf"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1 and found[0].suffix == ".json":
            raise CheckpointError(folder, None, "it has several indexes; load one of them")
        if found:
            return found
    raise FileNotFoundError(f"mx.load: {folder} has no safetensors or GGUF file")


def _read(name: str, entry: Entry, device: Any) -> Any:
    with blaming(entry.path, name):
        stored = entry.open()
        if isinstance(stored, Blocks):
            stored.check()
    sharding = as_sharding("mx.load", device(name, stored.shape) if callable(device) else device)
    with blaming(entry.path, name):
        if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(stored.shape):
            raise ValueError(f"{sharding.spec} has more axes than its shape, {stored.shape}")
        place: Any = _place_blocks if isinstance(stored, Blocks) else _place_dense
        # Waiting keeps the copies of just one tensor in memory.
        return jax.block_until_ready(place(stored, sharding))


def _copy(mapped: np.ndarray) -> np.ndarray:
    """JAX may adopt the memory of an array, and that must not change with the file."""
    return np.array(mapped, order="C")


def _place_dense(x: np.ndarray, sharding: Sharding | None) -> Array | np.ndarray:
    if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        return _copy(x)
    if sharding is None:
        return jax.device_put(_copy(x))
    return jax.make_array_from_callback(x.shape, sharding, lambda i: _copy(x[i]), x.dtype)


def _place_blocks(blocks: Blocks, sharding: Sharding | None) -> MXArray:
    if sharding is None:
        return to_mx_array(jax.tree.map(_copy, blocks))
    check_whole_blocks(sharding, blocks.shape, blocks.axis, blocks.format.block)
    indices = sharding.addressable_devices_indices_map(blocks.shape)
    # All shards are repacked on one device, so that the repacking is compiled once.
    workbench, shards, previous = next(iter(indices), None), [], None
    with jax.set_mesh(None):
        for device, index in sorted(indices.items(), key=lambda item: str(item[1])):
            if index is not None and index != previous:
                part = jax.tree.map(_copy, blocks.part(index))
                shard, previous = to_mx_array(jax.device_put(part, workbench)), index
            shards.append(jax.block_until_ready(jax.device_put(shard, device)))

        def assemble(whole: Any, *leaves: Array) -> Array:
            own = leaf_sharding(sharding, whole.shape)
            return jax.make_array_from_single_device_arrays(
                whole.shape, own, list(leaves), dtype=whole.dtype
            )

        return jax.tree.map(assemble, jax.eval_shape(to_mx_array, blocks), *shards)
