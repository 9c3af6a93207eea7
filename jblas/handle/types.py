"""The combinations of types that the routines take."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jblas.handle.errors import invalid
from jblas.primitives.dtypes import (
    BF16,
    C64,
    C128,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    INT8,
    INT32,
    compute_dtype,
    is_complex,
    real_dtype,
)

# NumPy has no such dtype. A pointer to it points at int8, real and imaginary parts in turn.
COMPLEX_INT8 = "complex_int8"
BLAS_TYPES: dict[str, np.dtype] = {"s": F32, "d": F64, "c": C64, "z": C128}

# Each compute type, with the precision that it permits.
COMPUTE_TYPES = {
    **{
        f"{name}{end}": "full" for name in ("16F", "32F", "64F", "32I") for end in ("", "_PEDANTIC")
    },
    "32F_FAST_16F": "tf32",
    "32F_FAST_16BF": "bf16",
    "32F_FAST_TF32": "tf32",
    "32F_EMULATED_16BFX9": "full",
    "64F_EMULATED_FIXEDPOINT": "full",
}

# Maps a name to its type. "*" stands for all other operands, "factor" for alpha and beta, and
# "compute" and "execution" for those arguments. "only" names the one vendor that has the row.
Row = Mapping[str, Any]


def data_type(name: str, value: Any) -> Any:
    if isinstance(value, str) and value == COMPLEX_INT8:
        return value
    try:
        if value is not None:
            return np.dtype(value)
    except TypeError:
        pass
    raise invalid(name, f"must be a dtype or {COMPLEX_INT8!r}, got {value!r}")


def compute_type(name: str, value: Any) -> str:
    if not isinstance(value, str) or value.upper() not in COMPUTE_TYPES:
        raise invalid(name, f"must be one of {', '.join(COMPUTE_TYPES)}, got {value!r}")
    return value.upper()


def type_of(row: Row, name: str) -> Any:
    fallback = row.get("factor", row["*"]) if name in ("alpha", "beta") else row["*"]
    return row.get(name, fallback)


def _gemm_rows(computes: str, factor: Any, a: Any, c: Any, b: Any = None, **more: str) -> list[Row]:
    row = {"factor": factor, "*": a, "B": a if b is None else b, "C": c, **more}
    return [{"compute": compute, **row} for compute in computes.split()]


_SINGLE = "32F 32F_PEDANTIC"
_FAST = "32F_FAST_16F 32F_FAST_16BF 32F_FAST_TF32 32F_EMULATED_16BFX9"
_DOUBLE = "64F 64F_PEDANTIC 64F_EMULATED_FIXEDPOINT"
GEMM_EX: list[Row] = [
    *_gemm_rows("16F 16F_PEDANTIC", F16, F16, F16),
    *(row for x in (F16, BF16, F32) for row in _gemm_rows(_SINGLE, F32, x, x)),
    *(
        row
        for arguments in (
            ("32I 32I_PEDANTIC", INT32, INT8, INT32),
            *((_SINGLE, F32, x, F32) for x in (F16, BF16, INT8)),
            *((_SINGLE, C64, x, C64) for x in (COMPLEX_INT8, C64)),
            *((_FAST, x, x, x) for x in (F32, C64)),
            *((_DOUBLE, x, x, x) for x in (F64, C128)),
        )
        for row in _gemm_rows(*arguments, only="cublas")
    ),
    *(
        row
        for a, b in itertools.product((E4M3, E5M2), repeat=2)
        for row in _gemm_rows("32F", F32, a, F16, b, only="aclblas")
    ),
]


def storage_rows(factor: np.dtype) -> list[Row]:
    """For the Ex forms that have no compute type, such as `sgemm_ex`."""
    return [
        {**row, "only": "cublas"}
        for row in GEMM_EX
        if row["compute"] == "32F" and row["factor"] == factor and row.get("only") != "aclblas"
    ]


def vector_rows(
    *narrow_or_wide: str, real: tuple[str, ...] = (), real_only: bool = False
) -> list[Row]:
    """For level 1's Ex forms, which compute in at least 32 bits.

    Args:
      narrow_or_wide: scalars that may have the vectors' type or the type of the arithmetic.
      real: scalars that may be real where the vectors are complex.
    """
    rows: list[Row] = []
    for dtype in (F16, BF16, F32, F64) + (C64, C128) * (not real_only):
        both = dict.fromkeys((dtype, compute_dtype(dtype)))
        reals = dict.fromkeys(map(real_dtype, both))
        choices = {name: dict(both) for name in narrow_or_wide}
        for name in real:
            choices[name] = choices.get(name, {}) | reals
        choices["execution"] = dict.fromkeys(
            (compute_dtype(dtype), real_dtype(compute_dtype(dtype)))
        )
        for types in itertools.product(*choices.values()):
            rows.append({"*": dtype, **dict(zip(choices, types, strict=True))})
    return rows


def blas_name(operation: str, row: Row) -> str:
    """The name of an operation for some types, such as "scnrm2" or "zdscal"."""
    dtype = row["*"]
    prefix = next(letter for letter, known in BLAS_TYPES.items() if known == dtype)
    if operation in ("iamax", "iamin"):
        return f"i{prefix}{operation[1:]}"
    if not is_complex(dtype):
        return prefix + operation.replace("dotc", "dot")
    real = {"c": "s", "z": "d"}[prefix]
    if operation in ("nrm2", "asum"):
        return real + prefix + operation
    scalar = {"scal": "alpha", "rot": "s"}.get(operation)
    if scalar and not is_complex(type_of(row, scalar)):
        return prefix + real + operation
    return prefix + operation + "u" * (operation in ("dot", "ger"))
