"""`dots_saveable`."""

from typing import Any

import jax

from jblas.primitives.routine import Form


def dots_saveable(primitive: Any, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves JAX's dots, and jblas's products, solves and sums.

    Use it as `jax.checkpoint(fn, policy=jblas.dots_saveable)`. Elementwise results are recomputed.
    """
    if isinstance(form := params.get("form"), Form):
        return form.flags.family not in (None, "map", "repack")
    return jax.checkpoint_policies.dots_saveable(primitive, *args, **params)
