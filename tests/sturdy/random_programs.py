"""What random programs share. Each is compiled once, and judged on several draws of values.

A program has `needs_x64`, `compute(inputs)`, and `draw(rng)`, which returns a description, the
inputs, and a function from the result to its error as a share of the bound.
"""

import numpy as np

REAL = ("float32", "float32", "bfloat16", "float16", "float64")
COMPLEX = ("complex64", "complex128")
BYTES = ("float8_e4m3fn", "float8_e5m2", "int8")
BATCHES = [((), ())] * 7 + [((3,), (3,)), ((2, 1), (3,)), ((), (2,)), ((5,), ())]


def pick(rng, choices):
    choices = list(choices)
    return choices[rng.integers(len(choices))]


def size(rng, largest, least=0):
    """Mostly ragged, often next to a power of two, and now and then the least."""
    if rng.random() < 0.02:
        return least
    n = largest ** (rng.random() ** 0.7)
    if rng.random() < 0.3:
        n = 2 ** int(np.log2(n)) + rng.integers(-1, 2)
    return max(1, int(n))


def sizes_within(rng, count, largest, volume, least=0):
    while np.prod(found := [size(rng, largest, least) for _ in range(count)]) > volume:
        pass
    return found


def some(rng, *terms):
    return [term for term in terms if rng.random() < 0.5]


def with_a_zero_factor(rng, terms):
    zeroed = pick(rng, [("alpha",), ("beta",), ("alpha", "beta")])
    return " ".join(f"{term}=0" if term in zeroed else term for term in terms.split())


class Program:
    def __init__(self, problem):
        self.problem, self.needs_x64 = problem, problem.needs_x64

    def __str__(self):
        return str(self.problem)

    def compute(self, inputs):
        return self.problem.compute(inputs)
