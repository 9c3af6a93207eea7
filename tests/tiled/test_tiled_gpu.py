"""The map, reduce, matvec and solve kernels, compiled for each GPU. Their PTX is interpreted."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest
from gpu_compiler import A100, B200, H100, RTX_5090, compile_for, require_compiler
from interpreted_gpu import InterpretedGpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ptx_interpreter import FaultError
from tiled_problems import (
    LARGE,
    LAYOUTS,
    SPECIAL_VALUES,
    TILED_CASES,
    XLA_MATMUL,
    error_on,
    in_dtype,
    run_on,
)

import jblas
from jblas.check.kernels import only
from jblas.check.routine_problem import RoutineProblem
from jblas.lowering.choice import record_choices
from jblas.lowering.gpu import sweep_tiles
from jblas.lowering.gpu.sweep_kernels import PLATFORMS, SWEEP_KERNELS
from jblas.lowering.kernel import Target
from jblas.lowering.tiled.kernels import tiled_kernels
from jblas.lowering.tiled.tile import Tile

require_compiler()

TARGET = Target("cuda")
UNALIGNED = "spmv", "sbmv", "spr", "tpttr", "trsv"
# What an H100 can issue, 132 x 128 lanes at 1.98 GHz, while it moves 85% of 3 TB/s.
INSTRUCTIONS_PER_BYTE = 13.1


@pytest.fixture(autouse=True)
def restore_x64():
    yield
    jax.config.update("jax_enable_x64", False)


def kernels_of(gpu):
    return tiled_kernels("gpu", "pallas", {"": gpu}, [XLA_MATMUL], lambda call, target: None)


def interpreted(problem, suffix="", chip=H100):
    """Returns the error, and the launches."""
    # Globally, since the threads of callbacks would not see a context manager.
    jax.config.update("jax_enable_x64", problem.needs_x64)
    gpu = InterpretedGpu(PLATFORMS[suffix].thread_bytes, chip)
    error = error_on(kernels_of(gpu), TARGET, problem)
    assert all(launch.binary.spilled_bytes == 0 for launch in gpu.launches)
    return error, gpu.launches


@pytest.mark.parametrize("problem", LAYOUTS, ids=str)
def test_each_layout(problem):
    assert interpreted(problem)[0] <= 1


@pytest.mark.parametrize("problem", TILED_CASES, ids=str)
@pytest.mark.thorough
def test_case(problem):
    assert interpreted(problem)[0] <= 1


@pytest.mark.parametrize("problem", LAYOUTS, ids=str)
@pytest.mark.thorough
def test_each_layout_in_small_tiles(problem):
    assert interpreted(in_dtype(problem, "bfloat16"), "_small")[0] <= 1


@pytest.mark.parametrize(
    "problem", [p for p in LAYOUTS if re.match("axpy|syr2|spr", str(p))], ids=str
)
@pytest.mark.thorough
def test_kernels_that_write_new_memory(problem):
    kernels = kernels_of(InterpretedGpu(PLATFORMS[""].thread_bytes))
    copying = {family: [k for k in ks if "copying" in k.name] for family, ks in kernels.items()}
    assert error_on(copying, TARGET, problem) <= 1


@pytest.mark.parametrize("name", SPECIAL_VALUES)
def test_special_values(name):
    function, operands, expected = SPECIAL_VALUES[name]
    kernels = kernels_of(InterpretedGpu(PLATFORMS[""].thread_bytes))
    result = run_on(kernels, TARGET, lambda operands: function(*operands), operands)
    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize(("routine", "flags"), [("symv", "L"), ("trmv", "UNN"), ("trmv", "LTN")])
@pytest.mark.thorough
def test_a_triangle_is_read_with_only_the_tiles_on_its_diagonal(routine, flags):
    n = 2048
    error, (launch,) = interpreted(RoutineProblem(routine, (n,), flags=flags))
    assert error <= 1
    assert launch.bytes_read["a"] <= 4 * n * (n + 256) // 2


@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [
        (Tile, "inside", lambda tile, axes="rc": None, "out of bounds"),
        (sweep_tiles.math, "gcd", lambda columns, run: run, "misaligned"),
        (Tile, "line_of_positions", lambda tile, axis: 0 * tile._iota(axis), "a race"),
    ],
    ids=["edge", "alignment", "race"],
)
def test_the_interpreter_finds_a_planted_fault(monkeypatch, owner, name, fault, message):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(Exception, match=f"{FaultError.__name__}.*({message})"):
        interpreted(RoutineProblem("geam", (5, 1030), flags="NN"))


def load_bits(call):
    return 64 if ("axis", 0) in call.options and call.dtype[-2:] == "16" else 128


def assert_built_for_bandwidth(chip, call, kernel=None):
    with only(kernel, "pallas"), jax.enable_x64(call.dtype == "float64"):
        _, binaries = compile_for(chip, lambda x: call.compute(x), call.types())
    for binary in binaries:
        assert binary.spilled_bytes == 0, call
        assert not binary.warnings
        # Three blocks fit each multiprocessor.
        assert binary.registers <= 168 or chip != H100, call
        assert call.routine in UNALIGNED or f"LDG.E.{load_bits(call)}" in binary.sass, call
    return binaries


@pytest.mark.parametrize("call", LARGE, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.thorough
def test_large_calls_have_wide_loads_and_no_spill_and_fit_the_roofline(call, dtype):
    call = in_dtype(call, dtype)
    binary, *_ = assert_built_for_bandwidth(H100, call)
    if call.routine not in UNALIGNED:
        issued = [line for line in binary.instructions if not line.startswith("NOP")]
        loaded = binary.sass.count(f"LDG.E.{load_bits(call)}") * load_bits(call) // 8
        print(f"{len(issued) / loaded:.1f} instructions for each byte loaded")
        assert len(issued) <= INSTRUCTIONS_PER_BYTE * loaded


def check_on(chip, turn):
    dtypes = ("bfloat16", "float64", "float32", "complex64", "float16")
    for index, call in enumerate(LARGE):
        dtype = dtypes[(index + turn) % len(dtypes)]
        is_refused = call.family == "quantize" and dtype == "complex64"
        assert_built_for_bandwidth(chip, in_dtype(call, "float32" if is_refused else dtype))
    for index, problem in enumerate(LAYOUTS):
        problem = in_dtype(problem, ("float32", "bfloat16")[(index + turn) % 2])
        assert interpreted(problem, chip=chip)[0] <= 1, problem


@pytest.mark.parametrize(("turn", "chip"), list(enumerate((A100, B200, RTX_5090))), ids=str)
@pytest.mark.thorough
def test_other_chips(turn, chip):
    # A process can compile for only one architecture.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(check_on, chip, turn).result()


@pytest.mark.parametrize("family", SWEEP_KERNELS)
@pytest.mark.thorough
def test_every_configuration_compiles(family):
    call = in_dtype(next(call for call in LARGE if call.family == family), "float16")
    for kernel in SWEEP_KERNELS[family]:
        assert_built_for_bandwidth(H100, call, kernel.name)


@pytest.mark.parametrize(
    ("function", "shapes", "donated"),
    [
        (jblas.axpy, [(), (5000,), (5000,)], (2,)),
        (jblas.rot, [(5000,), (5000,), (), ()], (0, 1)),
        (jblas.swap, [(3, 5000), (3, 5000)], (0, 1)),
        (lambda x, a: jblas.syr(x, a, uplo="U"), [(700,), (700, 700)], (1,)),
    ],
    ids=["axpy", "rot", "swap", "syr"],
)
def test_a_donated_operand_is_overwritten_in_place(function, shapes, donated):
    operands = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    with jblas.use_backend("pallas"):
        program, _ = compile_for(H100, function, *operands, donated=donated)
    assert program.memory_analysis().temp_size_in_bytes < 1000
    assert not re.search(r" (copy|fusion)\(", program.as_text())


@pytest.mark.thorough
def test_gradients_batches_and_shards_compile():
    mesh = Mesh(H100.devices(2), "rows")

    def loss(a, x):
        return jblas.nrm2(jblas.axpy(2.0, jblas.trsv(a, jblas.symv(a, x)), x))

    rows = PartitionSpec("rows")
    step = jax.shard_map(jax.vmap(jax.grad(loss, (0, 1))), mesh=mesh, in_specs=rows, out_specs=rows)
    operands = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((4, 300, 300), (4, 300))]
    with jblas.use_backend("pallas"), record_choices() as choices:
        compile_for(H100, step, *operands, sharding=NamedSharding(mesh, rows))
    kernels = {choice.kernel for choice in choices}
    assert kernels == {"gpu_map", "gpu_reduce", "gpu_matvec", "gpu_solve"}


@pytest.mark.parametrize("backend", ["pallas", "auto"])
@pytest.mark.thorough
def test_a_solve_updates_on_the_tensor_cores_unless_the_tuning_table_decides(backend):
    a, b = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((700, 700), (700, 300)))
    with only("gpu_solve", backend), H100.as_default_device():
        program = jax.jit(lambda a, b: jblas.trsm(a, b)).trace(a, b)
        text = program.lower(lowering_platforms=("cuda",)).as_text()
    assert "jblas_substitute" in text
    assert ("jblas_matmul" in text) == (backend == "pallas")
