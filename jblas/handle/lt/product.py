"""The arithmetic of an Lt matmul.

With `t = alpha * sA * sB * op(A) op(B) + beta * sC * C + bias`, it writes `D = sD * act(t)`. Each
amax is taken before its scale. Every matrix here is `[batch, lines, length]`, in the order of D.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jblas import mx
from jblas.handle.lt.descriptors import Matmul
from jblas.handle.lt.layout import FP4, Layout, saturated
from jblas.handle.types import COMPUTE_TYPES
from jblas.matmul import gemm
from jblas.primitives.activations import ACTIVATIONS
from jblas.primitives.dtypes import E4M3, E5M2, compute_dtype

# aclblasLt has no name for its mode, in which the scales of two neighbouring blocks lie together.
PAIRED_UE8M0 = "PAIRED_UE8M0"
BLOCKS = {"VEC32_UE8M0": 32, PAIRED_UE8M0: 32, "VEC16_UE4M3": 16}
_MX_FORMATS = {E4M3: "mxfp8_e4m3", E5M2: "mxfp8_e5m2", FP4: "mxfp4"}
_ACTIVATIONS = {
    "RELU": "relu",
    "GELU": "gelu",
    "SIGMOID": "sigmoid",
    "SWISH": "silu",
    "CLAMP": "clamp",
}


class Epilogue(NamedTuple):
    """The parts of an epilogue's name.

    Attributes:
      is_gradient: whether it multiplies by the activation's derivative, at the auxiliary input.
      summed: the matrix whose sums are the bias gradient: "A", "B", "D" or None.
    """

    activation: str | None
    is_gradient: bool
    has_aux: bool
    adds_bias: bool
    summed: str | None

    @classmethod
    def named(cls, name: str) -> "Epilogue":
        first, *others = words = name.split("_")
        is_gradient = first in ("DRELU", "DGELU")
        summed = {"BGRADA": "A", "BGRADB": "B"}.get(first, "D" if "BGRAD" in others else None)
        activation = _ACTIVATIONS.get(first[is_gradient:])
        return cls(activation, is_gradient, is_gradient or "AUX" in others, "BIAS" in words, summed)


class Problem(NamedTuple):
    matmul: Matmul
    A: Layout
    B: Layout
    C: Layout
    D: Layout


def k_axis(layout: Layout, trans: str, name: str) -> int:
    """Where the contraction is in the lines of A or B."""
    is_along_rows = (trans == "N") == (name == "A")
    return -1 if is_along_rows == layout.by_rows else -2


def compute(problem: Problem, **rest: Array) -> dict[str, Array]:
    """`rest` has the matrices as their windows, the scalars, and the descriptor's pointers."""
    matmul, layout, epilogue = problem.matmul, problem.D, Epilogue.named(problem.matmul.epilogue)
    along_m = -2 if layout.by_rows else -1
    wide = compute_dtype(matmul.scale_type, layout.type)
    # What needs no second look at the sums is done by the kernel.
    is_fused = (
        not (epilogue.has_aux or epilogue.summed == "D" or epilogue.activation == "clamp")
        and matmul.amax_d_pointer is None
        and matmul.d_scale_pointer is None
        and layout.type.itemsize > 1
    )
    bias = rest["bias_pointer"] if epilogue.adds_bias else None
    last_step = (epilogue.activation, layout.type) if is_fused else (None, wide)
    t = _sums(problem, rest, bias, along_m, *last_step)
    t = jnp.broadcast_to(t, (layout.batch_count, *t.shape[1:]))

    results = {}
    if epilogue.is_gradient:
        t = _backward(epilogue, rest["epilogue_aux_pointer"], t)
    elif not is_fused:
        results = _auxiliary(problem, rest, t) if epilogue.has_aux else {}
        if epilogue.activation == "clamp":
            t = jnp.maximum(rest["low"], jnp.minimum(t, rest["high"])).astype(wide)
        elif epilogue.activation:
            t = ACTIVATIONS[epilogue.activation](t)
    if epilogue.summed == "D":
        results["bias_pointer"] = t.sum(-3 - along_m)
    elif name := epilogue.summed:
        source, trans = getattr(problem, name), getattr(matmul, f"trans{name.lower()}")
        results["bias_pointer"] = source.lines(rest[name]).sum(k_axis(source, trans, name), wide)
    if matmul.amax_d_pointer is not None:
        results["amax_d_pointer"] = jnp.abs(t).max()
    if "d_scale_pointer" in rest:
        t *= rest["d_scale_pointer"]
    return {**results, "D": layout.stored(t, rest.get("D"))}


def _sums(
    problem: Problem,
    values: dict[str, Array],
    bias: Array | None,
    along_m: int,
    activation: str | None,
    dtype: np.dtype,
) -> Array:
    matmul, wide = problem.matmul, compute_dtype(problem.matmul.scale_type, problem.D.type)
    alpha, beta = values["alpha"].astype(wide), values.get("beta", jnp.zeros(())).astype(wide)
    alpha, beta = (jnp.expand_dims(x, -3 - along_m) if x.ndim else x for x in (alpha, beta))
    factors: list[tuple[Any, str]] = []
    for name, axis in (("A", along_m), ("B", -3 - along_m)):
        matrix, flag, scale = _factor(problem, name, values, is_left=axis == -2)
        factors.insert(0 if axis == -2 else 1, (matrix, flag))
        if scale is not None:
            alpha = alpha * (jnp.expand_dims(scale, -3 - axis) if scale.ndim else scale)
    (left, trans_a), (right, trans_b) = factors
    c = None
    if "C" in values:
        c = problem.C.lines(values["C"])
        c = c if problem.C.by_rows == problem.D.by_rows else c.mT
        beta = beta * values["c_scale_pointer"] if "c_scale_pointer" in values else beta
    flags: dict[str, Any] = {"trans_a": trans_a, "trans_b": trans_b}
    flags["precision"] = COMPUTE_TYPES[matmul.compute_type]
    if not (alpha.ndim or beta.ndim or (bias is not None and along_m == -2)):
        terms: dict[str, Any] = {"alpha": alpha, "beta": beta, "bias": bias}
        return gemm(left, right, c, **terms, activation=activation, out_dtype=dtype, **flags)

    t = _times(alpha, gemm(left, right, out_dtype=wide, **flags))
    t += 0 if c is None else _times(beta, c.astype(wide))
    t += 0 if bias is None else jnp.expand_dims(bias.astype(wide), -3 - along_m)
    return ACTIVATIONS[activation](t) if activation else t


def _times(factor: Array, x: Array) -> Array:
    """A factor of 0 drops NaN and Inf, and keeps its derivative."""
    return factor * jnp.where((factor == 0) & ~jnp.isfinite(x), 0, x)


def _factor(
    problem: Problem, name: str, values: dict[str, Array], is_left: bool
) -> tuple[Any, str, Array | None]:
    """Returns A or B for `gemm`, with its flag and the scale that is left to apply."""
    key, layout = name.lower(), getattr(problem, name)
    trans, mode = (getattr(problem.matmul, x) for x in (f"trans{key}", f"{key}_scale_mode"))
    lines, scale = layout.lines(values[name]), values.get(f"{key}_scale_pointer")
    axis = k_axis(layout, trans, name)
    flag = "N" if (axis == -1) == is_left else "T"
    if trans == "C":
        lines, flag = (lines.conj(), "N") if flag == "N" else (lines, "C")
    if mode not in BLOCKS:
        return lines, flag, scale
    assert scale is not None
    shape = list(lines.shape[1:])
    shape[axis] = -(-shape[axis] // BLOCKS[mode])
    convert = mx.from_aclblas_scales if mode == PAIRED_UE8M0 else mx.from_cublas_scales
    scales = convert(scale, shape, axis)
    lines = jnp.broadcast_to(lines, (len(scales), *lines.shape[1:]))
    format = "nvfp4" if mode == "VEC16_UE4M3" else _MX_FORMATS[layout.type]
    return mx.from_codes(lines, scales, format, axis), flag, None


def _auxiliary(problem: Problem, values: dict[str, Array], t: Array) -> dict[str, Array]:
    matmul = problem.matmul
    if matmul.epilogue.startswith("RELU"):
        # The last byte's spare bits stay as they are.
        bits = jnp.unpackbits(values["epilogue_aux_pointer"], -1, bitorder="little")
        bits = bits.at[..., : t.shape[-1]].set(t > 0)
        return {"epilogue_aux_pointer": jnp.packbits(bits, -1, bitorder="little")}
    scaled = t * values.get("epilogue_aux_scale_pointer", 1)
    return {
        "epilogue_aux_pointer": saturated(scaled, matmul.epilogue_aux_data_type),
        "epilogue_aux_amax_pointer": jnp.abs(t).max(),
    }


def _backward(epilogue: Epilogue, aux: Array, t: Array) -> Array:
    if epilogue.activation == "relu":
        return jnp.where(jnp.unpackbits(aux, -1, t.shape[-1], "little"), t, 0)
    return jax.jvp(ACTIVATIONS["gelu"], (jnp.broadcast_to(aux, t.shape).astype(t.dtype),), (t,))[1]
