"""The benchmark's rows for accelerators, made small enough for a CPU."""

import functools

import jax
import numpy as np
import pytest

import jblas
from jblas.bench import matmul_rows
from jblas.bench.bandwidth_rows import COPY, bandwidth_rows
from jblas.bench.row import Row

BANDWIDTH_ROWS = {row.name: row for row in bandwidth_rows(shrink=512)}


def assert_agrees_with_its_peer(workload):
    own, peer = workload.jblas, next(iter(workload.peers.values()))[0]
    results = (jax.tree.leaves(jax.jit(c.fn)(*c.arguments[0])) for c in (own, peer))
    for x, y in zip(*results, strict=True):
        x, y = np.asarray(x, float), np.asarray(y, float)
        assert np.linalg.norm(x - y) <= workload.tolerance * np.linalg.norm(y)


@pytest.mark.parametrize("name", [name for name in BANDWIDTH_ROWS if not name.startswith("auto")])
@pytest.mark.thorough
def test_a_bandwidth_row(name):
    workload = BANDWIDTH_ROWS[name].make()
    assert BANDWIDTH_ROWS[name].targets.keys() <= workload.peers.keys() >= {COPY}
    assert_agrees_with_its_peer(workload)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8"])
def test_a_square_product_under_auto(dtype):
    row = Row(dtype, functools.partial(matmul_rows.square, 64, dtype))
    _, auto = matmul_rows.with_auto_rows([row])
    with jblas.use_backend("pallas"):
        assert_agrees_with_its_peer(auto.make())


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("axpy 131072 float32", "tpu_map_copying_interpreted"), ("auto: axpy 131072 float32", "xla")],
)
def test_a_row_that_keeps_its_operands_is_not_timed_in_place(name, kernel):
    # As in the benchmark, the row is made before the backend is set.
    own = BANDWIDTH_ROWS[name].make().jblas
    with jblas.use_backend("interpret"):
        assert [x.kernel for x in jblas.explain(own.fn, *own.arguments[0]).choices] == [kernel]
