"""An exact result, and how far from it a computed one may be."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Answer:
    """`value` in 64 bits, from sums of `depth` terms whose magnitudes add up to `magnitude`.

    `summed_in` is the type of those sums, if it is narrower than the result's.
    """

    value: np.ndarray
    magnitude: np.ndarray
    depth: int
    dtype: np.dtype
    summed_in: np.dtype | None = None

    def error(self, result: Any) -> float:
        """Returns the worst error of `result` as a share of what is allowed: at most 1 passes."""
        result = np.asarray(result)
        if (result.dtype, result.shape) != (self.dtype, self.value.shape):
            wanted = f"{self.dtype}{list(self.value.shape)}"
            raise TypeError(f"the result is {result.dtype}{list(result.shape)}, not {wanted}")
        if np.issubdtype(self.dtype, np.integer):
            return 0.0 if np.array_equal(result, self.value) else np.inf
        result, finite = result.astype(self.value.dtype), np.isfinite(self.value)
        if not np.array_equal(np.isfinite(result), finite):
            return np.inf
        out = jnp.finfo(self.dtype)
        unit = min(
            float(jnp.finfo(self.dtype if self.summed_in is None else self.summed_in).eps),
            float(np.finfo(np.float32).eps),
        )
        # Rounding errors grow as the root of the depth in practice: far below the usual bound.
        allowed = (8 + np.sqrt(self.depth)) * unit * self.magnitude[finite]
        allowed += (float(out.eps) / 2 + 2 * unit) * np.abs(self.value[finite])
        errors = np.abs(result[finite] - self.value[finite])
        return float((errors / (allowed + float(out.smallest_normal))).max(initial=0))
