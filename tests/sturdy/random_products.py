"""Random programs of `gemm` and `grouped_gemm`."""

import dataclasses

from sturdy.random_programs import (
    BATCHES,
    BYTES,
    COMPLEX,
    REAL,
    Program,
    pick,
    sizes_within,
    some,
    with_a_zero_factor,
)

from jblas.check.grouped import GroupedProblem
from jblas.check.problem import ACTIVATIONS_IN_FLOAT64, Problem
from jblas.primitives.mx.formats import FORMATS


class Gemm(Program):
    def draw(self, rng):
        problem = self.problem
        is_narrow = {problem.a, problem.b, problem.out} & {"float16", *BYTES}
        specials = ["", "zeros", "nonfinite", *(() if is_narrow else ("tiny", "huge"))]
        changes = {"special": pick(rng, specials), "draw": int(rng.integers(1 << 31))}
        if rng.random() < 0.2:
            changes["terms"] = with_a_zero_factor(rng, problem.terms)
        if isinstance(problem, GroupedProblem):
            count = len(problem.sizes)
            sizes = rng.integers(-1, 3 * problem.m // count + 2, count) * (rng.random(count) < 0.7)
            changes["sizes"] = tuple(sizes.tolist())
        problem = dataclasses.replace(problem, **changes)
        return problem, problem.inputs(), problem.error


def _mx(rng):
    return pick(rng, FORMATS) + pick(rng, ["", "", "/free"])


def _product(rng, a, b, largest):
    is_complex = bool({a, b} & {*COMPLEX})
    is_plain = is_complex or "int8" in (a, b)
    m, n, k = sizes_within(rng, 3, largest, 10 * largest**2)
    while max(m * n, m * k, n * k) > 40 * largest:
        m, n, k = sizes_within(rng, 3, largest, 10 * largest**2)
    return {
        "m": m,
        "n": n,
        "k": k,
        "a": a,
        "b": b,
        "trans": "".join(pick(rng, "NTC" if is_complex else "NT") for _ in "ab"),
        "activation": None if is_plain else pick(rng, [None, *ACTIVATIONS_IN_FLOAT64]),
        "out": None if is_plain else pick(rng, [None, None, None, "float32", "bfloat16"]),
    }


def _gemm(rng, a, b, largest):
    terms = some(rng, "alpha", "c", "bias")
    terms += some(rng, "beta") if "c" in terms else []
    terms = " ".join(term + pick(rng, ["", "", "*"]) for term in terms)
    batch_a, batch_b = pick(rng, BATCHES)
    fields = _product(rng, a, b, largest // 3 if batch_a or batch_b else largest)
    return Gemm(Problem(**fields, terms=terms, batch_a=batch_a, batch_b=batch_b))


def dense_gemm(rng, largest):
    a = pick(rng, REAL + REAL + COMPLEX + BYTES)
    is_mixed = a != "int8" and rng.random() < 0.25
    return _gemm(rng, a, pick(rng, REAL + BYTES[:2]) if is_mixed else a, largest)


def mx_gemm(rng, largest):
    kinds = [pick(rng, REAL) if rng.random() < 0.65 else _mx(rng), _mx(rng)]
    if rng.random() < 0.1:
        kinds = ["mxint8", pick(rng, ["mxint8", "mxfp4"])]
    return _gemm(rng, *kinds[:: pick(rng, [1, 1, -1])], largest)


def grouped_gemm(rng, largest):
    a = pick(rng, (*REAL, *REAL, "complex64", "int8"))
    fields = _product(rng, a, _mx(rng) if a in REAL and rng.random() < 0.5 else a, largest // 2)
    fields["trans"] = "N" + fields["trans"][1]
    terms, groups = pick(rng, ["", "bias", "bias*"]), int(rng.integers(1, 7))
    return Gemm(GroupedProblem(**fields, terms=terms, sizes=(0,) * groups))
