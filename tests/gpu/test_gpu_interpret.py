"""The Hopper kernel in the Mosaic GPU interpreter, with race detection, against float64."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper_configurations import BF16, CONFIGURATIONS, E4M3, F32, MANY, MX4, require_jax

# Older interpreters cannot run wgmma from registers, and only print races.
require_jax((0, 12, 2))

from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks  # noqa: E402
from jax.experimental.pallas import mosaic_gpu as plgpu  # noqa: E402

from jblas.check.cases import CASES  # noqa: E402
from jblas.check.problem import Problem  # noqa: E402
from jblas.lowering.gpu import matmul, pipeline  # noqa: E402
from jblas.lowering.gpu.decode import packed_decoder, shared_decoder  # noqa: E402
from jblas.lowering.gpu.gemm import hopper_gemm  # noqa: E402
from jblas.lowering.gpu.plan import plan_gemm  # noqa: E402
from jblas.primitives import gemm as gemm_module  # noqa: E402

pytestmark = [
    # A deadlock blocks in native code, which no signal interrupts.
    pytest.mark.timeout(60, method="thread"),
    pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning"),
]

# The bits of a float32 operand that each precision keeps.
KEPT_BITS = {"bf16x3": 16, "bf16": 8}


def decoder(data, fmt, first_bit):
    return (shared_decoder if fmt.bits == 4 else packed_decoder)(data, fmt, first_bit)


def interpret(call, multiprocessors=2):
    # The launch and each waiting warpgroup may block a thread of XLA's pool, which has at least one
    # for each device. With fewer than four, a sound kernel can hang.
    assert jax.device_count() >= 4
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        return np.asarray(jax.jit(lambda call: hopper_gemm(call, multiprocessors, decoder))(call))


@pytest.fixture
def no_slow_path(monkeypatch):
    """Spoils the paths that would otherwise repair a NaN from a faulty kernel."""

    def nans(call):
        return jnp.full(call.shape, jnp.nan, call.out_dtype)

    def nan_product(a, b, k_axes, dot):
        shapes = [jax.ShapeDtypeStruct(x.shape, F32) for x in (a, b)]
        return jnp.full(jax.eval_shape(dot, *shapes).shape, jnp.nan, F32)

    monkeypatch.setattr(gemm_module.Gemm, "reference", nans)
    monkeypatch.setattr(gemm_module, "banded_product", nan_product)


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)
@pytest.mark.thorough
def test_configuration_with_ragged_edges_twice_round_the_ring(configuration, request):
    shipped = configuration.plan()
    multiprocessors = 1 if configuration.fills_gpu else 1000
    sizes = abs(configuration.rows), 261 if configuration.rows == MANY else 141

    def plan_of(problem):
        call = problem.call().replace(precision=configuration.precision)
        return call, plan_gemm(call, multiprocessors)

    _, plan = plan_of(configuration.problem(*sizes, 1))
    steps = math.ceil((2 * matmul.MAX_STAGES + 1) * plan.blocks / math.prod(plan.grid))
    problem = configuration.problem(*sizes, steps * plan.tiles.depth - 19)
    call, plan = plan_of(problem)
    assert (plan.tiles, plan.arithmetic) == (shipped.tiles, shipped.arithmetic)

    request.getfixturevalue("no_slow_path")
    lost_bits = 24 - KEPT_BITS.get(configuration.precision, 24) if problem.a == F32 else 0
    assert problem.error(interpret(call, multiprocessors)) <= 2**lost_bits


@pytest.mark.parametrize(
    "problem",
    [
        *(p for p in CASES if not p.needs_x64 and "complex" not in str(p)),
        # More than one band of tiles, the last of them short.
        Problem(2200, 130, 20, BF16, BF16, "NN", "bias", out=F32),
        # Left factors that TMA can copy, but not in the tiles that wgmma reads.
        *(Problem(5, 141, 1096, kind, kind, "NT") for kind in (BF16, F32)),
        *(Problem(136, 136, 587, kind, kind, "TN") for kind in (BF16, F32)),
        Problem(70, 130, 70, BF16, BF16, "NN", "c bias*", batch_a=(3, 1), batch_b=(2,)),
        Problem(3, 64, 70, F32, MX4, "NT", "c", batch_a=(2,), batch_b=(2,)),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_case(problem, request):
    call = problem.call()
    if problem.special in ("", "zeros"):
        request.getfixturevalue("no_slow_path")
    assert problem.error(interpret(call)) <= 1


def test_with_64_bit_types_enabled(request, no_slow_path):
    # Globally, since the interpreter's threads would not see a context manager.
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
    jax.config.update("jax_enable_x64", True)
    problem = Problem(70, 130, 90, F32, MX4, "NT", "alpha* c bias", batch_a=(2, 1), batch_b=(2,))
    assert problem.error(interpret(problem.call())) <= 1


def test_fp8_result_overflows_as_in_jax():
    call = Problem(8, 70, 64, BF16, BF16, terms="alpha c", out=E4M3).call()
    call = call.replace(a=jnp.round(call.a), b=jnp.round(8 * call.b), alpha=jnp.float32(64))
    call = call.replace(c=call.c.astype(E4M3))
    expected = np.asarray(call.reference()).astype(np.float32)
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(interpret(call).astype(np.float32), expected)


@pytest.mark.parametrize("tiny", ["a", "b"])
def test_values_whose_pieces_would_flush_keep_their_accuracy(tiny):
    problem = Problem(8, 70, 64, trans="NT")
    call = problem.call()
    exponents = {name: -105 if name == tiny else 105 for name in "ab"}
    scaled = {name: getattr(call, name) * 2.0**exponent for name, exponent in exponents.items()}
    assert problem.error(interpret(call.replace(**scaled))) <= 1


@pytest.mark.parametrize("kind", [F32, BF16])
def test_infinity_times_a_split_value_is_infinite(kind):
    call = Problem(8, 70, 64, F32, kind).call()
    call = call.replace(a=jnp.ones_like(call.a), b=call.b.at[3, 5].set(-jnp.inf))
    result = interpret(call)
    assert (result[:, 5] == -np.inf).all()
    assert np.isfinite(np.delete(result, 5, axis=1)).all()


def test_the_interpreter_finds_a_planted_race(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class RingWithNoFence(pipeline.Ring):
        def consume(self, *args, converts):
            return super().consume(*args, converts=False)

    monkeypatch.setattr(matmul, "Ring", RingWithNoFence)
    try:
        with pytest.raises(Exception, match="RACE DETECTED"):
            interpret(Problem(8, 64, 1280, BF16, E4M3, "NT").call())
    finally:
        gpu_callbacks.reset_gpu_interpret_mode_state()
        jax._src.dispatch.runtime_tokens.clear()
