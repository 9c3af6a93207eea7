"""Choosing tensors by name."""

import fnmatch
from collections.abc import Callable, Collection, Iterable

Selection = str | Iterable[str] | Callable[[str], bool]


def select(context: str, names: Collection[str], selection: Selection) -> list[str]:
    """Returns the names that a predicate accepts, or that match one of some shell patterns.

    A pattern that matches nothing is probably a mistake, so it is an error.
    """
    if callable(selection):
        return [name for name in names if selection(name)]
    is_one = isinstance(selection, str) or not isinstance(selection, Iterable)
    chosen: set[str] = set()
    for pattern in [selection] if is_one else selection:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{context}: choose names by a pattern, several, or a function, got {selection!r}"
            )
        found = (
            [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        )
        if not found:
            some = ", ".join(map(repr, list(names)[:5])) + (", ..." if len(names) > 5 else "")
            raise ValueError(f"{context}: {pattern!r} matches none of {some or 'an empty set'}")
        chosen.update(found)
    return [name for name in names if name in chosen]
