"""Checkpoints in one or several GGUF files."""

import contextlib
import functools
import math
import os
import re
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np

from jblas.mx.checkpoints.blocks import Blocks
from jblas.mx.checkpoints.gguf_header import Tensor, read_header
from jblas.mx.checkpoints.tensors import (
    DTYPES,
    CheckpointError,
    Entry,
    blaming,
    map_array,
    merged,
    truncated,
    unreadable,
)
from jblas.primitives.mx.formats import FORMATS

_TYPES = gguf.GGMLQuantizationType
_SPLIT_SUFFIX = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


def open_files(paths: list[Path], stack: contextlib.ExitStack) -> dict[str, Entry]:
    """Returns the tensors of the one checkpoint that these files belong to."""
    if len({_SPLIT_SUFFIX.sub("", path.name) for path in paths}) > 1:
        raise CheckpointError(paths[0].parent, None, "it has several GGUF models; load one of them")
    return _open_set(paths[0], stack)


def _open_set(path: Path, stack: contextlib.ExitStack) -> dict[str, Entry]:
    """Returns the tensors of a file, and of the rest of the set if it was split."""
    entries, count = _open_one(path, stack)
    if count <= 1:
        return entries
    if not _SPLIT_SUFFIX.search(path.name):
        reason = f"it is one of {count} files, but is not named as *-00001-of-{count:05}.gguf"
        raise CheckpointError(path, None, reason)
    catalogues = []
    for number in range(1, count + 1):
        part = path.with_name(_SPLIT_SUFFIX.sub(f"-{number:05}-of-{count:05}.gguf", path.name))
        if not part.is_file():
            raise CheckpointError(path, None, f"it is one of a set, from which {part} is missing")
        catalogues.append(entries if part == path else _open_one(part, stack)[0])
    return merged(catalogues)


def _open_one(path: Path, stack: contextlib.ExitStack) -> tuple[dict[str, Entry], int]:
    """Returns a file's tensors, and how many files its set has."""
    file = stack.enter_context(path.open("rb"))
    with blaming(path, None, RecursionError):
        tensors, count = read_header(file)
    available, end = os.fstat(file.fileno()).st_size, 0
    for tensor in sorted(filter(_is_known, tensors), key=lambda t: (t.offset, math.prod(t.shape))):
        with blaming(path, tensor.name):
            if tensor.offset < end:
                raise ValueError("it overlaps what comes before it")
            shape, dtype = _as_stored(tensor)
            end = tensor.offset + math.prod(shape) * dtype.itemsize
            if end > max(available, tensor.offset):
                raise truncated(end - available)
    entries = [{t.name: Entry(path, functools.partial(_open_tensor, file, t))} for t in tensors]
    return merged(entries), count


def _is_known(tensor: Tensor) -> bool:
    return tensor.type_number in gguf.GGML_QUANT_SIZES


def _as_stored(tensor: Tensor) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype in which a tensor is mapped: bytes, if it is quantised."""
    kind = _TYPES(tensor.type_number)
    if kind.name in DTYPES:
        return tensor.shape, DTYPES[kind.name]
    if not tensor.shape:
        raise ValueError(f"it is a scalar, which cannot be {kind.name}")
    return gguf.quant_shape_to_byte_shape(tensor.shape, kind), np.dtype("uint8")


def _open_tensor(file: BinaryIO, tensor: Tensor) -> np.ndarray | Blocks:
    if not _is_known(tensor):
        raise unreadable(f"number {tensor.type_number}")
    kind, raw = _TYPES(tensor.type_number), map_array(file, tensor.offset, *_as_stored(tensor))
    if kind.name in DTYPES:
        return raw
    if kind == _TYPES.MXFP4:
        fmt, size = FORMATS["mxfp4"], gguf.GGML_QUANT_SIZES[kind][1]
        blocks = raw.reshape(*raw.shape[:-1], raw.shape[-1] // size, size)
        scales, data = blocks[..., 0], blocks[..., 1:]
        return Blocks(data, scales, None, fmt, tensor.shape, raw.ndim - 1, in_halves=True)
    try:
        return gguf.dequantize(raw, kind)
    except NotImplementedError:
        raise unreadable(kind.name) from None
