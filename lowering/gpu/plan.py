"""Decides, from shapes and dtypes alone, how a gemm maps onto Hopper's tensor cores.

`wgmma` multiplies a *left* factor of 64 rows, from registers or shared memory, by a *right* factor
of 8 to 256 columns, from shared memory only. So only the left can be decoded on its way in, and
only the right can be narrow. Where that favours `b` on the left, the kernel forms the transpose.
"""

import dataclasses
import math

import numpy as np

from jblas.primitives.dtypes import BF16, E4M3, E5M2, F16, F32, INT8, INT32
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.storage import BlockScaled, Matrix

WGMMA_ROWS = 64
# The widest row that one swizzled copy can move.
SWIZZLE_BYTES = 128

_FEW = 64
_NARROW_COLUMNS = (8, 16, 32, 64)
_DEPTHS = (64, 128, 256)
_MAX_UNPROMOTED_DEPTH = 128
_RIGHT_STAGE_BYTES = 12 * 1024
_F32_PIECES = {"full": 3, "bf16x3": 2, "tf32": 2, "default": 2, "bf16": 1}


@dataclasses.dataclass(frozen=True)
class Factor:
    """An operand, and its contracted axis: -1 or -2."""

    matrix: Matrix
    k_axis: int

    @property
    def free_size(self) -> int:
        return self.matrix.shape[-3 - self.k_axis]

    @property
    def is_mx(self) -> bool:
        return isinstance(self.matrix, BlockScaled)

    @property
    def bits(self) -> int:
        x = self.matrix
        return x.format.bits if isinstance(x, BlockScaled) else 8 * x.dtype.itemsize

    def holds(self, dtype: np.dtype) -> bool:
        return not self.is_mx and self.matrix.dtype == dtype


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """What the tensor cores compute.

    Attributes:
      dtypes: the types in which the left and the right factor reach them.
      pieces: how many terms of those types each factor is the sum of.
      order: pieces i and j are multiplied if i + j is at most this.
      raw_dtype: the type of the whole sum.
    """

    dtypes: tuple[np.dtype, np.dtype]
    pieces: tuple[int, int]
    order: int
    raw_dtype: np.dtype

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The pieces to multiply, the smallest products first."""
        pairs = [(i, j) for i in range(self.pieces[0]) for j in range(self.pieces[1])]
        return sorted((pair for pair in pairs if sum(pair) <= self.order), key=sum, reverse=True)

    @property
    def is_split(self) -> bool:
        return self.pieces != (1, 1)

    @property
    def accumulator_dtype(self) -> np.dtype:
        return INT32 if self.dtypes[0] == INT8 else F32

    @property
    def promotes(self) -> bool:
        """Whether each step's sum leaves the tensor cores, which truncate as they accumulate."""
        is_fp8 = self.dtypes[0] in (E4M3, E5M2)
        return self.is_split or is_fp8 or self.accumulator_dtype != self.raw_dtype


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The work of one thread block.

    Attributes:
      consumers: the warpgroups that multiply. Each has 64 rows of the left factor.
      columns: of the right factor, which they share.
      depth: how much of the contraction one pipeline stage holds.
    """

    consumers: int
    columns: int
    depth: int

    @property
    def rows(self) -> int:
        return self.consumers * WGMMA_ROWS

    @property
    def is_narrow(self) -> bool:
        """Narrow tiles wait on memory, so several blocks should share a multiprocessor."""
        return self.columns <= _FEW


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that the kernel is specialised on, but for the epilogue.

    Attributes:
      swapped: whether `b` is the left factor.
      grid: the number of tiles along the batch, the left factor and the right.
      blocks: how many thread blocks share them.
    """

    left: Factor
    right: Factor
    swapped: bool
    arithmetic: Arithmetic
    tiles: Tiles
    grid: tuple[int, int, int]
    blocks: int


def plan_gemm(call: Gemm, multiprocessors: int) -> Plan:
    a, b = map(Factor, (call.a, call.b), call.k_axes)
    few = min(a.free_size, b.free_size) <= _FEW
    swapped = _b_goes_left(call, a, b, few)
    left, right = (b, a) if swapped else (a, b)
    arithmetic = _arithmetic(call, left, right, few)

    def grid(tiles: Tiles) -> tuple[int, int, int]:
        counts = -(-left.free_size // tiles.rows), -(-right.free_size // tiles.columns)
        return math.prod(call.batch_shape), *counts

    if few:
        options = _narrow_tiles(left, right, arithmetic, swapped)
    else:
        options = _wide_tiles(right, arithmetic)
    # The largest tiles that leave few multiprocessors idle.
    busy = (tiles for tiles in options if 4 * math.prod(grid(tiles)) >= 3 * multiprocessors)
    tiles = next(busy, options[-1])
    count = math.prod(grid(tiles))
    blocks = count if tiles.is_narrow else min(count, multiprocessors)
    return Plan(left, right, swapped, arithmetic, tiles, grid(tiles), blocks)


def _b_goes_left(call: Gemm, a: Factor, b: Factor, few: bool) -> bool:
    """XLA converts the right factor if it must, so the left is the one that would cost more."""
    if a.is_mx != b.is_mx:
        return b.is_mx
    if not few:
        a_is_ready, b_is_ready = (
            _allows_8_bit(call) or x.holds(_16_bit_dtype(call)) for x in (a, b)
        )
        if a_is_ready or b_is_ready:
            return not b_is_ready
    return b.free_size >= a.free_size


def _allows_8_bit(call: Gemm) -> bool:
    if call.mx_operands:
        return False
    # The fp8 instruction keeps only about 14 bits of its sums.
    is_fp8 = {call.a.dtype, call.b.dtype} <= {E4M3, E5M2}
    return call.raw_dtype == INT32 or (is_fp8 and call.precision not in ("full", "bf16x3"))


def _16_bit_dtype(call: Gemm) -> np.dtype:
    # fp8 widens to float16 in one instruction.
    return F16 if call.factor_dtype in (F16, E4M3, E5M2) else BF16


def _arithmetic(call: Gemm, left: Factor, right: Factor, few: bool) -> Arithmetic:
    # The 8-bit instructions need k contiguous. Transposing a weight pays only with many rows.
    if _allows_8_bit(call) and (left.k_axis == -1 or not few):
        return Arithmetic((left.matrix.dtype, right.matrix.dtype), (1, 1), 0, call.raw_dtype)
    dtype = _16_bit_dtype(call)
    most = _F32_PIECES["full" if call.mx_operands else call.precision]

    def pieces(x: Factor) -> int:
        if x.holds(F16) and dtype == BF16:
            return min(most, 2)
        return most if x.holds(F32) else 1

    return Arithmetic((dtype, dtype), (pieces(left), pieces(right)), most - 1, call.raw_dtype)


def _wide_tiles(right: Factor, arithmetic: Arithmetic) -> list[Tiles]:
    depth = SWIZZLE_BYTES // arithmetic.dtypes[0].itemsize
    # Promotion holds two sums in registers, which leaves room for half the columns.
    widths = (128,) if arithmetic.promotes or right.free_size <= 128 else (256, 128)
    return [Tiles(2, columns, depth) for columns in widths]


def _narrow_tiles(
    left: Factor, right: Factor, arithmetic: Arithmetic, swapped: bool
) -> list[Tiles]:
    # Rows of the result leave through a swizzled copy, which needs 32 bytes.
    needed = min(max(right.free_size, 1 if swapped else 16), _FEW)
    columns = next(width for width in _NARROW_COLUMNS if width >= needed)
    right_bytes = columns * arithmetic.pieces[1] * arithmetic.dtypes[1].itemsize
    limits = [8 * SWIZZLE_BYTES // left.bits, _RIGHT_STAGE_BYTES // right_bytes]
    if arithmetic.promotes:
        limits.append(_MAX_UNPROMOTED_DEPTH)
    if isinstance(left.matrix, BlockScaled) and left.matrix.matrix_axis != left.k_axis:
        limits.append(SWIZZLE_BYTES)  # Each byte is then one step along k.
    depth = max((depth for depth in _DEPTHS if depth <= min(limits)), default=_DEPTHS[0])
    counts = (1,) if left.free_size <= WGMMA_ROWS else (2, 1)
    return [Tiles(consumers, columns, depth) for consumers in counts]
