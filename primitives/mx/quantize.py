"""The quantise primitive."""

import dataclasses
import math
import string
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.arrays import conform
from jblas.primitives.dtypes import F32, INT32, compute_dtype
from jblas.primitives.mx.float_bits import FloatBits
from jblas.primitives.mx.formats import MXFormat
from jblas.primitives.mx.rounding import Rounding, derived_seeds, element_noise
from jblas.primitives.mx.storage import BlockScaled, pack, split_blocks
from jblas.primitives.routine import Call, flag, primitive
from jblas.primitives.signature import Signature


@primitive("quantize")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantize(Call):
    """Quantises whole blocks, each by itself, and returns `[data, stored_scales]`.

    With `t` for the trailing axes, `x` is `[..., blocks, block, *t]`, the data
    `[..., blocks, block_bytes, *t]` and the scales `[..., blocks, 1, *t]`. No operand broadcasts
    along the batch.

    Attributes:
      seeds: int32 in the shape of the scales, to round stochastically; see `element_noise`.
      tensor_scales: float32 `[..., 1, 1, *t]`, normal and positive, if the format has them.
    """

    family = "quantize"
    multiple_results = True
    falls_back = True

    x: Array
    seeds: Array | None = None
    tensor_scales: Array | None = None
    format: MXFormat = flag()
    scale_rule: str = flag()
    trailing: int = flag()
    out_dtype: np.dtype = flag(default=np.dtype("uint8"))

    def signature(self) -> Signature:
        t = string.ascii_uppercase[: self.trailing]
        return Signature({"x": f"be{t}", "seeds": f"bu{t}", "tensor_scales": f"uu{t}"}, f"bd{t}")

    def required_sizes(self) -> Mapping[str, int]:
        return {"e": self.format.block, "d": self.format.block_bytes, "u": 1}

    @property
    def axis(self) -> int:
        """The axis within a block."""
        return len(self.x.shape) - 1 - self.trailing

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.shape, lines_shape(self.shape, self.axis)]

    @property
    def extents(self) -> tuple[int, int, int]:
        """(outer, blocks, inner): `x` is `[outer, blocks * block, inner]` in memory."""
        shape, axis = self.x.shape, self.axis
        return math.prod(shape[: axis - 1]), shape[axis - 1], math.prod(shape[axis + 1 :])

    @property
    def rounding(self) -> Rounding:
        return Rounding(self.format, self.x.dtype, self.scale_rule, self.seeds is not None)

    def bind(self) -> Any:
        batch, rank = self.batch_shape, len(self.batch_shape)
        operands = {
            name: x if x.shape[:rank] == batch else jnp.broadcast_to(x, batch + x.shape[rank:])
            for name, x in self.operands.items()
        }
        return Call.bind(self.replace(**operands))

    def reference(self) -> Any:
        axis, noise = self.axis, None
        if self.seeds is not None:
            noise = element_noise(self.seeds, lax.broadcasted_iota(jnp.int32, self.x.shape, axis))
        codes, scales = self.rounding.quantize_tile(
            self.x,
            lambda x: x.max(axis, keepdims=True),
            # Fused into the sum, the errors would be computed one at a time on a CPU.
            lambda x: lax.optimization_barrier(x).sum(axis, keepdims=True),
            noise,
            self.tensor_scales,
        )
        return [pack(codes.astype(jnp.uint8), self.format, axis), scales.astype(jnp.uint8)]


def quantize(x: Array, fmt: MXFormat, axis: int, scale_rule: str, key: Array | None) -> BlockScaled:
    """Quantises a real floating array along `axis`, from 0. A key rounds stochastically."""
    blocks, padding = split_blocks(x, axis, fmt.block)
    seeds = None if key is None else _block_seeds(key, blocks, axis)
    tensor_scales = None
    if fmt.scale_format:
        scale = _tensor_scale(blocks, axis, fmt.largest * fmt.scale_format.largest)
        tensor_scales = lax.optimization_barrier(for_each_line(scale, x, axis))
    data, scales = Quantize(
        x=blocks,
        seeds=seeds,
        tensor_scales=None if tensor_scales is None else jnp.expand_dims(tensor_scales, axis),
        format=fmt,
        scale_rule=scale_rule,
        trailing=x.ndim - 1 - axis,
    ).bind()
    storage = BlockScaled.from_packed(data, scales, fmt, axis, padding)
    return storage.with_tensor_scales(tensor_scales)


def lines_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def for_each_line(x: Array, like: Array, axis: int, dtype: np.dtype = F32) -> Array:
    """Repeats `x` along every axis of `like` but `axis`, sharded as those are."""
    aval = jax.typeof(like)
    spec = [None if i == axis else mesh_axes for i, mesh_axes in enumerate(aval.sharding.spec)]
    sharding = aval.sharding.update(spec=jax.sharding.PartitionSpec(*spec))
    return conform(
        x, aval.update(shape=lines_shape(aval.shape, axis), dtype=dtype, sharding=sharding)
    )


def _block_seeds(key: Array, blocks: Array, axis: int) -> Array:
    """Draws a seed for each line of blocks, and derives one for each block."""
    shape = lines_shape(blocks.shape, axis + 1)
    lines = jax.random.bits(key, lines_shape(shape, axis), jnp.uint32).astype(INT32)
    seeds = derived_seeds(lines, lax.broadcasted_iota(INT32, shape, axis))
    return for_each_line(seeds, blocks, axis + 1, INT32)


def _tensor_scale(x: Array, axis: int, reach: float) -> Array:
    """Maps the largest finite magnitude of some blocks to `reach`. If that is zero, it is 1."""
    layout = FloatBits(compute_dtype(x.dtype))
    magnitudes = layout.bits(x) & layout.magnitude_mask
    finite = jnp.where(magnitudes < layout.of(np.inf), magnitudes, 0)
    # In one step, XLA would write out all the magnitudes first.
    largest = lax.optimization_barrier(finite.max(axis + 1)).max(initial=0)
    # The margin covers the roundings on the way back, so that finite input stays finite.
    greatest = min(float(jnp.finfo(x.dtype).max), float(np.finfo(F32).max) * (1 - 2.0**-22))
    # XLA would turn a division by a constant into a product with its rounded reciprocal.
    divisor = jnp.where(largest == 0, 1, jnp.asarray(reach, layout.float))
    scale = jnp.where(largest == 0, 1, jnp.minimum(layout.value(largest), greatest)) / divisor
    return jnp.maximum(scale, np.finfo(F32).tiny).astype(F32)
