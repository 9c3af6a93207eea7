"""Reads the communication of a compiled program."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

import jblas

_KINDS = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
_BYTES = {"pred": 1, "c64": 8, "c128": 16}


def mesh_of(shape=(2, 4), kind=AxisType.Explicit):
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape))


def placed(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def random(*shape, dtype="float32"):
    x = np.random.default_rng(shape).standard_normal((2, *shape)) / 3
    return (x[0] + 1j * x[1] if "complex" in dtype else x[0]).astype(dtype)


def traffic(compiled):
    """By kind of collective, the bytes of its results on one device."""
    found = {}
    for types, kind in re.findall(rf"= (.*?) ({_KINDS})(?:-start)?\(", compiled.as_text()):
        for name, shape in re.findall(r"(\w+)\[([\d,]*)\]", types):
            size = _BYTES.get(name) or int(re.search(r"\d+", name)[0]) // 8
            found[kind] = found.get(kind, 0) + size * math.prod(map(int, re.findall(r"\d+", shape)))
    return found


def run(function, *arguments):
    """Returns the result and the traffic."""
    compiled = jax.jit(function).lower(*arguments).compile()
    return compiled(*arguments), traffic(compiled)


def kernels(function, *arguments):
    """Each call that runs on a kernel, with the shapes that one device has."""
    return [x.call for x in jblas.explain(function, *arguments).choices if x.kernel != "xla"]


def assert_close(found, expected):
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, 0, 2e-5 * abs(y).max()), found, expected
    )
