"""`jax.export` and the persistent compilation cache, across processes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from collectives import assert_close, mesh_of, placed, random
from jax import export
from jax.sharding import PartitionSpec as P

import jblas
from jblas import mx

WITHOUT_JBLAS = """
import pathlib, sys
import jax, numpy as np
folder = pathlib.Path(sys.argv[1])
program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
for name in ("first", "second"):
    results = jax.tree.leaves(program.call(*np.load(folder / f"{name}.npz").values()))
    np.savez(folder / f"{name}_results.npz", *results)
assert "jblas" not in sys.modules
"""
CACHED = """
import sys
import jax, jax.numpy as jnp
import jblas
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
def program(x):
    y = jblas.gemm(x, jblas.mx.quantize(x, "mxfp4", 0), bias=x[0], activation="gelu")
    z = jblas.grouped_gemm(y, jnp.stack([x, x]), jnp.array([100, 28]))
    return jblas.nrm2(jblas.trmv(jblas.syrk(z), x[0] / 1e6))
x, events = jnp.ones((128, 128)), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
with jblas.use_backend("native"):
    print(jax.jit(program)(x), *(sum(x in event for event in events) for x in ("_hits", "_misses")))
"""


def model(x, w):
    """Most kinds of routine, and their derivatives."""

    def loss(x, w):
        y = jblas.gemm(x, w, bias=w[0], activation="gelu") + x @ mx.quantize(w, "mxfp4", 0)
        y = y + mx.matmul(x, w, recipe=mx.MXFP8_RECIPE) + jblas.einsum("mk,nk->mn", x, w)
        y = y + jblas.grouped_gemm(x, jnp.stack([w, -w]), jnp.array([2, 1]))
        gram = jblas.syrk(y) / 100 + jnp.eye(y.shape[0])
        solved = jblas.trsm(gram, jblas.symm(gram, y))
        v = jblas.axpy(2.0, jblas.gemv(y, w[1]), jblas.trsv(gram, solved[:, 0]))
        return jblas.nrm2(v) + jblas.asum(v) + jblas.dot(v, v), jblas.iamax(v)

    return jax.value_and_grad(loss, (0, 1), has_aux=True)(x, w)


def test_an_exported_program_runs_without_jblas(tmp_path):
    types = [jax.ShapeDtypeStruct(export.symbolic_shape(s), "f4") for s in ("rows, 64", "64, 64")]
    exported = export.export(jax.jit(model), platforms=["cpu", "cuda", "rocm", "tpu"])(*types)
    (tmp_path / "program").write_bytes(exported.serialize())
    inputs = {"first": (random(5, 64), random(64, 64)), "second": (random(33, 64), random(64, 64))}
    for name, arrays in inputs.items():
        np.savez(tmp_path / name, *arrays)
    subprocess.run([sys.executable, "-c", WITHOUT_JBLAS, tmp_path], check=True, cwd=tmp_path)
    for name, arrays in inputs.items():
        with jblas.use_backend("xla"):
            expected = jax.tree.leaves(jax.jit(model)(*arrays))
        assert_close([*np.load(tmp_path / f"{name}_results.npz").values()], expected)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: x @ mx.quantize(w, "nvfp4", 0), ("b, m, 32 * k", "32 * k, n")),
        (lambda a, x: jblas.tbsv(a, jblas.sbmv(a, x), diag="U"), ("3, n", "n")),
        (lambda a, x: jblas.ger(x, jblas.symv(a, x), jblas.dgmm(a, x)), ("n, n", "b, n")),
        (lambda x, y: jblas.rot(jblas.scal(2.0, x), y, 0.6, 0.8), ("n", "n")),
        (lambda a, b: jblas.trmm(a, jblas.syr2k(a, b, uplo="U")), ("n, n", "n, n")),
    ],
)
def test_symbolic_shapes(function, shapes):
    scope, sizes = export.SymbolicScope(), {"b": 2, "m": 3, "k": 2, "n": 5}
    types = [jax.ShapeDtypeStruct(export.symbolic_shape(s, scope=scope), "f4") for s in shapes]
    exported = export.deserialize(export.export(jax.jit(function))(*types).serialize())
    arrays = [random(*eval(f"[{shape}]", sizes)) for shape in shapes]
    assert_close(exported.call(*arrays), function(*arrays))


def test_blocks_along_an_axis_of_any_length_are_refused():
    with pytest.raises(ValueError, match="multiple"):
        jax.eval_shape(
            lambda x: mx.quantize(x, "mxfp4"),
            jax.ShapeDtypeStruct(export.symbolic_shape("n"), "f4"),
        )


def test_a_sharded_program_with_an_mx_argument_and_its_derivative():
    x, w = random(8, 128), mx.quantize(random(128, 16), "mxfp4", 0)
    with jax.set_mesh(mesh := mesh_of()):
        sharded = placed(mesh, (x, w), (P("x", "y"), P("y")))
        data = export.export(jax.jit(jblas.gemm))(*sharded).serialize()
        assert_close(export.deserialize(data).call(*sharded), x @ w)
    exported = export.deserialize(export.export(jax.jit(lambda x: x @ w))(x).serialize(vjp_order=1))
    assert_close(
        *(jax.grad(lambda x, f=f: f(x).sum())(x) for f in (exported.call, lambda x: x @ w))
    )


def test_the_compilation_cache_hits_in_another_process(tmp_path):
    command = [sys.executable, "-c", CACHED, tmp_path]
    first, second = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert first[0] == second[0] and first[1] == second[2] == "0" != second[1]


def test_symbolic_bands_and_packed_orders():
    ab, x = np.random.default_rng(0).standard_normal((3, 6), "f"), np.arange(6, dtype="f")
    k, n = jax.export.symbolic_shape("k, n")
    band, vector = jax.ShapeDtypeStruct((k, n), "f"), jax.ShapeDtypeStruct((n,), "f")
    exported = jax.export.export(jax.jit(jblas.sbmv))(band, vector)
    np.testing.assert_allclose(
        exported.call(ab, x), scipy.linalg.blas.ssbmv(2, 1, ab, x, lower=1), 1e-5
    )
    for routine in (jblas.spr, jblas.tpttr):
        with pytest.raises(ValueError, match="packed matrix cannot have a symbolic size"):
            jax.eval_shape(routine, vector)
