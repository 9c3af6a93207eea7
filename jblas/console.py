"""Terminal output for the command line."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table


def console() -> Console:
    # A log file has no width, and rich's guess of 80 would fold the tables.
    return Console(width=None if sys.stdout.isatty() else 200, markup=False, highlight=False)


def table(*columns: str) -> Table:
    """Returns a table whose first column is text and whose others are figures."""
    result = Table(columns[0], box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns[1:]:
        result.add_column(column, justify="right")
    return result


def with_progress(results: Iterable[Any], total: int, verb: str) -> Iterator[Any]:
    """Shows a bar on a terminal, and a line for every tenth of the way in a log."""
    if sys.stderr.isatty():
        yield from track(results, verb, total, console=Console(stderr=True), transient=True)
        return
    for done, result in enumerate(results, 1):
        if done * 10 // total > (done - 1) * 10 // total:
            print(f"{verb}: {done} of {total}", file=sys.stderr, flush=True)
        yield result
