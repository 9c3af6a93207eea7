"""The primitive factory.

A routine is a frozen dataclass that derives from `Call` and is decorated with `@primitive`. Its
array fields are the primitive's operands, and those that are `None` are absent. Its `flag` fields
are the primitive's parameters. From `signature` and `reference` the factory derives the shape
check, batching, sharding, the XLA lowering and default derivatives.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from jblas.primitives.arrays import conform
from jblas.primitives.dtypes import C128, F64
from jblas.primitives.settings import NO_LIMITS, Limits, current_backend, current_limits
from jblas.primitives.signature import (
    Signature,
    aval_of,
    axis_sizes,
    result_axes,
    result_sharding,
)

PRIMITIVES: dict[str, Primitive] = {}


def flag(**options: Any) -> Any:
    """Declares a field that is known at trace time."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """One call of a routine: its operands and its flags."""

    # The routines that this class defines. If there are several, `routine` tells them apart.
    routines: ClassVar[tuple[str, ...]]
    # Whether it returns a list of arrays, of `shapes`, which are all sharded alike.
    multiple_results: ClassVar[bool] = False
    # Whether a named backend that has no kernel for it uses the reference, and does not raise.
    falls_back: ClassVar[bool] = False

    out_dtype: np.dtype = flag()
    # Read now: a `with` block inside a jitted function has closed by the time it is lowered.
    backend: str = flag(default_factory=current_backend)
    limits: Limits = flag(default_factory=current_limits)
    out_sharding: NamedSharding | None = flag(default=None)

    @property
    def routine(self) -> str:
        return self.routines[0]

    @property
    def family(self) -> str | None:
        """The kernels that serve this call. With none, it is elementwise or scalar work for XLA."""
        return None

    def signature(self) -> Signature:
        raise NotImplementedError

    def required_sizes(self) -> Mapping[str, int]:
        """The sizes of axes that follow from flags or from other axes."""
        return {}

    def argument_name(self, operand: str) -> str:
        """What the public function calls an operand."""
        return operand

    def reference(self) -> Array:
        """Computes the result in plain JAX."""
        raise NotImplementedError

    def jvp(self, tangents: Mapping[str, Array]) -> tuple[Array, Array]:
        """Returns the result and its tangent, given the tangents that are not zero."""
        primals = {name: getattr(self, name) for name in tangents}
        return self.bind(), jax.jvp(self._reference_of, (primals,), (dict(tangents),))[1]

    def transpose(self, cotangent: Array, linear: Mapping[str, Any]) -> Mapping[str, Array]:
        """Returns the cotangents of the operands in `linear`, which maps them to their types."""
        return jax.linear_transpose(self._reference_of, dict(linear))(cotangent)[0]

    def _reference_of(self, operands: dict[str, Array]) -> Array:
        return self.replace(**operands).reference()

    def placed_like(self, aval: Any) -> Self:
        """Has the result sharded as `aval` is, if it has that shape and an explicit mesh."""
        is_alike = (
            aval.sharding.mesh.explicit_axes and self.with_one_batch_rank().shape == aval.shape
        )
        return self.replace(out_sharding=aval.sharding) if is_alike else self

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def operands(self) -> dict[str, Any]:
        """The operands that are present, by name."""
        named = {name: getattr(self, name) for name in self.signature().operands}
        return {name: x for name, x in named.items() if x is not None}

    @functools.cached_property
    def sizes(self) -> dict[Any, int]:
        """The size of each axis: core axes by letter, batch axes by position."""
        cores = self.signature().operands
        shapes = {self.argument_name(n): (cores[n], x.shape) for n, x in self.operands.items()}
        return axis_sizes(self.routine, shapes, self.required_sizes())

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return tuple(self.sizes[axis] for axis in result_axes(self.signature(), self.sizes))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.shape]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - len(self.signature().result)]

    def bind(self) -> Array:
        """Applies the primitive. Operands with fewer batch axes than the others get more."""
        leaves, tree = jax.tree.flatten(self.with_one_batch_rank())
        # Without this, `shard_map` would not notice a forgotten `psum`.
        varying = frozenset().union(*map(_varying_axes, leaves))
        leaves = [lax.pcast(x, tuple(varying - _varying_axes(x)), to="varying") for x in leaves]
        return PRIMITIVES[self.routine].bind(*leaves, form=Form(tree))

    def with_one_batch_rank(self) -> Self:
        cores, ranks = self.signature().operands, {}
        for name, x in self.operands.items():
            ranks[name] = len(x.shape) - len(cores[name])
            if ranks[name] < 0:
                raise ValueError(
                    f"{self.routine}: {self.argument_name(name)} must have shape "
                    f"[..., {', '.join(cores[name])}], got {x.shape}"
                )
        lifted = {}
        for name, x in self.operands.items():
            new_axes = range(max(ranks.values()) - ranks[name])
            lifted[name] = jax.tree.map(functools.partial(lax.expand_dims, dimensions=new_axes), x)
        return self.replace(**lifted)


@dataclasses.dataclass(frozen=True)
class Form:
    """A call without its arrays: the one parameter of every jblas primitive."""

    tree: Any

    def fill(self, leaves: Any) -> Any:
        return self.tree.unflatten(leaves)

    @property
    def flags(self) -> Any:
        """The call with placeholders for its arrays."""
        return self.fill([...] * self.tree.num_leaves)

    def __repr__(self) -> str:
        call = self.flags
        flags = [f.name for f in dataclasses.fields(call) if f.metadata.get("static")]
        is_unset = {"limits": call.limits == NO_LIMITS, "out_sharding": call.out_sharding is None}
        flags = [name for name in flags if not is_unset.get(name)]
        return f"({', '.join([*call.operands, *(f'{n}={getattr(call, n)}' for n in flags)])})"


CallType = TypeVar("CallType", bound=type[Call])


def primitive(*routines: str) -> Callable[[CallType], CallType]:
    """Returns a class decorator that makes the primitive `jblas_<routine>` for each routine."""

    def define(cls: CallType) -> CallType:
        jax.tree_util.register_dataclass(cls)
        cls.routines = routines
        for routine in routines:
            p = PRIMITIVES[routine] = Primitive(f"jblas_{routine}")
            p.multiple_results = cls.multiple_results
            p.def_impl(functools.partial(_run_eagerly, p))
            p.def_abstract_eval(_abstract_eval)
            batching.fancy_primitive_batchers[p] = _batch
            ad.primitive_jvps[p] = _jvp
            ad.primitive_transposes[p] = _transpose
            mlir.register_lowering(p, functools.partial(lower_with, _reference))
        return cls

    return define


def partitioned_by_xla(function: Callable[[Any], Any], argument: Any, wanted: NamedSharding) -> Any:
    """Applies a function that sees no explicit mesh axis in its types."""
    if not (axes := wanted.mesh.explicit_axes):
        return function(argument)
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=wanted)(argument)


def _reference(call: Call, wanted: NamedSharding) -> Any:
    return partitioned_by_xla(type(call).reference, call, wanted)


def lower_with(run: Callable[[Any, NamedSharding], Any], ctx: Any, *values: Any, form: Form) -> Any:
    """A lowering rule that computes `run(call, the sharding of the result)`."""
    wanted = ctx.avals_out[0].sharding

    def compute(*leaves: Array) -> Any:
        is_explicit = wanted.mesh.explicit_axes
        with (
            jax.sharding.use_abstract_mesh(wanted.mesh) if is_explicit else contextlib.nullcontext()
        ):
            return run(form.fill(leaves).replace(out_sharding=None), wanted)

    def unvarying(avals: Any) -> list[Any]:
        return [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]

    ctx = ctx.replace(avals_in=unvarying(ctx.avals_in), avals_out=unvarying(ctx.avals_out))
    # The call may have been made inside an `enable_x64` block that has closed by now.
    has_64_bits = any(aval.dtype in (F64, C128) for aval in (*ctx.avals_in, *ctx.avals_out))
    with jax.enable_x64(True) if has_64_bits else contextlib.nullcontext():
        return mlir.lower_fun(compute, multiple_results=len(ctx.avals_out) > 1)(ctx, *values)


def _varying_axes(x: Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


@functools.lru_cache(maxsize=1024)
def _jitted(p: Primitive, form: Form) -> Callable[..., Array]:
    return jax.jit(functools.partial(p.bind, form=form))


def _run_eagerly(p: Primitive, *leaves: Array, form: Form) -> Array:
    with jax.disable_jit(False):
        return _jitted(p, form)(*leaves)


def _abstract_eval(*avals: Any, form: Form) -> Any:
    call = form.fill(avals)
    axes = result_axes(call.signature(), call.sizes)
    sharding = result_sharding(call.signature(), call.operands, axes, call.out_sharding)
    results = [
        avals[0].update(shape=shape, dtype=call.out_dtype, sharding=sharding, weak_type=False)
        for shape in call.shapes
    ]
    return results if call.multiple_results else results[0]


def _batch(_: Any, leaves: Any, dims: Any, *, form: Form) -> tuple[Array, Any]:
    def along(dim: int | None, out: Any) -> tuple[Array, Any]:
        return out, jax.tree.map(lambda _: dim, out)

    if all(dim is None for dim in dims):
        return along(None, form.fill(leaves).bind())
    leaves = [
        jnp.expand_dims(x, 0) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(leaves, dims, strict=True)
    ]
    return along(0, form.fill(leaves).bind())


def _jvp(primals: Any, tangents: Any, *, form: Form) -> tuple[Array, Any]:
    call = form.fill(primals)
    live = form.fill([None if type(t) is ad.Zero else t for t in tangents]).operands
    live = {name: t for name, t in live.items() if jax.tree.leaves(t)}
    if not live or not jnp.issubdtype(call.out_dtype, jnp.inexact):
        out = call.bind()
        return out, jax.tree.map(lambda x: ad.Zero(jax.typeof(x).to_tangent_aval()), out)
    return call.jvp(live)


def _transpose(cotangent: Any, *leaves: Any, form: Form) -> list[Array | None]:
    if type(cotangent) is ad.Zero:
        return [None] * len(leaves)
    call = form.fill([aval_of(x) if ad.is_undefined_primal(x) else x for x in leaves])
    linear = {n: x for n, x in call.operands.items() if isinstance(x, jax.core.ShapedArray)}
    found = call.transpose(cotangent, linear)
    by_leaf = {}
    for name, position in form.fill(range(len(leaves))).operands.items():
        if name in found:
            by_leaf[position] = conform(_sum_broadcast(found[name], linear[name]), linear[name])
    return [by_leaf.get(position) for position in range(len(leaves))]


def _sum_broadcast(x: Array, aval: Any) -> Array:
    """Sums a cotangent over the batch axes along which its operand was broadcast."""
    axes = [axis for axis, size in enumerate(aval.shape) if size == 1 and x.shape[axis] != 1]
    return x.sum(axes, keepdims=True) if axes else x
