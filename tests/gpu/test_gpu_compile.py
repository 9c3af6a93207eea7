"""The Hopper kernel compiled to SASS for an H100, through the public API, with no GPU."""

import importlib.metadata
import re

import jax
import jax.numpy as jnp
import pytest
from hopper_compiler import SHARED_MEMORY_LIMIT, compile_for_h100, h100_devices
from hopper_configurations import (
    BF16,
    CONFIGURATIONS,
    E4M3,
    F32,
    MX4,
    MX8,
    Configuration,
    abstract_matrix,
    require_jax,
)
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jblas
from jblas.check.problem import Problem

require_jax()
try:
    for wheel in ("jax-cuda13-plugin", "nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm"):
        importlib.metadata.version(wheel)
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs the gpu-compile extra", allow_module_level=True)

BARRIER_BYTES = 256
OPCODES = {"bfloat16": "HGMMA", "float16": "HGMMA", "int8": "IGMMA"}


@pytest.fixture(autouse=True)
def pallas_backend():
    with jblas.use_backend("pallas"):
        yield


def assert_sound(binary):
    assert binary.spilled_bytes == 0
    assert binary.shared_bytes + BARRIER_BYTES <= SHARED_MEMORY_LIMIT
    # C7519 says that ptxas added a wgmma fence, which waits for nothing. Any other warning may mean
    # that it serialised the wgmmas or ignored setmaxnreg.
    assert [line for line in binary.warnings if "C7519" not in line] == []
    # A flat bulk copy would not stop at the edge of a matrix.
    assert not any(line.startswith("UBLKCP") for line in binary.instructions)

    # A warpgroup that asks for more registers than the block owns waits for ever.
    if requests := dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", binary.ptx)):
        assert sum(line.startswith("USETMAXREG") for line in binary.instructions) == 2
        assert int(requests["dec"]) + 2 * int(requests["inc"]) <= 3 * binary.registers


def assert_steps_are_ordered(binary):
    # Each step waits for its stage, multiplies, waits once for the tensor cores, then releases.
    letters = {"SYNCS.PHASECHK": "f", "GMMA": "m", "WARPGROUP.DEPBAR": "w", "SYNCS.ARRIVE": "r"}
    order = [x for line in binary.main_loop for name, x in letters.items() if name in line]
    assert re.fullmatch("f+m+wr", "".join(order))


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)
@pytest.mark.thorough
def test_configuration(configuration):
    executable, [binary] = compile_for_h100(configuration.compute, configuration.abstract_inputs())
    assert_sound(binary)
    assert_steps_are_ordered(binary)
    plan = configuration.plan()
    dtype = plan.arithmetic.dtypes[0]
    opcode = f"{OPCODES.get(dtype.name, 'QGMMA')}.64x{plan.tiles.columns}x{32 // dtype.itemsize}"
    products = [line for line in binary.main_loop if "GMMA" in line]
    assert all(line.startswith(opcode) for line in products)
    assert len(products) == len(plan.arithmetic.pairs) * plan.tiles.depth * dtype.itemsize // 32

    # Only the newest wgmma may outlast a step, and only if it reads nothing that threads wrote.
    [wait] = [line for line in binary.main_loop if "WARPGROUP.DEPBAR" in line]
    overlaps = plan.left.holds(dtype) and not plan.arithmetic.promotes
    assert wait.endswith("0x1" if overlaps else "0x0")

    if plan.tiles.is_narrow and not plan.arithmetic.is_split:
        weight_bytes = plan.left.free_size * configuration.realistic().k * plan.left.bits // 8
        assert executable.memory_analysis().temp_size_in_bytes < weight_bytes / 2


@pytest.mark.parametrize("trans", ["NT", "NN"])
@pytest.mark.parametrize(("name", "budget"), [(MX4, 5.0), (MX8, 6.0)])
def test_instructions_for_each_decoded_weight(name, budget, trans):
    configuration = Configuration(15, True, BF16, name, trans)
    _, [binary] = compile_for_h100(configuration.compute, configuration.abstract_inputs())
    weights_per_thread = 64 * configuration.plan().tiles.depth / 128
    assert len(binary.main_loop) / weights_per_thread <= budget


@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 1, 1),
        Problem(201, 135, 333, BF16, BF16, "TT", "alpha c beta bias", "relu", E4M3),
        Problem(3, 64, 70, F32, f"{MX4}/free", "NT", "c bias*", batch_a=(2, 1), batch_b=(3,)),
        Problem(64, 3, 70, BF16, BF16, "NN", "alpha* c beta*", batch_a=(2,), batch_b=(2,)),
        Problem(3, 261, 77, "int8", "int8", "NT", "bias", "gelu"),
    ],
    ids=str,
)
def test_ragged_and_batched_with_64_bit_types_enabled(problem, x64):
    _, [binary] = compile_for_h100(problem.compute, problem.inputs())
    assert_sound(binary)


@pytest.mark.parametrize("kind", [BF16, F32, MX4])
@pytest.mark.parametrize(("m", "n", "k", "trans"), [(4, 50257, 2880, "NT"), (99, 5008, 999, "NN")])
def test_a_weight_with_rows_of_16_byte_units_is_not_padded(kind, m, n, k, trans):
    x, w = abstract_matrix(F32, m, k, True), abstract_matrix(kind, n, k, trans == "NT")
    x = x if kind == F32 else jax.ShapeDtypeStruct(x.shape, BF16)
    a, b, flags = (x, w, "NT") if trans == "NT" else (w, x, "TT")
    executable, [binary] = compile_for_h100(Problem(m, n, k, trans=flags).compute, {"a": a, "b": b})
    assert_sound(binary)
    rows, columns = jax.tree.leaves(w)[0].shape
    [launch] = re.findall(r"mosaic_gpu.*operand_layout_constraints=(.*)", executable.as_text())
    assert f"[1,{rows},{columns}]" in launch


def layer(x, w, bias):
    return jblas.gemm(x, w, trans_b="T", bias=bias, activation="gelu")


def layer_inputs(kind, *rows):
    x, bias = jax.ShapeDtypeStruct((*rows, 1024), BF16), jax.ShapeDtypeStruct((2048,), BF16)
    return x, abstract_matrix(kind, 2048, 1024, True), bias


@pytest.mark.parametrize(("kind", "argnums", "kernels"), [(BF16, (0, 1, 2), 3), (MX4, (0, 2), 2)])
def test_grad(kind, argnums, kernels):
    gradient = jax.grad(lambda *args: layer(*args).astype(jnp.float32).sum(), argnums)
    _, binaries = compile_for_h100(gradient, *layer_inputs(kind, 384))
    assert len(binaries) == kernels
    for binary in binaries:
        assert_sound(binary)


def test_vmap():
    x, _, bias = layer_inputs(BF16, 3, 96)
    weights = jax.ShapeDtypeStruct((3, 2048, 1024), BF16)
    _, [binary] = compile_for_h100(jax.vmap(layer, (0, 0, None)), x, weights, bias)
    assert_sound(binary)


@pytest.mark.parametrize("kind", [F32, MX8])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_map(kind, axis_type):
    mesh = Mesh(h100_devices(2), ("rows",), axis_types=(axis_type,))
    split, whole = PartitionSpec("rows"), PartitionSpec()
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(split, whole, whole), out_specs=split)

    def program(x, w, bias):
        place = jax.reshard if axis_type == AxisType.Explicit else jax.lax.with_sharding_constraint
        return sharded(place(x, NamedSharding(mesh, split)), w, bias)

    inputs = layer_inputs(kind, 512 if axis_type == AxisType.Auto else 16)
    _, [binary] = compile_for_h100(program, *inputs, sharding=NamedSharding(mesh, whole))
    assert_sound(binary)
