"""The tables of kernels that have passed on a kind of accelerator, and beaten XLA there.

`python -m jblas tune` writes them, and `auto` reads them.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import math
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib.version

from jblas.lowering.kernel import Target
from jblas.primitives.dtypes import E4M3, E5M2
from jblas.primitives.mx.storage import BlockScaled, Matrix
from jblas.primitives.routine import Call

FORMAT = 1
SHIPPED_FILE = pathlib.Path(__file__).with_name("tuning.json")
_VARIABLE = "JBLAS_TUNING_FILE"
_KERNEL_FOLDERS = {"cuda": "gpu", "tpu": "tpu"}
_SHARED_SOURCES = ("tiled/*.py", "batches.py", "complex*.py", "structured.py", "tile_lists.py")
_LARGEST_FILE = 16 << 20

# What changes the way in which a kernel reads memory. The epilogue and the triangle do not.
_LAYOUT_FLAGS = ("trans_a", "trans_b", "layout", "transposed", "format")
_EPILOGUE = ("alpha", "c", "beta", "bias")
# Rows of another length can cost a kernel a padded copy.
_ALIGNMENT = 64

_log = logging.getLogger("jblas")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One timed call. `winners` beat XLA on it, and the fastest is first."""

    kind: str
    sizes: tuple[int, ...]
    winners: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Table:
    """The findings for one kind of device, which hold only for the software that `stamp` names."""

    device_kind: str
    stamp: str
    entries: tuple[Entry, ...] = ()
    # Kernels that were wrong or failed on some call. None of their wins counts.
    rejected: tuple[str, ...] = ()

    def updated(self, newer: "Table") -> "Table":
        entries = {(entry.kind, entry.sizes): entry for entry in (*self.entries, *newer.entries)}
        rejected = sorted({*self.rejected, *newer.rejected})
        return Table(self.device_kind, self.stamp, tuple(entries.values()), tuple(rejected))

    def winners(self, call: Call) -> tuple[str, ...] | None:
        """Those of the nearest entry that the call is about as large as, or None with no entry."""
        kind, sizes = kind_of(call), sizes_of(call)
        ratios = {
            entry: [own / timed for own, timed in zip(sizes, entry.sizes, strict=True)]
            for entry in self.entries
            if entry.kind == kind and len(entry.sizes) == len(sizes)
        }
        reached = [entry for entry, ratio in ratios.items() if min(ratio) >= 0.5]
        if not reached:
            return None
        nearest = min(reached, key=lambda entry: sum(math.log(r) ** 2 for r in ratios[entry]))
        return tuple(name for name in nearest.winners if name not in self.rejected)


def kind_of(call: Call) -> str:
    """Names all that decides which kernel is fastest for a call, but for its sizes."""
    cores = call.signature().operands
    arrays = {n: x for n, x in call.operands.items() if cores[n] and n not in _EPILOGUE}
    words = [call.routine]
    for x in arrays.values():
        words.append(f"{x.format}@{x.matrix_axis}" if isinstance(x, BlockScaled) else x.dtype.name)
    words += [str(getattr(call, name)) for name in _LAYOUT_FLAGS if hasattr(call, name)]
    if any(map(_follows_precision, arrays.values())):
        words.append(getattr(call, "precision", ""))
    if any(len(cores[n]) > 1 and x.shape[-1] % _ALIGNMENT for n, x in arrays.items()):
        words.append("ragged")
    return " ".join(filter(None, words))


def _follows_precision(x: Matrix) -> bool:
    """Whether a lower precision may send an operand to other instructions."""
    if isinstance(x, BlockScaled):
        return False
    return x.dtype in (E4M3, E5M2) or (x.dtype.itemsize >= 4 and x.dtype.kind in "fc")


def sizes_of(call: Call) -> tuple[int, ...]:
    """The number of batch entries, and then the core axes in alphabetical order."""
    axes = sorted(axis for axis in call.sizes if isinstance(axis, str))
    return math.prod(call.batch_shape), *(call.sizes[axis] for axis in axes)


@functools.cache
def stamp(platform: str) -> str:
    """Names the compiler and the source of a platform's kernels."""
    here, digest = pathlib.Path(__file__).parent, hashlib.sha256()
    for pattern in (f"{_KERNEL_FOLDERS.get(platform, platform)}/*.py", *_SHARED_SOURCES):
        for path in sorted(here.glob(pattern)):
            digest.update(path.read_text("utf-8").encode())
    versions = f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}"
    return f"{versions}, kernels {digest.hexdigest()[:12]}"


def user_file() -> pathlib.Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return pathlib.Path(
        os.path.expanduser(os.environ.get(_VARIABLE) or f"{cache}/jblas/tuning.json")
    )


def read(path: pathlib.Path) -> list[Table]:
    """Returns a file's tables, or none if it does not exist. Raises `ValueError` on any other."""
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_LARGEST_FILE))
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r}, not {FORMAT}")
        return [_table(**fields) for fields in document["tables"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"cannot read the tuning file {path}: {error!r}") from None


def _table(device_kind: Any, stamp: Any, entries: Any, rejected: Any) -> Table:
    def entry(kind: Any, sizes: Any, winners: Any) -> Entry:
        if not all(0 < size < 2**63 for size in _all_of(int, sizes)):
            raise ValueError(f"sizes {sizes} are out of range")
        return Entry(_all_of(str, [kind])[0], tuple(sizes), _all_of(str, winners))

    _all_of(str, [device_kind, stamp])
    return Table(device_kind, stamp, tuple(entry(**x) for x in entries), _all_of(str, rejected))


def _all_of(expected: type, values: Any) -> tuple[Any, ...]:
    if not isinstance(values, list) or any(type(x) is not expected for x in values):
        raise TypeError(f"expected {expected.__name__} values, got {values!r:.80}")
    return tuple(values)


def write(path: pathlib.Path, tables: Sequence[Table]) -> None:
    """Replaces the file in one step, so that a reader never sees a part of it."""
    document = {"format": FORMAT, "tables": [dataclasses.asdict(table) for table in tables]}
    path = path.resolve()
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_text(json.dumps(document, indent=1) + "\n")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@functools.cache
def table_for(target: Target) -> Table | str:
    """Returns the device's table, or why it has none. It is read once, so choices never change."""
    if target.device_kind is None:
        return "the kind of device is not known"
    # The hosts of a job must compile the same program, and their own files may differ.
    is_shared = bool(os.environ.get(_VARIABLE)) or jax.process_count() == 1
    reason, tables = f"no kernel has been verified on {target.device_kind}", []
    for path in (SHIPPED_FILE, *[user_file()] * is_shared):
        try:
            tables += [table for table in read(path) if table.device_kind == target.device_kind]
        except ValueError as error:
            reason = str(error)
    if current := [table for table in tables if table.stamp == stamp(target.platform)]:
        return functools.reduce(Table.updated, current)
    if tables:
        reason = f"{target.device_kind} was tuned with another version of JAX or of jblas"
    reason += "; run `python -m jblas tune`"
    reason += "" if is_shared else f" and give its file to every host as {_VARIABLE}"
    _log.warning("jblas uses XLA: %s", reason)
    return reason
