"""How a GPU cuts a sweep into tiles, and a tile among the threads of a block."""

import dataclasses
import math

from jblas.lowering.tiled.sweep import COLUMNS, ROWS, Runs, Sweep, Tiling, is_matrix
from jblas.primitives.dtypes import real_dtype

WARPS, LANES = 4, 32
ACCESS_BYTES = 16

# Enough blocks that the last wave of them is a small part of the time, on the largest GPU.
_ENOUGH_BLOCKS = 4096
# A block adds up at least so many terms, so that its piece of the sum is 1/128 of what it read.
_LEAST_TERMS = 128
# The kernels whose tiles span an axis compute much for each entry, and so need registers.
_MOST_SPANNING_ENTRIES = 32
# In a transposition, a warp takes 8 columns of 4 rows, and so whole sectors on both sides.
_TRANSPOSING_LANES = 8


@dataclasses.dataclass(frozen=True)
class ThreadTiling(Tiling):
    """A tile repeats a base, which has `run` neighbours in a row for each lane of each warp."""

    warps: tuple[int, int]
    lanes: tuple[int, int]
    run: int

    @property
    def base(self) -> tuple[int, int]:
        return _base(self.warps, self.lanes, self.run)

    @property
    def blocks(self) -> int:
        return self.sweep.entries * self.count(1 - self.sweep.step_axis) * self.chunks


def _base(warps: tuple[int, int], lanes: tuple[int, int], run: int) -> tuple[int, int]:
    return warps[ROWS] * lanes[ROWS], warps[COLUMNS] * lanes[COLUMNS] * run


def _even(size: int, most: int) -> int:
    """The least part that cuts `size` into as few as `most` does."""
    return -(-size // -(-size // most))


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()


def choose_tiling(sweep: Sweep, thread_bytes: int) -> ThreadTiling:
    """Returns tiles for which each thread has about `thread_bytes` on their way at once."""
    rows, columns = sweep.shape
    matrices = [view for view in sweep.views if is_matrix(view)]
    itemsize = max(real_dtype(view.dtype).itemsize for view in matrices or sweep.views)
    is_aligned = all(view.axes == "rc" for view in matrices)
    run = math.gcd(columns, ACCESS_BYTES // itemsize) if is_aligned else 1
    # A thread holds a quarter of each column that a tile spans.
    run = min(run, 4) if sweep.grain and sweep.reduces == ROWS else run

    across = _TRANSPOSING_LANES if any(view.axes == "cr" for view in matrices) else LANES
    across = min(across, _power_of_two(columns / run))
    if sweep.grain and sweep.reduces == COLUMNS:
        across = min(across, sweep.grain // run)
    elif sweep.grain:
        across = max(across, LANES * WARPS // sweep.grain)
    lanes = LANES // across, across
    down = min(WARPS, _power_of_two(rows / lanes[ROWS]))
    # Few rows that are to be added up had better be in one thread.
    is_flat = ROWS in (sweep.sums, sweep.reduces) and rows <= 32 and columns >= 4 * LANES * run
    down = WARPS if sweep.grain else 1 if is_flat else down
    warps = down, WARPS // down

    base = _base(warps, lanes, run)
    # A band's vectors are matrices too, but come from the cache.
    streams = [
        x for x in sweep.reads.values() if is_matrix(x) and 2 * x.array.size > rows * columns
    ]
    read = sum(view.dtype.itemsize for view in streams)
    # Each load takes a register or more, however narrow it is.
    most = 32 if itemsize * run == 2 else 16
    repeats = min(most, max(1, thread_bytes // (max(read, itemsize) * run)))
    # An entry that is loaded alone also has an address and a mask of its own.
    repeats = min(repeats, _MOST_SPANNING_ENTRIES // max(run, 2)) if sweep.grain else repeats
    needed = [-(-size // edge) for size, edge in zip(sweep.shape, base, strict=True)]
    down, along = _arrange(sweep, repeats, needed, base)
    tiling = ThreadTiling(sweep, (down * base[ROWS], along * base[COLUMNS]), 1, warps, lanes, run)
    if sweep.sums is None:
        return tiling
    steps = max(tiling.blocks // _ENOUGH_BLOCKS, -(-_LEAST_TERMS // tiling.tile[sweep.sums]))
    return dataclasses.replace(tiling, steps=min(steps, tiling.count(sweep.sums)))


def _arrange(sweep: Sweep, repeats: int, needed: list[int], base: tuple[int, int]) -> list[int]:
    """Returns how often the base repeats along each axis."""
    if sweep.grain:
        assert sweep.reduces is not None
        whole = needed[sweep.reduces]
        other = min(needed[1 - sweep.reduces], max(1, repeats // whole))
        return [whole, other] if sweep.reduces == ROWS else [other, whole]
    if sweep.reduces == COLUMNS and sweep.sums is not None:
        # Each row of each tile costs shuffles and a store, which a wide tile shares out.
        along = max(1, 2 * _LEAST_TERMS // base[COLUMNS])
    elif sweep.sums == ROWS:
        along = max(1, _LEAST_TERMS // base[COLUMNS])
    elif any(view.axes == "c" or isinstance(view.axes, Runs) for view in sweep.reads.values()):
        # The rows of a tile share a line.
        along = max(1, repeats // 4)
    else:
        along = repeats
    down = max(1, repeats // min(along, needed[COLUMNS]))
    down = _even(needed[ROWS], down)
    return [down, _even(needed[COLUMNS], max(1, repeats // down))]
