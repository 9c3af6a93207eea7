"""Quantised products in float64 NumPy. The quantiser itself is tested against gfloat elsewhere."""

import numpy as np

from jblas import mx


def normal(*shapes, seed=0):
    """float32 arrays whose entries differ enough in size for the axis of the blocks to matter."""
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(shape) * 2 ** rng.uniform(-3, 1, shape) for shape in shapes]
    return [np.asarray(x, np.float32) for x in arrays]


def rounded(x, format, axis, scale_rule="rceil"):
    if format is not None:
        x = mx.dequantize(mx.quantize(np.asarray(x, np.float32), format, axis, scale_rule))
    return np.asarray(x, np.float64)


def assert_close(got, wanted, tolerance=2e-6):
    got, wanted = (np.asarray(x).astype(np.result_type(x.dtype, np.float64)) for x in (got, wanted))
    assert got.shape == wanted.shape
    assert np.isfinite(wanted).all()
    np.testing.assert_allclose(got, wanted, 0, tolerance * np.abs(wanted).max(initial=0))


def primitives_of(jaxpr):
    """The names of all primitives, those in inner programs too."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in equation.params.values():
            if hasattr(inner, "eqns"):
                yield from primitives_of(inner)
