"""A small problem of each routine, real and complex, for tests that transform the call."""

import jax
import jax.extend.core
import numpy as np

from jblas.check.oracles import REAL_ONLY, ROUTINES
from jblas.check.routine_cases import flag_choices
from jblas.check.routine_problem import RoutineProblem

SIZES = {"m": 3, "n": 4, "k": 2, "kl": 1, "ku": 2, "flag": -1}


def small(routine, dtype="float64", flags=None, terms="alpha c beta", **sizes):
    chosen = tuple((SIZES | sizes)[name] for name in ROUTINES[routine].sizes)
    flags = flag_choices(routine)[0] if flags is None else flags
    return RoutineProblem(routine, chosen, dtype, flags, terms)


def _real_and_complex():
    for turn, routine in enumerate(ROUTINES):
        choices = flag_choices(routine)
        yield small(routine, "float64", choices[5 * turn % len(choices)])
        if routine not in REAL_ONLY:
            yield small(routine, "complex128", choices[(5 * turn + 7) % len(choices)])


SMALL = [*_real_and_complex(), small("rotm", flag=0), small("rotm", flag=1)]
DIFFERENTIABLE = [problem for problem in SMALL if problem.routine not in ("iamax", "iamin")]


def random_like(tree, seed=0):
    rng = np.random.default_rng(seed)

    def like(x):
        real, imaginary = rng.standard_normal((2, *x.shape))
        return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real, x.dtype)

    return jax.tree.map(like, tree)


def with_gradients(problem):
    """Returns a function from inputs to the result and its pull-back of a fixed cotangent."""

    def run(inputs):
        result, pull_back = jax.vjp(problem.compute, inputs)
        return result, pull_back(random_like(result))[0]

    return run


def primitives_of(f, *arguments):
    """Lists the primitives that contribute to `f`'s result, those in inner jaxprs too."""

    def walk(jaxpr):
        needed = {id(variable) for variable in jaxpr.outvars}
        for equation in reversed(jaxpr.eqns):
            if any(id(variable) in needed for variable in equation.outvars):
                needed.update(map(id, equation.invars))
                yield equation.primitive.name
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from walk(inner)

    return list(walk(jax.make_jaxpr(f)(*arguments).jaxpr))
