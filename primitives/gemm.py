"""The gemm primitive, for dense and MX operands."""

import dataclasses
import string
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblas.primitives.arrays import merge_batch
from jblas.primitives.dtypes import BF16, E4M3, E5M2, F16, F32, F64, INT8, compute_dtype, is_complex
from jblas.primitives.epilogue import WithEpilogue
from jblas.primitives.mx.extreme import banded_product, scales_are_ordinary
from jblas.primitives.mx.storage import BlockScaled, Matrix
from jblas.primitives.precision import XLA_PRECISION
from jblas.primitives.routine import flag, primitive
from jblas.primitives.signature import mesh_of


@primitive("gemm")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemm(WithEpilogue):
    """`activation(alpha * op(a) @ op(b) + beta * c + bias)`.

    `a` and `b` may differ in dtype. A flag is "C" only on a complex operand. An MX operand has
    its blocks along one of its last two axes.
    """

    family = "gemm"

    a: Matrix
    b: Matrix
    trans_a: str = flag(default="N")
    trans_b: str = flag(default="N")
    precision: str = flag(default="full")

    def raw_axes(self) -> Mapping[str, str]:
        return {
            "a": "mk" if self.trans_a == "N" else "km",
            "b": "kn" if self.trans_b == "N" else "nk",
        }

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.sizes["m"], self.sizes["n"], self.sizes["k"]

    @property
    def k_axes(self) -> tuple[int, int]:
        """The contracted axis of `a` and of `b`, each -1 or -2."""
        return -1 if self.trans_a == "N" else -2, -2 if self.trans_b == "N" else -1

    @property
    def mx_operands(self) -> list[BlockScaled]:
        return [x for x in (self.a, self.b) if isinstance(x, BlockScaled)]

    @property
    def factor_dtype(self) -> np.dtype:
        """The narrowest type that holds the entries of both operands, at ordinary MX scales."""
        types = {_entry_dtype(x) for x in (self.a, self.b)}
        if len(types) == 1:
            return types.pop()
        wider = types - {INT8, E4M3, E5M2} or {BF16}
        return wider.pop() if wider in ({BF16}, {F16}) else self.raw_dtype

    def reference(self) -> Array:
        return self.finish(self._product())

    def _product(self) -> Array:
        if not self.mx_operands or self.raw_dtype == F64 or self.sizes["k"] == 0:
            return self._dot(*(_dense(x, self.factor_dtype) for x in (self.a, self.b)))
        if is_complex(self.raw_dtype):
            name = "b" if isinstance(self.a, BlockScaled) else "a"
            x = getattr(self, name)
            x = jnp.conj(x) if "C" in (self.trans_a, self.trans_b) else x
            return lax.complex(*(self.replace(**{name: p})._product() for p in (x.real, x.imag)))
        return self.without_epilogue().at_any_scale(
            lambda call: call._dot(
                *(_dense(x, call.factor_dtype, ordinary=True) for x in (call.a, call.b))
            )
        )

    def _dot(self, a: Array, b: Array) -> Array:
        a, b = (jnp.conj(x) if t == "C" else x for x, t in ((a, self.trans_a), (b, self.trans_b)))
        m, n, _ = self.mnk
        is_matvec = (m == 1 and self.trans_b != "N") or (n == 1 and self.trans_a == "N")
        if is_matvec and a.dtype == F32 and not self.mx_operands:
            # On a CPU, XLA's dot takes up to eight times as long for this at full precision.
            a, b = (x if axis == -1 else x.mT for x, axis in zip((a, b), self.k_axes, strict=True))
            return (a[..., None, :] * b[..., None, :, :]).sum(-1)
        return jnp.einsum(
            "...{a},...{b}->...mn".format_map(self.raw_axes()),
            a,
            b,
            precision=XLA_PRECISION[self.precision],
            preferred_element_type=self.raw_dtype,
        )

    def at_any_scale(
        self,
        kernel: Callable[["Gemm"], Array],
        is_ordinary: Callable[[BlockScaled], Array] = scales_are_ordinary,
    ) -> Array:
        """Computes the call with a kernel that is right for ordinary MX scales only.

        Other scales take the shared slow path. The raw product must be float32.
        """
        if not self.mx_operands:
            return kernel(self)

        def slowly(call: Gemm) -> Array:
            exact = call.replace(precision="full").without_epilogue()
            return call.finish(banded_product(call.a, call.b, call.k_axes, exact._dot))

        ordinary = jnp.stack([is_ordinary(x) for x in self.mx_operands]).all()
        return lax.cond(ordinary, kernel, slowly, self)

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        # For G the cotangent, op(a) receives alpha G op(b)^T and op(b) receives alpha op(a)^T G.
        # Both contract G with the other operand over that operand's free axis.
        a_axis, b_axis = self.k_axes
        if name == "a":
            own_axis, own_flag, other, other_flag = a_axis, self.trans_a, self.b, self.trans_b
            g_axis, other_axis = -1, _other_axis(b_axis)
        else:
            own_axis, own_flag, other, other_flag = b_axis, self.trans_b, self.a, self.trans_a
            g_axis, other_axis = -2, _other_axis(a_axis)
        alpha, folded = self.alpha, []
        shared = [i for i, n in enumerate(cotangent.shape[:-2]) if n != 1 and aval.shape[i] == 1]
        if not isinstance(other, BlockScaled):
            other = jnp.conj(other) if other_flag == "C" else other
            # Summing the batch inside the contraction avoids one gradient per batch entry.
            folded = [i for i in shared if other.shape[i] != 1]
            if alpha is not None and any(alpha.shape[i] != 1 for i in folded):
                other, alpha = self.scale(alpha, other), None
            shared = [i for i in shared if i not in folded]

        factors = [(cotangent, g_axis), (other, other_axis)]
        (a, a_axis), (b, b_axis) = factors if own_axis == -1 else factors[::-1]
        types = [x.dtype for x in (a, b, alpha, aval) if x is not None]
        rounds_now = not shared and not is_complex(compute_dtype(*types))
        product = Gemm(
            a=a,
            b=b,
            **trans_flags(a_axis, b_axis),
            alpha=alpha,
            out_dtype=aval.dtype if rounds_now else compute_dtype(*types),
            precision=self.precision,
            backend=self.backend,
        )
        result = _summed_over(product, folded, aval)
        return jnp.conj(result) if own_flag == "C" else result


@primitive("stacked_gemm")
@dataclasses.dataclass(frozen=True, kw_only=True)
class StackedGemm(WithEpilogue):
    """`alpha * sum(op(a) @ op(b))` over the last `depth` axes before the matrices, which are dense.

    Joining those axes to the contraction gives a gemm, but would move the data of a sharded array.
    So on several devices the joining waits until each has its own shard.
    """

    family = "gemm"

    a: Array
    b: Array
    depth: int = flag()
    trans_a: str = flag()
    trans_b: str = flag()
    precision: str = flag()

    def raw_axes(self) -> Mapping[str, str]:
        stack = string.ascii_uppercase[: self.depth]
        return {name: stack + axes for name, axes in Gemm.raw_axes(self).items()}  # type: ignore[arg-type]

    def _each_product(self) -> Gemm:
        alpha = None if self.alpha is None else jnp.expand_dims(self.alpha, range(-self.depth, 0))
        return Gemm(a=self.a, b=self.b, alpha=alpha, **_product_flags(self))

    def as_gemm(self) -> Gemm:
        rank = len(self.batch_shape)
        joined = _joined(self._each_product(), [*range(rank, rank + self.depth)])
        return jax.tree.map(lambda x: x.squeeze(range(rank, rank + self.depth)), joined)

    def reference(self) -> Array:
        dtype = Gemm(a=self.a, b=self.b, out_dtype=self.out_dtype).factor_dtype
        raw = jnp.einsum(
            "...{a},...{b}->...mn".format_map(self.raw_axes()),
            self.a.astype(dtype),
            self.b.astype(dtype),
            precision=XLA_PRECISION[self.precision],
            preferred_element_type=self.raw_dtype,
        )
        return self.finish(raw)

    def transpose_raw(self, name: str, cotangent: Array, aval: Any) -> Array:
        cotangent = jnp.expand_dims(cotangent, range(-2 - self.depth, -2))
        return self._each_product().transpose_raw(name, cotangent, aval)


def trans_flags(a_axis: int, b_axis: int) -> dict[str, Any]:
    """The flags that contract these axes: the inverse of `Gemm.k_axes`."""
    return {"trans_a": "N" if a_axis == -1 else "T", "trans_b": "N" if b_axis == -2 else "T"}


def _summed_over(call: Gemm, axes: list[int], aval: Any) -> Array:
    """Binds a call, sums it over some batch axes that keep size 1, and shards it like `aval`."""
    mesh = mesh_of([jax.typeof(x) for x in jax.tree.leaves(call)])
    if not axes or not (mesh.explicit_axes or mesh.auto_axes):
        return _joined(call, axes).placed_like(aval).bind()
    a, b = jax.tree.map(
        lambda x: jnp.moveaxis(x, axes, range(-2 - len(axes), -2)), (call.a, call.b)
    )
    alpha = None if call.alpha is None else call.alpha.squeeze(axes)
    stacked = StackedGemm(a=a, b=b, alpha=alpha, depth=len(axes), **_product_flags(call))
    [like] = jax.make_jaxpr(lambda x: x.squeeze(axes))(aval).out_avals
    return jnp.expand_dims(stacked.placed_like(like).bind(), axes)


def _product_flags(call: Gemm | StackedGemm) -> dict[str, Any]:
    names = "trans_a", "trans_b", "precision", "out_dtype", "backend"
    return {name: getattr(call, name) for name in names}


def _joined(call: Gemm, axes: list[int]) -> Gemm:
    """Merges some batch axes into the contraction."""
    a, b = (merge_batch(x, axes, k) for x, k in zip((call.a, call.b), call.k_axes, strict=True))  # type: ignore[arg-type]
    return call.replace(a=a, b=b)


def _entry_dtype(x: Matrix) -> np.dtype:
    if not isinstance(x, BlockScaled):
        return x.dtype
    return F32 if x.format.scale_format else BF16


def _other_axis(axis: int) -> int:
    return -3 - axis


def _dense(x: Matrix, dtype: np.dtype, *, ordinary: bool = False) -> Array:
    if not isinstance(x, BlockScaled):
        return x.astype(dtype)
    return x.ordinary_values().astype(dtype) if ordinary else x.values(compute_dtype(dtype, F32))
