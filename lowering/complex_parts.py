"""Complex arithmetic inside a kernel, which has only real numbers.

A kernel's body is traced with complex values, and traced again with each as two real ones.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jblas.primitives.dtypes import is_complex, real_dtype


def split_parts(x: Array) -> list[Array]:
    return [x.real, x.imag] if is_complex(x.dtype) else [x]


def join_parts(parts: Sequence[Array]) -> Array:
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


def by_parts(function: Callable[[Array], Array], x: Array) -> Array:
    return join_parts([function(part) for part in split_parts(x)])


class _Pair(NamedTuple):
    real: Any
    imag: Any


def without_complex(body: Callable[[], None]) -> None:
    """Calls `body`, which may compute with complex values provided that it stores only parts."""
    _evaluate(jax.make_jaxpr(body)())


def _evaluate(closed: Any, *arguments: Any) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def value_of(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return values[atom]
        if not _is_complex(atom):
            return atom.val
        number = np.asarray(atom.val, _dtype(atom))
        return _Pair(number.real, number.imag)

    for equation in jaxpr.eqns:
        results = _apply(equation, [value_of(atom) for atom in equation.invars])
        results = results if equation.primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return [value_of(atom) for atom in jaxpr.outvars]


def _dtype(atom: Any) -> np.dtype:
    return atom.aval.dtype


def _is_complex(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and is_complex(_dtype(atom))


def _apply(equation: Any, operands: list[Any]) -> Any:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _NESTED:
        return _NESTED[primitive.name](*operands, **params)
    bind = functools.partial(primitive.bind, **primitive.get_bind_params(params))
    if not any(map(_is_complex, [*equation.invars, *equation.outvars])):
        return bind(*operands)
    if primitive.name == "convert_element_type":
        return _convert(operands[0], params["new_dtype"])
    if primitive.name in _PART_BY_PART:
        parts = [x if isinstance(x, _Pair) else (x, x) for x in operands]
        return _Pair(*(bind(*same) for same in zip(*parts, strict=True)))
    return _RULES[primitive.name](*operands)


def _convert(x: Any, dtype: Any) -> _Pair:
    real = lax.convert_element_type(x.real if isinstance(x, _Pair) else x, real_dtype(dtype))
    imag = x.imag if isinstance(x, _Pair) else jnp.zeros_like(real)
    return _Pair(real, lax.convert_element_type(imag, real.dtype))


def _multiply(x: _Pair, y: _Pair) -> _Pair:
    return _Pair(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _divide(x: _Pair, y: _Pair) -> _Pair:
    """Smith's method, which squares nothing."""
    is_flat = jnp.abs(y.real) >= jnp.abs(y.imag)
    large, small = jnp.where(is_flat, y.real, y.imag), jnp.where(is_flat, y.imag, y.real)
    ratio = small / large
    scaled = _multiply(x, _Pair(jnp.where(is_flat, 1, ratio), -jnp.where(is_flat, ratio, 1)))
    return _Pair(*(part / (large + small * ratio) for part in scaled))


def _while(
    *operands: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[Any]:
    constants = cond_nconsts + body_nconsts
    return lax.while_loop(
        lambda state: _evaluate(cond_jaxpr, *operands[:cond_nconsts], *state)[0],
        lambda state: _evaluate(body_jaxpr, *operands[cond_nconsts:constants], *state),
        list(operands[constants:]),
    )


_NESTED: dict[str, Callable[..., Any]] = {
    "jit": lambda *operands, jaxpr, **_: _evaluate(jaxpr, *operands),
    "cond": lambda index, *operands, branches: lax.switch(
        index, [functools.partial(_evaluate, branch, *operands) for branch in branches]
    ),
    "while": _while,
}
_PART_BY_PART = {"add", "sub", "neg", "select_n", "broadcast_in_dim", "reshape", "reduce_sum"}
_RULES: dict[str, Callable[..., Any]] = {
    "complex": _Pair,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "conj": lambda x: _Pair(x.real, -x.imag),
    "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "mul": _multiply,
    "div": _divide,
}
