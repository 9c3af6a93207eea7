"""The schedules of grouped products, whose tables XLA makes from the group sizes.

A visit pairs a group with a tile that holds some of its rows. The grid has room for the most visits
that any sizes need. The groups are the last batch axis of the gemm.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jblas.lowering.batches import batch_entry
from jblas.lowering.tpu.schedules import IN_ORDER, PARALLEL, Schedule, Step, Term, blocks


@dataclasses.dataclass(frozen=True)
class ByGroup(Schedule):
    """`offsets` is from `Grouped.offsets`."""

    offsets: Array

    @property
    def groups(self) -> int:
        return self.offsets.shape[-1] - 1

    @property
    def visits(self) -> int:
        raise NotImplementedError

    @property
    def outer_batch(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.problem.gemm.batch_shape[:-1], self.offsets.shape[:-1])

    @property
    def share_of_work(self) -> float:
        return 1 / self.groups

    def tables(self) -> list[Array]:
        """Each visit's group and tile, and the start and end of the group's rows in that tile."""
        tables = jax.vmap(self._tables)(self.offsets.reshape(-1, self.groups + 1))
        return [table.ravel().astype(jnp.int32) for table in tables]

    def _tables(self, offsets: Array) -> list[Array]:
        raise NotImplementedError

    def _list_visits(self, offsets: Array, height: int, least: int) -> tuple[list[Array], Array]:
        """Returns the tables, with `least` visits for an empty group, and how many are unused."""
        starts, ends = offsets[:-1], offsets[1:]
        first = jnp.minimum(starts, offsets[-1] - 1).clip(0) // height
        counts = jnp.where(ends > starts, (ends - 1) // height - first + 1, least)
        totals = jnp.cumsum(counts)
        unused = self.visits - totals[-1]
        turns = jnp.arange(self.visits) - unused
        group = jnp.searchsorted(totals, turns.clip(0), "right").clip(max=self.groups - 1)
        tile = first[group] + turns.clip(0) - (totals - counts)[group]
        rows = [jnp.where(turns < 0, 0, x[group] - tile * height) for x in (starts, ends)]
        return [group, tile, *rows], unused

    def _place(self, batch: Any, visit: Any) -> Any:
        return batch_entry(batch, self.outer_batch, self.offsets.shape[:-1]) * self.visits + visit


@dataclasses.dataclass(frozen=True)
class GroupsOfRows(ByGroup):
    """Each visit stores its group's rows. A tile's visits are adjacent, so it stays in VMEM."""

    semantics = PARALLEL, PARALLEL, IN_ORDER, IN_ORDER

    @property
    def result_batch(self) -> tuple[int, ...]:
        return *self.outer_batch, 1

    @property
    def visits(self) -> int:
        return self.count("m") + min(self.groups, self.problem.gemm.sizes["m"]) - 1

    @property
    def grid(self) -> tuple[int, ...]:
        return math.prod(self.outer_batch), self.count("n"), self.visits, self.count("k")

    def _tables(self, offsets: Array) -> list[Array]:
        (group, tile, *rows), unused = self._list_visits(offsets, self.tiles.m, 0)
        # Unused visits clear the tiles past the last group.
        reached, last = (offsets[-1] - 1) // self.tiles.m + 1, self.count("m") - 1
        to_go = unused - 1 - jnp.arange(self.visits)
        clears = (to_go >= 0) & (reached <= last)
        return [group, jnp.where(clears, jnp.minimum(reached + to_go, last), tile), *rows]

    def step(self, ids: Sequence[Any], tables: Sequence[Any]) -> Step:
        batch, n, visit, k = ids
        place, last = self._place(batch, visit), self.count("k") - 1
        group, m, start, end = (table[place] for table in tables)
        is_new = (visit == 0) | (tables[1][jnp.maximum(place - 1, 0)] != m)
        works = start < end
        return Step(
            blocks(batch * self.groups + group, m, n, jnp.where(works, k, 0)),
            self.terms(k, works),
            starts=(k == 0) & (works | is_new),
            ends=(k == last) & (works | is_new),
            rows=(start, end),
            is_new=is_new,
        )


@dataclasses.dataclass(frozen=True)
class GroupsOfTerms(ByGroup):
    """The groups cut the contraction, and each sums its visits into a result of its own."""

    semantics = PARALLEL, PARALLEL, PARALLEL, IN_ORDER

    @property
    def result_batch(self) -> tuple[int, ...]:
        return *self.outer_batch, self.groups

    @property
    def visits(self) -> int:
        return self.count("k") + self.groups - 1

    @property
    def grid(self) -> tuple[int, ...]:
        return math.prod(self.outer_batch), self.count("m"), self.count("n"), self.visits

    def _tables(self, offsets: Array) -> list[Array]:
        return self._list_visits(offsets, self.tiles.k, 1)[0]

    def step(self, ids: Sequence[Any], tables: Sequence[Any]) -> Step:
        batch, m, n, visit = ids
        place, is_first, is_last = self._place(batch, visit), visit == 0, visit == self.visits - 1
        group, k, start, end = (table[place] for table in tables)
        is_whole = (start <= 0) & (end >= self.tiles.k)
        return Step(
            blocks(batch * self.groups + group, m, n, k),
            [Term(is_whole), Term(~is_whole & (start < end), (start, end))],
            starts=is_first | (tables[0][jnp.where(is_first, place, place - 1)] != group),
            ends=is_last | (tables[0][jnp.where(is_last, place, place + 1)] != group),
        )
