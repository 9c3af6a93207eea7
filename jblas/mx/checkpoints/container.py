"""The plain tensors of safetensors files.

The `safetensors` package checks each file, but cannot give 8-bit floats to NumPy or JAX, nor say
which tensor is damaged. So tensors are mapped at the offsets in the header.
"""

import contextlib
import functools
import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from jblas.mx.checkpoints.tensors import (
    DTYPES,
    CheckpointError,
    Entry,
    map_array,
    truncated,
    unreadable,
)

_PACKED_DTYPES = ("F4", "F6_E2M3", "F6_E3M2")
_LENGTH_BYTES = 8
# The format's own limit.
_LONGEST_HEADER = 100_000_000


def open_container(
    path: Path, stack: contextlib.ExitStack
) -> tuple[dict[str, Entry], dict[str, str]]:
    """Returns a file's tensors, which can be read until `stack` closes, and its metadata."""
    file = stack.enter_context(path.open("rb"))
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise _diagnosis(path, file) or CheckpointError(
            path, None, f"it is damaged, or is neither safetensors nor GGUF ({error})"
        ) from error
    header, start = _header(file)
    metadata = header.pop("__metadata__", None) or {}
    entries = {
        name: Entry(path, functools.partial(_map_tensor, file, start, fields))
        for name, fields in header.items()
    }
    return entries, metadata


def _header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """Returns the header, and where the data starts."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    return json.loads(file.read(length * (length <= _LONGEST_HEADER))), _LENGTH_BYTES + length


def _map_tensor(file: BinaryIO, start: int, fields: dict[str, Any]) -> np.ndarray:
    if fields["dtype"] not in DTYPES:
        raise unreadable(fields["dtype"])
    offset = start + fields["data_offsets"][0]
    return map_array(file, offset, tuple(fields["shape"]), DTYPES[fields["dtype"]])


def _diagnosis(path: Path, file: BinaryIO) -> CheckpointError | None:
    """Finds the first faulty tensor of a file that was refused, if its header can be understood."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        header, start = _header(file)
        header.pop("__metadata__", None)
        available, expected = os.fstat(file.fileno()).st_size - start, 0
        for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if reason := _fault(fields, expected, available):
                return CheckpointError(path, name, reason)
            expected = fields["data_offsets"][1]
    return None


def _fault(fields: dict[str, Any], expected_begin: int, available: int) -> ValueError | str | None:
    (begin, end), shape, dtype = fields["data_offsets"], fields["shape"], fields["dtype"]
    if dtype not in (*DTYPES, *_PACKED_DTYPES):
        return unreadable(dtype)
    if dtype in DTYPES and end - begin != math.prod(map(int, shape)) * DTYPES[dtype].itemsize:
        return f"its {end - begin} bytes do not fit {dtype} of shape {shape}"
    if begin != expected_begin:
        return f"it starts at byte {begin} of the data, and not at {expected_begin}"
    if end > available:
        return truncated(end - available)
    return None
