"""What a call will do, as far as its flags, sizes and types tell."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.handle.contexts import is_64_bit
from jblas.handle.window import Window

if TYPE_CHECKING:
    from jblas.handle.library import LibraryCall


@dataclasses.dataclass(slots=True)
class Operand:
    """A pointer argument, or a scalar one that may also be a number.

    Attributes:
      position: among the call's arguments.
      count: for an array of pointers, how many are used.
      unread_if_zero: a scalar whose being 0 lets this pointer be None.
    """

    name: str
    position: int
    window: Window
    reads: bool = True
    writes: bool = False
    is_scalar: bool = False
    count: int | None = None
    unread_if_zero: str | None = None
    low: int = dataclasses.field(init=False)
    high: int = dataclasses.field(init=False)
    is_empty: bool = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.low, self.high = self.window.span
        self.is_empty = 0 in self.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self.window.shape if self.count is None else (self.count, *self.window.shape)


@functools.cache
def parameters_of(compute: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(compute).parameters)


@dataclasses.dataclass(frozen=True)
class Program:
    """A pure function from the values of a call's operands to those of its results.

    Attributes:
      compute: takes operands and settings by name, and returns `results` in order or by name.
      carried: results with increment 0. BLAS then visits the elements one after another.
    """

    compute: Callable[..., Any]
    settings: tuple[tuple[str, Hashable], ...]
    results: tuple[tuple[str, np.dtype], ...]
    carried: tuple[str, ...] = ()

    def __call__(self, values: Mapping[str, Array]) -> dict[str, Array]:
        if not self.carried:
            return self._apply(values)
        vectors = {n: values[n][:, None] for n in {"x", "y"} - {*self.carried} if n in values}
        length = dict(self.settings)["n"]

        def step(carry: dict[str, Array], items: dict[str, Array]) -> tuple[Any, Any]:
            results = self._apply({**values, **items, **carry})
            return carry | {n: results.pop(n) for n in carry if n in results}, results

        last, others = lax.scan(step, {n: values[n] for n in self.carried}, vectors, length)  # type: ignore[arg-type]
        found = last | {name: x[:, 0] for name, x in others.items()}
        return {name: found[name] for name, _ in self.results}

    def _apply(self, values: Mapping[str, Array]) -> dict[str, Array]:
        wanted = parameters_of(self.compute)
        named = {**dict(self.settings), **values}
        found = self.compute(**{n: x for n, x in named.items() if n in wanted or "rest" in wanted})
        if not isinstance(found, dict):
            found = found if isinstance(found, tuple) else (found,)
            found = {name: x for (name, _), x in zip(self.results, found, strict=True)}
        return {name: jnp.asarray(found[name]).astype(dtype) for name, dtype in self.results}


@functools.lru_cache(maxsize=1024)
def _compiled(program: Program) -> Callable[..., dict[str, Array]]:
    def jblas_handle(values: Mapping[str, Array]) -> dict[str, Array]:
        return program(values)

    return jax.jit(jblas_handle)


@dataclasses.dataclass(eq=False)
class Plan:
    """A checked call that lacks only its pointers and scalars.

    Attributes:
      operands: with the scalars first.
      returned: results that go to the caller, and not through a pointer.
      library: the same call in SciPy's BLAS, if it has the routine.
    """

    operands: tuple[Operand, ...]
    program: Program
    returned: tuple[str, ...] = ()
    library: "LibraryCall | None" = None

    def __post_init__(self) -> None:
        self.outputs = [x for x in self.operands if x.writes and not x.is_empty]
        self.does_nothing = not self.outputs and not self.returned

    @functools.cached_property
    def compiled(self) -> Callable[..., dict[str, Array]]:
        return _compiled(self.program)

    @functools.cached_property
    def has_64_bits(self) -> bool:
        dtypes = [*(x.window.dtype for x in self.operands), *dict(self.program.results).values()]
        return any(map(is_64_bit, dtypes))
