"""Random calls through the handle. The draws of one share its flags, sizes and types."""

import jax
import numpy as np
from handle.handle_oracle import LAPACK, SCALAR, Problem
from sturdy.random_programs import pick

import jblas
from jblas.handle.table import ROUTINES

NAMES = [
    name
    for name, routine in ROUTINES.items()
    if routine.operation.name not in LAPACK + SCALAR and routine.batching != "grouped"
]


class Draw(Problem):
    """`zero` names a scalar that is 0, or is "entries". `planted` is (operand, index, value)."""

    def __init__(self, name, settings_seed, seed, largest, zero=None, planted=(None, 0, 0)):
        self._values, self._zero, self._planted = np.random.default_rng(seed), zero, planted
        self._operation = ROUTINES[name].operation.name
        self._is_triangular = self._operation[0] == "t" and self._operation[2] in "ms"
        # The bound grows with the depth of a sum, as that of `Answer` does.
        self._reached, self._places, self.roundings = {}, {}, 8 + np.sqrt(largest)
        super().__init__(ROUTINES[name], np.random.default_rng(settings_seed), largest=largest)

    def _random(self, dtype, size):
        settings, self.rng = self.rng, self._values
        values, self.rng = super()._random(dtype, size), settings
        # The oracle's tolerance is relative to the result, so a lone sum must not cancel.
        return values + dtype.type(2) if self._operation[:3] == "dot" else values

    def _scalar(self, name):
        # With alpha = 0 these leave even the imaginary part of the diagonal, unlike the oracle.
        may_be_zero = self._operation not in ("her", "her2", "hpr", "hpr2")
        return super()._scalar(name) * (0 if name == self._zero and may_be_zero else 1)

    def _allocate(self, name, shape):
        places = self._places[name] = super()._allocate(name, shape)
        if self._zero == "entries":
            memory = self.memory[name]
            memory[self._values.random(memory.size) < self._values.choice([0, 0.5, 1])] = 0
        if name == self._planted[0]:
            self._place = places[-1].flat[self._planted[1] % places[-1].size]
            self.memory[name][self._place] = self._planted[2]
        return places

    def spoil(self, one, other):
        """Plants NaN. It must reach whatever differs between two draws with other values there."""
        for name, expected in self.expected.items():
            self._reached[name] = abs(one.expected[name] - other.expected[name]) > 1e-9
            expected[self._reached[name]] = np.nan
        self.memory[self._planted[0]][self._place] = np.nan

    def run(self):
        routine = self.routine.returning()
        buffers = {name: jblas.Buffer(x) for name, x in self.memory.items()}
        with jblas.Handle() as handle:
            result = getattr(handle, routine.name)(*self.arguments(routine.parameters, buffers))
        if self._reached and self._is_triangular:
            # A triangular routine may spoil more.
            [name] = self.routine.operation.writes
            written = np.ravel(self._places[name])
            self.expected[name][written[np.isnan(np.asarray(buffers[name])[written])]] = np.nan
        self.check(buffers, jax.device_get(result))


def draw(name, settings_seed, rng, largest):
    """Returns a call with ordinary values, a zero factor, zero entries, or those and a NaN."""
    arguments = name, settings_seed, rng.integers(1 << 31), largest
    special = pick(rng, [None, "alpha", "beta", "entries", "NaN", "NaN"])
    call = Draw(*arguments, zero=special)
    is_floating = all(x.dtype.kind != "i" for x in call.memory.values())
    if special != "NaN" or not is_floating:
        return call
    operand, index = pick(rng, call.memory), rng.integers(1 << 31)
    call = Draw(*arguments, "entries", (operand, index, 1))
    call.spoil(*(Draw(*arguments, planted=(operand, index, value)) for value in (1, 3)))
    return call
