"""Plane rotations and modified rotations: making them and applying them.

Each branch divides only by what is safe in it, so that one not taken adds no NaN to a gradient.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jblas.primitives.dtypes import compute_dtype, is_complex
from jblas.primitives.elementwise import Elementwise, stack
from jblas.primitives.routine import Call, primitive
from jblas.primitives.signature import Signature

# rotmg keeps its weights strictly between 1 / _GAMMA^2 and _GAMMA^2.
_GAMMA = 4096.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Rotation(Call):
    def widened(self) -> list[Array]:
        return [x.astype(compute_dtype(self.out_dtype)) for x in self.operands.values()]


@primitive("rot")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Rot(Elementwise, _Rotation):
    x: Array
    y: Array
    c: Array
    s: Array

    def signature(self) -> Signature:
        return Signature({"x": "n", "y": "n", "c": "", "s": ""}, "sn")

    def required_sizes(self) -> Mapping[str, int]:
        return {"s": 2}

    def reference(self) -> Array:
        x, y, c, s = self.widened()
        return stack(rotate(x, y, c[..., None], s[..., None]), -2, self)


def rotate(x: Array, y: Array, c: Array, s: Array) -> list[Array]:
    return [c * x + s * y, c * y - jnp.conj(s) * x]


@primitive("rotm")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotm(Elementwise, _Rotation):
    x: Array
    y: Array
    param: Array

    def signature(self) -> Signature:
        return Signature({"x": "n", "y": "n", "param": "p"}, "sn")

    def required_sizes(self) -> Mapping[str, int]:
        return {"s": 2, "p": 5}

    def reference(self) -> Array:
        x, y, param = self.widened()
        return stack(rotate_modified(x, y, *jnp.split(param, 5, -1)), -2, self)


def rotate_modified(x: Array, y: Array, *param: Array) -> list[Array]:
    form, h11, h21, h12, h22 = param
    is_identity = form == -2
    h11, h22 = (jnp.where(is_identity | (form == 0), 1, h) for h in (h11, h22))
    h12, h21 = (jnp.where(is_identity | (form > 0), one, h) for one, h in ((1, h12), (-1, h21)))
    rotated = [(x, h11 * x + h12 * y), (y, h21 * x + h22 * y)]
    return [jnp.where(is_identity, old, new) for old, new in rotated]


def _or_one(is_used: Array, x: Array) -> Array:
    return jnp.where(is_used, x, 1)


@primitive("rotg")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotg(_Rotation):
    a: Array
    b: Array

    def signature(self) -> Signature:
        return Signature({"a": "", "b": ""}, "s")

    def required_sizes(self) -> Mapping[str, int]:
        return {"s": 4}

    def reference(self) -> Array:
        a, b = self.widened()
        a_size, b_size = (jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)) for x in (a, b))
        scale = lax.stop_gradient(jnp.maximum(a_size, b_size))
        is_zero = scale == 0
        scale = _or_one(~is_zero, scale)
        u, v = _or_one(~is_zero, _divide(a, scale)), _divide(b, scale)
        norm = jnp.sqrt((u * jnp.conj(u) + v * jnp.conj(v)).real)
        if is_complex(a.dtype):
            own_scale = lax.stop_gradient(_or_one(a != 0, a_size))
            direction = _or_one(a != 0, _divide(a, own_scale))
            phase = _divide(direction, jnp.abs(direction))
            c, s, z = (u * jnp.conj(phase)).real / norm, _divide(phase * jnp.conj(v), norm), b
        else:
            a_leads = (jnp.abs(a) > jnp.abs(b)) | is_zero
            phase = jnp.sign(jnp.where(a_leads, u, v))
            c, s = phase * u / norm, phase * v / norm
            z = jnp.where(a_leads, s, 1 / _or_one(~a_leads & (c != 0), c))
        r = jnp.where(is_zero, a, phase * norm.astype(a.dtype) * scale.astype(a.dtype))
        return stack([r, z, c.astype(a.dtype), s], -1, self)


def _divide(x: Array, real: Array) -> Array:
    return lax.complex(x.real / real, x.imag / real) if is_complex(x.dtype) else x / real


@primitive("rotmg")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotmg(_Rotation):
    """Its results are d1, d2, x1 and the five entries of param."""

    d1: Array
    d2: Array
    x1: Array
    y1: Array

    def signature(self) -> Signature:
        return Signature(dict.fromkeys(("d1", "d2", "x1", "y1"), ""), "s")

    def required_sizes(self) -> Mapping[str, int]:
        return {"s": 8}

    def reference(self) -> Array:
        old = d1, d2, x1, y1 = jnp.broadcast_arrays(*self.widened())
        p1, p2 = d1 * x1, d2 * y1
        is_identity = (p2 == 0) & ~(d1 < 0)
        # Flag 0 has ones on the diagonal; flag 1 has them, with a sign, off it.
        is_flag0 = jnp.abs(p1 * x1) > jnp.abs(p2 * y1)
        is_flag1 = ~is_flag0 & (p2 != 0)
        h11 = jnp.where(is_flag0, 1, p1 / _or_one(is_flag1, p2))
        h21 = jnp.where(is_flag0, -y1 / _or_one(is_flag0, x1), -1)
        h12 = jnp.where(is_flag0, p2 / _or_one(is_flag0, p1), 1)
        h22 = jnp.where(is_flag0, 1, x1 / _or_one(is_flag1, y1))
        u = h11 * h22 - h12 * h21
        fails = (d1 < 0) | jnp.where(is_flag0, u <= 0, p2 * y1 < 0)
        u = _or_one(~fails, u)
        d1, d2 = jnp.where(is_flag0, d1, d2) / u, jnp.where(is_flag0, d2, d1) / u
        x1 = jnp.where(is_flag0, x1, y1) * u

        g1, g2 = _rescaling(d1), _rescaling(d2)
        form = jnp.where((g1 != 1) | (g2 != 1), -1, is_flag1.astype(u.dtype))
        h11, h22 = (jnp.where(form == 0, 0, h) for h in (h11 * g1, h22 * g2))
        h12, h21 = (jnp.where(form == 1, 0, h) for h in (h12 * g1, h21 * g2))
        results = d1 / g1 / g1, d2 / g2 / g2, x1 * g1, form, h11, h21, h12, h22
        failed = 0, 0, 0, -1, 0, 0, 0, 0
        unchanged: list[Any] = [*old[:3], -2, 0, 0, 0, 0]
        chosen = [
            jnp.where(is_identity, same, jnp.where(fails, nothing, new))
            for same, nothing, new in zip(unchanged, failed, results, strict=True)
        ]
        return stack(chosen, -1, self)


def _rescaling(weight: Array) -> Array:
    """Returns the power g of 4096 that brings `weight / g^2` into range."""

    def step(size: Array) -> Array:
        is_small, is_large = size <= _GAMMA**-2, size >= _GAMMA**2
        factor = jnp.where(is_large, _GAMMA, jnp.where(is_small, 1 / _GAMMA, 1)).astype(size.dtype)
        return _or_one((size != 0) & jnp.isfinite(size), factor)

    def rescale(state: tuple[Array, Array]) -> tuple[Array, Array]:
        size, g = state
        return size / step(size) ** 2, g * step(size)

    size = lax.stop_gradient(jnp.abs(weight))
    _, g = lax.while_loop(lambda s: (step(s[0]) != 1).any(), rescale, (size, jnp.ones_like(size)))
    return g
