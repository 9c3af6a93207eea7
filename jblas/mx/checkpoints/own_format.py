"""How `mx.save` puts MX tensors into safetensors, as docs/checkpoints.md specifies it.

Files outlive releases: whatever a version has meant, it means for good.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jblas.mx.checkpoints.blocks import Blocks
from jblas.mx.checkpoints.tensors import CheckpointError, Entry, blaming, merged
from jblas.primitives.mx.formats import FORMATS

VERSION_KEY, VERSION = "jblas.format_version", "1"
_TENSORS_KEY = "jblas.mx"
_SUFFIXES = (".blocks", ".scales", ".tensor_scale")


def encode(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the plain tensors and the metadata that stand for arrays and `Blocks`."""
    plain = {name: x for name, x in tensors.items() if not isinstance(x, Blocks)}
    described = {}
    for name, x in tensors.items():
        if not isinstance(x, Blocks):
            continue
        described[name] = {"format": x.format.name, "shape": x.shape, "axis": x.axis}
        for suffix, part in zip(_SUFFIXES, (x.data, x.scales, x.tensor_scale), strict=True):
            if part is None:
                continue
            if name + suffix in plain:
                raise ValueError(f"mx.save: MX tensor {name!r} needs the name {name + suffix!r}")
            plain[name + suffix] = part
    return plain, {VERSION_KEY: VERSION, _TENSORS_KEY: json.dumps(described)}


def decode(path: Path, plain: dict[str, Entry], metadata: dict[str, str]) -> dict[str, Entry]:
    """Undoes `encode`."""
    if (version := metadata[VERSION_KEY]) != VERSION:
        reason = f"it has format version {version}, and this jblas reads version {VERSION}"
        raise CheckpointError(path, None, reason)
    with blaming(path, None):
        described = json.loads(metadata.get(_TENSORS_KEY, "null"))
        if not isinstance(described, dict):
            raise ValueError(f"its metadata has no object {_TENSORS_KEY!r}")
    plain, scaled = dict(plain), {}
    for name, fields in described.items():
        with blaming(path, name):
            _check_description(fields)
            suffixes = _SUFFIXES[: 3 if FORMATS[fields["format"]].scale_format else 2]
            if missing := [name + suffix for suffix in suffixes if name + suffix not in plain]:
                raise ValueError(f"the file lacks {missing[0]!r}")
        parts = [plain.pop(name + suffix) for suffix in suffixes]
        scaled[name] = Entry(path, functools.partial(_open, parts, fields))
    return merged([plain, scaled])


def _check_description(fields: Any) -> None:
    match fields:
        case {"format": str(format), "shape": list(shape), "axis": int(axis)}:
            if format not in FORMATS:
                raise ValueError(f"its format, {format!r}, is not known to this jblas")
            if all(type(n) is int and n >= 0 for n in shape) and 0 <= axis < len(shape):
                return
    raise ValueError(f"its description is not valid: {fields}")


def _open(parts: list[Entry], fields: dict[str, Any]) -> Blocks:
    data, scales, tensor_scale = [*(part.open() for part in parts), None][:3]
    fmt = FORMATS[fields["format"]]
    return Blocks(data, scales, tensor_scale, fmt, tuple(fields["shape"]), fields["axis"])
