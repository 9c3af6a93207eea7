"""The one table of routines, from which come `Handle`'s methods and both vendors' functions."""

import re
from collections.abc import Iterator, Sequence

from jblas.handle.operations import extensions as ext
from jblas.handle.operations import lapack
from jblas.handle.operations import level1 as l1
from jblas.handle.operations import level2 as l2
from jblas.handle.operations import level3 as l3
from jblas.handle.operations.operation import Operation
from jblas.handle.routine import Routine
from jblas.handle.types import BLAS_TYPES, GEMM_EX, Row, blas_name, storage_rows, vector_rows
from jblas.primitives.dtypes import BF16, C64, F16, F32, INT32, real_dtype


def _routine(name: str, operation: Operation, rows: Sequence[Row], parameters: str = "") -> Routine:
    c_name = "".join(word.capitalize() for word in name.split("_"))
    c_name = re.sub("^(Hs[hs]|Ts[st])(?=gemv)", lambda types: types[0].upper(), c_name)
    batching = "pointers" if "batch_count" in operation.parameters else None
    return Routine(
        name, c_name, operation, tuple(parameters.split()) or operation.parameters, rows, batching
    )


def _typed(operation: Operation, letters: str, real: str = "", end: str = "") -> list[Routine]:
    """One routine for each of BLAS's letters. The scalars named in `real` are never complex."""
    routines = []
    for dtype in map(BLAS_TYPES.__getitem__, letters):
        row = {"*": dtype, **dict.fromkeys(real.split(), real_dtype(dtype))}
        row |= {"result": INT32} if operation.name.startswith("iam") else {}
        routines.append(_routine(blas_name(operation.name, row) + end, operation, [row]))
    return routines


def _ex(
    name: str, operation: Operation, rows: Sequence[Row], typed: str, last: str = ""
) -> Routine:
    """A form whose types are arguments. Each name in `typed` is followed by its type, or by the
    type that it shares, given after a colon."""
    types = dict((word.split(":") * 2)[:2] for word in typed.split())
    words = [f"{x} {types[x]}_type" if x in types else x for x in operation.parameters]
    return _routine(name, operation, rows, " ".join([*words, last]))


def _batched(routine: Routine, batching: str) -> Routine:
    parameters: list[str] = []
    for name in routine.parameters:
        parameters.append(name)
        if batching == "strided" and name.startswith(("ld", "inc")):
            parameters.append(f"stride_{name[-1]}")
    end = next((i for i, x in enumerate(parameters) if x == "compute_type"), len(parameters))
    parameters.insert(end, "batch_count")
    stem, ex, _ = routine.name.partition("_ex")
    form = {"strided": "_strided", "pointers": "", "grouped": "_grouped"}[batching]
    made = _routine(
        f"{stem}{form}_batched{ex}", routine.operation, routine.rows, " ".join(parameters)
    )
    return made.replace(batching=batching)


def _grouped(routine: Routine) -> Routine:
    batched = _batched(routine, "grouped")
    words = " ".join(batched.parameters).replace("batch_count", "group_count group_size")
    return batched.replace(parameters=tuple(words.removesuffix(" algo").split()))


def one_group(routine: Routine) -> Routine:
    """The routine that serves each group of a grouped one."""
    parameters = [x.replace("group_size", "batch_count") for x in routine.parameters]
    parameters.remove("group_count")
    return routine.replace(parameters=tuple(parameters), batching="pointers")


def _level1() -> Iterator[Routine]:
    for operation in (
        l1.IAMAX,
        l1.IAMIN,
        l1.AXPY,
        l1.COPY,
        l1.DOT,
        l1.ROT,
        l1.ROTG,
        l1.SCAL,
        l1.SWAP,
    ):
        yield from _typed(operation, "sdcz")
    for operation in (l1.ASUM, l1.NRM2):
        yield from _typed(operation, "sdcz", real="result")
    yield from (*_typed(l1.ROTM, "sd"), *_typed(l1.ROTMG, "sd"), *_typed(l1.DOTC, "cz"))
    yield from (*_typed(l1.ROT, "cz", real="s"), *_typed(l1.SCAL, "cz", real="alpha"))

    indices = [{**row, "result": INT32} for row in vector_rows()]
    real_scalars = ("d1", "d2", "x1", "y1", "param")
    for operation, rows, typed in (
        (l1.IAMAX, indices, "x"),
        (l1.IAMIN, indices, "x"),
        (l1.COPY, vector_rows(), "x y"),
        (l1.SWAP, vector_rows(), "x y"),
    ):
        yield _ex(f"{operation.name}_ex", operation, rows, typed)
    for operation, rows, typed in (
        (l1.ASUM, vector_rows(real=("result",)), "x result"),
        (l1.NRM2, vector_rows(real=("result",)), "x result"),
        (l1.DOT, vector_rows("result"), "x y result"),
        (l1.DOTC, vector_rows("result"), "x y result"),
        (l1.AXPY, vector_rows("alpha"), "alpha x y"),
        (l1.SCAL, vector_rows("alpha", real=("alpha",)), "alpha x"),
        (l1.ROT, vector_rows("cs", real=("cs",)), "x y s:cs"),
        (l1.ROTG, vector_rows("cs"), "b:ab s:cs"),
        (l1.ROTM, vector_rows("param", real_only=True), "x y param"),
        (l1.ROTMG, vector_rows(real_only=True), " ".join(real_scalars)),
    ):
        yield _ex(f"{operation.name}_ex", operation, rows, typed, "execution_type")


def _level2() -> Iterator[Routine]:
    for operation in (l2.GEMV, l2.GBMV, l2.SYMV, l2.GER, l2.SYR, l2.SYR2, *l2.TRIANGULAR):
        yield from _typed(operation, "sdcz")
    for operation in (l2.SBMV, l2.SPMV, l2.SPR, l2.SPR2):
        yield from _typed(operation, "sd")
    for operation in (l2.HEMV, l2.HBMV, l2.HPMV, l2.GERC, l2.HER2, l2.HPR2):
        yield from _typed(operation, "cz")
    yield from (*_typed(l2.HER, "cz", real="alpha"), *_typed(l2.HPR, "cz", real="alpha"))

    mixed = {"hsh": (F16, F16), "hss": (F16, F32), "tst": (BF16, BF16), "tss": (BF16, F32)}
    gemvs = _typed(l2.GEMV, "sdcz") + [
        _routine(f"{name}gemv", l2.GEMV, [{"*": dtype, "y": y, "factor": F32}])
        for name, (dtype, y) in mixed.items()
    ]
    yield from (_batched(gemv, form) for gemv in gemvs for form in ("pointers", "strided"))


def _level3() -> Iterator[Routine]:
    for operation in (l3.SYMM, l3.SYRK, l3.SYR2K, l3.SYRKX, l3.TRMM, l3.TRSM):
        yield from _typed(operation, "sdcz")
    yield from (*_typed(l3.HEMM, "cz"), *_typed(l3.HERK, "cz", real="alpha beta"))
    yield from (*_typed(l3.HER2K, "cz", real="beta"), *_typed(l3.HERKX, "cz", real="beta"))
    yield from (_batched(trsm, "pointers") for trsm in _typed(l3.TRSM, "sdcz"))

    # The 3m forms permit a cheaper and less accurate product. They get the usual one.
    for end in ("", "3m"):
        rows = storage_rows(C64)
        yield _ex(f"cgemm{end}_ex", l3.GEMM, rows, "A B C")
        yield _ex(f"csyrk{end}_ex", l3.SYRK, rows, "A C")
        yield _ex(f"cherk{end}_ex", l3.HERK, [{**row, "factor": F32} for row in rows], "A C")
    yield _ex("sgemm_ex", l3.GEMM, storage_rows(F32), "A B C")
    yield from (*_typed(l3.GEMM, "z", end="3m"), *_typed(l3.GEMM_OF_THREE, "s"))

    gemm_ex = _ex("gemm_ex", l3.GEMM, GEMM_EX, "A B C", "compute_type algo")
    hgemm = _routine("hgemm", l3.GEMM, [{"*": F16}])
    for gemm in (*_typed(l3.GEMM, "sdcz"), *_typed(l3.GEMM, "c", end="3m"), hgemm, gemm_ex):
        yield from (gemm, _batched(gemm, "pointers"), _batched(gemm, "strided"))
    yield from map(_grouped, (*_typed(l3.GEMM, "sd"), gemm_ex))


def _extensions() -> Iterator[Routine]:
    for operation in (ext.GEAM, ext.DGMM, ext.TPTTR, ext.TRTTP):
        yield from _typed(operation, "sdcz")
    for operation in (ext.COLWISE_MUL, ext.COMPLEX_MAT_DOT):
        yield _routine(operation.name, operation, [{"*": C64}])
    factorisations = (
        lapack.GETRF,
        lapack.GETRS,
        lapack.GETRI,
        lapack.MATINV,
        lapack.GEQRF,
        lapack.GELS,
    )
    for operation in factorisations:
        yield from _typed(operation, "sdcz", end="_batched")


ROUTINES = {x.name: x for x in (*_level1(), *_level2(), *_level3(), *_extensions())}
