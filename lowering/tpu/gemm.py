"""Which calls the TPU's matmul takes, and how each reduces to the tiled kernel."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import tpu as pltpu

from jblas.lowering.complex import from_real_products
from jblas.lowering.kernel import Target
from jblas.lowering.structured import (
    StructuredGemm,
    declines_structure,
    structured_product,
    structured_update,
)
from jblas.lowering.tpu import tiles
from jblas.lowering.tpu.groups import GroupsOfRows, GroupsOfTerms
from jblas.lowering.tpu.matmul import tiled_matmul
from jblas.lowering.tpu.mxu import factor_dtype
from jblas.lowering.tpu.schedules import Schedule, schedule_for
from jblas.lowering.tpu.support import declines_chip
from jblas.lowering.tpu.tiles import VMEM_BUDGET, Tiles
from jblas.primitives.dtypes import C128, F64
from jblas.primitives.gemm import Gemm
from jblas.primitives.grouped import Grouped, GroupedGemm, GroupedOuter
from jblas.primitives.mx.storage import BlockScaled
from jblas.primitives.product import Product, Update

MatmulCall = Gemm | Product | Update | GroupedGemm | GroupedOuter

# Half of a core's scalar memory.
_TABLE_BUDGET = 512 << 10


def declines_anywhere(call: MatmulCall, _: Target) -> str | None:
    return declines_structure(call) if isinstance(call, Product | Update) else None


def declines(call: MatmulCall, target: Target) -> str | None:
    if call.epilogue_dtype in (F64, C128):
        return f"a TPU kernel has no 64-bit arithmetic, and this call is {call.epilogue_dtype}"
    if (needed := _table_bytes(call)) > _TABLE_BUDGET:
        return f"its list of tiles can take {needed >> 10} KiB, and {_TABLE_BUDGET >> 10} KiB fit"
    return declines_chip(target, VMEM_BUDGET) or declines_anywhere(call, target)


def _table_bytes(call: MatmulCall) -> int:
    """An upper bound, for any of the shipped tiles."""
    if isinstance(call, Update) and call.layout != "n":
        count = -(-call.sizes["m"] // tiles.MANY_ROWS[-1].m)
        return 4 * count * (count + 1)
    if isinstance(call, Grouped):
        visits = call.sizes["m"] // tiles.FEW_ROWS[-1].m + call.sizes["g"]
        return 16 * visits * math.prod(call.group_sizes.shape[:-1])
    return 0


@dataclasses.dataclass(frozen=True)
class Matmul:
    """One configuration of the kernel.

    Attributes:
      small: whether to take the smallest tiles, and not the largest that fit.
      tiles: if given, these replace the shipped ones.
    """

    small: bool = False
    tiles: Tiles | None = None
    interpret: bool | pltpu.InterpretParams = False

    def __call__(self, call: MatmulCall, target: Target) -> Array:
        return self._compute(call, target, partial(tiled_matmul, interpret=self.interpret))

    def plans(self, call: MatmulCall, target: Target) -> list[tuple[Schedule, np.dtype]]:
        """The schedule and the factors' dtype of each launch. Their arrays have no values."""
        found = []

        def note(schedule: Schedule, dtype: np.dtype) -> Array:
            found.append((schedule, dtype))
            gemm = schedule.problem.gemm
            return jnp.zeros((*schedule.result_batch, *gemm.shape[-2:]), gemm.out_dtype)

        jax.eval_shape(lambda call: self._compute(call, target, note), call)
        return found

    def _compute(
        self, call: MatmulCall, target: Target, launch: Callable[[Schedule, np.dtype], Array]
    ) -> Array:
        def run(
            problem: StructuredGemm,
            shipped: tuple[Tiles, ...] | None = None,
            schedule: Callable[[StructuredGemm, Tiles], Schedule] = schedule_for,
        ) -> Array:
            dtype = factor_dtype(problem.gemm, target)
            shipped = (shipped or tiles.shipped_for(problem))[-1 if self.small else 0 :]
            chosen = self.tiles or tiles.choose_tiles(problem, dtype, shipped)
            return launch(schedule(problem, chosen), dtype)

        def run_groups(call: Any) -> Array:
            of_rows = isinstance(call, GroupedGemm)
            kind, offsets = GroupsOfRows if of_rows else GroupsOfTerms, call.offsets()
            rows = -(-call.sizes["m"] // call.sizes["g"])
            shipped = tiles.for_groups_of(rows) if of_rows else tiles.GROUP_SUMS
            problem = StructuredGemm(_batch_of_groups(call))
            return run(problem, shipped, partial(kind, offsets=offsets)).reshape(call.shape)

        if isinstance(call, Product):
            return structured_product(call, run)
        if isinstance(call, Update):
            return structured_update(call, run)
        if isinstance(call, Gemm):
            return _for_any_numbers(call, lambda gemm: run(StructuredGemm(gemm)))
        return _for_any_numbers(call, run_groups)


def _for_any_numbers(call: Any, run: Callable[[Any], Array]) -> Array:
    """Extends `run` to complex numbers and to extreme MX scales."""

    def run_real(call: Any) -> Array:
        if not isinstance(call.a, BlockScaled) and not isinstance(call.b, BlockScaled):
            return run(call)
        if call.raw_dtype != F64:
            return call.at_any_scale(run)
        # Only the interpreter gets here. float64 holds MX values at any scale.
        a, b = (x.values(F64) if isinstance(x, BlockScaled) else x for x in (call.a, call.b))
        return run(call.replace(a=a, b=b))

    return from_real_products(call, run_real)


def _batch_of_groups(call: GroupedGemm | GroupedOuter) -> Gemm:
    """A gemm with one more batch axis, along which what the groups do not share varies."""
    rank = len(call.batch_shape)
    shared = {
        name: jnp.expand_dims(x, rank)
        for name, x in call.operands.items()
        if "g" not in call.signature().operands[name]
    }
    own = {name: x for name, x in call.operands.items() if name != "group_sizes"}
    return jax.eval_shape(type(call).one_group, call).replace(**own | shared)
