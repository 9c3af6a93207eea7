"""Real gemms on a GPU: the kernel, what XLA does around it, and the inputs that go a slower way."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblas.lowering.batches import batch_entry
from jblas.lowering.gpu.arithmetic import Factor
from jblas.lowering.gpu.jobs import Selection
from jblas.lowering.gpu.matmul import matmul
from jblas.lowering.gpu.plan import Style, plan_gemm
from jblas.lowering.gpu.support import Gpu
from jblas.lowering.gpu.terms import reads_both_ways
from jblas.lowering.gpu.writer import can_mirror
from jblas.lowering.structured import StructuredGemm
from jblas.primitives.dtypes import F64
from jblas.primitives.mx.extreme import scales_are_ordinary
from jblas.primitives.mx.storage import BlockScaled, Matrix


def structured_gemm(problem: StructuredGemm, gpu: Gpu, style: Style) -> Array:
    """Is right for any input."""
    call, launch = problem.gemm, Launch(problem, gpu, style)
    unchecked = launch.unchecked_scales
    if not launch.may_spoil:
        if not unchecked:
            return launch.result()
        return call.at_any_scale(
            lambda call: Launch(problem.replace(gemm=call), gpu, style).result(),
            lambda x: _are_ordinary(x, unchecked),
        )
    # Looking at the result spares a second pass over the operands.
    result = launch.result()
    written = problem.result.triangle(result) if problem.result.uplo else result
    unspoilt = ~jnp.isnan(written).any()
    if call.mx_operands:
        return call.at_any_scale(lambda _: result, lambda x: unspoilt & _are_ordinary(x, unchecked))
    return lax.cond(unspoilt, lambda: result, problem.reference)


def _are_ordinary(x: BlockScaled, unchecked: list[BlockScaled]) -> Array:
    return scales_are_ordinary(x) if any(x is y for y in unchecked) else jnp.bool_(True)


class Launch:
    """One launch of the kernel. It is right but for `unchecked_scales` and `may_spoil`."""

    def __init__(
        self, problem: StructuredGemm, gpu: Gpu, style: Style, selection: Selection | None = None
    ):
        self.original, self.selection = problem.gemm, selection
        entries = len(selection.batch) if selection else None
        call = problem.gemm
        if call.raw_dtype != F64:
            a, b = map(_without_tensor_scales, (call.a, call.b), call.k_axes)
            problem = problem.replace(gemm=call.replace(a=a, b=b))
        plan = plan_gemm(problem, gpu, style, entries)
        if problem.factor.is_mirrored and not reads_both_ways(problem, plan):
            dense = {problem.side: problem.factor.dense(getattr(call, problem.side))}
            problem = StructuredGemm(call.replace(**dense))
            plan = plan_gemm(problem, gpu, style, entries)
        self.problem, self.plan = problem, plan

    @property
    def unchecked_scales(self) -> list[BlockScaled]:
        """The operands whose scales must be ordinary."""
        call, plan = self.original, self.plan
        left, right = (call.b, call.a) if plan.swapped else (call.a, call.b)
        operands = [right] if plan.takes_any_scale else [left, right]
        return [x for x in operands if isinstance(x, BlockScaled) and call.raw_dtype != F64]

    @property
    def may_spoil(self) -> bool:
        """Whether a NaN in the result may stand for a number. See `as_pieces` and `raw`."""
        return self.plan.arithmetic.is_split or bool(self._line_scales)

    @property
    def is_fused(self) -> bool:
        """Whether the kernel applies the epilogue."""
        problem, plan, call = self.problem, self.plan, self.problem.gemm
        if problem.is_symmetric and not problem.result.uplo:
            # An entry and its mirror image must add the same products in the same order.
            is_exact = problem.second is None and not plan.arithmetic.is_split
            if not (is_exact and can_mirror(call, plan)):
                return False
        is_same_width = call.epilogue_dtype.itemsize == call.raw_dtype.itemsize
        return is_same_width and plan.splits == 1 and not self._line_scales

    def result(self) -> Array:
        shape = self.original.shape
        if self.is_fused:
            return self.fused().reshape(shape)
        return self.problem.finish(self.raw().reshape(shape))

    def fused(self) -> Array:
        """Returns the finished matrices, `[entries, m, n]`."""
        # The GPU's own conversion to fp8 saturates, unlike JAX's, so XLA converts from and to fp8.
        call = self.problem.gemm
        wide = call.epilogue_dtype
        terms = {name: x for name, x in call.operands.items() if name not in call.raw_axes()}
        widened = call.replace(
            out_dtype=wide if call.out_dtype.itemsize == 1 else call.out_dtype,
            **{name: x.astype(wide) for name, x in terms.items() if x.dtype.itemsize == 1},
        )
        return self._launch(self.problem.replace(gemm=widened)).astype(call.out_dtype)

    def raw(self) -> Array:
        """Returns the sums with no epilogue, `[entries, m, n]`."""
        problem = self.problem.replace(gemm=self.problem.gemm.without_epilogue())
        is_whole = problem.is_symmetric and not problem.result.uplo
        lower = problem.result.replace(uplo="L")
        parts = self._launch(problem.replace(result=lower) if is_whole else problem)
        raw = parts.reshape(-1, self.plan.splits, *parts.shape[1:]).sum(1, dtype=parts.dtype)
        if is_whole:
            return lower.dense(raw)
        if not self._line_scales:
            return raw
        # The sums may overflow although a tensor scale would bring them back.
        raw = jnp.where(jnp.isfinite(raw), raw, jnp.nan)
        exponent: Array | int = 0
        for scales in self._line_scales:
            fraction, power = jnp.frexp(scales)
            raw, exponent = raw * fraction, exponent + power
        return jnp.ldexp(raw, exponent)

    @functools.cached_property
    def _line_scales(self) -> list[Array]:
        """The tensor scales that were left out, shaped to multiply the raw sums."""
        call, found = self.original, []
        batch = jnp.arange(math.prod(call.batch_shape), dtype=jnp.int32)
        batch = self.selection.batch if self.selection else batch
        a, b = map(Factor, (call.a, call.b), call.k_axes)
        for x, shape in [(a, (-1, 1)), (b, (1, -1))]:
            scales = x.matrix.tensor_scales if isinstance(x.matrix, BlockScaled) else None
            if scales is not None and x.has_blocks_along_k and call.raw_dtype != F64:
                own_batch = scales.shape[:-2]
                entries = jnp.ravel(batch_entry(batch, call.batch_shape, own_batch))
                found.append(scales.reshape(math.prod(own_batch), *shape)[entries])
        return found

    def _launch(self, problem: StructuredGemm) -> Array:
        # Python numbers would otherwise make the indices in the kernel 64-bit.
        is_wide = problem.gemm.raw_dtype == F64
        with contextlib.nullcontext() if is_wide else jax.enable_x64(False):
            return matmul(problem, self.plan, self.selection)


def _without_tensor_scales(x: Matrix, k_axis: int) -> Matrix:
    """Leaves out a tensor scale that is constant along k, and expands a matrix with any other."""
    if not isinstance(x, BlockScaled) or x.tensor_scales is None:
        return x
    if x.matrix_axis == k_axis:
        return x.with_tensor_scales(jnp.ones_like(x.tensor_scales))
    return x.ordinary_values()
