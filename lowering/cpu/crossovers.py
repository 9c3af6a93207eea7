"""Which of the CPU kernels and XLA is fastest for a gemm: fixed rules from measured crossovers.

They were measured on two cores of Zen 5 (AVX-512) and of Zen 3 (AVX2).
`python -m jblas bench --filter sweep` shows how they hold.
"""

import math

from jblas.lowering.cpu import integer, machine, openblas, skinny, small
from jblas.lowering.cpu.finish import Finish
from jblas.lowering.scipy_routines import LARGEST_SIZE
from jblas.primitives.dtypes import BF16, E4M3, E5M2, F32, F64, is_complex, is_integer
from jblas.primitives.gemm import Gemm

_TINY_WORK = 1 << 17
_SHORT_K, _LONG_K = 32, 512

Verdict = tuple[str, str]


def can_pair(call: Gemm) -> bool:
    """Whether the processor's bf16 dot product applies, which doubles the rate."""
    return machine.host().has_bf16_dot and call.factor_dtype in (BF16, E4M3, E5M2)


def fastest(call: Gemm) -> Verdict:
    """Returns a kernel's name or "xla", and the end of a sentence that says for what."""
    if call.mx_operands:
        return _for_mx(call)
    m, n, k = call.mnk
    if math.prod(call.batch_shape) * max(m, 8) * max(n, 8) * k < _TINY_WORK:
        return "xla", "for a product so small that fusing it with its neighbours matters more"
    if is_complex(call.raw_dtype):
        return _for_complex(call)
    if _is_batch_within(call, small.LARGEST):
        if (
            m * n * k < 64
            and call.trans_a == call.trans_b == "N"
            and call.factor_dtype in (F32, F64)
        ):
            return "xla", "for matrices that do not fill a vector"
        if not (can_pair(call) and min(m, n, k) > 32):
            return "small", "for a batch of small matrices"
    if is_integer(call.raw_dtype):
        if _is_skinny(call) and min(m, n) <= 4:
            return "skinny", "for few rows"
        return "xla", "for int8, where it uses the processor's byte dot products"
    if _is_skinny(call):
        return "skinny", "for few rows"
    if max(m, n) < 64 and k >= _LONG_K:
        return _for_deep(call)
    return _for_many_rows(call)


def _is_skinny(call: Gemm) -> bool:
    m, n, k = call.mnk
    (few, many), large_k_axis = sorted((m, n)), call.k_axes[m <= n]
    # Dot products end with a sum across lanes, so short ones pay only for the fewest rows.
    least_k = 128 if large_k_axis == -1 and few > 4 else _SHORT_K
    most = skinny.MAX_ROWS if machine.host().registers == 32 else skinny.MAX_ROWS // 2
    return few <= most and many >= 64 and k >= least_k


def _is_batch_within(call: Gemm, side: int) -> bool:
    return math.prod(call.batch_shape) > 1 and max(call.mnk) <= side


def _suits_library(call: Gemm) -> bool:
    return call.factor_dtype in openblas.PREFIXES and max(call.mnk) <= LARGEST_SIZE


def _for_mx(call: Gemm) -> Verdict:
    m, n, _ = call.mnk
    # Each of the weight's rows takes a lane.
    if (weights := integer.weights_of(call)) and (m if weights == "a" else n) >= 16:
        return "integer", "for MXINT8"
    if _is_skinny(call) or min(m, n) <= 4:
        return "skinny", "for few rows"
    return "blocked", "for many rows"


def _for_complex(call: Gemm) -> Verdict:
    few, many = sorted(call.mnk[:2])
    if _is_batch_within(call, 20) and (few > 1 or many <= 4):
        return "small", "for a batch of small matrices"
    if few == 1:
        return "complex_vector", "for one complex row or column"
    return "openblas" if _suits_library(call) else "blocked", "for complex numbers"


def _for_deep(call: Gemm) -> Verdict:
    m, n, _ = call.mnk
    if m * n < 4:
        return "xla", "for so few dot products"
    if max(m, n) <= skinny.MAX_ROWS and call.k_axes == (-1, -1):
        return "skinny", "for long dot products"
    fills_tiles = machine.host().has_avx512 and min(m, n) >= 16
    name = "openblas" if _suits_library(call) and not fills_tiles else "blocked"
    return name, "for a long contraction"


def _for_many_rows(call: Gemm) -> Verdict:
    (m, n, k), host, is_plain = call.mnk, machine.host(), Finish.of(call).does_nothing
    few, many = sorted((m, n))
    # XLA rounds a 16-bit result in a second pass.
    gains_from_rounding = call.out_dtype.itemsize == 2 and few >= 16 and k >= 4
    if (k < _SHORT_K and not gains_from_rounding) or (many < 64 and few < 24):
        return "xla", "for a small result or a short contraction"
    if (
        call.factor_dtype == F32
        and k < 256
        and m * n > 1 << 18
        and is_plain
        and call.trans_a == "N"
    ):
        return "xla", "for a large result with a short contraction and no epilogue"
    is_flat = m <= 64 and n >= 1024 and call.trans_b == "N"
    if _suits_library(call) and is_flat and is_plain and host.has_avx512:
        return "xla", "for too few rows to repay packing the other operand"
    if can_pair(call) and "amx-bf16" in host.features:
        return "xla", "for bf16, where it can use the processor's matrix unit"
    if _suits_library(call) and not host.has_avx512:
        return "openblas", "for large dense products"
    return "blocked", "for many rows"
