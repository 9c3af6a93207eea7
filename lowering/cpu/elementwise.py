"""Turns elementwise JAX functions into vector code, so that their arithmetic is written once."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from llvmlite import ir

from jblas.lowering.cpu.builder import Function
from jblas.lowering.cpu.values import DOUBLE, Value, bits_of, element_of, type_for, vector
from jblas.primitives.dtypes import F32, F64, INT32

_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right_logical": operator.rshift,
    "shift_right_arithmetic": Value.shift_signed,
    "abs": abs,
    "max": Value.max,
    "min": Value.min,
    "mul": operator.mul,
    "div": operator.truediv,
    "eq": Value.equals,
    "le": operator.le,
    "lt": operator.lt,
    "gt": operator.gt,
    "select_n": lambda which, if_false, if_true: which.select(if_true, if_false),
}


_DTYPES = {type_for(dtype): dtype for dtype in (F32, F64, INT32, np.dtype("int64"))}


def emit(f: Function, fn: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Generates a call of `fn`. Arguments and result are pytrees of vectors of one length."""
    values, tree = jax.tree.flatten((arguments, named))
    jaxpr, result_tree = _trace(fn, tree, tuple(_DTYPES[element_of(x.type)] for x in values))
    return result_tree.unflatten(_emit_jaxpr(f, jaxpr, values, values[0].lanes))


@functools.lru_cache
def _trace(fn: Callable[..., Any], tree: Any, dtypes: tuple[np.dtype, ...]) -> tuple[Any, Any]:
    scalars = tree.unflatten([jax.ShapeDtypeStruct((), dtype) for dtype in dtypes])
    with jax.enable_x64(any(dtype.itemsize == 8 for dtype in dtypes)):
        traced, result = jax.make_jaxpr(lambda x, named: fn(*x, **named), return_shape=True)(
            *scalars
        )
    return traced.jaxpr, jax.tree.structure(result)


def _emit_jaxpr(f: Function, jaxpr: Any, arguments: list[Value], lanes: int) -> list[Value]:
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Value:
        if type(atom) is Literal:
            aval: Any = atom.aval
            return f.constant(atom.val, vector(type_for(aval.dtype), lanes))
        return values[atom]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [read(atom) for atom in equation.invars]
        if name == "jit":
            (result,) = _emit_jaxpr(f, equation.params["jaxpr"].jaxpr, inputs, lanes)
        elif name == "convert_element_type":
            result = inputs[0].convert(type_for(equation.params["new_dtype"]))
        elif name == "bitcast_convert_type":
            result = inputs[0].bitcast(type_for(equation.params["new_dtype"]))
        elif name == "logistic":
            result = 1 / (1 + exp(f, -inputs[0]))
        else:
            result = _OPERATORS[name](*inputs)
        values[equation.outvars[0]] = result
    return [read(atom) for atom in jaxpr.outvars]


def exp(f: Function, x: Value) -> Value:
    """e^x to about an ulp. It is 0 or Inf within a factor of 2 of the type's normal range."""
    is_double = element_of(x.type) == DOUBLE
    info = np.finfo(np.float64 if is_double else np.float32)
    bias, log2 = info.maxexp - 1, math.log(2)
    x = x.max(-bias * log2).min((bias + 1) * log2)

    # x = n log 2 + r. Adding the shifter rounds to an integer and leaves n + bias in the low bits.
    shifter = 1.5 * 2.0**info.nmant + bias
    shifted = f.multiply_add(x, 1 / log2, shifter)
    n = shifted - shifter
    log2_head, log2_tail = 0.693359375, -2.1219444005469058277e-4
    r = f.multiply_add(n, -log2_tail, f.multiply_add(n, -log2_head, x))

    degree = 13 if is_double else 7
    series = x.like(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = f.multiply_add(series, r, 1 / math.factorial(power))
    power_of_two = shifted.bitcast(ir.IntType(bits_of(x.type))) << info.nmant
    return series * power_of_two.bitcast(element_of(x.type))
