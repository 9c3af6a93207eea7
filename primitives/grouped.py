"""Products in which consecutive groups of rows each have their own matrix.

`GroupedGemm` and `GroupedOuter` are each other's derivatives.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblas.primitives.arrays import conform, merge_batch
from jblas.primitives.dtypes import compute_dtype, is_complex
from jblas.primitives.epilogue import WithEpilogue
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.extreme import scales_are_ordinary
from jblas.primitives.mx.storage import BlockScaled, Matrix
from jblas.primitives.routine import flag, primitive
from jblas.primitives.signature import Signature
from jblas.primitives.strips import Strip, over_strips

MOST_ROWS = 2**31 - 1


def group_offsets(sizes: Array, rows: Any) -> Array:
    """Returns int32 `[..., g + 1]`: group i has the rows from entry i up to entry i + 1.

    Whatever the sizes, these start at 0, never fall and never pass `rows`: a negative size counts
    as 0, and groups are cut at the last row.
    """
    rows, sharding = jnp.asarray(rows, jnp.int32), jax.typeof(sizes).sharding
    if sharding.spec[-1]:
        sizes = jax.sharding.reshard(sizes, sharding.update(spec=jax.P(*sharding.spec[:-1])))
    sizes = jnp.pad(jnp.clip(sizes, 0, rows), [(0, 0)] * (sizes.ndim - 1) + [(1, 0)])
    # A sum passes `rows` before it can wrap around, and the running maximum keeps it there.
    ends = jnp.minimum(lax.cumsum(sizes.astype(jnp.uint32), sizes.ndim - 1), rows.astype("uint32"))
    return lax.cummax(ends, sizes.ndim - 1).astype(jnp.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grouped(WithEpilogue):
    """A product over m rows in g groups. It has no `alpha`, `c` or `beta`.

    `group_sizes` is int32 and may hold anything, so kernels read `offsets()` in its place.
    """

    a: Array
    b: Matrix
    group_sizes: Array
    precision: str = flag(default="full")

    @property
    def raw_dtype(self) -> Any:
        return compute_dtype(self.a.dtype, self.b.dtype)

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.sizes["m"], self.sizes["n"], self.sizes["k"]

    def offsets(self) -> Array:
        return group_offsets(self.group_sizes, self.sizes["m"])

    def row_groups(self) -> Array:
        """Returns the group of each row, `[..., m]`, which is g past the last group."""
        rows = jnp.arange(self.sizes["m"], dtype=jnp.int32)[:, None]
        return (rows >= self.offsets()[..., None, 1:]).sum(-1, dtype=jnp.int32)

    def _shared_flags(self) -> dict[str, Any]:
        return {"precision": self.precision, "backend": self.backend}

    def _over_strips(self, add: Callable[[Strip, Array], Array], dtype: Any) -> Array:
        """Builds the result from zeros, with one `add` for each strip."""
        result = jnp.zeros(self.shape, dtype)
        if any(size == 0 for axis, size in self.sizes.items() if axis != "k") or not result.size:
            return result
        return over_strips(self.offsets(), self.sizes["m"], add, result)


@primitive("grouped_gemm")
@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedGemm(Grouped):
    """`activation(a[rows] @ op(b[i]) + bias[i])` for the rows of each group i, and 0 past the last.

    The matrix and the bias of an empty group are not read, nor are the rows past the last group.
    `trans_b` is "N" or "T". `bias` is `[..., g, n]` with `bias_per_group`, or else `[..., n]`.
    """

    family = "grouped"

    trans_b: str = flag(default="N")
    bias_per_group: bool = flag(default=False)

    def raw_axes(self) -> Mapping[str, str]:
        return {"a": "mk", "b": "gkn" if self.trans_b == "N" else "gnk"}

    def signature(self) -> Signature:
        bias = "gn" if self.bias_per_group else "n"
        return Signature({**self.raw_axes(), "group_sizes": "g", "bias": bias}, "mn")

    def one_group(self, strip: Strip | None = None) -> Gemm:
        """The gemm of a strip, or by default of all rows with the first matrix.

        The latter tells a kernel the dtypes, layouts and epilogue that it has to handle.
        """
        if strip is None:
            first, rows = jnp.int32(0), jnp.ones((self.sizes["m"], 1), bool)
            strip = Strip([None] * len(self.batch_shape), first, first, rows)
        return Gemm(
            a=strip.rows_of(self.a),
            b=strip.group_of(self.b),
            bias=strip.group_of(self.bias) if self.bias_per_group else self.bias,
            trans_b=self.trans_b,
            activation=self.activation,
            out_dtype=self.out_dtype,
            **self._shared_flags(),
        )

    def reference(self) -> Array:
        # `lax.ragged_dot` multiplies each row with all matrices, so NaN in any spoils all rows.
        call = self
        if self.bias is not None and not self.bias_per_group:
            shape = (*self.bias.shape[:-1], self.sizes["g"], self.sizes["n"])
            bias = jnp.broadcast_to(self.bias[..., None, :], shape)
            call = self.replace(bias=bias, bias_per_group=True)
        return call._over_strips(
            lambda strip, result: strip.with_rows(result, call.one_group(strip).reference()),
            self.out_dtype,
        )

    def merge(self, updated: Array, kept: Array | None = None) -> Array:
        rows = jnp.arange(self.sizes["m"], dtype=jnp.int32)
        return jnp.where((rows < self.offsets()[..., -1:])[..., None], updated, 0)

    def finish(self, raw: Array) -> Array:
        if self.bias is None or not self.bias_per_group:
            return super().finish(raw)
        bias = jnp.take_along_axis(self.bias, self.row_groups()[..., None], -2, mode="clip")
        dtype = self.epilogue_dtype
        return self.replace(bias=None).finish(raw.astype(dtype) + bias.astype(dtype))

    def at_any_scale(self, kernel: Callable[["GroupedGemm"], Array]) -> Array:
        """Computes the call with a kernel that is right for ordinary MX scales only."""
        if not isinstance(self.b, BlockScaled):
            return kernel(self)
        used = self.b
        if self.sizes["m"] < self.sizes["g"]:
            # With so few rows, scanning every scale would take as long as the product.
            groups = self.row_groups()[..., None, None]
            used = used.map(lambda leaf: jnp.take_along_axis(leaf, groups, -3, mode="clip"))
        return lax.cond(scales_are_ordinary(used), kernel, GroupedGemm.reference, self)

    def bias_rows(self, bias: Array, like: Any) -> Array:
        # As a product, the transpose of this sums in a fixed order.
        if not self.bias_per_group:
            return self.merge(conform(bias[..., None, :], like))
        call = GroupedGemm(
            a=jnp.ones((self.sizes["m"], 1), bias.dtype),
            b=bias[..., None, :],
            group_sizes=self.group_sizes,
            out_dtype=bias.dtype,
            backend="xla" if self.backend == "xla" else "auto",
        )
        return call.placed_like(like).bind()

    def transpose(self, cotangent: Array, linear: Mapping[str, Any]) -> Mapping[str, Array]:
        found = dict(super().transpose(cotangent, {n: x for n, x in linear.items() if n != "bias"}))
        if "bias" in linear:
            bias = linear["bias"].update(dtype=self.epilogue_dtype)
            like = jax.typeof(cotangent).update(dtype=bias.dtype)
            transposed = jax.linear_transpose(
                lambda x: conform(self.bias_rows(x, like), like), bias
            )
            (found["bias"],) = transposed(cotangent.astype(bias.dtype))
        return found

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        if name == "a":
            return GroupedGemm(
                a=cotangent,
                b=self.b,
                group_sizes=self.group_sizes,
                trans_b="T" if self.trans_b == "N" else "N",
                out_dtype=_cotangent_dtype(cotangent, self.b, aval),
                **self._shared_flags(),
            ).bind()
        rows, sizes = [self.a, cotangent], self.group_sizes
        shared = _broadcast_axes(cotangent.shape[:-2], aval)
        if shared and not any(jax.typeof(cotangent).sharding.spec):
            rows, sizes = self._pooled(rows, shared)
        a, b = rows if self.trans_b == "N" else rows[::-1]
        dtype = _cotangent_dtype(rows[1], self.a, aval)
        return GroupedOuter(
            a=a, b=b, group_sizes=sizes, out_dtype=dtype, **self._shared_flags()
        ).bind()

    def _pooled(self, matrices: list[Array], axes: list[int]) -> tuple[list[Array], Array]:
        """Joins each group's rows along some batch axes, to avoid a gradient for each entry."""

        def joined(x: Array) -> Array:
            return merge_batch(jnp.broadcast_to(x, (*self.batch_shape, *x.shape[-2:])), axes, -2)

        order = jnp.argsort(joined(self.row_groups()[..., None]), -2)
        sizes = jnp.broadcast_to(jnp.diff(self.offsets()), (*self.batch_shape, self.sizes["g"]))
        pooled = [jnp.take_along_axis(joined(x), order, -2, mode="clip") for x in matrices]
        return pooled, sizes.sum(axes, jnp.int32, keepdims=True)


@primitive("grouped_outer")
@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedOuter(Grouped):
    """`a[rows].T @ b[rows]` for the rows of each group, `[..., g, k, n]`. It has no epilogue."""

    family = "grouped_outer"

    b: Array

    def raw_axes(self) -> Mapping[str, str]:
        return {"a": "mk", "b": "mn"}

    @property
    def result_axes(self) -> str:
        return "gkn"

    def signature(self) -> Signature:
        return Signature({**self.raw_axes(), "group_sizes": "g"}, self.result_axes)

    def one_group(self) -> Gemm:
        """The gemm of a group that has all rows, which tells a kernel the dtypes and layouts."""
        return Gemm(
            a=self.a, b=self.b, trans_a="T", out_dtype=self.out_dtype, **self._shared_flags()
        )

    def reference(self) -> Array:
        def add(strip: Strip, result: Array) -> Array:
            a, b = (jnp.where(strip.live, strip.rows_of(x), 0) for x in (self.a, self.b))
            part = self.one_group().replace(a=a, b=b).without_epilogue().reference()
            return strip.with_group(result, strip.group_of(result) + part)

        return self.finish(self._over_strips(add, self.raw_dtype))

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        other = self.b if name == "a" else self.a
        return GroupedGemm(
            a=other,
            b=cotangent,
            group_sizes=self.group_sizes,
            trans_b="T" if name == "a" else "N",
            out_dtype=_cotangent_dtype(cotangent, other, aval, rank=3),
            **self._shared_flags(),
        ).bind()


def _broadcast_axes(batch: Sequence[int], aval: Any) -> list[int]:
    return [axis for axis, size in enumerate(batch) if size != 1 and aval.shape[axis] == 1]


def _cotangent_dtype(cotangent: Array, other: Matrix, aval: Any, rank: int = 2) -> Any:
    """That of the operand, unless a sum over the batch or a real part is still to be taken."""
    wide = compute_dtype(cotangent.dtype, other.dtype, aval.dtype)
    is_last_step = not _broadcast_axes(cotangent.shape[:-rank], aval) and not is_complex(wide)
    return aval.dtype if is_last_step else wide
