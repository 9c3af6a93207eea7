"""One call of a BLAS routine, and the workloads made from it: plain, differentiated and mapped."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg.blas

import jblas
from jblas.bench.timing import Contender, Workload
from jblas.bench.workloads import JAX, OPENBLAS, tolerance_for

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Spellings:
    """The same call in jblas, in plain JAX and in SciPy's OpenBLAS, as functions of `operands`.

    Attributes:
      indices: further arguments of `plain`, which a JAX user would compute once and keep.
      multiply_adds: the least that the call takes, where arithmetic is what limits it.
    """

    operands: Sequence[np.ndarray]
    own: Function
    plain: Sequence[Function]
    openblas: Function | None = None
    indices: Sequence[np.ndarray] = ()
    multiply_adds: float = 0
    tolerance: float | None = None


class Case:
    """A routine with its size, dtype and flags, which also draws the random operands."""

    def __init__(self, name: str, n: int, dtype: str, flags: Mapping[str, str]) -> None:
        self.name, self.n, self.dtype, self.flags = name, n, np.dtype(dtype), flags
        self.lower = flags.get("uplo", "L") == "L"
        self.right = flags.get("side", "L") == "R"
        self.unit = flags.get("diag", "N") == "U"
        self.trans = "NTC".index(flags.get("trans", "N"))
        self._rng = np.random.default_rng(0)

    def own(self, *leading: Any, **options: Any) -> Function:
        return functools.partial(getattr(jblas, self.name), *leading, **options, **self.flags)

    def blas(self, name: str | None = None) -> Function:
        return scipy.linalg.blas.get_blas_funcs(name or self.name, dtype=self.dtype)

    def conj(self, x: Any) -> Any:
        """Conjugates `x` if the routine is a Hermitian or conjugating one."""
        return x.conj() if self.name.startswith("h") or self.name in ("dotc", "gerc") else x

    def op(self, a: Any) -> Any:
        return a if self.trans == 0 else a.T if self.trans == 1 else a.T.conj()

    def random(self, *shape: int) -> np.ndarray:
        """Uniform in [-0.5, 0.5), which is several times quicker to draw than normal."""
        if self.dtype.kind == "c":
            parts = self._rng.random((*shape, 2), np.float32) - 0.5
            return parts.view(np.complex64)[..., 0].astype(self.dtype, copy=False)
        return (self._rng.random(shape, np.float32) - 0.5).astype(self.dtype, copy=False)

    def structured(self, shape: tuple[int, ...], diagonal: Any, row_length: int) -> np.ndarray:
        """Storage whose diagonal is real, to be Hermitian, and large, to be well conditioned."""
        a = self.random(*shape)
        entries = a[diagonal].real + 1.5
        a *= self.dtype.type(row_length**-0.5)
        a[diagonal] = entries
        return a


Family = Callable[[Case], Spellings]


def direct(family: Family, name: str, n: int, dtype: str, **flags: str) -> Workload:
    case = Case(name, n, dtype, flags)
    spellings = family(case)
    if case.dtype.itemsize < 4:
        spellings = dataclasses.replace(spellings, openblas=None)
    return _workload(spellings)


def gradient(family: Family, name: str, n: int, dtype: str, **flags: str) -> Workload:
    """The gradient of the result's sum of squares, in every operand."""
    spellings = family(Case(name, n, dtype, flags))
    every = tuple(range(len(spellings.operands)))
    return _transformed(spellings, lambda f: jax.grad(lambda *xs: (f(*xs) ** 2).sum(), every))


def mapped(family: Family, name: str, n: int, dtype: str, **flags: str) -> Workload:
    """`vmap` over 64 vectors, with a shared matrix."""
    case = Case(name, n, dtype, flags)
    spellings = family(case)
    spellings = dataclasses.replace(spellings, operands=(spellings.operands[0], case.random(64, n)))
    return _transformed(spellings, lambda f: jax.vmap(f, (None, 0)))


def _transformed(spellings: Spellings, transform: Callable[[Function], Function]) -> Workload:
    plain = [transform(f) for f in spellings.plain]
    return _workload(Spellings(spellings.operands, transform(spellings.own), plain))


def _workload(spellings: Spellings) -> Workload:
    dtype = spellings.operands[0].dtype
    operands = tuple(map(jnp.asarray, spellings.operands))
    with_indices = (*operands, *map(jnp.asarray, spellings.indices))
    peers = {JAX: [Contender(f, [with_indices]) for f in spellings.plain]}
    if spellings.openblas:
        # SciPy would copy a row-major matrix on every call.
        on_host = tuple(map(np.asfortranarray, spellings.operands))
        peers[OPENBLAS] = [Contender(spellings.openblas, [on_host], jit=False)]
    real = jnp.finfo(dtype).dtype
    return Workload(
        Contender(spellings.own, [operands]),
        peers,
        spellings.tolerance or tolerance_for(real),
        flops=spellings.multiply_adds * (8 if dtype.kind == "c" else 2),
        unit=real.name,
        brief=True,
    )
