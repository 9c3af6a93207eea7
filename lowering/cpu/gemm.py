"""The CPU kernels of gemm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jblas.lowering.complex import from_real_products
from jblas.lowering.cpu import complex_vector, crossovers, integer, machine, openblas, small, tasks
from jblas.lowering.cpu.blocked import Blocked
from jblas.lowering.cpu.finish import Finish
from jblas.lowering.cpu.library_gemm import OpenBlas
from jblas.lowering.cpu.matrices import Encoding
from jblas.lowering.cpu.skinny import MAX_ROWS, Skinny
from jblas.lowering.kernel import Kernel, Target
from jblas.lowering.scipy_routines import LARGEST_SIZE
from jblas.primitives.dtypes import is_complex
from jblas.primitives.gemm import Gemm


def method_fields(call: Gemm) -> dict[str, Any]:
    a, b = (Encoding.of(x, axis) for x, axis in zip((call.a, call.b), call.k_axes, strict=True))
    return {"machine": machine.host(), "dtype": call.raw_dtype, "a": a, "b": b}


def _with_small_rows(call: Gemm, mirrored: bool) -> Gemm:
    """Puts the contraction along the rows of `a`, or if `mirrored` of `b`."""
    if mirrored and call.trans_b == "N":
        return call.replace(b=jax.tree.map(jnp.matrix_transpose, call.b), trans_b="T")
    if not mirrored and call.trans_a != "N":
        return call.replace(a=jax.tree.map(jnp.matrix_transpose, call.a), trans_a="N")
    return call


def skinny_method(call: Gemm, few: int, mirrored: bool) -> Skinny:
    # Up to four rows wait for memory, and pairing would only add to the decoding.
    paired = few > 4 and crossovers.can_pair(call)
    return Skinny(**method_fields(call), few=few, mirrored=mirrored, paired=paired)


def _run_skinny(call: Gemm) -> Array:
    m, n, _ = call.mnk
    call = _with_small_rows(call, n < m)
    return tasks.run(call, skinny_method(call, min(m, n), n < m))


def _run_integer(call: Gemm) -> Array:
    mirrored = integer.weights_of(call) == "a"
    call, rows = _with_small_rows(call, mirrored), call.mnk[mirrored]
    group = min(rows, integer.LARGEST_GROUP)
    return tasks.run(call, integer.Integer(**method_fields(call), group=group, mirrored=mirrored))


def _integer_declines(call: Gemm) -> str | None:
    if integer.weights_of(call) is None:
        return (
            "it takes MXINT8 times MXFP4, or times MXINT8 if the processor has a byte dot product, "
            "with blocks along the contraction and the weight stored [n, k]"
        )
    return None


def _small_declines(call: Gemm) -> str | None:
    if call.mx_operands or max(call.mnk) > small.LARGEST:
        return f"it takes dense matrices with sides of up to {small.LARGEST}"
    return None


def _run_small(call: Gemm) -> Array:
    if is_complex(call.raw_dtype) and call.a.dtype == call.b.dtype:
        return small.run(call)
    return from_real_products(call, small.run)


def _complex_vector_declines(call: Gemm) -> str | None:
    if call.mx_operands or not is_complex(call.raw_dtype) or min(call.mnk[:2]) > 1:
        return "it takes a dense complex product with one row or column"
    return None


def _skinny_declines(call: Gemm) -> str | None:
    if min(call.mnk[:2]) > MAX_ROWS:
        return f"the result has more than {MAX_ROWS} rows and columns"
    return None


def run_blocked(call: Gemm, triangle: str | None = None) -> Array:
    def run_real(call: Gemm) -> Array:
        paired = crossovers.can_pair(call)
        return tasks.run(call, Blocked(**method_fields(call), paired=paired, triangle=triangle))

    return from_real_products(call, run_real)


def run_openblas(call: Gemm, triangle: str | None = None) -> Array:
    finishes = not Finish.of(call).does_nothing
    if finishes and (call.out_dtype != call.raw_dtype or not Finish.can_fuse(call)):
        return call.finish(run_openblas(call.without_epilogue(), triangle))
    call = call.replace(**{name: getattr(call, name).astype(call.raw_dtype) for name in "ab"})
    trans = call.trans_a + call.trans_b
    return tasks.run(
        call, OpenBlas(**method_fields(call), trans=trans, finishes=finishes, triangle=triangle)
    )


def _openblas_declines(call: Gemm) -> str | None:
    if call.mx_operands or call.factor_dtype not in openblas.PREFIXES:
        return "it takes dense float32, float64 and complex operands"
    if max(call.mnk) > LARGEST_SIZE:
        return "a size does not fit its 32-bit integers"
    return None


def _kernel(
    name: str, run: Callable[[Gemm], Array], declines: Callable[[Gemm], str | None]
) -> Kernel[Gemm]:
    def declines_auto(call: Gemm, _: Target) -> str | None:
        fastest, reason = crossovers.fastest(call)
        return None if fastest == name else f"{fastest} is preferred {reason}"

    return Kernel(name, "native", lambda c, _: run(c), lambda c, _: declines(c), declines_auto)


GEMM_KERNELS = [
    _kernel("integer", _run_integer, _integer_declines),
    _kernel("small", _run_small, _small_declines),
    _kernel("complex_vector", complex_vector.run, _complex_vector_declines),
    _kernel("skinny", lambda call: from_real_products(call, _run_skinny), _skinny_declines),
    _kernel("openblas", run_openblas, _openblas_declines),
    _kernel("blocked", run_blocked, lambda _: None),
]
