"""The kernel lowers to Mosaic for each chip, through the public API."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tpu_lowering import kernels_in, lower, mesh_of
from tpu_problems import CHIPS, RAGGED, SHIPPED_TILES

import jblas
from jblas import mx
from jblas.lowering.kernel import Target
from jblas.lowering.structured import StructuredGemm
from jblas.lowering.tpu import gemm
from jblas.lowering.tpu.mxu import factor_dtype
from jblas.lowering.tpu.tiles import VMEM_BUDGET, choose_tiles, shipped_for, vmem_bytes
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.formats import FORMATS

on_every_chip = pytest.mark.parametrize("chip", CHIPS)


@pytest.fixture(autouse=True)
def pallas():
    with jblas.use_backend("pallas"):
        yield


def matrix(kind, *shape):
    """Describes a dense array, or an MX one with blocks along its last axis."""
    if kind not in FORMATS:
        return jax.ShapeDtypeStruct(shape, kind)
    return jax.eval_shape(lambda x: mx.quantize(x, kind), matrix("float32", *shape))


def stored(x):
    return x.storage if isinstance(x, mx.MXArray) else x


def layer(x, w, c, bias):
    return jblas.gemm(x, w, c, alpha=0.5, beta=2.0, trans_b="T", bias=bias, activation="gelu")


def layer_inputs(m, n, k, a, b, c):
    return matrix(a, m, k), matrix(b, n, k), matrix(c, m, n), matrix(c, n)


def layer_call(x, w, c, bias):
    return Gemm(a=stored(x), b=stored(w), c=c, bias=bias, trans_b="T", out_dtype=c.dtype)


def planned(call):
    """The tiles of a call, and their estimated VMEM."""
    problem = StructuredGemm(call)
    tiles = choose_tiles(problem, call.factor_dtype, shipped_for(problem))
    return tiles, vmem_bytes(problem, tiles, call.factor_dtype)


def assert_read_in_place(lowered, kernel, *matrices):
    assert "stablehlo.pad" not in lowered.as_text()
    for x in matrices:
        elements = x.storage.data if isinstance(x, mx.MXArray) else x
        assert (1, *elements.shape) in kernel.operand_shapes


LAYERS = (
    (8190, 4090, 8190, "bfloat16", "bfloat16", "bfloat16"),
    (8190, 4090, 8190, "bfloat16", "mxfp4", "bfloat16"),
    (8190, 4090, 8190, "float32", "float32", "float32"),
    (127, 14330, 8190, "bfloat16", "bfloat16", "bfloat16"),
    (127, 14330, 8190, "float32", "mxfp8_e4m3", "float32"),
    (14330, 127, 8190, "bfloat16", "bfloat16", "bfloat16"),
    (14330, 127, 8190, "mxfp4", "float32", "float32"),
    (1, 14336, 4096, "bfloat16", "mxfp4", "bfloat16"),
    (4096, 4096, 4096, "mxfp8_e4m3", "mxfp8_e5m2", "float32"),
)


def test_the_layers_cover_the_shipped_tiles():
    calls = [layer_call(*layer_inputs(*sizes)) for sizes in LAYERS]
    assert {planned(call)[0] for call in calls} >= set(SHIPPED_TILES)


@on_every_chip
@pytest.mark.parametrize("sizes", LAYERS, ids=str)
def test_a_layer_is_one_kernel_within_the_vmem_budget(sizes, chip):
    inputs = layer_inputs(*sizes)
    lowered = lower(layer, *inputs, mesh=mesh_of(chip))
    (kernel,) = kernels_in(lowered)
    assert_read_in_place(lowered, kernel, *inputs[:3])
    call = layer_call(*inputs)
    estimate = planned(call)[1]
    assert 0 < kernel.buffer_bytes < estimate <= kernel.vmem_limit == VMEM_BUDGET
    if not call.mx_operands:
        assert not re.search(r"stablehlo\.(dot|add|multiply|transpose)", lowered.as_text())


def test_every_choice_of_tiles_fits_the_budget():
    kinds = ("float32", "float16", "bfloat16", "int8", "mxfp8_e4m3", "mxfp6_e2m3", "nvfp4")
    sizes = (1, 128, 129, 8192)
    matrices = {(kind, size): matrix(kind, size, 8192) for kind in kinds for size in sizes}
    for kind, size in itertools.product(kinds[-3:], sizes):
        matrices[f"{kind}/free", size] = jax.eval_shape(lambda x: x.T, matrix(kind, 8192, size))
    for ((_, m), a), ((_, n), b) in itertools.product(matrices.items(), repeat=2):
        call = layer_call(a, b, matrix("float32", m, n), matrix("float32", n))
        problem, dtype = StructuredGemm(call), factor_dtype(call, Target("tpu"))
        tiles = choose_tiles(problem, dtype, shipped_for(problem))
        assert vmem_bytes(problem, tiles, dtype) <= VMEM_BUDGET, call


@pytest.mark.parametrize("problem", RAGGED, ids=str)
def test_every_operand_kind_lowers_for_every_chip(problem):
    inputs = jax.eval_shape(dataclasses.replace(problem).inputs)
    for chip in CHIPS:
        kernels = kernels_in(lower(problem.compute, inputs, mesh=mesh_of(chip)))
        assert len(kernels) == (4 if problem.a == "complex64" else 1)
        # Lowering lets float16 through, but Mosaic's compiler does not.
        assert not any("xf16" in kernel.mosaic for kernel in kernels)


@on_every_chip
@pytest.mark.parametrize(("weight", "products"), [("bfloat16", 3), ("mxfp4", 2)])
def test_the_gradient_runs_on_the_kernel(weight, products, chip):
    x, w, c, bias = layer_inputs(2000, 3000, 4000, "bfloat16", weight, "bfloat16")
    wanted = (0, 2, 3) if weight == "mxfp4" else (0, 1, 2, 3)
    gradient = jax.grad(lambda *inputs: layer(*inputs).sum(), wanted)
    lowered = lower(gradient, x, w, c, bias, mesh=mesh_of(chip))
    forward, *backward = kernels = kernels_in(lowered)
    # One more multiplies the gradient of `c` by `beta`.
    assert len(kernels) == products + 1
    assert_read_in_place(lowered, forward, x, w, c)
    assert all((1, 2000, 3000) in kernel.operand_shapes for kernel in backward)


@on_every_chip
def test_inside_shard_map_each_device_runs_the_kernel_on_its_shard(chip):
    mesh = mesh_of(chip, rows=4)
    sharded = jax.shard_map(
        lambda x, w: jblas.gemm(x, w, activation="relu"),
        mesh=mesh,
        in_specs=(jax.P("rows"), jax.P()),
        out_specs=jax.P("rows"),
    )
    gradient = jax.grad(lambda x, w: sharded(x, w).sum(), (0, 1))
    inputs = matrix("bfloat16", 4000, 2000), matrix("bfloat16", 2000, 3000)
    lowered = lower(gradient, *inputs, mesh=mesh)
    forward, *backward = kernels_in(lowered)
    assert forward.operand_shapes == [(1, 1000, 2000), (1, 2000, 3000)]
    assert len(backward) == 2
    assert "all_gather" not in lowered.as_text()


@pytest.mark.parametrize(
    ("dtype", "precision", "full"),
    [
        ("float32", None, True),
        ("float32", "tf32", True),
        ("float32", "bf16", False),
        ("float16", None, True),
        ("bfloat16", None, False),
    ],
)
def test_the_matrix_unit_is_told_the_precision(dtype, precision, full):
    x = matrix(dtype, 256, 256)
    lowered = lower(lambda x: jblas.gemm(x, x, precision=precision), x, mesh=mesh_of("v6e"))
    assert ("contract_precision<fp32>" in kernels_in(lowered)[0].mosaic) == full


def test_x64_mode_puts_no_64_bit_value_in_the_kernel(x64):
    def batched(x, w, c):
        return jblas.gemm(x, w, c, alpha=0.5, beta=2.0, trans_b="T", activation="relu")

    inputs = matrix("float16", 2, 1, 9, 5000), matrix("mxfp8_e5m2", 3, 200, 5000)
    lowered = lower(batched, *inputs, matrix("float32", 9, 200), mesh=mesh_of("v5e"))
    (kernel,) = kernels_in(lowered)
    value_types = re.findall(r"-> (\S+)", kernel.mosaic)
    assert value_types
    assert not [name for name in value_types if re.search("[if]64", name)]


@on_every_chip
def test_auto_does_not_run_an_unverified_kernel(chip):
    x = matrix("bfloat16", 1024, 1024)
    with jblas.use_backend("auto"):
        lowered = lower(lambda x: jblas.gemm(x, x), x, mesh=mesh_of(chip))
    assert not kernels_in(lowered)
    assert "stablehlo.dot_general" in lowered.as_text()


@pytest.mark.parametrize(
    ("dtype", "out"), [("float64", None), ("complex128", None), ("float32", "float64")]
)
def test_64_bit_calls_are_declined(dtype, out, x64):
    with pytest.raises(NotImplementedError, match="no 64-bit arithmetic"):
        lower(lambda x: jblas.gemm(x, x, out_dtype=out), matrix(dtype, 8, 8), mesh=mesh_of("v5p"))


def test_a_chip_with_too_little_vmem_is_declined():
    call = Gemm(a=jnp.ones((8, 8)), b=jnp.ones((8, 8)), out_dtype=np.dtype("float32"))
    assert "16 MiB" in gemm.declines(call, Target("tpu", "TPU v4"))
