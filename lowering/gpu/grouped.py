"""Grouped products on the matmul kernel.

XLA moves each group's rows to the start of a tile, so that no tile has two groups. The kernel then
gets a table of the tiles that are used, and reads nothing of an empty group.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblas.lowering.batches import batch_entry
from jblas.lowering.gpu.gemm import Launch
from jblas.lowering.gpu.jobs import Selection
from jblas.lowering.gpu.plan import Style, group_tile_height, plan_gemm
from jblas.lowering.gpu.support import Gpu
from jblas.lowering.structured import StructuredGemm
from jblas.primitives.gemm import Gemm
from jblas.primitives.grouped import Grouped, GroupedGemm, GroupedOuter

G = TypeVar("G", bound=Grouped)


@dataclasses.dataclass(frozen=True)
class _Tiled:
    """The rows of a call with no batch, in tiles of `height` that each belong to one group."""

    call: Grouped
    height: int

    @property
    def most_tiles(self) -> int:
        m, groups = self.call.sizes["m"], self.call.sizes["g"]
        return (m + min(m, groups) * (self.height - 1)) // self.height

    @functools.cached_property
    def _offsets(self) -> Array:
        return self.call.offsets()

    @functools.cached_property
    def first_tiles(self) -> Array:
        """`[g + 1]`: the first tile of each group, and then the number that are used."""
        counts = (jnp.diff(self._offsets, prepend=0) + (self.height - 1)) // self.height
        return jnp.cumsum(counts, dtype=jnp.int32)

    @functools.cached_property
    def groups(self) -> Array:
        tiles = jnp.arange(self.most_tiles, dtype=jnp.int32)[:, None]
        return (tiles >= self.first_tiles[None, 1:-1]).sum(1, dtype=jnp.int32)

    def spread(self, x: Array) -> Array:
        """Returns `[tiles, height, columns]`, with zeros after each group's rows."""
        tiles = jnp.arange(self.most_tiles, dtype=jnp.int32) - self.first_tiles[self.groups]
        starts = self._offsets[self.groups] + tiles * self.height
        rows = starts[:, None] + jnp.arange(self.height, dtype=jnp.int32)[None, :]
        is_own = rows < self._offsets[self.groups + 1][:, None]
        return jnp.where(is_own[..., None], jnp.take(x, rows, 0, mode="clip"), 0)

    def gathered(self, tiles: Array) -> Array:
        """Undoes `spread`. Rows past the last group are arbitrary."""
        shifts = self.first_tiles * self.height - self._offsets
        rows = jnp.arange(self.call.sizes["m"], dtype=jnp.int32) + shifts[self.call.row_groups()]
        return jnp.take(lax.collapse(tiles, 0, 2), rows, 0, mode="clip")


def grouped_gemm(call: GroupedGemm, gpu: Gpu, style: Style) -> Array:
    def launch_of(call: GroupedGemm) -> tuple[Launch, _Tiled]:
        tiled = _Tiled(call, group_tile_height(call.sizes["m"], call.sizes["g"]))
        # The batch pairs every tile with every matrix, and the selection picks one for each tile.
        gemm = Gemm(
            a=tiled.spread(call.a)[:, None],
            b=call.b,
            bias=call.bias,
            trans_b=call.trans_b,
            activation=call.activation,
            out_dtype=call.out_dtype,
            precision=call.precision,
        ).with_one_batch_rank()
        pairs = jnp.arange(tiled.most_tiles, dtype=jnp.int32) * call.sizes["g"] + tiled.groups
        selection = Selection(pairs, count=tiled.first_tiles[-1:])
        return Launch(StructuredGemm(gemm), gpu, style, selection), tiled

    def result(call: GroupedGemm, launch: Launch, tiled: _Tiled) -> Array:
        if launch.is_fused:
            return call.merge(tiled.gathered(launch.fused()))
        return call.finish(tiled.gathered(launch.raw()))

    def one_entry(call: GroupedGemm) -> Array:
        launch, tiled = launch_of(call)
        if launch.unchecked_scales:
            found = call.at_any_scale(lambda call: result(call, *launch_of(call)))
        else:
            found = result(call, launch, tiled)
        return _unspoilt(found, call, launch)

    return _over_batch(one_entry, call)


def grouped_outer(call: GroupedOuter, gpu: Gpu, style: Style) -> Array:
    style = dataclasses.replace(style, splits=False)

    def one_entry(call: GroupedOuter) -> Array:
        gemm, groups = call.one_group(), call.sizes["g"]
        tiled = _Tiled(call, plan_gemm(StructuredGemm(gemm), gpu, style).tiles.depth)
        a, b = (lax.collapse(tiled.spread(x), 0, 2) for x in (call.a, call.b))
        selection = Selection(jnp.zeros(groups, jnp.int32), bounds=tiled.first_tiles)
        launch = Launch(StructuredGemm(gemm.replace(a=a, b=b)), gpu, style, selection)
        assert launch.plan.tiles.depth == tiled.height
        found = launch.fused() if launch.is_fused else call.finish(launch.raw())
        return _unspoilt(found, call, launch)

    return _over_batch(one_entry, call)


def _unspoilt(result: Array, call: Grouped, launch: Launch) -> Array:
    if not launch.may_spoil:
        return result
    return lax.cond(jnp.isnan(result).any(), call.reference, lambda: result)


def _over_batch(compute: Callable[[G], Array], call: G) -> Array:
    """Computes one entry of the batch after another, since each may have its own groups."""
    batch = call.batch_shape

    def one_entry(index: Any) -> Array:
        def entry_of(x: Array) -> Array:
            own_batch = x.shape[: len(batch)]
            return x.reshape(-1, *x.shape[len(batch) :])[batch_entry(index, batch, own_batch)]

        return compute(jax.tree.map(entry_of, call))

    if math.prod(batch) == 1:
        return one_entry(0).reshape(call.shape)
    return lax.map(one_entry, jnp.arange(math.prod(batch), dtype=jnp.int32)).reshape(call.shape)
