"""The table of problems for the routines other than gemm. The sizes cross tile and thread edges."""

import dataclasses
import itertools

from jblas.check.oracles import REAL_ONLY, ROUTINES
from jblas.check.routine_problem import RoutineProblem

_REAL = ("float32", "float64", "bfloat16", "float32", "float16")
_MOSTLY_REAL = ("float32", "complex64", "float64", "bfloat16", "float32", "complex128", "float16")
_MOSTLY_COMPLEX = ("complex64", "complex128", "complex64", "float32", "complex64")
_TERMS = ("alpha c beta", "alpha c beta=0", "", "alpha c beta", "c", "alpha")


def flag_choices(routine: str) -> list[str]:
    """Returns every combination of a routine's flags."""
    return ["".join(letters) for letters in itertools.product(*ROUTINES[routine].flags.values())]


def _spread(routines: str, count: int, *sizes: tuple[int, ...]) -> list[RoutineProblem]:
    """`count` problems for each routine, which take the sizes, flags, dtypes and terms in turn."""
    problems = []
    for turn, routine in enumerate(routines.split()):
        flags = flag_choices(routine)
        conjugates = routine[0] == "h" or routine in ("dotc", "gerc")
        dtypes = _REAL if routine in REAL_ONLY else _MOSTLY_COMPLEX if conjugates else _MOSTLY_REAL
        for own in range(count):
            index = turn * count + own
            # 7 is prime to every number of choices, and changes all the flags at each step.
            letters, dtype = flags[7 * index % len(flags)], dtypes[index % len(dtypes)]
            if "C" in letters and not conjugates:
                dtype = "complex128" if dtype in ("float64", "complex128") else "complex64"
            terms = _TERMS[(own + turn * (own > 0)) % len(_TERMS)]
            size = sizes[(own + turn) % len(sizes)]
            problems.append(RoutineProblem(routine, size, dtype, letters, terms))
    return problems


def _batched(problems: list[RoutineProblem], *batches: tuple[int, ...]) -> list[RoutineProblem]:
    return [dataclasses.replace(problem, batches=batches) for problem in problems]


def _level_1() -> list[RoutineProblem]:
    return [
        *_spread("axpy scal copy swap rot", 2, (1000,), (4099,)),
        *_spread("dot dotc nrm2 asum iamax iamin", 3, (77,), (4097,), (70001,)),
        *_spread("rotm", 4, (130, -2), (130, -1), (130, 0), (130, 1)),
        *_batched(_spread("rotg rotmg", 2, ()), (5, 1), (7,)),
        *_batched(_spread("axpy dot rot", 1, (4100,)), (2, 1), (3,), (2, 3)),
        *_batched(_spread("nrm2 asum iamin iamax", 1, (8200,)), (2, 3)),
        RoutineProblem("axpy", (100,), terms="alpha=0"),
        RoutineProblem("nrm2", (9000,), special="huge"),
        RoutineProblem("nrm2", (9000,), "complex64", special="tiny"),
        RoutineProblem("nrm2", (100,), "float64", special="tiny"),
        RoutineProblem("nrm2", (100,), "complex128", special="huge"),
        RoutineProblem("nrm2", (5000,), special="wide"),
        RoutineProblem("rotg", (), batches=((20,), (20,)), special="huge"),
        RoutineProblem("rotg", (), "complex64", batches=((20,), (20,)), special="tiny"),
        RoutineProblem("rotmg", (), "float64", batches=((200,),) * 4, special="wide"),
    ]


def _level_2() -> list[RoutineProblem]:
    bands = (130, 97, 3, 5), (70, 200, 0, 30), (900, 900, 27, 2), (9, 5, 12, 7)
    return [
        *_spread("gemv", 6, (97, 261), (1100, 830), (3, 4500), (4500, 5), (850, 1030)),
        *_spread("gbmv", 4, *bands),
        *_spread("symv hemv spmv hpmv", 3, (67,), (261,), (850,)),
        *_spread("sbmv hbmv", 3, (130, 3), (900, 33), (6, 9)),
        *_spread("trmv tpmv trsv tpsv", 6, (67,), (261,), (13,), (850,), (130,)),
        *_spread("tbmv", 6, (130, 3), (900, 33), (6, 9), (40, 0), (261, 1)),
        *_spread("tbsv", 12, (130, 3), (700, 33), (6, 9), (261, 24), (261, 23), (40, 0), (99, 1)),
        *_spread("ger gerc", 2, (67, 130), (900, 830)),
        *_spread("syr her syr2 her2", 3, (67,), (130,), (830,), (33,)),
        *_spread("spr hpr spr2 hpr2", 2, (67,), (830,), (130,)),
        # Many vectors for one matrix make a level 3 product.
        *_batched(_spread("gemv", 2, (70, 130)), (), (9,), (9,)),
        *_batched(_spread("symv hemv trmv trsv tpsv", 1, (70,)), (), (2, 4), (4,)),
        *_batched(_spread("sbmv tbmv tbsv", 1, (70, 4)), (2, 1), (9,), (2, 9)),
        *_batched(_spread("spmv trsv syr2 hpr2", 1, (37,)), (2, 1), (3,), (2, 3), (3,)),
        RoutineProblem("gemv", (70, 33), "float32", "T", "alpha=0 c beta"),
        RoutineProblem("gemv", (5, 0), "float32", "N", "alpha c beta=0"),
        RoutineProblem("gbmv", (0, 5, 1, 1), "float32", "T"),
        RoutineProblem("hbmv", (33, 2), "complex64", "U", "alpha=0 c beta=0"),
        RoutineProblem("symv", (33,), "float32", "U", "alpha=2 c beta=0 constant"),
        RoutineProblem("ger", (33, 20), terms="alpha=0 c"),
        RoutineProblem("her", (33,), "complex64", "L", "alpha=0 c"),
        RoutineProblem("hpr2", (33,), "complex64", "U", "alpha=0 c constant"),
    ]


def _aligned() -> list[RoutineProblem]:
    """Sizes at which the accelerators' kernels load whole vectors, and split their sums."""
    return [
        RoutineProblem("axpy", (128 * 75,), "bfloat16"),
        RoutineProblem("dot", (128 * 75,), "bfloat16"),
        RoutineProblem("iamin", (128 * 75,)),
        RoutineProblem("nrm2", (128 * 75,), special="huge"),
        RoutineProblem("scal", (24,), batches=((300,), (300,))),
        RoutineProblem("dot", (12,), batches=((300,), ())),
        RoutineProblem("gemv", (300, 1064), "bfloat16", "N"),
        RoutineProblem("gemv", (300, 1064), "float32", "T"),
        RoutineProblem("symv", (648,), "float32", "U"),
        RoutineProblem("symv", (648,), "bfloat16", "L"),
        RoutineProblem("trmv", (648,), "bfloat16", "UTU"),
        RoutineProblem("trmv", (648,), "float32", "LNN"),
        RoutineProblem("syr2", (648,), "bfloat16", "U"),
        RoutineProblem("ger", (300, 648)),
    ]


def _level_3() -> list[RoutineProblem]:
    shapes = (67, 35), (261, 197), (130, 5), (530, 100), (13, 17), (7, 98), (100, 530)
    return [
        *_spread("symm hemm", 4, *shapes),
        *_spread("syrk herk", 6, *shapes),
        *_spread("syr2k her2k syrkx herkx", 4, *shapes[:5]),
        *_spread("trmm trsm", 12, *shapes),
        *_batched(_spread("symm syr2k trmm trsm", 1, (33, 20)), (2, 1), (3,), (2, 3), (3,)),
        *_batched(_spread("syrk hemm trsm", 1, (33, 20)), (), (3,)),
        RoutineProblem("trsm", (197, 530), "float32", "RLTN"),
        RoutineProblem("trsm", (530, 261), "bfloat16", "LUNN"),
        RoutineProblem("trmm", (530, 261), "float32", "LLTN"),
        RoutineProblem("syrk", (261, 530), "float32", "N-", ""),
        RoutineProblem("symm", (33, 20), "float32", "RU", "alpha=0 c beta"),
        RoutineProblem("syrk", (33, 20), "float32", "NL", "alpha=0 c beta=0 constant"),
        RoutineProblem("syr2k", (33, 0), "float32", "TU"),
        RoutineProblem("herk", (33, 20), "complex64", "CU", "alpha=0 c beta=1"),
        RoutineProblem("herk", (33, 20), "complex64", "N-", "alpha=0 c beta"),
        RoutineProblem("her2k", (33, 0), "complex64", "NL", "alpha c"),
        RoutineProblem("trmm", (33, 20), "float32", "RUNN", "alpha=0"),
        RoutineProblem("trsm", (33, 20), "float32", "LLTN", "alpha=0"),
    ]


def _extensions() -> list[RoutineProblem]:
    return [
        *_spread("geam", 4, (67, 130)),
        *_spread("dgmm", 2, (67, 130)),
        *_spread("tpttr trttp", 2, (67,), (261,)),
        *_batched(_spread("geam dgmm", 1, (5, 7)), (2, 1), (3,)),
        RoutineProblem("geam", (33, 20), "float32", "TN", "alpha=0 beta"),
    ]


ROUTINE_CASES = (*_level_1(), *_level_2(), *_aligned(), *_level_3(), *_extensions())
