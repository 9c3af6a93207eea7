"""The quantiser's arithmetic, which every backend shares.

It is elementwise, and uses only operations that lower inside GPU and TPU kernels. The caller
supplies the reductions over a block, since only it knows how its tile is laid out.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.dtypes import F32, compute_dtype
from jblas.primitives.mx.float_bits import FloatBits
from jblas.primitives.mx.formats import SCALE_BIAS, MXFormat, decode_elements
from jblas.primitives.mx.storage import stored_scale

SCALE_RULES = ("rceil", "floor", "best")

_NOISE_BITS = 23


class Divisor(NamedTuple):
    """What a block's elements need to know of its scale, which is `2^exponent * factor`."""

    # The exponent, in its place in a float's bits.
    shift: Array
    # The largest code of a magnitude that dequantises to a finite number.
    limit: Array
    # Clears the codes of a block with NaN or Inf.
    mask: Array
    # Unused with E8M0 scales.
    factor: Array


@dataclasses.dataclass(frozen=True)
class Rounding:
    """Quantises numbers of `dtype`. Codes, scale bytes and bits are integers of `layout.int`."""

    format: MXFormat
    dtype: np.dtype
    scale_rule: str
    stochastic: bool
    # Whether multiplication does, as in a GPU kernel. XLA and TPUs flush them.
    keeps_subnormals: bool = False

    @property
    def layout(self) -> FloatBits:
        return FloatBits(compute_dtype(self.dtype))

    def quantize_tile(
        self,
        x: Array,
        block_max: Callable[[Array], Array],
        block_sum: Callable[[Array], Array],
        noise: Array | None = None,
        tensor_scale: Array | None = None,
        spread: Callable[[Array], Array] = lambda x: x,
    ) -> tuple[Array, Array]:
        """Returns the codes of a tile of whole blocks, and their stored scale bytes.

        Args:
          block_max: reduces integers over each block, to an array that broadcasts against `x`.
            The scales have that array's shape.
          block_sum: likewise for floats. Only the rule "best" calls it.
          noise: from `element_noise`, if rounding is stochastic.
          tensor_scale: float32, if the format has one. It broadcasts against the scales.
          spread: repeats the number of each block over it, where arrays do not broadcast.
        """
        bits = self.layout.bits(x)
        largest = block_max(bits & self.layout.magnitude_mask)

        def divisor(scales: Array) -> Divisor:
            return Divisor(*map(spread, self.divisor(scales, largest, tensor_scale)))

        first = scales = self.first_scale(largest, tensor_scale)
        if self.other_scales:
            baseline = self.error(bits, divisor(first), spread(first), spread(first))
            least = jnp.zeros_like(first, self.layout.float)
        for offset in self.other_scales:
            other = self.clip_scale(first + offset)
            error = self.error(bits, divisor(other), spread(other), spread(first))
            change = block_sum(excess(error, baseline))
            scales, least = jnp.where(change < least, other, scales), jnp.minimum(change, least)
        return self.codes(bits, divisor(scales), noise), self.stored(scales, largest)

    # For each block

    def first_scale(self, largest: Array, tensor_scale: Array | None) -> Array:
        """The scale byte for a block with this largest magnitude. "best" starts from it."""
        layout, fmt = self.layout, self.format
        if fmt.scale_format:
            shift, fraction = self._split(tensor_scale)
            wanted = self._shifted(largest, shift) / (fraction * fmt.largest)
            rounds_up = self.stochastic and self.scale_rule == "rceil"
            noise = jnp.full_like(largest, (1 << _NOISE_BITS) - 1) if rounds_up else None
            return self.clip_scale(self._round(wanted, fmt.scale_format, noise))
        exponents = (largest >> layout.mantissa_bits) - layout.bias - fmt.max_exponent
        if self.scale_rule == "rceil":
            top_fraction = layout.of(fmt.largest) & layout.fraction_mask
            exponents = jnp.where(
                (largest & layout.fraction_mask) > top_fraction, exponents + 1, exponents
            )
        return self.clip_scale(exponents + SCALE_BIAS)

    @property
    def other_scales(self) -> tuple[int, ...]:
        """The offsets from the first scale byte that could have a smaller squared error.

        Twice a scale that does not saturate offers only a part of the same values. Far below it,
        saturation alone costs more than all the rounding.
        """
        if self.scale_rule != "best":
            return ()
        binade = 1 << self.format.scale_format.mantissa_bits if self.format.scale_format else 1
        return tuple(offset for offset in range(-binade, binade + 1) if offset)

    def clip_scale(self, scales: Array) -> Array:
        # Subnormal E4M3 scales are not used, as in torchao.
        scale = self.format.scale_format
        return jnp.clip(scales, 1 << scale.mantissa_bits if scale else 0, self.format.nan_scale - 1)

    def divisor(self, scales: Array, largest: Array, tensor_scale: Array | None) -> Divisor:
        layout, fmt = self.layout, self.format
        mask = jnp.where(largest < layout.of(np.inf), jnp.full_like(scales, 0xFF), 0)
        if fmt.scale_format:
            shift, fraction = self._split(tensor_scale)
            factor = self._decode(scales, fmt.scale_format) * fraction
            return Divisor(shift, jnp.full_like(scales, fmt.largest_code), mask, factor)
        # Rounding up must not carry a value past the range of x's own type, or of float32.
        top_exponent = min(jnp.finfo(self.dtype).maxexp, np.finfo(F32).maxexp)
        exponents = scales - SCALE_BIAS
        first_overflow = (top_exponent + fmt.bias - exponents) << fmt.mantissa_bits
        limit = jnp.minimum(first_overflow - 1, fmt.largest_code + fmt.is_integer)
        limit = jnp.where(self._vanishes(largest), 0, limit)
        factor = jnp.ones_like(scales, layout.float)
        return Divisor(exponents << layout.mantissa_bits, limit, mask, factor)

    def stored(self, scales: Array, largest: Array) -> Array:
        """The byte that `BlockScaled` keeps for a block."""
        fmt = self.format
        scales = jnp.where(largest == 0, 0, scales)
        scales = stored_scale(scales, self._vanishes(largest), fmt)
        return jnp.where(largest < self.layout.of(np.inf), scales, fmt.nan_scale)

    def _vanishes(self, largest: Array) -> Array:
        """Whether all of a block rounds to zero, even at the least E8M0 scale.

        If chance could decide that, the block is dropped: it lies below 2^-128.
        """
        least = 2.0 ** (1 - self.format.bias - self.format.mantissa_bits - SCALE_BIAS)
        if self.stochastic:
            return largest < self.layout.of(least)
        return largest <= self.layout.of(least / 2)

    def _split(self, tensor_scale: Any) -> tuple[Array, Array]:
        """The exponent, in place, and the significand of a normal, positive number."""
        layout = self.layout
        bits = layout.bits(tensor_scale)
        shift = (bits & layout.of(np.inf)) - layout.of(1)
        return shift, layout.value(bits - shift)

    # For each element

    def codes(self, bits: Array, divisor: Divisor, noise: Array | None = None) -> Array:
        fmt = self.format
        magnitudes = self._round(self._quotient(bits, divisor), fmt, noise)
        magnitudes = jnp.minimum(magnitudes, divisor.limit)
        if fmt.is_integer:
            signed = jnp.where(bits < 0, -magnitudes, jnp.minimum(magnitudes, fmt.largest_code))
        else:
            signed = jnp.where(bits < 0, magnitudes | fmt.sign_mask, magnitudes)
        return signed & divisor.mask

    def error(self, bits: Array, divisor: Divisor, scales: Array, first: Array) -> Array:
        """What rounding to nearest takes from a magnitude, in a unit that `first` fixes."""
        rounded = jnp.abs(self._decode(self.codes(bits, divisor), self.format))
        shifted = self._shifted(bits & self.layout.magnitude_mask, divisor.shift)
        if self.format.scale_format:
            return shifted - rounded * divisor.factor
        return (shifted - rounded) * self.layout.power_of_two(scales - first)

    def _quotient(self, bits: Array, divisor: Divisor) -> Array:
        shifted = self._shifted(bits & self.layout.magnitude_mask, divisor.shift)
        return shifted / divisor.factor if self.format.scale_format else shifted

    def _shifted(self, magnitudes: Array, shift: Array) -> Array:
        """Divides by a power of two, exactly unless the result is far too small to matter."""
        layout = self.layout
        if self.keeps_subnormals:
            # The inverse of the greatest power of two is subnormal.
            inverse = jnp.maximum(layout.of(1) - shift, 1 << (layout.mantissa_bits - 1))
            return layout.value(magnitudes) * layout.value(inverse)
        return layout.value(jnp.maximum(layout.normalized(magnitudes), shift) - shift)

    def _round(self, x: Array, fmt: MXFormat, noise: Array | None) -> Array:
        """Returns the code of a magnitude, not yet saturated."""
        layout = self.layout
        width = layout.mantissa_bits
        least_normal = layout.of(2.0 ** (1 - fmt.bias))
        binade = jnp.maximum(layout.bits(x) & layout.of(np.inf), least_normal)
        # Adding a power of two leaves x in the sum's low bits, rounded to a fixed point. To round
        # to nearest even, that point is the format's step in this binade.
        spare = 0 if noise is None else width - 1 - fmt.mantissa_bits
        anchor = binade + ((width - fmt.mantissa_bits - spare) << width)
        steps = layout.bits(x + layout.value(anchor)) - anchor
        if noise is not None:
            noise, excess_bits = noise.astype(layout.int), _NOISE_BITS - spare
            steps += noise >> excess_bits if excess_bits >= 0 else noise << -excess_bits
            steps >>= spare
        return steps + ((binade - least_normal) >> (width - fmt.mantissa_bits))

    def _decode(self, codes: Array, fmt: MXFormat) -> Array:
        return decode_elements(codes.astype(jnp.int32), fmt).astype(self.layout.float)


def excess(error: Any, baseline: Any) -> Any:
    """The difference of squares, in a form in which equal errors cancel exactly."""
    return (error - baseline) * (error + baseline)


def element_noise(seeds: Array, positions: Array) -> Array:
    """Returns 23 random bits for an element, from its block's seed and its place in the block."""
    return lax.shift_right_logical(derived_seeds(seeds, positions), np.int32(32 - _NOISE_BITS))


def derived_seeds(seeds: Array, positions: Array) -> Array:
    """Makes a sequence of int32 from each seed, far more cheaply than `jax.random` would.

    The mixing, from MurmurHash3's last step, is one to one, so uniform seeds give uniform results.
    """
    x = seeds + positions * _int32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ lax.shift_right_logical(x, np.int32(shift))) * _int32(factor)
    return x


def _int32(unsigned: int) -> int:
    return unsigned - (1 << 32)
