"""Checkpoints in one or several GGUF files."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import jax.numpy as jnp
import numpy as np

from jblas.mx.checkpoints.tensors import Blocks, CheckpointError, Entry, blaming, map_array, merged
from jblas.primitives.mx.formats import FORMATS

_TYPES, _VALUES = gguf.GGMLQuantizationType, gguf.GGUFValueType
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


class _Reader(gguf.GGUFReader):
    """Mends `GGUFReader`, which reads on past the end of a file, does not say which tensor it fails
    on, and takes many seconds over a tokeniser's vocabulary."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unknown_types: dict[str, int] = {}
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian, which cannot be read")
        lacking = int(offset) + int(count) * np.dtype(dtype).itemsize - self.data.size
        if count and lacking > 0:
            raise ValueError(f"the file is truncated: it lacks at least {lacking} bytes")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Steps over an array of numbers or strings."""
        if raw_type != _VALUES.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = _VALUES(self._get(orig_offs, np.uint32)[0])
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == _VALUES.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if kind == _VALUES.STRING:
            raw = self.data.data
            for _ in range(count):
                if end + 8 > len(raw):
                    raise ValueError("the file is truncated within its metadata")
                end += 8 + int.from_bytes(raw[end : end + 8], "little")
        else:
            end += self._get(end, self.gguf_scalar_to_np[kind], count).nbytes
        return end - orig_offs, [], [], [_VALUES.ARRAY, kind]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        tensors, known_types = [], set(_TYPES)
        for field in fields:
            if (number := int(field.parts[4][0])) not in known_types:
                self.unknown_types[field.name] = number
                continue
            with blaming(self.path, field.name, OverflowError):
                super()._build_tensors(int(start_offs), [field])
            tensors += self.tensors
        self.tensors = tensors


def _open_one(path: Path, stack: contextlib.ExitStack) -> tuple[dict[str, Entry], int]:
    """Returns a file's tensors, and how many files its set has."""
    file = stack.enter_context(path.open("rb"))
    with blaming(path, None, KeyError, TypeError, RecursionError):
        reader = _Reader(path)
        split = reader.get_field(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
        count = int(split.contents()) if split else 1
    entries, end = [], reader.data_offset
    for tensor in sorted(reader.tensors, key=lambda t: (t.data_offset, t.n_bytes)):
        if tensor.data_offset < end:
            raise CheckpointError(path, tensor.name, "it overlaps what comes before it")
        end = tensor.data_offset + tensor.n_bytes
        where = tensor.data_offset, tensor.data.shape, tensor.data.dtype
        open_tensor = functools.partial(_open_tensor, file, where, tensor.tensor_type)
        entries.append({tensor.name: Entry(path, open_tensor)})
    for name, number in reader.unknown_types.items():
        entries.append({name: Entry(path, functools.partial(_refuse, f"number {number}"))})
    return merged(entries), count


def _open_tensor(file: BinaryIO, where: Any, kind: Any) -> np.ndarray | Blocks:
    raw = map_array(file, *where)
    if kind == _TYPES.MXFP4:
        fmt, size = FORMATS["mxfp4"], gguf.GGML_QUANT_SIZES[kind][1]
        count = raw.shape[-1] // size
        blocks, shape = (
            raw.reshape(*raw.shape[:-1], count, size),
            (*raw.shape[:-1], count * fmt.block),
        )
        return Blocks(
            blocks[..., 1:], blocks[..., 0], None, fmt, shape, raw.ndim - 1, in_halves=True
        )
    if kind == _TYPES.BF16:
        return raw.view(jnp.bfloat16)
    if raw.dtype != np.uint8:
        return raw
    try:
        return gguf.dequantize(raw, kind)
    except NotImplementedError:
        return _refuse(kind.name)


def _refuse(kind: str) -> np.ndarray:
    raise ValueError(f"its type, {kind}, cannot be read")
