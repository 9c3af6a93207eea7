"""`C = alpha * op(A) + beta * op(B)`, between any orders and types."""

import functools

import jax.numpy as jnp
from jax import Array

from jblas.extensions import geam
from jblas.handle.errors import invalid, unsupported
from jblas.handle.lt.descriptors import Transform
from jblas.handle.lt.layout import FP4, Layout
from jblas.handle.plan import Operand, Plan, Program
from jblas.handle.window import Window
from jblas.primitives.dtypes import F32, compute_dtype, is_complex, is_integer

ARGUMENTS = ("alpha", "A", "beta", "B", "C")


@functools.lru_cache(maxsize=1024)
def plan_transform(transform: Transform, a: Layout | None, b: Layout | None, c: Layout) -> Plan:
    """An input with no layout must have a factor of 0."""
    if transform.pointer_mode not in ("HOST", "DEVICE"):
        raise unsupported("pointer_mode", f"cannot be {transform.pointer_mode} in a transform")
    if isinstance(transform.scale_type, str):
        raise unsupported("scale_type", f"cannot be {transform.scale_type}")
    operands = [c.operand("C", ARGUMENTS.index("C"), c.batch_count, writes=True)]
    inputs = []
    for name, factor, layout, trans in (
        ("A", "alpha", a, transform.transa),
        ("B", "beta", b, transform.transb),
    ):
        if layout is None:
            continue
        if layout.shape(trans) != c.shape("N"):
            problem = f"gives op({name}) the shape {layout.shape(trans)}, not {c.shape('N')}"
            raise invalid(f"{name}desc", problem)
        position = ARGUMENTS.index(name)
        operands.append(layout.operand(name, position, c.batch_count, unread_if_zero=factor))
        if FP4 in (layout.type, c.type) or (is_complex(layout.type) and not is_complex(c.type)):
            raise unsupported(f"{name}desc", f"has type {layout.type}, which cannot give {c.type}")
        scalar = Operand(
            factor, ARGUMENTS.index(factor), Window(transform.scale_type), is_scalar=True
        )
        operands.insert(0, scalar)
        inputs.append((name, factor, layout.without_strides(), trans))
    if is_complex(transform.scale_type) and not is_complex(c.type):
        raise unsupported("scale_type", f"{transform.scale_type} cannot give {c.type}")
    settings = ("inputs", tuple(inputs)), ("result", c.without_strides())
    return Plan(tuple(operands), Program(_compute, settings, (("C", c.type),)))


def _compute(
    inputs: tuple[tuple[str, str, Layout, str], ...], result: Layout, **rest: Array
) -> Array:
    shape = (result.batch_count, *result.shape("N" if result.by_rows else "T"))
    types = [
        dtype for name, factor, *_ in inputs for dtype in (rest[name].dtype, rest[factor].dtype)
    ]
    wide = compute_dtype(*types) if types else F32
    total = jnp.zeros(shape, wide)
    for name, factor, layout, trans in inputs:
        x = layout.lines(rest[name]).astype(wide)
        x = x if (layout.by_rows == result.by_rows) == (trans == "N") else x.mT
        x = x.conj() if trans == "C" else x
        scale = rest[factor].astype(wide)
        total = total + scale * x if is_integer(wide) else geam(x, total, alpha=scale)
    return result.stored(total, rest.get("C"))
