"""What the factory derives for a routine that states only its signature and reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from jblas.primitives.routine import Call, primitive
from jblas.primitives.signature import Signature


@primitive("example_dot")
@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleDot(Call):
    x: jax.Array
    y: jax.Array

    def signature(self):
        return Signature({"x": "n", "y": "n"}, "")

    def reference(self):
        return (self.x * self.y).sum(-1)


def dot(x, y):
    return ExampleDot(x=x, y=y, out_dtype=x.dtype).bind()


X, Y = (jnp.asarray(np.random.default_rng(0).standard_normal(s), "float32") for s in ((3, 4), 4))


def test_name_and_shape_check():
    assert "jblas_example_dot" in str(jax.make_jaxpr(dot)(X, Y))
    with pytest.raises(ValueError, match="example_dot: size n is 4 in x"):
        dot(X, Y[:3])


def test_batching():
    assert_allclose(dot(X, Y), X @ Y, rtol=1e-6)
    assert_allclose(jax.vmap(dot, (1, None))(X.T, Y), X @ Y, rtol=1e-6)


def test_derivatives():
    check_grads(dot, (X, Y), order=2, eps=1e-2)
    (transposed,) = jax.linear_transpose(lambda y: dot(X, y), Y)(jnp.ones(3))
    assert_allclose(transposed, X.sum(0), rtol=1e-6)
