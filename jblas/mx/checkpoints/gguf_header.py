"""The list of tensors at the start of a GGUF file.

`gguf.GGUFReader` reads on past the end of a file, does not say which tensor it fails on, refuses a
whole file for one unknown type, and takes many seconds over a tokeniser's vocabulary. So this reads
the header, and the package supplies the types and their decoders.
"""

import os
import struct
from typing import Any, BinaryIO, NamedTuple

import gguf

_VALUES = gguf.GGUFValueType
_NUMBERS = {
    _VALUES.UINT8: "B",
    _VALUES.INT8: "b",
    _VALUES.UINT16: "H",
    _VALUES.INT16: "h",
    _VALUES.UINT32: "I",
    _VALUES.INT32: "i",
    _VALUES.UINT64: "Q",
    _VALUES.INT64: "q",
    _VALUES.FLOAT32: "f",
    _VALUES.FLOAT64: "d",
    _VALUES.BOOL: "?",
}
_VERSIONS = (2, 3)


class Tensor(NamedTuple):
    """`shape` is in NumPy's order, and `offset` counts from the start of the file."""

    name: str
    shape: tuple[int, ...]
    type_number: int
    offset: int


def read_header(file: BinaryIO) -> tuple[list[Tensor], int]:
    """Returns a file's tensors and how many files its set has, or raises `ValueError`."""
    reader = _Reader(file)
    magic, version = reader.numbers("4sI")
    if magic != b"GGUF":
        raise ValueError("it is not a GGUF file")
    if version not in _VERSIONS:
        is_swapped = int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS
        kind = "big-endian" if is_swapped else f"version {version}"
        raise ValueError(f"it is {kind} GGUF, which cannot be read")
    tensor_count, key_count = reader.numbers("QQ")
    metadata = {reader.name(): reader.value(*reader.numbers("I")) for _ in range(key_count)}
    tensors = []
    for _ in range(tensor_count):
        name, (rank,) = reader.name(), reader.numbers("I")
        *sizes, type_number, offset = reader.numbers(f"{rank}QIQ")
        tensors.append(Tensor(name, tuple(reversed(sizes)), type_number, offset))

    alignment = metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    files = metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, 1)
    if not (isinstance(alignment, int) and alignment > 0 and isinstance(files, int)):
        raise ValueError("its alignment or its number of files is not valid")
    start = file.tell() + -file.tell() % alignment
    return [tensor._replace(offset=start + tensor.offset) for tensor in tensors], files


class _Reader:
    """Reads little-endian fields, and never past the end of the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._left = file, os.fstat(file.fileno()).st_size

    def _take(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise ValueError("the file is truncated within its header")
        return self._file.read(size)

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def name(self) -> str:
        return self._take(*self.numbers("Q")).decode()

    def value(self, kind: Any) -> Any:
        """Returns a number, or steps over a string or an array and returns None."""
        if kind == _VALUES.STRING:
            self._take(*self.numbers("Q"))
        elif kind == _VALUES.ARRAY:
            kind, count = self.numbers("IQ")
            if kind in _NUMBERS:
                self._take(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
            else:
                for _ in range(count):
                    self.value(kind)
        else:
            return self.numbers(_NUMBERS[_VALUES(kind)])[0]
        return None
