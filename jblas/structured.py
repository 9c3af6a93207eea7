"""What the level 2 and level 3 functions share: from BLAS's flags to the three families."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jblas.arguments import letter, require_real
from jblas.dispatch import dispatch
from jblas.primitives.arrays import conjugate
from jblas.primitives.dtypes import is_complex
from jblas.primitives.on_vectors import OnVectors
from jblas.primitives.precision import precision_level
from jblas.primitives.product import Update
from jblas.primitives.structure import (
    BAND,
    HERMITIAN,
    LARGEST_PACKED_ORDER,
    PACKED,
    Structure,
    packed_order,
)


def triangle(routine: str, kind: str, storage: str, uplo: Any, diag: Any = "N") -> Structure:
    """The structure that a routine's flags describe. `fitted` completes it."""
    unit = letter(routine, "diag", diag, "NU") == "U"
    return Structure(kind, storage, letter(routine, "uplo", uplo, "LU"), unit)


def fitted(routine: str, structure: Structure, stored: Array) -> Structure:
    """Adds what the shape of a stored triangle tells."""
    if structure.storage == BAND and structure.uplo:
        if stored.ndim < 2 or not stored.shape[-2]:
            raise ValueError(f"{routine}: a must have shape [..., k + 1, n], got {stored.shape}")
        k = stored.shape[-2] - 1
        return structure.replace(bands=(k, 0) if structure.uplo == "L" else (0, k))
    if structure.storage == PACKED and stored.ndim:
        check_packed_order(routine, packed_order(_known(routine, stored.shape[-1])))
    return structure


def check_packed_order(routine: str, n: int) -> None:
    if _known(routine, n) > LARGEST_PACKED_ORDER:
        raise ValueError(
            f"{routine}: a packed matrix can have order {LARGEST_PACKED_ORDER} at most, got {n}"
        )


def _known(routine: str, size: Any) -> int:
    if jax.export.is_symbolic_dim(size):
        raise ValueError(f"{routine}: a packed matrix cannot have a symbolic size, got {size}")
    return size


def on_vectors(
    routine: str,
    family: type[OnVectors],
    structure: Structure,
    arrays: dict[str, Any],
    optional: dict[str, Any],
    *,
    trans: Any = "N",
    side: Any = None,
    precision: Any = None,
) -> Array:
    """Multiplies or solves. `arrays` has the matrix and then a vector or a dense matrix."""
    layout = "n" if "x" in arrays else {"L": "nr", "R": "rn"}[letter(routine, "side", side, "LR")]
    trans = letter(routine, "trans", trans, "NTC")
    flags = routine, family, structure, layout, trans, precision_level(routine, precision)
    return dispatch(routine, _apply, flags, optional=optional, **arrays)


def _apply(
    dtype: np.dtype,
    routine: str,
    family: type[OnVectors],
    structure: Structure,
    layout: str,
    trans: str,
    precision: str,
    **named: Array,
) -> Array:
    a, x, c = (_first(named, *names) for names in (("a", "ab"), ("x", "b"), ("y", "c")))
    beta = named.get("beta")
    # With nothing to sum, gemv leaves y as it was, whatever beta is.
    if layout == "n" and x.shape[-1:] == (0,):
        beta = None
    call = family(
        a=a,
        x=x,
        c=c,
        alpha=named.get("alpha"),
        beta=beta,
        structure=fitted(routine, structure, a),
        layout=layout,
        precision=precision,
        out_dtype=dtype,
    )
    # On the right, b op(A) applies the transpose of op(A) to each row of b.
    return call.oriented(transposed=(trans != "N") != (layout == "rn"), conjugated=trans == "C")


def update(
    routine: str,
    kind: str,
    storage: str,
    uplo: Any,
    arrays: dict[str, Any],
    optional: dict[str, Any],
    *,
    trans: Any = "N",
    precision: Any = None,
) -> Array:
    """Adds outer products. `arrays` has one or two vectors, or one or two matrices."""
    is_whole = uplo is None and storage != PACKED and not routine.endswith("x")
    structure = Structure(kind) if is_whole else triangle(routine, kind, storage, uplo)
    trans = letter(routine, "trans", trans, "NTC")
    flags = routine, structure, trans, precision_level(routine, precision)
    return dispatch(routine, _update, flags, optional=optional, **arrays)


def _update(
    dtype: np.dtype, routine: str, structure: Structure, trans: str, precision: str, **named: Array
) -> Array:
    is_level2 = "x" in named
    x, y = (named.get(name) for name in ("xy" if is_level2 else "ab"))
    c = _first(named, "a", "ap") if is_level2 else named.get("c")
    alpha, beta = named.get("alpha"), named.get("beta")
    is_hermitian = structure.kind == HERMITIAN
    if is_hermitian:
        require_real(routine, beta=beta, alpha=alpha if y is None else None)
    if trans == ("T" if is_hermitian else "C") and is_complex(dtype):
        expected = "C" if is_hermitian else "T"
        raise ValueError(
            f"{routine}: trans must be 'N' or {expected!r} for complex operands, got {trans!r}"
        )
    if is_hermitian and trans != "N":
        x, y = conjugate(x), conjugate(y)
    assert x is not None
    if structure.storage == PACKED and x.ndim:
        check_packed_order(routine, x.shape[-1])
    return Update(
        x=x,
        y=y,
        c=c,
        alpha=alpha,
        beta=beta,
        structure=structure,
        layout="n" if is_level2 else "nr" if trans == "N" else "rn",
        both_ways="2" in routine,
        conjugates=routine == "gerc",
        precision=precision,
        out_dtype=dtype,
    ).bind()


def _first(named: dict[str, Any], *names: str) -> Any:
    return next((named[name] for name in names if name in named), None)
