"""`mx.quantize_tree`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jblas.mx.array import MXArray
from jblas.mx.convert import quantize
from jblas.mx.selection import Selection, select


def quantize_tree(
    tree: Any, format: str, where: Selection, axis: int = -1, scale_rule: str = "rceil"
) -> Any:
    """Returns `tree` with each chosen matrix replaced by `mx.quantize(leaf, format, axis)`.

    Only real floating leaves with two or more axes can be chosen, so biases and norms stay dense.
    Every leaf keeps its shape.

    Args:
      tree: any pytree, such as a dict of parameters or an Equinox module.
      format: as in `mx.quantize`.
      where: a shell pattern, several, or a function that says whether to take a name. A leaf's
        name is its path joined by dots, such as `"layers.0.weight"`.
      axis: the axis of the blocks: -1 for a weight stored `[out, in]`, -2 for `[in, out]`.
      scale_rule: as in `mx.quantize`.
    """
    leaves, structure = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, MXArray))
    named = [(jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves]
    matrices = dict.fromkeys(name for name, x in named if _is_real_matrix(x))
    chosen = set(select("mx.quantize_tree", matrices, where))
    return jax.tree.unflatten(
        structure,
        [
            quantize(x, format, axis, scale_rule) if name in chosen and _is_real_matrix(x) else x
            for name, x in named
        ],
    )


def _is_real_matrix(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray)
    return is_array and x.ndim >= 2 and jnp.issubdtype(x.dtype, jnp.floating)
