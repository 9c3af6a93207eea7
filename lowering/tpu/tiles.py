"""Tile sizes: as large as the roofline asks and VMEM allows."""

import dataclasses
import math

import numpy as np
from jax.experimental import pallas as pl

from jblas.lowering.structured import StructuredGemm
from jblas.lowering.tpu.mxu import is_one_pass
from jblas.lowering.tpu.support import LANES, SUBLANES
from jblas.primitives.dtypes import F16
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.storage import BlockScaled, Matrix

# Three quarters of a v5p or 7x core's VMEM, the smallest among the chips that are taken.
VMEM_BUDGET = 48 << 20

_WORD_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Tiles:
    """One grid step multiplies an `[m, k]` tile by a `[k, n]` tile."""

    m: int
    n: int
    k: int

    def shape(self, axes: str) -> tuple[int, int]:
        """Returns the extents along two named axes, such as "km"."""
        return getattr(self, axes[0]), getattr(self, axes[1])

    @property
    def swapped(self) -> "Tiles":
        return Tiles(self.n, self.m, self.k)


# Each list starts with the most preferred, and its last entry fits the budget for any call.
#
# A square bfloat16 tile of edge t does t / 2 flops for each byte that it reads, and the chips
# need from 190 (v5p) to 560 (v6e) to keep their matrix units busy. Six passes over float32 need
# only a third of that edge, so they always take the last entry.
MANY_ROWS = (Tiles(1024, 1024, 1024), Tiles(1024, 1024, 512), Tiles(512, 512, 512))
# Memory bounds these whatever the tile. Each step streams megabytes of the large operand to hide
# its fixed cost, in strips narrow enough that both cores of a v5p get some.
FEW_ROWS = (Tiles(128, 512, 4096), Tiles(128, 512, 2048))
FEW_COLUMNS = tuple(tiles.swapped for tiles in FEW_ROWS)
# The tiles of a symmetric or triangular factor are square.
SQUARE_LEFT = (Tiles(1024, 1024, 1024), Tiles(512, 1024, 512), Tiles(512, 512, 512))
SQUARE_RIGHT = tuple(tiles.swapped for tiles in SQUARE_LEFT)
# A tile on the border of two groups is multiplied twice, so it is short along the rows.
LARGE_GROUPS = (Tiles(512, 1024, 1024), Tiles(512, 512, 512))
GROUP_SUMS = (Tiles(1024, 1024, 512), Tiles(512, 512, 512))


def shipped_for(problem: StructuredGemm) -> tuple[Tiles, ...]:
    (m, n, _), few = problem.gemm.mnk, FEW_ROWS[0].m
    if problem.factor.uplo:
        return SQUARE_LEFT if problem.side == "a" else SQUARE_RIGHT
    if problem.result.is_mirrored or min(m, n) > few:
        return MANY_ROWS
    return FEW_ROWS if m <= few else FEW_COLUMNS


def for_groups_of(rows: int) -> tuple[Tiles, ...]:
    return FEW_ROWS if rows <= 2 * FEW_ROWS[0].m else LARGE_GROUPS


def choose_tiles(
    problem: StructuredGemm, factor_dtype: np.dtype, shipped: tuple[Tiles, ...]
) -> Tiles:
    *preferred, smallest = (_shrink_to_call(tiles, problem) for tiles in shipped)
    if not is_one_pass(problem.gemm, factor_dtype):
        return smallest
    fitting = (t for t in preferred if vmem_bytes(problem, t, factor_dtype) <= VMEM_BUDGET)
    return next(fitting, smallest)


def vmem_bytes(problem: StructuredGemm, tiles: Tiles, factor_dtype: np.dtype) -> int:
    """Estimates a step's VMEM, as if the compiler kept each intermediate tile whole."""
    call = problem.gemm

    def factor_bytes(x: Matrix) -> float:
        if isinstance(x, BlockScaled):
            stored, codes = (x.format.block_bytes + 1) / x.format.block, _WORD_BYTES
        else:
            stored, codes = x.dtype.itemsize, _WORD_BYTES if x.dtype == F16 else 0
        # The tile is widened to be converted or masked, and then narrowed or split in three.
        return 2 * stored + codes + _WORD_BYTES + 1.5 * factor_dtype.itemsize

    # Windows are double-buffered. The three words are the sum, the product and the epilogue.
    result_bytes = 2 * written_dtype(call).itemsize + 3 * _WORD_BYTES
    if call.c is not None:
        result_bytes += 2 * call.c.dtype.itemsize
    factors = tiles.k * (tiles.m * factor_bytes(call.a) + tiles.n * factor_bytes(call.b))
    factors *= 2 if problem.second else 1
    if problem.factor.is_mirrored:
        # A tile on the diagonal is transposed.
        factors += tiles.k**2 * _WORD_BYTES
    bias = 2 * SUBLANES * tiles.n * _WORD_BYTES
    return int(factors + tiles.m * tiles.n * result_bytes + bias)


def written_dtype(call: Gemm) -> np.dtype:
    """The type that the kernel writes. Mosaic has no float16, so XLA rounds to that."""
    return call.epilogue_dtype if call.out_dtype == F16 else call.out_dtype


def _shrink_to_call(tiles: Tiles, problem: StructuredGemm) -> Tiles:
    """Keeps the number of steps along each axis and evens them out, so little hangs over."""

    def edge(axis: str) -> int:
        # Square tiles stay square, with both edges in whole lanes.
        is_square = problem.result.is_mirrored or (problem.factor.uplo and problem.side == "a")
        size, unit = (
            problem.gemm.sizes[axis],
            LANES if is_square else _alignment(problem.gemm, axis),
        )
        steps = pl.cdiv(size, getattr(tiles, axis))
        return pl.cdiv(size, steps * unit) * unit

    return Tiles(*map(edge, "mnk"))


def _alignment(call: Gemm, axis: str) -> int:
    """Returns the least extent along an axis that fills whole registers in every operand."""
    units = []
    for name, axes in call.raw_axes().items():
        x = getattr(call, name)
        if isinstance(x, BlockScaled) and axes[x.matrix_axis] == axis:
            # Whole sublanes of scales, and whole registers of packed bytes.
            size = LANES if x.matrix_axis == -1 else SUBLANES * _WORD_BYTES
            blocks = math.lcm(SUBLANES, size // math.gcd(size, x.format.block_bytes))
            units.append(blocks * x.format.block)
    if units:
        return math.lcm(*units)
    if axis != "m" or call.trans_a != "N" or isinstance(call.a, BlockScaled):
        return LANES
    dtypes = [call.out_dtype, *(x.dtype for x in (call.a, call.c) if x is not None)]
    # A register packs the rows of narrow types, and bfloat16 may be what is multiplied.
    return SUBLANES * _WORD_BYTES // min(2, *(dtype.itemsize for dtype in dtypes))
