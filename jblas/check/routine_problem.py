"""A call of a routine of level 1, 2 or 3 with random inputs, and its answer in float64 NumPy."""

import dataclasses
import itertools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jblas
from jblas.check.answer import Answer
from jblas.check.oracles import REAL_FACTORS, ROUTINES, Oracle, op
from jblas.check.storage import Plain, Storage, Structured

Inputs = dict[str, np.ndarray]
_ADDEND_IS_REQUIRED = ("axpy", "geam")
_FACTOR_COMES_FIRST = ("axpy", "scal")


@dataclasses.dataclass(frozen=True)
class RoutineProblem:
    """One call of a routine.

    Attributes:
      sizes: those that `ROUTINES` names.
      flags: one letter for each flag that `ROUTINES` names.
      terms: which of alpha, c and beta are given, if the routine has them. `c` is the operand
        that is added, whatever its name. A factor may have a value, as in "beta=0". With
        "constant" the factors are Python numbers.
      batches: the batch shapes of the first few inputs: the operands, then alpha and beta.
      special: "huge" or "tiny" for entries whose squares are out of range, "wide" for entries of
        very different sizes.
    """

    routine: str
    sizes: tuple[int, ...]
    dtype: str = "float32"
    flags: str = ""
    terms: str = "alpha c beta"
    batches: tuple[tuple[int, ...], ...] = ()
    special: str = ""

    def __str__(self) -> str:
        sizes = "x".join(map(str, self.sizes))
        batches = "x".join(str(list(batch)) for batch in self.batches)
        factors = ROUTINES[self.routine].factors
        has_c = factors and self.routine not in (*_ADDEND_IS_REQUIRED, "scal", "trmm", "trsm")
        names = (*factors, "constant", "c" if has_c else "")
        terms = " ".join(term for term in self.terms.split() if term.partition("=")[0] in names)
        words = self.routine, sizes, self.dtype, self.flags, terms, batches, self.special
        return " ".join(filter(None, words))

    @property
    def needs_x64(self) -> bool:
        return self.dtype in ("float64", "complex128")

    def inputs(self, poisoned: bool = True) -> Inputs:
        """Returns the array arguments, by default with NaN in all that must not be read."""
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        batches = itertools.chain(self.batches, itertools.repeat(()))
        inputs = {
            name: self._random(rng, name, storage, next(batches))
            for name, storage in self._arguments().items()
        }
        if poisoned:
            for name, (real, imaginary) in self.unread().items():
                x = inputs[name]
                x[..., real] = np.nan
                if np.iscomplexobj(x):
                    x.imag[..., imaginary] = np.nan
            if "c" in inputs and isinstance(c := self._oracle().addend, Structured):
                # The other triangle is passed through, which only numbers can show.
                inputs["c"][..., ~c.read & (c.rows % 2 == 0)] = np.nan
        return inputs

    def unread(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each operand, the real and the imaginary parts that cannot reach the result."""
        oracle, terms, masks = self._oracle(), self._terms(), {}
        no_product = terms.get("alpha") == "0" or oracle.depth == 0
        returns_at_once = oracle.keeps_addend or (no_product and terms.get("beta", "1") == "1")
        for name, storage in self._arguments().items():
            read = np.broadcast_to(storage.read, storage.shape)
            if name in ("alpha", "beta") or (name == "c" and returns_at_once):
                continue
            if name == "c":
                real = read & (terms.get("beta") == "0")
            else:
                real = ~read | (terms.get("alpha") == "0" and self.routine != "scal")
            masks[name] = real, real
            if isinstance(storage, Structured) and storage.real_diagonal:
                masks[name] = real, real | storage.diagonal
        return masks

    def compute(self, inputs: dict[str, Any]) -> Any:
        """Calls the routine on the current backend."""
        signature = ROUTINES[self.routine]
        factors = {name: inputs[name] for name in signature.factors if name in inputs}
        if "constant" in self.terms:
            factors = {name: float(self._terms()[name]) for name in factors}
        # `jit` sorts a dictionary.
        arguments = [inputs[name] for name in self._arguments() if name not in factors]
        if self.routine in _FACTOR_COMES_FIRST:
            arguments.insert(0, factors.pop("alpha", 1))
        options: dict[str, Any] = self._flags()
        if self.routine == "gbmv":
            options["m"], _, options["kl"], options["ku"] = self.sizes
        return getattr(jblas, self.routine)(*arguments, **factors, **options)

    def error_on(self, backend: str) -> float:
        """Compiles and runs the call, and returns its `error`."""
        with jax.enable_x64(self.needs_x64), jblas.use_backend(backend):
            inputs = self.inputs()
            return self.error(jax.jit(self.compute)(inputs), inputs)

    def error(self, result: Any, inputs: Inputs) -> float:
        """Returns the worst error of `result` as a share of what is allowed: at most 1 passes."""
        pairs = zip(self.answers(inputs), jax.tree.leaves(result), strict=True)
        return float(np.max([answer.error(x) for answer, x in pairs]))

    def answers(self, inputs: Inputs) -> list[Answer]:
        """Returns one for each result of the routine."""
        oracle = self._oracle()
        exact = {n: x.astype(complex if np.iscomplexobj(x) else float) for n, x in inputs.items()}
        dense = [storage.dense(exact[name]) for name, storage in oracle.operands.items()]
        rank = self._result_rank(oracle)
        alpha, beta = (
            np.asarray(exact.get(name, 1.0))[(..., *[None] * rank)] for name in ("alpha", "beta")
        )
        with np.errstate(all="ignore"):
            value = oracle.value(alpha, *dense)
            if oracle.magnitude:
                magnitude = oracle.magnitude(alpha, *dense)
            else:
                magnitude = oracle.value(np.abs(alpha), *map(np.abs, dense))
            if "alpha" in exact and self.routine != "scal":
                value, magnitude = (np.where(alpha == 0, 0, x) for x in (value, magnitude))
            if oracle.addend:
                c = exact.get("c", np.zeros(oracle.addend.shape))
                value, magnitude = _with_addend(oracle, value, magnitude, alpha, beta, c)
        return [
            Answer(np.asarray(x), np.asarray(size), oracle.depth, self._dtype_of(x))
            for x, size in zip(jax.tree.leaves(value), jax.tree.leaves(magnitude), strict=True)
        ]

    def _result_rank(self, oracle: Oracle) -> int:
        like = oracle.addend or list(oracle.operands.values())[-1]
        return 2 if isinstance(like, Structured) else len(like.shape)

    def _dtype_of(self, value: np.ndarray) -> np.dtype:
        if np.issubdtype(value.dtype, np.integer):
            return np.dtype("int32")
        return np.dtype(self.dtype) if np.iscomplexobj(value) else jnp.finfo(self.dtype).dtype

    def _flags(self) -> dict[str, str | None]:
        pairs = zip(ROUTINES[self.routine].flags, self.flags, strict=True)
        return {name: None if letter == "-" else letter for name, letter in pairs}

    def _oracle(self) -> Oracle:
        return ROUTINES[self.routine].oracle(self.routine, *self.sizes, **self._flags())

    def _terms(self) -> dict[str, str]:
        """The terms that this routine has, each with its value or with ""."""
        terms = dict(term.partition("=")[::2] for term in self.terms.split())
        return {
            name: terms[name] for name in ("c", *ROUTINES[self.routine].factors) if name in terms
        }

    def _arguments(self) -> dict[str, Storage]:
        oracle, terms = self._oracle(), self._terms()
        arguments = dict(oracle.operands)
        if oracle.addend and ("c" in terms or self.routine in _ADDEND_IS_REQUIRED):
            arguments["c"] = oracle.addend
        for name, routines in REAL_FACTORS.items():
            if name in terms:
                arguments[name] = Plain((), real=self.routine in routines)
        return arguments

    def _random(
        self, rng: np.random.Generator, name: str, storage: Storage, batch: tuple[int, ...]
    ) -> np.ndarray:
        shape, info = (*batch, *storage.shape), jnp.finfo(self.dtype)
        dtype = info.dtype if storage.real else np.dtype(self.dtype)
        x: Any = rng.standard_normal(shape)
        x = storage.prepare(x + 1j * rng.standard_normal(shape) if dtype.kind == "c" else x)
        if name in REAL_FACTORS:
            value = self._terms()[name]
            x = np.full(shape, float(value)) if value else x
            return np.array(x, "float32" if dtype.itemsize == 2 else dtype)
        if self.special == "wide":
            x = x * 2.0 ** rng.integers(-28, 29, shape)
        exponent = {"huge": 0.7, "tiny": -0.7}.get(self.special, 0) * info.maxexp
        return np.array(x * 2.0 ** int(exponent), dtype)


def _with_addend(
    oracle: Oracle,
    value: np.ndarray,
    magnitude: np.ndarray,
    alpha: np.ndarray,
    beta: np.ndarray,
    c: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    storage = oracle.addend
    assert storage
    added = op(storage.dense(c), oracle.addend_trans)
    if not oracle.keeps_addend:
        added = np.where(beta == 0, 0, beta * added)
    value, magnitude = value + added, magnitude + np.abs(added)
    if isinstance(storage, Plain):
        return value, magnitude
    returns_at_once = ((alpha == 0) | (oracle.depth == 0)) & (beta == 1)
    written = storage.read & ~storage.stored(np.broadcast_to(returns_at_once, value.shape))
    value = storage.stored(value)
    if storage.real_diagonal:
        value = np.where(storage.diagonal, value.real, value)
    return np.where(written, value, c), np.where(written, storage.stored(magnitude), 0)
