"""Checkpoints in one or several safetensors files: our own, and gpt-oss's."""

import contextlib
import functools
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jblas.mx.checkpoints import own_format
from jblas.mx.checkpoints.blocks import Blocks
from jblas.mx.checkpoints.container import open_container
from jblas.mx.checkpoints.tensors import CheckpointError, Entry, blaming, merged
from jblas.primitives.mx.formats import FORMATS

_MXFP4 = FORMATS["mxfp4"]


def open_files(paths: list[Path], stack: contextlib.ExitStack) -> dict[str, Entry]:
    """Returns the tensors of files that together make one checkpoint."""
    own, foreign = [], []
    for path in paths:
        plain, metadata = open_container(path, stack)
        if own_format.VERSION_KEY in metadata:
            own.append(own_format.decode(path, plain, metadata))
        else:
            foreign.append(plain)
    # The two halves of a pair may be in different files.
    return merged([*own, _join_pairs(merged(foreign))])


def open_index(path: Path, stack: contextlib.ExitStack) -> dict[str, Entry]:
    """Returns the tensors of the files that a `model.safetensors.index.json` lists."""
    with blaming(path, None):
        index = json.loads(path.read_bytes())
        homes = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(homes, dict) or not all(isinstance(x, str) for x in homes.values()):
            raise ValueError("it has no weight_map from the names of tensors to those of files")
    names_in: dict[Path, list[str]] = {}
    for name, home in homes.items():
        names_in.setdefault(path.parent / home, []).append(name)
    for shard, names in names_in.items():
        if not shard.is_file():
            raise CheckpointError(path, names[0], f"its file, {shard}, is missing")
        with contextlib.ExitStack() as briefly:
            present, _ = open_container(shard, briefly)
        if missing := [name for name in names if name not in present]:
            raise CheckpointError(shard, missing[0], f"{path.name} lists it, but it is not there")
    return open_files(list(names_in), stack)


def _join_pairs(plain: dict[str, Entry]) -> dict[str, Entry]:
    """Turns each `w.blocks` and `w.scales`, or `w_blocks` and `w_scales`, into `w`."""
    dense, scaled = dict(plain), []
    for name, entry in plain.items():
        if not name.endswith((".blocks", "_blocks")):
            continue
        with blaming(entry.path, name):
            blocks = entry.open()
        scales_name = name.removesuffix("blocks") + "scales"
        # Other tensors may happen to have such a name.
        if isinstance(blocks, np.ndarray) and blocks.dtype == np.uint8 and blocks.ndim >= 2:
            scales = dense.pop(scales_name, None)
            if scales or blocks.shape[-1] == _MXFP4.block_bytes:
                open_pair = functools.partial(_open_pair, dense.pop(name), scales, scales_name)
                scaled.append({name[: -len(".blocks")]: Entry(entry.path, open_pair)})
    return merged([dense, *scaled])


def _open_pair(blocks: Entry, scales: Entry | None, scales_name: str) -> Blocks:
    if scales is None:
        raise ValueError(
            f"it has blocks but no {scales_name!r}. If this file is one of several, "
            "load their folder or their index"
        )
    data, scale_bytes = np.asarray(blocks.open()), np.asarray(scales.open())
    if scale_bytes.dtype == jnp.float8_e8m0fnu:
        scale_bytes = scale_bytes.view(np.uint8)
    shape = (*data.shape[:-2], data.shape[-2] * _MXFP4.block)
    return Blocks(data, scale_bytes, None, _MXFP4, shape, len(shape) - 1)
