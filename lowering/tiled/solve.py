"""The solve family: substitution within each panel, then a product to update what follows it.

Indices count in the order of substitution, so a backward solve counts from the end.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.lowering.tiled.sweep import COLUMNS, ROWS, Platform, Read, Sweep, Write, loop, run
from jblas.lowering.tiled.tile import Tile
from jblas.primitives.product import Product
from jblas.primitives.solve import Solve
from jblas.primitives.structure import BAND, GENERAL, Structure

PANEL = 128
# The panels of a stage share one loop, and so the size of their updates. With four stages these
# are a quarter larger than they need be, and each stage compiles a kernel.
_MOST_STAGES, _LEAST_PANELS = 4, 8


@dataclasses.dataclass(frozen=True)
class Panels:
    call: Solve

    @property
    def order(self) -> int:
        return self.call.sizes["n"]

    @property
    def width(self) -> int:
        return min(PANEL, self.order)

    @property
    def is_forward(self) -> bool:
        return (self.call.structure.uplo == "L") != self.call.transposed

    @property
    def bandwidth(self) -> int:
        structure = self.call.structure
        return sum(structure.bands) if structure.storage == BAND else self.order

    def stages(self) -> list[tuple[int, int, int]]:
        """Returns each one's first panel, one past its last, and the length of its updates."""
        panels = -(-self.order // self.width)
        is_narrow = 2 * self.bandwidth <= self.order
        count = 1 if is_narrow else max(1, min(_MOST_STAGES, panels // _LEAST_PANELS))
        ends = [panels * i // count for i in range(count + 1)]
        return [
            (first, end, min(self.bandwidth, self.order - (first + 1) * self.width))
            for first, end in itertools.pairwise(ends)
        ]

    def place(self, first: Array, length: int) -> tuple[Array, Array]:
        """Returns the start of a range that is moved to fit, and which of it is from `first` on."""
        fitted = jnp.minimum(first, self.order - length)
        is_wanted = fitted + lax.iota(np.int32, length) >= first
        if self.is_forward:
            return fitted, is_wanted
        return self.order - length - fitted, is_wanted[::-1]

    def block(self, equations: Array, unknowns: Array, shape: tuple[int, int]) -> Array:
        """Returns part of the system's matrix or, if the call is transposed, the transpose."""
        structure, a = self.call.structure, self.call.a
        if self.call.transposed:
            return structure.window(a, (unknowns, equations), shape[::-1])
        return structure.window(a, (equations, unknowns), shape)

    def update(self, a: Array, solved: Array, later: Array) -> Product:
        """The call that takes a panel's share from the later right-hand sides."""
        return Product(
            a=a,
            x=-solved,
            c=later,
            structure=Structure(GENERAL),
            layout="rn",
            transposed=self.call.transposed,
            precision=self.call.precision,
            backend=self.call.backend,
            out_dtype=later.dtype,
        )


def solve(call: Solve, platform: Platform, multiply: Callable[[Product], Array]) -> Array:
    panels, dtype = Panels(call), call.raw_dtype
    width, rows = panels.width, call.as_rows(call.x).astype(dtype)
    batch = jnp.broadcast_shapes(call.a.shape[: -len(call.structure.axes)], rows.shape[:-2])
    substitute = jax.jit(lambda table, rows: _substitute(panels, table, rows, platform))

    def solve_panel(reach: int, panel: Array, rows: Array) -> Array:
        start, is_unsolved = panels.place(panel * width, width)
        block = panels.block(start, start, (width, width)).astype(dtype)
        # The last panel may overlap the one before it, for which it then has the identity.
        is_live = lax.expand_dims(is_unsolved[:, None] & is_unsolved[None, :], range(len(batch)))
        identity = lax.expand_dims(jnp.eye(width, dtype=dtype), range(len(batch)))
        table = jnp.where(is_live, block if call.transposed else block.mT, identity)
        solved = substitute(table, lax.dynamic_slice_in_dim(rows, start, width, -1))
        rows = lax.dynamic_update_slice_in_dim(rows, solved, start, -1)
        if not reach:
            return rows
        after, is_later = panels.place((panel + 1) * width, reach)
        later = lax.dynamic_slice_in_dim(rows, after, reach, -1)
        updated = multiply(panels.update(panels.block(after, start, (reach, width)), solved, later))
        updated = jnp.where(lax.expand_dims(is_later, range(rows.ndim - 1)), updated, later)
        return lax.dynamic_update_slice_in_dim(rows, updated, after, -1)

    rows = jnp.broadcast_to(rows, (*batch, *rows.shape[-2:]))
    for first, end, reach in panels.stages():
        rows = loop(first, end, functools.partial(solve_panel, reach), rows)
    return call.finish(call.from_rows(rows))


def _substitute(panels: Panels, table: Array, rows: Array, platform: Platform) -> Array:
    """Solves for each row. Row k of `table` has the coefficients of unknown k."""
    width, sign = panels.width, 1 if panels.is_forward else -1

    def unknown(step: Any) -> Array:
        step = jnp.minimum(step, np.int32(width - 1))
        return step if panels.is_forward else width - 1 - step

    def visit(tile: Tile) -> None:
        columns = tile.positions(COLUMNS)

        def eliminate(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # The next row is fetched first, as each step waits for the one before.
            following = tile.table_row("table", unknown(step + 1))
            x, coefficients = state[0], tile.spread(state[1], COLUMNS)
            distance = sign * (columns - unknown(step))
            side, pivot = (
                tile.reduce(jnp.sum, jnp.where(distance == 0, v, 0), COLUMNS)
                for v in (x, coefficients)
            )
            solved = tile.spread(side / pivot, ROWS)
            is_changed = distance > 0
            if panels.bandwidth < width:
                is_changed &= distance <= panels.bandwidth
            x = jnp.where(is_changed, x - solved * coefficients, x)
            return jnp.where(distance == 0, solved, x), following

        start = tile.read("rows"), tile.table_row("table", unknown(0))
        tile.write("solved", loop(0, width, eliminate, start)[0])

    sweep = Sweep(
        name="substitute",
        batch=rows.shape[:-2],
        shape=(rows.shape[-2], width),
        reads={"table": Read(table, "kc"), "rows": Read(rows, "rc")},
        writes={"solved": Write(rows.dtype, "rc", over="rows")},
        visit=visit,
        reduces=COLUMNS,
        grain=PANEL,
    )
    return run(sweep, platform)["solved"]
