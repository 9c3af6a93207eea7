"""The same calls in SciPy's BLAS, which checks the oracles' reading of the conventions too."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import blas, lapack
from small_problems import SMALL

from jblas.check.oracles import ROUTINES

pytestmark = pytest.mark.usefixtures("x64")

# The arguments in SciPy's order, as positional names and then keyword=name.
ARGUMENTS = {
    "axpy": "x c a=alpha",
    "scal": "alpha x",
    "swap dot dotc": "x y",
    "nrm2 asum iamax": "x",
    "rot": "x y cosine sine",
    "rotm": "x y param",
    "gemv": "alpha a x beta=beta y=c trans=trans",
    "gbmv": "m n kl ku alpha a x beta=beta y=c trans=trans",
    "symv hemv": "alpha a x beta=beta y=c lower=uplo",
    "sbmv hbmv": "k alpha a x beta=beta y=c lower=uplo",
    "spmv hpmv": "n alpha a x beta=beta y=c lower=uplo",
    "trmv trsv": "a b lower=uplo trans=trans diag=diag",
    "tbmv tbsv": "k a b lower=uplo trans=trans diag=diag",
    "tpmv tpsv": "n a b lower=uplo trans=trans diag=diag",
    "ger gerc": "alpha x y a=c",
    "syr her": "alpha x a=c lower=uplo",
    "syr2 her2": "alpha x y a=c lower=uplo",
    "spr hpr": "n alpha x c lower=uplo",
    "spr2 hpr2": "n alpha x y c lower=uplo",
    "symm hemm": "alpha a b beta=beta c=c side=side lower=uplo",
    "syrk herk": "alpha a beta=beta c=c trans=trans lower=uplo",
    "syr2k her2k": "alpha a b beta=beta c=c trans=trans lower=uplo",
    "trmm trsm": "alpha a b side=side lower=uplo trans_a=trans diag=diag",
    "tpttr": "n a uplo=letter",
    "trttp": "a uplo=letter",
}
BY_ROUTINE = {name: words.split() for names, words in ARGUMENTS.items() for name in names.split()}
NUMBERS = {"uplo": "UL", "trans": "NTC", "diag": "NU", "side": "LR"}
IRREGULAR_NAMES = {
    "diamax": "idamax",
    "ziamax": "izamax",
    "zdot": "zdotu",
    "zger": "zgeru",
    "znrm2": "dznrm2",
    "zasum": "dzasum",
}


def scipy_routine(problem):
    name = ("d" if problem.dtype == "float64" else "z") + problem.routine
    name = IRREGULAR_NAMES.get(name, name)
    return getattr(blas, name, None) or getattr(lapack, name, None)


def _comparable():
    for problem in SMALL:
        if problem.routine in BY_ROUTINE and scipy_routine(problem):
            # SciPy's gbmv wants m >= kl + ku + 1, and it has no uplo=None.
            sizes = (6, *problem.sizes[1:]) if problem.routine == "gbmv" else problem.sizes
            flags = problem.flags.replace("-", "U")
            yield dataclasses.replace(problem, sizes=sizes, flags=flags)


@pytest.mark.parametrize("problem", list(_comparable()), ids=str)
def test_agrees_with_scipy(problem):
    signature, inputs = ROUTINES[problem.routine], problem.inputs(poisoned=False)
    flags = dict(zip(signature.flags, problem.flags, strict=True))
    values = {name: x.copy() for name, x in inputs.items()} | {"letter": flags.get("uplo")}
    values |= dict(zip(signature.sizes, problem.sizes, strict=True))
    values |= {name: NUMBERS[name].index(letter) for name, letter in flags.items()}
    words = [word.rpartition("=") for word in BY_ROUTINE[problem.routine]]
    wanted = scipy_routine(problem)(
        *[values[name] for keyword, _, name in words if not keyword],
        **{keyword: values[name] for keyword, _, name in words if keyword},
    )
    if problem.routine in ("tpttr", "trttp"):
        wanted, _ = wanted
    exact = [answer.value for answer in problem.answers(inputs)]
    for results in (exact, jax.jit(problem.compute)(inputs)):
        assert_allclose(np.ravel(results), np.ravel(wanted), rtol=1e-12, atol=1e-13)
