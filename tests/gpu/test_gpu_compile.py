"""The matmul kernels compiled to SASS, through the public API, with no GPU."""

import concurrent.futures
import functools
import multiprocessing
import re

import jax
import jax.numpy as jnp
import pytest
from gpu_compiler import A100, B200, H100, PRODUCT, RTX_5090, compile_for, require_compiler
from gpu_configurations import (
    BF16,
    CONFIGURATIONS,
    E4M3,
    F32,
    MX4,
    MX8,
    abstract_matrix,
)
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jblas
from jblas.check.kernels import only
from jblas.check.problem import Problem

require_compiler()

SPILL_OUTSIDE_MAIN_LOOPS = 64
OPCODES = {
    "wgmma": {"bfloat16": "HGMMA", "float16": "HGMMA", "int8": "IGMMA", "float8": "QGMMA"},
    "mma": {"bfloat16": "HMMA", "float16": "HMMA", "int8": "IMMA", "float64": "DMMA"},
    "tcgen05": {
        "bfloat16": "UTCHMMA",
        "float16": "UTCHMMA",
        "int8": "UTCIMMA",
        "float8": "UTCQMMA",
        "float4": "UTCOMMA",
    },
}


@pytest.fixture(autouse=True)
def pallas_backend():
    with jblas.use_backend("pallas"):
        yield


@pytest.fixture(scope="module")
def for_chip():
    """Calls `function(chip, ...)`. A process compiles for one architecture: this for Hopper."""
    children = {}

    def call(function, chip, *arguments):
        if chip == H100:
            return function(chip, *arguments)
        if chip not in children:
            for child in children.values():
                child.shutdown()
            children.clear()
            children[chip] = concurrent.futures.ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn")
            )
        return children[chip].submit(function, chip, *arguments).result()

    yield call
    for child in children.values():
        child.shutdown()


def compile_configuration(chip, configuration):
    """Returns the kernel, and the bytes of scratch memory that the whole call needs."""
    with only(configuration.kernel, "pallas"), jax.enable_x64(configuration.problem.needs_x64):
        inputs = configuration.abstract_inputs()
        executable, [binary] = compile_for(chip, configuration.compute, inputs)
    return binary, executable.memory_analysis().temp_size_in_bytes


def refused_as_too_old():
    return pytest.raises(NotImplementedError, match=r"need JAX 0\.12\.2")


def assert_sound(binary, chip=H100):
    assert binary.shared_bytes <= chip.shared_bytes
    loops = binary.loops_around(PRODUCT)
    assert re.search(PRODUCT, binary.sass)
    assert not any(line.startswith(("LDL", "STL")) for loop in loops for line in loop)
    assert binary.spilled_bytes <= SPILL_OUTSIDE_MAIN_LOOPS
    # C7519 says that ptxas added a wgmma fence, which waits for nothing. Any other code may mean
    # that it serialised the wgmmas or ignored setmaxnreg.
    assert [line for line in binary.warnings if not re.search("C7519|spilled", line)] == []
    # A flat bulk copy would not stop at the edge of a matrix. Scales are padded to whole boxes.
    assert not any(line.startswith("UBLKCP.G.S") for line in binary.instructions)

    # A warpgroup that asks for more registers than the block owns waits for ever.
    if requests := dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", binary.ptx)):
        assert sum(line.startswith("USETMAXREG") for line in binary.instructions) == 2
        assert int(requests["dec"]) + 2 * int(requests["inc"]) <= 3 * binary.registers
    if "wgmma" in binary.ptx:
        for loop in loops:
            assert_step_is_ordered(loop)


def assert_step_is_ordered(loop):
    """A step waits for its stage, multiplies, waits for the tensor cores, then releases."""
    letters = {"SYNCS.PHASECHK": "f", "GMMA": "m", "WARPGROUP.DEPBAR": "w", "SYNCS.ARRIVE": "r"}
    order = [x for line in loop for name, x in letters.items() if name in line]
    assert re.fullmatch("f+(m+w+)+r", "".join(order))


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)
@pytest.mark.thorough
def test_configuration(configuration, for_chip):
    chip, problem = configuration.chip, configuration.problem
    if (problem.needs_x64 or chip == RTX_5090) and jax.__version_info__ < (0, 12, 2):
        with jax.enable_x64(problem.needs_x64), refused_as_too_old():
            compile_for(chip, configuration.compute, configuration.abstract_inputs())
        return
    binary, scratch = for_chip(compile_configuration, chip, configuration)
    assert_sound(binary, chip)
    plan = configuration.inspect(lambda launch: launch.plan)
    dtype, loop = plan.arithmetic.dtypes[0], binary.loops_around(PRODUCT)[-1]
    products = [line for line in loop if re.match(PRODUCT, line)]
    assert {re.match(PRODUCT, x)[0] for x in products} == {
        OPCODES[plan.instruction][dtype.name.partition("_")[0]]
    }
    assert ("MULTICAST" in binary.sass) == (plan.tiles.cluster > 1)
    if plan.instruction == "wgmma":
        assert all(f".64x{plan.tiles.columns}x{32 // dtype.itemsize}" in x for x in products)
        count = len(plan.arithmetic.pairs) * plan.tiles.depth * dtype.itemsize // 32
        assert len(products) == count * (1 + plan.takes_any_scale)
        # Only the newest wgmma may outlast a step, and only if it reads nothing that threads wrote.
        *_, wait = (line for line in loop if "WARPGROUP.DEPBAR" in line)
        overlaps = plan.left.holds(dtype) and not plan.arithmetic.promotes
        assert wait.endswith("0x1" if overlaps else "0x0")
    if plan.is_narrow and plan.converts_in_registers and not plan.arithmetic.is_split:
        assert scratch < max(plan.left.lines * problem.k * plan.left.bits // 16, 2**20)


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
@pytest.mark.thorough
def test_ragged_and_batched_with_64_bit_types_enabled(problem, x64):
    _, [binary] = compile_for(H100, problem.compute, problem.inputs())
    assert_sound(binary)


@pytest.mark.parametrize(
    ("kind", "m", "n", "k", "trans"),
    [(BF16, 4, 50257, 2880, "NT"), (MX4, 4, 50257, 2880, "NT"), (F32, 99, 5008, 999, "NN")],
)
@pytest.mark.thorough
def test_a_weight_with_rows_of_16_byte_units_is_not_padded(kind, m, n, k, trans):
    x, w = abstract_matrix(F32, m, k, True), abstract_matrix(kind, n, k, trans == "NT")
    x = x if kind == F32 else jax.ShapeDtypeStruct(x.shape, BF16)
    a, b, flags = (x, w, "NT") if trans == "NT" else (w, x, "TT")
    compute = Problem(m, n, k, trans=flags).compute
    executable, [binary] = compile_for(H100, compute, {"a": a, "b": b})
    assert_sound(binary)
    rows, columns = jax.tree.leaves(w)[0].shape
    [launch] = re.findall(r"mosaic_gpu.*operand_layout_constraints=(.*)", executable.as_text())
    assert f"[1,{rows},{columns}]" in launch


def matrices(count, dtype=BF16, n=4096):
    return [jax.ShapeDtypeStruct((n, n), dtype)] * count


def experts(rows, kind):
    weights = abstract_matrix(kind, 5760, 2880, True, batch=(32,))
    return jax.ShapeDtypeStruct((rows, 2880), BF16), weights, jax.ShapeDtypeStruct((32,), "int32")


grouped = functools.partial(jblas.grouped_gemm, trans_b="T")
PROGRAMS = {
    "syrk": (jblas.syrk, lambda: matrices(1)),
    "syr2k": (functools.partial(jblas.syr2k, uplo="U", beta=0.5), lambda: matrices(3, n=2048)),
    "f32 syrk": (functools.partial(jblas.syrk, uplo="L"), lambda: matrices(2, F32)),
    "symm": (functools.partial(jblas.symm, side="R"), lambda: matrices(2)),
    "f32 symm": (jblas.symm, lambda: matrices(2, F32)),
    "trmm": (functools.partial(jblas.trmm, side="R", trans="T"), lambda: matrices(2)),
    "few experts": (grouped, lambda: experts(4, MX4)),
    "many experts": (grouped, lambda: experts(16384, BF16)),
    "expert gradient": (
        jax.grad(lambda x, w, sizes: grouped(x, w, sizes).astype(F32).sum(), 1),
        lambda: experts(16384, BF16),
    ),
}


def compile_program(chip, name):
    program, inputs = PROGRAMS[name]
    with jblas.use_backend("pallas"):
        executable, [binary] = compile_for(chip, program, *inputs())
    return binary, executable.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        *((H100, name) for name in PROGRAMS),
        *((B200, name) for name in ("syr2k", "trmm", "expert gradient")),
        *((A100, name) for name in ("syrk", "symm", "few experts")),
        (RTX_5090, "syrk"),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_structured_and_grouped(chip, name, for_chip):
    if chip == RTX_5090 and jax.__version_info__ < (0, 12, 2):
        with refused_as_too_old():
            compile_program(chip, name)
        return
    binary, scratch = for_chip(compile_program, chip, name)
    assert_sound(binary, chip)
    if name in ("syrk", "symm", "trmm") or (chip, name) == (H100, "few experts"):
        # No matrix is copied, nor the scales of every expert.
        assert scratch < 2**23


@pytest.mark.parametrize(
    ("function", "count"),
    [(jblas.gemm, 3), (functools.partial(jblas.syrk, uplo="L"), 2)],
    ids=["gemm", "syrk"],
)
def test_a_donated_c_is_overwritten_in_place(function, count):
    executable, [binary] = compile_for(H100, function, *matrices(count), donated=count - 1)
    assert_sound(binary)
    assert executable.memory_analysis().temp_size_in_bytes < 2**20
    assert not re.search(r"\[(1,)?4096,4096\]\S* (copy|fusion)\(", executable.as_text())


def layer(x, w, bias):
    return jblas.gemm(x, w, trans_b="T", bias=bias, activation="gelu")


def layer_inputs(kind, *rows):
    x, bias = jax.ShapeDtypeStruct((*rows, 1024), BF16), jax.ShapeDtypeStruct((2048,), BF16)
    return x, abstract_matrix(kind, 2048, 1024, True), bias


@pytest.mark.parametrize(("kind", "argnums", "kernels"), [(BF16, (0, 1, 2), 3), (MX4, (0, 2), 2)])
@pytest.mark.thorough
def test_grad(kind, argnums, kernels):
    gradient = jax.grad(lambda *args: layer(*args).astype(jnp.float32).sum(), argnums)
    _, binaries = compile_for(H100, gradient, *layer_inputs(kind, 384))
    assert len(binaries) == kernels
    for binary in binaries:
        assert_sound(binary)


def test_vmap():
    x, _, bias = layer_inputs(BF16, 3, 96)
    weights = jax.ShapeDtypeStruct((3, 2048, 1024), BF16)
    _, [binary] = compile_for(H100, jax.vmap(layer, (0, 0, None)), x, weights, bias)
    assert_sound(binary)


@pytest.mark.parametrize(("kind", "axis_type"), [(F32, AxisType.Auto), (MX8, AxisType.Explicit)])
@pytest.mark.thorough
def test_shard_map(kind, axis_type):
    mesh = Mesh(H100.devices(2), ("rows",), axis_types=(axis_type,))
    split, whole = PartitionSpec("rows"), PartitionSpec()
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(split, whole, whole), out_specs=split)

    def program(x, w, bias):
        place = jax.reshard if axis_type == AxisType.Explicit else jax.lax.with_sharding_constraint
        return sharded(place(x, NamedSharding(mesh, split)), w, bias)

    inputs = layer_inputs(kind, 512 if axis_type == AxisType.Auto else 16)
    _, [binary] = compile_for(H100, program, *inputs, sharding=NamedSharding(mesh, whole))
    assert_sound(binary)
