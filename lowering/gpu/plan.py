"""Decides, from shapes and dtypes alone, how a product is cut up among a GPU's multiprocessors."""

import dataclasses
import math
from collections.abc import Iterator

from jblas.lowering.gpu.arithmetic import (
    FEW_LINES,
    FP8,
    MMA,
    TCGEN05,
    Arithmetic,
    Factor,
    b_goes_left,
    choose_arithmetic,
)
from jblas.lowering.gpu.support import Gpu
from jblas.lowering.structured import StructuredGemm
from jblas.primitives.dtypes import F64
from jblas.primitives.mx.storage import BlockScaled

WARPGROUP_LINES = 64
# The widest row that one swizzled copy can move.
SWIZZLE_BYTES = 128

_NARROW_COLUMNS = (8, 16, 32, 64)
_NARROW_DEPTHS = (256, 128, 64)
_MAX_UNPROMOTED_DEPTH = 128
_NARROW_RIGHT_BYTES = 12 * 1024
# Up to this depth, the epilogue is a large enough share of a tile's time to be worth hiding.
_SHALLOW = 2048
_LEAST_SPLIT_DEPTH = 1024
_BUSY_ENOUGH = 0.75


@dataclasses.dataclass(frozen=True)
class Style:
    """The choices that only a timing can settle. None leaves one to a rule of thumb."""

    instruction: str
    clusters: bool = True
    alternates: bool | None = None
    splits: bool = True
    most_consumers: int = 4


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The work of one cluster of thread blocks.

    Attributes:
      consumers: the warpgroups of a block that own sums.
      columns: of the right factor.
      depth: how much of the contraction one stage of the ring holds.
      lines: of the left factor, for each consumer.
      cluster: how many blocks, one below the other, share each copy of the right factor.
      alternates: whether the consumers take whole tiles in turn, so that one multiplies while the
        other finishes. Otherwise they share each tile.
    """

    consumers: int
    columns: int
    depth: int
    lines: int = WARPGROUP_LINES
    cluster: int = 1
    alternates: bool = False

    @property
    def sharers(self) -> int:
        """How many consumers read each stage."""
        return 1 if self.alternates else self.consumers

    @property
    def rows(self) -> int:
        return self.cluster * self.sharers * self.lines


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that the kernel is specialised on, but for structure and the epilogue.

    Attributes:
      swapped: whether `b` is the left factor.
      entries: how many matrices the result has.
      splits: into how many parts the contraction is cut. XLA adds up their sums.
    """

    gpu: Gpu
    instruction: str
    left: Factor
    right: Factor
    swapped: bool
    arithmetic: Arithmetic
    entries: int
    tiles: Tiles = Tiles(1, 8, 64)
    splits: int = 1

    @property
    def is_narrow(self) -> bool:
        """Whether the right factor is one narrow tile, so that reading the left is all the work."""
        return self.right.lines <= FEW_LINES

    @property
    def converts_in_registers(self) -> bool:
        """Whether the consumers can convert the left factor. If not, XLA does."""
        if self.instruction == TCGEN05 or self.arithmetic.dtypes[0].itemsize != 2:
            return False
        # Ampere cannot convert plain fp8, nor `cp.async` move rows of 6-bit blocks.
        return self.gpu.has_tma or not (self.left.bits == 6 or any(map(self.left.holds, FP8)))

    @property
    def takes_any_scale(self) -> bool:
        """Whether the kernel itself is right at every MX scale of the left factor."""
        x = self.left.matrix
        has_exponents = isinstance(x, BlockScaled) and not x.format.scale_format
        is_decoded = self.converts_in_registers and self.left.has_blocks_along_k
        return has_exponents and is_decoded and self.is_narrow

    @property
    def grid(self) -> tuple[int, int]:
        """The number of tiles along the left factor and along the right."""
        return -(-self.left.lines // self.tiles.rows), -(-self.right.lines // self.tiles.columns)

    @property
    def depth(self) -> int:
        return self.left.matrix.shape[self.left.k_axis]

    @property
    def steps(self) -> int:
        return -(-self.depth // self.tiles.depth)

    @property
    def jobs(self) -> int:
        return self.entries * self.splits * math.prod(self.grid)

    @property
    def blocks_per_multiprocessor(self) -> int:
        is_small = self.is_narrow and self.tiles.consumers == 1 and not self.arithmetic.is_split
        return 2 if is_small and not self.gpu.has_little_shared_memory else 1

    @property
    def workers(self) -> int:
        """How many clusters the GPU runs at once."""
        blocks = self.gpu.multiprocessors * self.blocks_per_multiprocessor
        return max(1, blocks // self.tiles.cluster)

    @property
    def busy_share(self) -> float:
        return self.jobs / (-(-self.jobs // self.workers) * self.workers)


def plan_gemm(problem: StructuredGemm, gpu: Gpu, style: Style, entries: int | None = None) -> Plan:
    """Takes the largest tiles and the fewest splits that leave few multiprocessors idle."""
    call, instruction = problem.gemm, style.instruction
    a, b = map(Factor, (call.a, call.b), call.k_axes)
    swapped = b_goes_left(problem, instruction)
    left, right = (b, a) if swapped else (a, b)
    arithmetic = choose_arithmetic(call, left, right, instruction)
    entries = entries or math.prod(call.batch_shape)
    base = Plan(gpu, instruction, left, right, swapped, arithmetic, entries)

    options = _narrow_tiles(base, style) if base.is_narrow else _wide_tiles(base, style)
    plans = [dataclasses.replace(base, tiles=tiles) for tiles in options]
    if style.splits and base.is_narrow:
        plans = [split for plan in plans for split in _with_splits(plan)]
    elif style.splits and 2 * plans[-1].jobs <= plans[-1].workers:
        # Partial sums of wide tiles are large, so these are split only if the GPU is half idle.
        plans = list(_with_splits(plans[-1]))
    busy = (plan for plan in plans if plan.busy_share >= _BUSY_ENOUGH)
    return next(busy, None) or max(plans, key=lambda plan: plan.busy_share)


def group_tile_height(rows: int, groups: int) -> int:
    """The rows in each tile of a grouped product. Small groups should seldom need two tiles."""
    mean = -(-rows // groups)
    if 2 * mean > FEW_LINES and rows > FEW_LINES:
        return 256 if mean >= 1024 else 128
    return next(height for height in _NARROW_COLUMNS if height >= min(rows, 2 * mean))


def _with_splits(plan: Plan) -> Iterator[Plan]:
    for splits in range(1, max(1, min(plan.depth // _LEAST_SPLIT_DEPTH, plan.workers)) + 1):
        if (splits - 1) * -(-plan.steps // splits) < plan.steps:
            yield dataclasses.replace(plan, splits=splits)


def _wide_tiles(plan: Plan, style: Style) -> list[Tiles]:
    arithmetic, dtype = plan.arithmetic, plan.arithmetic.dtypes[0]
    depth = 8 * SWIZZLE_BYTES // (plan.left.bits if arithmetic.block_scaled else 8 * dtype.itemsize)
    # Promotion holds two sums, and scales share tensor memory with the sums.
    is_crowded = arithmetic.promotes or arithmetic.block_scaled or dtype == F64
    widths = (128,) if is_crowded or plan.right.lines <= 128 else (256, 128)
    if plan.instruction == TCGEN05:
        return [Tiles(1, columns, depth, lines=128) for columns in widths]
    if plan.instruction == MMA:
        # Both factors pass through registers.
        columns = 32 if _is_cramped(plan) else 64 if is_crowded else 128
        return [Tiles(2, columns, _fitted(plan, depth))]

    def arranged(columns: int) -> Tiles:
        tiles = Tiles(2, columns, depth)
        alternates = style.alternates
        if alternates is None:
            jobs = dataclasses.replace(plan, tiles=tiles).jobs
            alternates = plan.depth <= _SHALLOW and jobs > plan.gpu.multiprocessors
        # A consumer that converts or promotes leaves gaps, which only the other can fill.
        never_pauses = plan.left.holds(dtype) and not arithmetic.promotes
        tiles = dataclasses.replace(tiles, alternates=alternates and never_pauses)
        row_tiles = -(-plan.left.lines // tiles.rows)
        wastes_little = row_tiles % 2 == 0 or row_tiles > 16
        return dataclasses.replace(tiles, cluster=2 if style.clusters and wastes_little else 1)

    return [arranged(columns) for columns in widths]


def _fitted(plan: Plan, depth: int) -> int:
    """Halves the depth where two stages of a float32 left factor would not fit."""
    is_bulky = plan.left.bits == 32 and plan.converts_in_registers
    return min(depth, 32) if is_bulky and plan.gpu.has_little_shared_memory else depth


def _is_cramped(plan: Plan) -> bool:
    """Whether two stages of pieces fit only with smaller tiles, as the depth cannot be halved."""
    return plan.arithmetic.is_split and plan.gpu.has_little_shared_memory and plan.left.bits != 32


def _narrow_tiles(plan: Plan, style: Style) -> list[Tiles]:
    left, arithmetic = plan.left, plan.arithmetic
    # Rows of the result leave through a swizzled copy, which needs 32 bytes.
    needed = max(plan.right.lines, 1 if plan.swapped and plan.gpu.has_tma else 16)
    columns = next(width for width in _NARROW_COLUMNS if width >= needed)
    right_bytes = columns * arithmetic.pieces[1] * arithmetic.dtypes[1].itemsize
    left_bits = left.bits if plan.converts_in_registers else 8 * arithmetic.dtypes[0].itemsize
    limits = [8 * SWIZZLE_BYTES // left_bits, _NARROW_RIGHT_BYTES // right_bytes]
    if arithmetic.promotes:
        limits.append(_MAX_UNPROMOTED_DEPTH)
    if left.is_mx and not left.has_blocks_along_k:
        # Each byte is then one step along k, and the decoded tile takes shared memory too.
        limits.append(SWIZZLE_BYTES // (2 if plan.gpu.has_little_shared_memory else 1))
    least = SWIZZLE_BYTES // arithmetic.dtypes[0].itemsize
    depth = _fitted(plan, max([least, *(d for d in _NARROW_DEPTHS if d <= min(limits))]))
    # Decoding is bound by instructions, which four warpgroups issue best. They have few registers.
    is_light = columns <= 16 and not arithmetic.is_split and not plan.gpu.has_little_shared_memory
    decodes = left.has_blocks_along_k and plan.converts_in_registers
    most = min(style.most_consumers, 4 if decodes and is_light else 1 if _is_cramped(plan) else 2)
    counts = [n for n in (4, 2) if n <= most and left.lines > n // 2 * WARPGROUP_LINES]
    return [Tiles(consumers, columns, depth) for consumers in (*counts, 1)]
