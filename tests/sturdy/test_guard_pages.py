"""Native code reads and writes no byte outside its buffers, its scratch memory included."""

import contextlib
import ctypes
import functools

import numpy as np
import pytest
from sturdy import guard_pages
from sturdy.differential import FAMILIES
from sturdy.random_handle_calls import NAMES
from sturdy.random_routines import routine

from jblas.check.grouped import GroupedGradientProblem, GroupedProblem
from jblas.check.problem import Problem
from jblas.check.quantize import QuantizeProblem
from jblas.check.routine_problem import RoutineProblem
from jblas.isolation import Worker
from jblas.lowering.cpu import KERNELS

# Between them, these reach every kernel.
RAGGED = (
    Problem(5, 37, 21, "float32", "float32", "NT", "alpha c beta bias", "relu"),
    Problem(3, 35, 45, "mxint8", "mxfp4", "NT"),
    Problem(37, 1, 21, "complex64", "complex64", "CN"),
    GroupedProblem(23, 19, 35, "bfloat16", "bfloat16", terms="bias*", sizes=(3, 0, 18)),
    GroupedGradientProblem(23, 19, 35, "float32", (3, 0, 18)),
    QuantizeProblem((7, 45), "bfloat16", "mxfp4", -1, "rceil"),
    RoutineProblem("scal", (2**21 + 3,), "complex128"),
    RoutineProblem("nrm2", (4099,), "float16"),
    RoutineProblem("gbmv", (21, 37, 3, 5), flags="T"),
    RoutineProblem("tbsv", (37, 3), flags="UNN"),
    RoutineProblem("tpmv", (37,), flags="LNN"),
    RoutineProblem("trsv", (37,), "bfloat16", "UTN"),
    RoutineProblem("trmm", (37, 11), flags="LLNN"),
    RoutineProblem("trsm", (11, 37), flags="RUNN"),
    RoutineProblem("spr2", (37,), flags="U"),
    RoutineProblem("her2", (67,), "complex64", "U"),
    RoutineProblem("syrk", (37, 11), flags="N-"),
    RoutineProblem("trttp", (37,), flags="L"),
)
MACHINES = {"host": (), "no AVX-512": ("512", "avx10"), "portable": ("512", "avx10", "avx2")}


def touch(end, offset, writes):
    x = guard_pages.guarded(np.zeros(5, np.uint8), end)
    address = x.ctypes.data + offset
    return ctypes.memset(address, 0, 1) if writes else ctypes.string_at(address, 1)


@pytest.mark.thorough
@pytest.mark.parametrize(("end", "offset", "writes"), [("first", -1, True), ("last", 5, False)])
def test_one_stray_byte_is_caught(end, offset, writes):
    with contextlib.closing(Worker()) as worker:
        outcome = worker.run(functools.partial(touch, end, offset, writes), 60)
    assert outcome.reason.startswith("crashed")


@pytest.mark.parametrize(
    "machine", ["host", *(pytest.param(x, marks=pytest.mark.thorough) for x in [*MACHINES][1:])]
)
def test_every_kernel(in_child, machine):
    reached = set()
    for case in RAGGED:
        errors = in_child(guard_pages.run_kernels, case, MACHINES[machine])
        assert all(error <= 1 for error in errors.values()), f"{case}: {errors}"
        reached |= errors.keys()
    missed = {(family, x.name) for family, kernels in KERNELS.items() for x in kernels} - reached
    # It needs AVX2 or a byte dot product.
    assert missed <= ({("gemm", "integer")} if machine == "portable" else set())


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2 * len(FAMILIES)))
def test_random_calls(in_child, seed):
    family = FAMILIES[seed % len(FAMILIES)] or routine
    case = family(np.random.default_rng(seed), 1000).problem
    errors = in_child(guard_pages.run_kernels, case)
    assert all(error <= 1 for error in errors.values()), f"{case}: {errors}"


@pytest.mark.thorough
def test_the_handles_calls_of_openblas(in_child):
    direct = {name for name in NAMES if in_child(guard_pages.run_library, name)}
    assert direct >= {"sgemm", "zher2k", "dtrsm", "cgbmv", "ztpsv", "dnrm2", "sgemm_batched"}
