"""Random programs of `mx.quantize`."""

import jax.numpy as jnp
import numpy as np
from sturdy.random_programs import BATCHES, REAL, Program, pick, sizes_within

import jblas
from jblas.check.problem import mx_values
from jblas.check.quantize import QuantizeProblem
from jblas.primitives.mx.formats import FORMATS
from jblas.primitives.mx.rounding import SCALE_RULES


class Quantize(Program):
    def compute(self, x):
        with jblas.use_backend("xla"):
            reference = self.problem.compute(x)
        return [(w.codes, w.scales, w.tensor_scale) for w in (self.problem.compute(x), reference)]

    def draw(self, rng):
        problem, info = self.problem, jnp.finfo(self.problem.dtype)
        x, special = rng.standard_normal(problem.shape), pick(rng, ["", "ties", "range", "holes"])
        if special == "ties":
            x = np.round(x * 32) / 16
        if special == "range":
            x = x.clip(-3, 3) * 2.0 ** rng.integers(info.minexp - 9, info.maxexp - 1, x.shape[-1])
        if special == "holes":
            x *= rng.random(x.shape[-1]) < 0.5
            x.flat[rng.integers(x.size, size=3)] = np.nan, pick(rng, [np.inf, -np.inf]), -0.0
        x = x.astype(problem.dtype)
        return (
            f"{special or 'normal'} values",
            x,
            lambda found: self._error(x.astype(float), *found),
        )

    def _error(self, x, found, reference):
        """Each scale follows the rule, and each element is one of the nearest at its scale."""
        values, unit = self._decode(*found), self._decode(np.ones(x.shape, np.uint8), *found[1:])
        is_spoilt = self._over_blocks(np.logical_or, ~np.isfinite(x))
        # Subnormal input may be flushed, and the greatest is rounded down to stay finite.
        counts = ~is_spoilt & (unit > 0) & (abs(x) >= 2.0**-126) & (abs(x) < 2.0**127)
        is_right = (
            np.array_equal(~np.isfinite(values), is_spoilt)
            and self._agrees(x, found, reference)
            and self._follows_the_rule(x, found[1], counts)
        )
        if not is_right:
            return np.inf
        fmt = FORMATS[self.problem.format]
        table = np.arange(fmt.largest_code + 1, dtype=np.uint8).view(fmt.element).astype(float)
        table = np.r_[-table[:0:-1], table] / table[1]
        table = np.r_[-128, table] if fmt.is_integer else table
        wanted = (x[counts] / unit[counts]).clip(table[0], table[-1])
        above = table.searchsorted(wanted).clip(1, len(table) - 1)
        gaps = np.stack([table[above] - wanted, wanted - table[above - 1]])
        allowed = gaps.max(0) if self.problem.stochastic else gaps.min(0)
        errors = abs(values[counts] / unit[counts] - wanted)
        return float((errors / (allowed + 2.0**-21 * np.maximum(abs(wanted), 1))).max(initial=0))

    def _agrees(self, x, found, reference):
        """Backends give the same bytes, except that "best" may break a near tie either way."""
        if all(map(np.array_equal, found, reference)):
            return True
        if self.problem.rule != "best":
            return False
        errors = [
            self._over_blocks(np.add, (self._decode(*w) - x) ** 2) for w in (found, reference)
        ]
        noise = 2.0**-20 * np.sqrt(errors[1] * self._over_blocks(np.add, x**2))
        # The scale is chosen for rounding to nearest, which the stochastic codes do not show.
        is_other_draw = self.problem.stochastic & self._spread(found[1] != reference[1], x.shape)
        return not ((abs(errors[0] - errors[1]) > noise) & ~is_other_draw).any()

    def _follows_the_rule(self, x, scales, counts):
        fmt, rule = FORMATS[self.problem.format], self.problem.rule
        if fmt.scale_format or rule == "best":
            return True
        largest = self._over_blocks(np.maximum, abs(x))[counts]
        exponents = {
            "rceil": np.ceil(np.log2(largest / fmt.largest)),
            "floor": np.floor(np.log2(largest)) - np.floor(np.log2(fmt.largest)),
        }[rule]
        return np.array_equal(self._spread(scales, x.shape)[counts], (exponents + 127).clip(0, 254))

    def _decode(self, codes, scales, tensor_scale):
        settings = self.problem.format, self.problem.axis
        return mx_values(np.asarray(codes), np.asarray(scales), *settings, tensor_scale)

    def _over_blocks(self, ufunc, x):
        """Gives each element the reduction of its block."""
        axis, block = self.problem.axis, FORMATS[self.problem.format].block
        return self._spread(ufunc.reduceat(x, np.arange(0, x.shape[axis], block), axis), x.shape)

    def _spread(self, of_blocks, shape):
        axis, block = self.problem.axis, FORMATS[self.problem.format].block
        return np.asarray(of_blocks).take(np.arange(shape[axis]) // block, axis)


def quantize(rng, largest):
    shape = (*pick(rng, BATCHES)[0], *sizes_within(rng, 2, largest, 20 * largest, least=1))
    dtype, axis = pick(rng, REAL[:4]), int(rng.integers(len(shape))) - len(shape)
    settings = pick(rng, FORMATS), axis, pick(rng, SCALE_RULES), bool(rng.random() < 0.25)
    return Quantize(QuantizeProblem(shape, dtype, *settings))
