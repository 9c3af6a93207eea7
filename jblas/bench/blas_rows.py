"""The CPU rows for every routine but gemm, with their targets."""

from collections.abc import Callable, Mapping
from functools import partial

from jblas.bench import compact_routines as compact
from jblas.bench import dense_routines as dense
from jblas.bench import vector_routines as vector
from jblas.bench.case import Family, direct, gradient, mapped
from jblas.bench.row import Row
from jblas.bench.timing import Workload
from jblas.bench.workloads import JAX, OPENBLAS

_DTYPES = {"f32": "float32", "f64": "float64", "c64": "complex64", "bf16": "bfloat16"}
_LONG, _BATCH, _LEVEL_2, _BAND, _LEVEL_3 = 1 << 24, 1 << 16, 4096, 100_000, 2048

# The routines that share their spellings, and their size.
_FAMILIES: list[tuple[str, Family, int]] = [
    ("axpy", vector.axpy, _LONG),
    ("scal", vector.scal, _LONG),
    ("copy", vector.copy, _LONG),
    ("swap", vector.swap, _LONG),
    ("dot dotc", vector.dot, _LONG),
    ("nrm2 asum", vector.norm, _LONG),
    ("iamax iamin", vector.extreme, _LONG),
    ("rot", vector.rot, _LONG),
    ("rotm", vector.rotm, _LONG),
    ("rotg", vector.rotg, _BATCH),
    ("rotmg", vector.rotmg, _BATCH),
    ("gemv", dense.gemv, _LEVEL_2),
    ("symv hemv", dense.symv, _LEVEL_2),
    ("trmv trsv", dense.triangular_vector, _LEVEL_2),
    ("ger gerc", dense.ger, _LEVEL_2),
    ("syr her syr2 her2", dense.syr, _LEVEL_2),
    ("gbmv", compact.gbmv, _BAND),
    ("sbmv hbmv", compact.sbmv, _BAND),
    ("tbmv tbsv", compact.triangular_band, _BAND),
    ("spmv hpmv", compact.spmv, _LEVEL_2),
    ("tpmv tpsv", compact.triangular_packed, _LEVEL_2),
    ("spr hpr spr2 hpr2", compact.spr, _LEVEL_2),
    ("symm hemm", dense.symm, _LEVEL_3),
    ("syrk herk syr2k her2k syrkx herkx", dense.rank_k, _LEVEL_3),
    ("trmm trsm", dense.triangular_matrix, _LEVEL_3),
    ("geam", dense.geam, _LEVEL_2),
    ("dgmm", dense.dgmm, _LEVEL_2),
    ("tpttr", compact.tpttr, _LEVEL_2),
    ("trttp", compact.trttp, _LEVEL_2),
]
ROUTINES = {name: (family, n) for names, family, n in _FAMILIES for name in names.split()}
_TIMES_JAX: Mapping[str, float] = {
    "iamax": 4,
    **dict.fromkeys(("symv", "trmv", "trsv"), 10),
    **dict.fromkeys(("syrk", "trmm", "trsm"), 2.2),
}


def blas_rows() -> list[Row]:
    rows = []
    for name, (family, n) in ROUTINES.items():
        is_complex = name.startswith("h") or name in ("dotc", "gerc")
        dtype = "c64" if is_complex else "f32"
        size = n // 2 if is_complex and n == _LEVEL_3 else n
        # Left to their default, these would compute the whole matrix, which OpenBLAS cannot.
        flags = {"uplo": "L"} if family in (dense.syr, dense.rank_k) else {}
        title = f"blas {name} {size} {dtype}"
        rows.append(_row(title, direct, name, size, dtype, flags, _TIMES_JAX.get(name, 0.9)))
    rows.append(_row("blas syrk 2048 f32, whole", direct, "syrk", _LEVEL_3, "f32", {}, 2))
    for name in ("syrk", "symm", "trmm", "trsm", "tbsv"):
        n, target = 1_000_000 if name == "tbsv" else _LEVEL_3, 1.6 if name == "syrk" else 0.9
        rows.append(_row(f"blas {name} {n} f32, gradient", gradient, name, n, "f32", {}, target))
    return rows


def blas_sweep() -> list[Row]:
    """Dtypes, flags and sizes that no kernel was tuned for."""
    cases: list[tuple[Callable[..., Workload], str, int, str, dict[str, str]]] = [
        (direct, "nrm2", 1_000_003, "f64", {}),
        (direct, "iamax", 300_007, "c64", {}),
        (direct, "gemv", 3001, "bf16", {"trans": "T"}),
        (direct, "symv", 1501, "f64", {"uplo": "U"}),
        (direct, "trmv", 1999, "c64", {"uplo": "U", "trans": "C"}),
        (direct, "trsv", 701, "f32", {"trans": "T", "diag": "U"}),
        (direct, "symm", 333, "f32", {"side": "R", "uplo": "U"}),
        (direct, "syrk", 1001, "bf16", {"trans": "T"}),
        (direct, "syr2k", 701, "f64", {"uplo": "U", "trans": "T"}),
        (direct, "trmm", 97, "f32", {"uplo": "U", "trans": "T"}),
        (direct, "trsm", 999, "f64", {"side": "R", "uplo": "U"}),
        (direct, "trsm", 515, "c64", {"trans": "C"}),
        (mapped, "symv", 1000, "f32", {}),
        (mapped, "trsv", 1000, "f32", {}),
    ]
    rows = []
    for form, name, n, dtype, flags in cases:
        words = ["sweep vmap" if form is mapped else "sweep", name, str(n), dtype]
        words += [f"{flag}={letter}" for flag, letter in flags.items()]
        rows.append(_row(" ".join(words), form, name, n, dtype, flags, 0.9))
    return rows


def _row(
    title: str,
    form: Callable[..., Workload],
    name: str,
    n: int,
    dtype: str,
    flags: Mapping[str, str],
    times_jax: float,
) -> Row:
    make = partial(form, ROUTINES[name][0], name, n, _DTYPES[dtype], **flags)
    return Row(title, make, {JAX: times_jax, OPENBLAS: 0.9}, x64=dtype == "f64")
