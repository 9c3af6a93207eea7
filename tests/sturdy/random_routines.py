"""Random programs of the routines of levels 1 to 3."""

import dataclasses

import jax
import numpy as np
from sturdy.random_programs import (
    BATCHES,
    COMPLEX,
    REAL,
    Program,
    pick,
    size,
    some,
    with_a_zero_factor,
)

from jblas.check.oracles import REAL_ONLY, ROUTINES
from jblas.check.routine_cases import flag_choices
from jblas.check.routine_problem import RoutineProblem


@dataclasses.dataclass(frozen=True)
class _Redrawn(RoutineProblem):
    """Its name, from which the values are seeded, tells each draw from the others."""

    draw: int = 0

    def __str__(self):
        return super().__str__() + f" draw {self.draw}" * bool(self.draw)


class Routine(Program):
    def __init__(self, problem):
        super().__init__(problem)
        name = problem.routine
        self.is_triangular = name[0] == "t" and name[2] in "ms"
        self.solves = self.is_triangular and name[2] == "s"

    def draw(self, rng):
        problem = dataclasses.replace(self.problem, draw=int(rng.integers(1, 1 << 31)))
        special = pick(rng, ["", "zero factor", "zeros", "nonfinite", "extreme"])
        if special == "zero factor":
            problem = dataclasses.replace(problem, terms=with_a_zero_factor(rng, problem.terms))
        if special == "extreme" and self._has_any_range():
            problem = dataclasses.replace(problem, special=pick(rng, ["huge", "tiny"]))
        inputs = problem.inputs()
        # A zero on a diagonal, or among a rotation's parameters, would make another problem.
        free = [n for n in inputs if n in ("x", "y", "b", "c") or (n == "a" and not self.solves)]
        free = [name for name in free if inputs[name].size]
        if special == "nonfinite" and free and problem.routine not in ("rotg", "rotmg"):
            return self._with_a_nonfinite_entry(rng, problem, inputs, free)
        if special == "zeros":
            self._zero_some(rng, inputs, free)
        return f"{problem} {special}", inputs, lambda result: problem.error(result, inputs)

    def _has_any_range(self):
        """Whether the result is in range although products of two entries are not."""
        name = self.problem.routine
        is_linear = name in ("axpy", "scal", "nrm2", "asum", "iamax", "iamin", "geam", "rotg")
        is_safe = is_linear or (self.solves and self.problem.flags[-1] == "N")
        return is_safe and self.problem.dtype != "float16"

    def _zero_some(self, rng, inputs, names):
        for x in (inputs[name] for name in names):
            x[(rng.random(x.shape) < pick(rng, [0, 0.5, 1])) & np.isfinite(x)] = 0

    def _with_a_nonfinite_entry(self, rng, problem, inputs, free):
        """It must reach what depends on it, even through a 0, and leave the rest right."""
        name = pick(rng, free)
        place, value = rng.integers(inputs[name].size), pick(rng, [np.nan, np.inf, -np.inf])

        def having(entry):
            x = inputs[name].copy()
            x.flat[place] = entry
            return inputs | {name: x}

        pairs = zip(problem.answers(having(1)), problem.answers(having(999)), strict=True)
        reached = [(one.value != other.value) & np.isfinite(one.value) for one, other in pairs]
        self._zero_some(rng, inputs, free)

        def error(result):
            if problem.routine in ("iamax", "iamin"):
                return problem.error(result, having(value))
            errors = []
            for answer, is_reached, found in zip(
                problem.answers(having(1)), reached, jax.tree.leaves(result), strict=True
            ):
                if self.is_triangular and name == "b":
                    is_reached = is_reached | self._may_spoil(having(value)["b"], found)
                spoilt = np.where(is_reached, np.nan, answer.value)
                errors.append(dataclasses.replace(answer, value=spoilt).error(found))
            return max(errors)

        return f"{problem} with {value} at {name}.flat[{place}]", having(value), error

    def _may_spoil(self, b, result):
        is_rows = self.problem.routine[3] == "v" or self.problem.flags[0] == "R"
        lines = ~np.isfinite(b).all(-1 if is_rows else -2, keepdims=True)
        return lines & ~np.isfinite(np.asarray(result))


def routine(rng, largest):
    name = pick(rng, [*ROUTINES, *["trsm", "trmm", "gemv", "syrk"] * 2])
    axes, batches = ROUTINES[name].sizes, pick(rng, BATCHES)
    # The oracle of `swap` does not broadcast.
    batches = batches[:1] * 2 if name == "swap" else batches
    is_vector = not ROUTINES[name].flags and axes in (("n",), ("n", "flag"))
    side = 40 * largest if is_vector else largest // (10 if any(batches) else 5)
    sizes = {axis: size(rng, side, least=int(name in ("iamax", "iamin"))) for axis in axes}
    if name[1] == "b":
        sizes |= {axis: size(rng, 40) for axis in ("k", "kl", "ku") if axis in axes}
    if "flag" in axes:
        sizes["flag"] = int(rng.integers(-2, 2))
    dtype = pick(rng, REAL if name in REAL_ONLY else REAL + COMPLEX)
    terms = " ".join(some(rng, "alpha") + pick(rng, [[], ["c"], ["c", "beta"], ["c", "beta"]]))
    flags = pick(rng, flag_choices(name))
    return Routine(_Redrawn(name, tuple(sizes.values()), dtype, flags, terms, batches))
