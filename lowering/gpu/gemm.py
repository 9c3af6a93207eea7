"""`gemm` on Hopper: the kernel, and the inputs that it hands to a slower path."""

import jax
import jax.extend.backend
import jax.numpy as jnp
from jax import Array, lax

from jblas.lowering.gpu.decode import Decoder, packed_decoder
from jblas.lowering.gpu.loaders import left_loader, right_streams
from jblas.lowering.gpu.matmul import matmul
from jblas.lowering.gpu.plan import plan_gemm
from jblas.lowering.gpu.writer import Writer
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.extreme import scales_are_ordinary

_H100_MULTIPROCESSORS = 132


def multiprocessor_count() -> int:
    """Returns that of the default device, if it is a GPU. Only speed depends on it."""
    return getattr(jax.extend.backend.get_default_device(), "core_count", _H100_MULTIPROCESSORS)


def hopper_gemm(call: Gemm, multiprocessors: int, decoder: Decoder = packed_decoder) -> Array:
    def fused(call: Gemm) -> Array:
        return _fused(call, multiprocessors, decoder)

    if not plan_gemm(call, multiprocessors).arithmetic.is_split:
        return call.at_any_scale(fused)

    # Whatever splitting spoils comes out as NaN: see `as_pieces`, and Inf times a piece that is 0.
    # Looking at the result spares a second pass over the weight.
    result = fused(call)
    unspoilt = ~jnp.isnan(result).any()
    if call.mx_operands:
        return call.at_any_scale(lambda _: result, lambda x: unspoilt & scales_are_ordinary(x))
    return lax.cond(unspoilt, lambda: result, call.reference)


def _fused(call: Gemm, multiprocessors: int, decoder: Decoder) -> Array:
    # The GPU's own conversion to fp8 saturates, unlike JAX's, so XLA converts from and to fp8.
    wide = call.epilogue_dtype
    terms = {name: x for name, x in call.operands.items() if name not in call.raw_axes()}
    fused = call.replace(
        out_dtype=wide if call.out_dtype.itemsize == 1 else call.out_dtype,
        **{name: x.astype(wide) for name, x in terms.items() if x.dtype.itemsize == 1},
    )
    plan = plan_gemm(fused, multiprocessors)
    # Indices in the kernel are int32.
    with jax.enable_x64(False):
        padded = matmul(plan, left_loader(plan, decoder), right_streams(plan), Writer(fused, plan))
    m, n, _ = call.mnk
    return padded[:, :m, :n].reshape(call.shape).astype(call.out_dtype)
