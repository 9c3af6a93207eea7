"""Decides which operand goes to which side of the tensor cores, and in what types.

The *left* factor has 64 lines for each warpgroup, and can be converted in registers on its way in.
The *right* factor has 8 to 256 lines, and goes in as it is. So the left is the operand that costs
more to convert, and only the right can be narrow. If `b` goes left, the kernel forms the transpose.
"""

import dataclasses

import numpy as np

from jblas.lowering.structured import StructuredGemm
from jblas.primitives.dtypes import BF16, E4M3, E5M2, F16, F32, F64, INT8, INT32, compute_dtype
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.storage import BlockScaled, Matrix

# The tensor-core instructions: Hopper's, the one that every GPU since Ampere has, and Blackwell's.
WGMMA, MMA, TCGEN05 = "wgmma", "mma", "tcgen05"

FEW_LINES = 64
FP8 = (E4M3, E5M2)
_F32_PIECES = {"full": 3, "bf16x3": 2, "tf32": 2, "default": 2, "bf16": 1}
# The pairs of formats that `tcgen05` scales by itself.
_SCALED_NATIVELY = ({"mxfp8_e4m3", "mxfp8_e5m2"}, {"mxfp4"}, {"nvfp4"})


@dataclasses.dataclass(frozen=True)
class Factor:
    """An operand, and its contracted axis: -1 or -2."""

    matrix: Matrix
    k_axis: int

    @property
    def lines(self) -> int:
        return self.matrix.shape[-3 - self.k_axis]

    @property
    def is_mx(self) -> bool:
        return isinstance(self.matrix, BlockScaled)

    @property
    def has_blocks_along_k(self) -> bool:
        return isinstance(self.matrix, BlockScaled) and self.matrix.matrix_axis == self.k_axis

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
      raw_dtype: the type of the whole sum.
      pieces: how many terms of those types each factor is the sum of.
      order: pieces i and j are multiplied if i + j is at most this.
      block_scaled: whether they apply the MX scales of both factors.
    """

    dtypes: tuple[np.dtype, np.dtype]
    raw_dtype: np.dtype
    pieces: tuple[int, int] = (1, 1)
    order: int = 0
    block_scaled: bool = False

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
        return compute_dtype(self.dtypes[0]) if self.dtypes[0] in (INT8, F64) else F32

    @property
    def promotes(self) -> bool:
        """Whether each step's sum leaves the tensor cores, which truncate as they accumulate."""
        is_fp8 = self.dtypes[0] in FP8 and not self.block_scaled
        return self.is_split or is_fp8 or self.accumulator_dtype != self.raw_dtype


def b_goes_left(problem: StructuredGemm, instruction: str) -> bool:
    call = problem.gemm
    a, b = map(Factor, (call.a, call.b), call.k_axes)
    if instruction == TCGEN05 or problem.is_symmetric:
        return False
    if a.is_mx != b.is_mx:
        return b.is_mx
    if min(a.lines, b.lines) > FEW_LINES:
        if problem.factor.uplo:
            return problem.side == "b"
        a_is_ready, b_is_ready = (
            _allows_8_bit(call, instruction) or x.holds(_plain_dtype(call)) for x in (a, b)
        )
        if a_is_ready or b_is_ready:
            return not b_is_ready
    return b.lines >= a.lines


def choose_arithmetic(call: Gemm, left: Factor, right: Factor, instruction: str) -> Arithmetic:
    as_stored = Arithmetic((left.matrix.dtype, right.matrix.dtype), call.raw_dtype)
    if instruction == TCGEN05 and left.has_blocks_along_k and right.has_blocks_along_k:
        formats = {x.format.name for x in call.mx_operands}
        if any(formats <= native for native in _SCALED_NATIVELY):
            return dataclasses.replace(as_stored, block_scaled=True)
    # The 8-bit instructions need k contiguous. Transposing a weight pays only with many rows.
    if _allows_8_bit(call, instruction) and (left.k_axis == -1 or right.lines > FEW_LINES):
        return as_stored
    dtype = _plain_dtype(call)
    most = _F32_PIECES["full" if call.mx_operands else call.precision]

    def pieces(x: Factor) -> int:
        if dtype != BF16:
            return 1
        return most if x.holds(F32) else min(most, 2) if x.holds(F16) else 1

    return Arithmetic((dtype, dtype), call.raw_dtype, (pieces(left), pieces(right)), most - 1)


def _allows_8_bit(call: Gemm, instruction: str) -> bool:
    if call.mx_operands:
        return False
    # Hopper's fp8 instruction keeps only about 14 bits of its sums.
    is_fp8 = {call.a.dtype, call.b.dtype} <= set(FP8) and instruction != MMA
    return call.raw_dtype == INT32 or (is_fp8 and call.precision not in ("full", "bf16x3"))


def _plain_dtype(call: Gemm) -> np.dtype:
    if call.raw_dtype == F64:
        return F64
    # fp8 widens to float16 in one instruction.
    return F16 if call.factor_dtype in (F16, *FP8) else BF16
