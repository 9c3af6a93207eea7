"""Which of the CPU kernels and XLA is fastest for a gemm: fixed rules from measured crossovers.

They were measured on two Zen 5 cores; `python -m jblas bench --filter sweep` shows how they hold.
"""

import math

from jblas.lowering.cpu import integer, machine, openblas, small
from jblas.lowering.cpu.finish import Finish
from jblas.lowering.scipy_routines import LARGEST_SIZE
from jblas.primitives.dtypes import BF16, E4M3, E5M2, F32, is_complex, is_integer
from jblas.primitives.gemm import Gemm

_TINY_WORK = 1 << 17
_SHORT_K = 32


def can_pair(call: Gemm) -> bool:
    """Whether the processor's bf16 dot product applies, which doubles the rate."""
    return machine.host().has_bf16_dot and call.factor_dtype in (BF16, E4M3, E5M2)


def most_skinny_rows(call: Gemm, large_k_axis: int) -> int:
    # With the contraction along its rows, the large operand is decoded for every four rows.
    return 8 if can_pair(call) else 16 if large_k_axis == -1 else 24


def fastest(call: Gemm) -> tuple[str, str]:
    """Returns a kernel's name or "xla", and the end of a sentence that says for what."""
    m, n, k = call.mnk
    few, many = sorted((m, n))
    large_k_axis = call.k_axes[m <= n]
    most_rows = most_skinny_rows(call, large_k_axis)
    # Dot products end with a sum across lanes, so short ones pay only for the fewest rows.
    least_k = 128 if large_k_axis == -1 and few > 4 else _SHORT_K
    is_skinny = few <= most_rows and many >= 64 and k >= least_k
    # Each of the weight's rows takes a lane.
    if (weights := integer.weights_of(call)) and (m if weights == "a" else n) >= 16:
        return "integer", "for MXINT8"
    if call.mx_operands:
        is_skinny |= few <= 4
        return ("skinny", "for few rows") if is_skinny else ("blocked", "for many rows")

    if math.prod(call.batch_shape) * max(m, 8) * max(n, 8) * k < _TINY_WORK:
        return "xla", "for a product so small that fusing it with its neighbours matters more"
    if math.prod(call.batch_shape) > 1 and max(m, n, k) <= small.LARGEST:
        if m * n * k < 64 and call.trans_a == call.trans_b == "N":
            return "xla", "for matrices that do not fill a vector"
        if not is_complex(call.raw_dtype) and not (can_pair(call) and min(m, n, k) > 32):
            return "small", "for a batch of small matrices"
    if is_integer(call.raw_dtype):
        if is_skinny and few <= 4:
            return "skinny", "for few rows"
        return "xla", "for int8, where it uses the processor's byte dot products"
    library_applies = call.factor_dtype in openblas.PREFIXES and max(m, n, k) <= LARGEST_SIZE
    if is_complex(call.raw_dtype) and library_applies:
        return "openblas", "for complex numbers"
    if is_skinny:
        return "skinny", "for few rows"

    host = machine.host()
    if k < _SHORT_K or (many < 64 and few < 24):
        return "xla", "for a small result or a short contraction"
    if call.factor_dtype == F32 and k < 256 and m * n > 1 << 18 and Finish.of(call).does_nothing:
        return "xla", "for a large result with a short contraction and no epilogue"
    if can_pair(call) and "amx-bf16" in host.features:
        return "xla", "for bf16, where it can use the processor's matrix unit"
    if library_applies and not host.has_avx512:
        return "openblas", "for large dense products"
    return "blocked", "for many rows"
