"""Results and gradients with operands that are spread over four devices."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from small_problems import small

ROUTINES = "axpy dot nrm2 iamax rot gemv gbmv symv spmv trsv tbsv ger syr2 symm syrk trmm trsm geam"
SPECS = {
    "batch": lambda rank: P("x"),
    "first core axis": lambda rank: P(None, "x") if rank > 1 else P(),
    "last axis": lambda rank: P(*[None] * (rank - 1), "x") if rank > 1 else P(),
}


def sharded_problem(routine, axis_type, layout):
    # Every axis divides by 4, those of band and packed storage too.
    problem = small(routine, "float32", m=12, n=8, k=3 if routine[1] == "b" else 12)
    problem = dataclasses.replace(problem, batches=((4,),) * 5)
    mesh, inputs = (
        jax.make_mesh((4,), ("x",), axis_types=(axis_type,)),
        problem.inputs(poisoned=False),
    )
    shardings = {name: NamedSharding(mesh, SPECS[layout](x.ndim)) for name, x in inputs.items()}
    return problem, mesh, inputs, jax.device_put(inputs, shardings)


@pytest.mark.parametrize("routine", ROUTINES.split())
@pytest.mark.parametrize("layout", SPECS)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
def test_results(axis_type, layout, routine):
    problem, mesh, inputs, sharded = sharded_problem(routine, axis_type, layout)
    with jax.set_mesh(mesh):
        result = jax.jit(problem.compute)(sharded)
    assert problem.error(result, inputs) <= 1
    if layout == "batch":
        assert all(x.sharding.shard_shape(x.shape)[0] == 1 for x in jax.tree.leaves(result))


@pytest.mark.parametrize("routine", ["nrm2", "gemv", "tbsv", "syrk", "trsm"])
@pytest.mark.parametrize("layout", ["batch", "last axis"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
def test_gradients(axis_type, layout, routine):
    problem, mesh, inputs, sharded = sharded_problem(routine, axis_type, layout)
    gradients = jax.jit(jax.grad(lambda inputs: jnp.sin(problem.compute(inputs)).sum()))
    with jax.set_mesh(mesh):
        got = gradients(sharded)
    for name, wanted in gradients(inputs).items():
        assert_allclose(got[name], wanted, rtol=1e-4, atol=1e-4, err_msg=name)
