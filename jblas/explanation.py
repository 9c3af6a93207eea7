"""`explain`: which kernel each call gets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jblas.lowering.choice import Choice, record_choices


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The choice made for each distinct jblas call of a function. It prints as a report."""

    choices: tuple[Choice, ...]

    def __repr__(self) -> str:
        lines = []
        for choice in self.choices:
            lines += [choice.call, f"  runs on {choice.platform}: {choice.kernel}"]
            lines += [f"  not {name}: {reason}" for name, reason in choice.declined.items()]
        return "\n".join(lines) or "no jblas calls"

    def __contains__(self, text: str) -> bool:
        return text in repr(self)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Reports the kernel that each jblas call in `fn(*args, **kwargs)` gets, and why not others.

    `fn` is traced and lowered as `jax.jit` would do it, but not compiled or run. Arguments may be
    `jax.ShapeDtypeStruct`s. Those that are not arrays, such as flags, reach `fn` as they are.
    Calls with the same shapes, dtypes and flags are reported once.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape") and not callable(x)}

    def of_arrays(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        return fn(*args, **kwargs)

    with record_choices() as choices:
        jax.jit(of_arrays).lower(arrays)
    return Explanation(tuple(choices))
