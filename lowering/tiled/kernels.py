"""The kernels of the four families on one platform, and the calls that they decline."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from jblas.lowering.kernel import Kernel, Target
from jblas.lowering.tiled.maps import map_entries
from jblas.lowering.tiled.matvec import matvec
from jblas.lowering.tiled.quantize import quantize
from jblas.lowering.tiled.reductions import reduce_vectors
from jblas.lowering.tiled.solve import solve
from jblas.lowering.tiled.sweep import Platform
from jblas.lowering.tiled.updates import rank_update, repack
from jblas.primitives.dtypes import real_dtype
from jblas.primitives.product import Product, Update
from jblas.primitives.routine import Call
from jblas.primitives.solve import Solve
from jblas.primitives.structure import FULL

Kernels = dict[str, list[Kernel]]
Declines = Callable[[Any, Target], str | None]

# Offsets are int32, and the last tile may reach past the end.
MOST_ENTRIES = 2**31 - 2**20
# Up to so many right-hand sides, a solve's updates take one at a time.
_FEW_VECTORS = 4


def tiled_kernels(
    prefix: str,
    backend: str,
    platforms: Mapping[str, Platform],
    matmuls: Sequence[Kernel],
    declines: Declines,
    **options: Any,
) -> Kernels:
    """Returns the kernels by family.

    Args:
      platforms: the configurations, most preferred first, by the suffix of their kernels' names.
      matmuls: the platform's kernels for gemm.
      options: further fields of each `Kernel`.
    """

    def entry(name: str, run: Callable[[Any, Target], Any]) -> Kernel:
        def reason(call: Call, target: Target) -> str | None:
            return _declines_shape(call) or declines(call, target)

        return Kernel(f"{prefix}_{name}", backend, run, reason, **options)

    def kernel(name: str, run: Callable[..., Any], suffix: str, **flags: Any) -> Kernel:
        return entry(name + suffix, lambda call, _: run(call, platforms[suffix], **flags))

    def each(name: str, run: Callable[..., Any]) -> list[Kernel]:
        return [kernel(name, run, suffix) for suffix in platforms]

    def also_copying(name: str, run: Callable[..., Any]) -> list[Kernel]:
        # In place, XLA first copies an operand that the program still needs.
        return [*each(name, run), kernel(f"{name}_copying", run, first, in_place=False)]

    first = next(iter(platforms))
    solver = functools.partial(_solve, platform=platforms[first], matmuls=matmuls)
    return {
        "map": also_copying("map", map_entries),
        "update": also_copying("map", rank_update),
        "repack": each("map", repack),
        "quantize": each("quantize", quantize),
        "reduction": each("reduce", reduce_vectors),
        "product": each("matvec", matvec),
        "solve": [entry(f"solve{first}", solver)],
    }


def merged(*tables: Mapping[str, list[Kernel]]) -> Kernels:
    families = dict.fromkeys(family for table in tables for family in table)
    return {family: [k for table in tables for k in table.get(family, [])] for family in families}


def declines_dtypes(call: Call, dtypes: Sequence[np.dtype]) -> str | None:
    """Returns why a platform that has these real types, and complex ones of them, declines."""
    arrays = [x.dtype for name, x in call.operands.items() if name != "seeds"]
    # The results of these two may be indices or bytes.
    results = [call.out_dtype] * (call.family not in ("reduction", "quantize"))
    for dtype in (*arrays, *results):
        if real_dtype(dtype) not in dtypes:
            return f"it takes {', '.join(map(str, dtypes))} and their complex types, not {dtype}"
    return None


def _declines_shape(call: Call) -> str | None:
    if isinstance(call, Update) and call.layout != "n":
        return "it adds the outer products of single vectors only"
    if isinstance(call, Product) and (call.layout, call.structure.storage) == ("nr", FULL):
        return "the columns of a matrix are for a matmul kernel"
    shapes = [*(x.shape for x in call.operands.values()), *call.shapes]
    if max(map(math.prod, shapes)) > MOST_ENTRIES:
        return f"each array can have at most {MOST_ENTRIES} entries"
    return None


def _solve(call: Solve, target: Target, platform: Platform, matmuls: Sequence[Kernel]) -> Array:
    def multiply(product: Product) -> Array:
        if call.backend == "auto":
            # The tuning table may have rejected the kernels below.
            return product.bind()
        gemm = product.as_gemm(product.a)
        able = [kernel for kernel in matmuls if kernel.declines(gemm, target) is None]
        if product.sizes["r"] <= _FEW_VECTORS or not able:
            return matvec(product, platform)
        suited = [kernel for kernel in able if kernel.declines_auto(gemm, target) is None]
        return (suited or able)[0].run(gemm, target).reshape(gemm.shape)

    return solve(call, platform, multiply)
