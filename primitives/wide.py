"""Keeps a computation, and every transformation of it, in 64 bits.

A `jax.enable_x64` block has closed by the time that `grad` transposes its contents or `jit` lowers
them, and JAX then narrows what it makes. This primitive opens the block again for each.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

_wide = Primitive("jblas_in_64_bits")
_wide.multiple_results = True


def in_64_bits(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, computed with `jax_enable_x64`. It closes over no tracer."""
    with jax.enable_x64(True):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _wide.bind(*jax.tree.leaves(arguments), computation=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*leaves: Any, computation: Any) -> Any:
    with jax.enable_x64(True):
        return jaxpr_as_fun(computation)(*leaves)


def _lower(ctx: Any, *values: Any, computation: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(jaxpr_as_fun(computation))(ctx, *values)


def _batch(
    _: Any, leaves: Sequence[Any], axes: Sequence[Any], *, computation: Any
) -> tuple[Any, Any]:
    if all(axis is None for axis in axes):
        return _wide.bind(*leaves, computation=computation), [None] * len(computation.out_avals)
    results = in_64_bits(jax.vmap(jaxpr_as_fun(computation), tuple(axes)), *leaves)
    return results, [0] * len(results)


def _of_some(computation: Any, fixed: dict[int, Any], wanted: Sequence[int]) -> Any:
    """The computation as a function of the operands that are not fixed, for the wanted results."""

    def function(free: dict[int, Any]) -> dict[int, Any]:
        operands = fixed | free
        results = jaxpr_as_fun(computation)(*(operands[i] for i in sorted(operands)))
        return {i: results[i] for i in wanted}

    return function


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, computation: Any) -> tuple[Any, Any]:
    avals = computation.out_avals
    wanted = [i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]

    def tangent(primals: dict[int, Any], live: dict[int, Any]) -> Any:
        function = _of_some(computation, primals, wanted)
        return jax.jvp(function, ({i: primals[i] for i in live},), (live,))[1]

    live = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    found = in_64_bits(tangent, dict(enumerate(primals)), live)
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in avals)
    results = _wide.bind(*primals, computation=computation)
    return results, [found.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *leaves: Any, computation: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(leaves) if ad.is_undefined_primal(x)}

    def cotangent(fixed: dict[int, Any], live: dict[int, Any]) -> Any:
        return jax.linear_transpose(_of_some(computation, fixed, list(live)), linear)(live)[0]

    fixed = {i: x for i, x in enumerate(leaves) if i not in linear}
    live = {i: x for i, x in enumerate(cotangents) if type(x) is not ad.Zero}
    found = in_64_bits(cotangent, fixed, live)
    return [found.get(i) for i in range(len(leaves))]


_wide.def_impl(_run)
_wide.def_abstract_eval(lambda *_, computation: computation.out_avals)
mlir.register_lowering(_wide, _lower)
batching.fancy_primitive_batchers[_wide] = _batch
ad.primitive_jvps[_wide] = _jvp
ad.primitive_transposes[_wide] = _transpose
