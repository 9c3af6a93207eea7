"""The matmul kernels in the Mosaic GPU interpreter, with race detection, against float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_compiler import A100, B200, H100, RTX_5090, require_jax
from gpu_configurations import (
    BF16,
    CONFIGURATIONS,
    E4M3,
    F32,
    F64,
    MX4,
    MX8,
    MX8_E5M2,
    MX_INT8,
    NV4,
)

# Older interpreters cannot run wgmma from registers, and only print races.
require_jax((0, 12, 2))

from gpu_interpreter import interpret, interpreted_error  # noqa: E402
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks  # noqa: E402

from jblas import mx  # noqa: E402
from jblas.check.answer import Answer  # noqa: E402
from jblas.check.grouped import GroupedGradientProblem, GroupedProblem  # noqa: E402
from jblas.check.problem import Problem, mx_values  # noqa: E402
from jblas.check.routine_problem import RoutineProblem  # noqa: E402
from jblas.lowering.gpu import consumers, gemm, matmul  # noqa: E402
from jblas.lowering.gpu.matmul_kernels import STYLES  # noqa: E402
from jblas.lowering.structured import StructuredGemm  # noqa: E402
from jblas.primitives import gemm as gemm_module  # noqa: E402
from jblas.primitives.grouped import GroupedGemm, GroupedOuter  # noqa: E402
from jblas.primitives.mx.formats import FORMATS  # noqa: E402

pytestmark = [
    # A deadlock blocks in native code, which no signal interrupts.
    pytest.mark.timeout(180, method="thread"),
    pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning"),
]

# The bits of a float32 operand that each precision keeps.
KEPT_BITS = {"bf16x3": 16, "bf16": 8}


@pytest.fixture
def no_slow_path(monkeypatch):
    """Spoils the paths that would otherwise repair a NaN from a faulty kernel."""

    def nans(call):
        call = getattr(call, "gemm", call)
        return jnp.full(call.shape, jnp.nan, call.out_dtype)

    def nan_product(a, b, k_axes, dot):
        shapes = [jax.ShapeDtypeStruct(x.shape, F32) for x in (a, b)]
        return jnp.full(jax.eval_shape(dot, *shapes).shape, jnp.nan, F32)

    for cls in (StructuredGemm, GroupedGemm, GroupedOuter):
        monkeypatch.setattr(cls, "reference", nans)
    monkeypatch.setattr(gemm_module, "banded_product", nan_product)


@pytest.fixture
def set_x64():
    """Globally, since the interpreter's threads would not see a context manager."""
    yield lambda on: jax.config.update("jax_enable_x64", on)
    jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)
@pytest.mark.thorough
def test_configuration_with_ragged_edges_twice_round_the_ring(
    configuration, monkeypatch, no_slow_path, set_x64
):
    set_x64(configuration.problem.needs_x64)
    shipped = configuration.inspect(lambda launch: launch.plan)
    tiles, splits, plan_gemm = shipped.tiles, min(shipped.splits, 2), gemm.plan_gemm

    def as_shipped(*arguments):
        plan = plan_gemm(*arguments)
        assert (plan.swapped, plan.arithmetic) == (shipped.swapped, shipped.arithmetic)
        return dataclasses.replace(plan, tiles=tiles, splits=splits)

    # One cluster takes three tiles or more, so that a consumer also comes back for a second.
    left = min(shipped.left.lines, 2 * tiles.rows + 13)
    right = min(shipped.right.lines, max(tiles.columns - 5, 77))
    steps = min(6, (2 * matmul.MAX_STAGES + 1) // splits // 3 + 1) * splits
    m, n = (right, left) if shipped.swapped else (left, right)
    problem = dataclasses.replace(configuration.problem, m=m, n=n, k=steps * tiles.depth - 19)
    call = problem.call().replace(precision=configuration.precision)
    monkeypatch.setattr(gemm, "plan_gemm", as_shipped)
    result = interpret(call, configuration.chip, configuration.style, tiles.cluster)
    lost_bits = 24 - KEPT_BITS.get(configuration.precision, 24) if problem.a == F32 else 0
    assert problem.error(result) <= 2**lost_bits


UNEVEN, SPARSE = (3, 0, 140, 1, 0, 37), (0, 1, 0, 0, 2, 0, 1, 0)
HOSTILE = (5, -7, 20, -(2**31), 2**31 - 1, 2**31 - 1, 4)

QUICK = [
    (H100, RoutineProblem("syrk", (261, 70), BF16, "N-", "alpha")),
    (H100, RoutineProblem("trmm", (261, 130), BF16, "LLNU", "alpha")),
    (H100, GroupedProblem(200, 136, 70, BF16, BF16, "NT", "bias*", "sigmoid", sizes=UNEVEN)),
    (B200, Problem(130, 140, 250, MX8, MX8, "NT", "bias")),
    (A100, Problem(70, 130, 90, BF16, BF16, "NN", "alpha c beta bias")),
]
STRUCTURED = [
    (H100, RoutineProblem("symm", (261, 70), BF16, "LU")),
    (H100, RoutineProblem("symm", (70, 300), F32, "RL")),
    (H100, RoutineProblem("symm", (2100, 3), BF16, "LL")),
    (H100, RoutineProblem("symm", (20, 130), F32, "LU", batches=((2, 1), (2,)))),
    (H100, RoutineProblem("hemm", (33, 20), "complex64", "RU")),
    (H100, RoutineProblem("trmm", (70, 500), BF16, "RUTN")),
    (H100, RoutineProblem("trmm", (300, 70), F32, "LUNN")),
    (H100, RoutineProblem("trmm", (300, 5), "float16", "LLTU")),
    (H100, RoutineProblem("trmm", (130, 20), F32, "RLNU")),
    (H100, RoutineProblem("trmm", (150, 70), F64, "LUTU")),
    (H100, RoutineProblem("syrk", (500, 70), BF16, "TU")),
    (H100, RoutineProblem("syrk", (261, 70), F32, "N-")),
    (H100, RoutineProblem("syrk", (33, 2100), BF16, "NL", "alpha c beta=0")),
    (H100, RoutineProblem("syr2k", (261, 70), BF16, "NL")),
    (H100, RoutineProblem("syr2k", (130, 70), BF16, "T-", "")),
    (H100, RoutineProblem("syrkx", (261, 70), F32, "TU", "alpha")),
    (H100, RoutineProblem("herk", (33, 20), "complex64", "CU")),
    (B200, RoutineProblem("trmm", (70, 300), BF16, "RLNU")),
    (B200, RoutineProblem("trmm", (261, 70), F32, "LUTN")),
    (B200, RoutineProblem("symm", (130, 70), BF16, "LU")),
    (B200, RoutineProblem("syr2k", (300, 70), BF16, "NU")),
    (A100, RoutineProblem("symm", (150, 70), BF16, "LL")),
    (A100, RoutineProblem("trmm", (70, 261), BF16, "RUNN")),
    (A100, RoutineProblem("syrk", (261, 70), BF16, "N-", "")),
    (RTX_5090, RoutineProblem("syrk", (261, 70), BF16, "T-", "")),
]
GROUPED = [
    (H100, GroupedProblem(4, 130, 330, BF16, MX4, "NT", "bias*", sizes=SPARSE)),
    (H100, GroupedProblem(70, 130, 90, trans="NT", terms="bias*", sizes=HOSTILE)),
    (
        H100,
        GroupedProblem(40, 70, 90, BF16, BF16, terms="bias", activation="sigmoid", sizes=(0, 0)),
    ),
    (H100, GroupedProblem(200, 70, 100, BF16, NV4, "NT", "bias*", "silu", sizes=UNEVEN)),
    (H100, GroupedProblem(60, 70, 90, special="nonfinite", sizes=(20, 0, 30, 0))),
    (H100, GroupedGradientProblem(300, 200, 136, BF16, UNEVEN)),
    (H100, GroupedGradientProblem(70, 130, 30, F32, HOSTILE)),
    (B200, GroupedProblem(200, 136, 70, BF16, BF16, terms="bias", sizes=UNEVEN)),
    (B200, GroupedGradientProblem(200, 130, 90, BF16, UNEVEN)),
    (A100, GroupedProblem(4, 130, 330, BF16, MX4, "NT", "bias*", sizes=SPARSE)),
]
ODD = [
    (H100, Problem(1, 1, 1)),
    # More than one band of tiles, the last of them short.
    (H100, Problem(2200, 130, 20, BF16, BF16, "NN", "bias", out=F32)),
    # Left factors that TMA can copy, but not in the tiles that wgmma reads.
    (H100, Problem(5, 141, 296, BF16, BF16, "NT")),
    (H100, Problem(136, 136, 187, F32, F32, "TN")),
    (H100, Problem(70, 130, 70, BF16, BF16, "NN", "c bias*", batch_a=(3, 1), batch_b=(2,))),
    (H100, Problem(70, 130, 90, terms="alpha=0 c beta")),
    (H100, Problem(70, 130, 90, BF16, BF16, terms="alpha c beta=0")),
    (H100, Problem(70, 130, 90, special="nonfinite")),
    (H100, Problem(20, 30, 40, "complex64", "complex64", "CN", "alpha c")),
    (H100, Problem(20, 30, 40, BF16, BF16, terms="bias", out=F64)),
    (H100, Problem(5, 70, 200, BF16, MX8_E5M2, "NT", special="zeros")),
    (H100, Problem(9, 70, 200, F32, MX4, "NT", "bias", special="huge")),
    (H100, Problem(40, 70, 200, f"{MX8_E5M2}/free", MX8, special="tiny")),
    (H100, Problem(5, 70, 200, MX_INT8, NV4, "NT", special="tiny")),
    (H100, Problem(70, 50, 100, NV4, f"{NV4}/free", "TN", "alpha", batch_a=(2, 1), batch_b=(2,))),
]


@pytest.mark.parametrize(
    ("chip", "case"),
    [*QUICK, *(pytest.param(*x, marks=pytest.mark.thorough) for x in STRUCTURED + GROUPED + ODD)],
    ids=str,
)
def test_case(chip, case, request, set_x64):
    set_x64(case.needs_x64)
    if getattr(case, "special", "") in ("", "zeros"):
        request.getfixturevalue("no_slow_path")
    assert interpreted_error(case, chip) <= 1


@pytest.mark.parametrize(
    ("chip", "name"), [(H100, MX4), (H100, MX8_E5M2), (H100, MX_INT8), (A100, MX8)], ids=str
)
@pytest.mark.thorough
def test_few_rows_are_right_at_every_scale_with_no_slow_path(chip, name, no_slow_path):
    # Line i has one block that is not zero, with scale byte i, where the rows make up for it.
    rng, fmt = np.random.default_rng(0), FORMATS[name]
    lines, blocks = np.arange(256), np.arange(256) // 32
    is_live = np.arange(8) == blocks[:, None]
    codes = rng.integers(2**fmt.bits, size=(256, 256), dtype=np.uint8)
    codes[(codes & fmt.sign_mask - 1 > fmt.largest_code) | ~is_live.repeat(32, 1)] = 0
    scales = np.where(is_live, lines[:, None], 127).astype(np.uint8)
    x = (rng.standard_normal((3, 256)) * 2.0 ** (100 - 29 * blocks)).astype(jnp.bfloat16)
    call = Problem(3, 256, 256, BF16, name, "NT", out=F32).call()
    call = call.replace(a=jnp.asarray(x), b=mx.from_codes(codes, scales, name, -1).storage)

    x, w = x.astype(np.float64), mx_values(codes, scales, name, -1)
    result = interpret(call, chip, STYLES["hopper" if chip == H100 else "mma"])
    assert np.isnan(result[:, 255]).all()
    answer = Answer((x @ w.T)[:, :255], (np.abs(x) @ np.abs(w.T))[:, :255], 32, result.dtype)
    assert answer.error(result[:, :255]) <= 1


def test_fp8_result_overflows_as_in_jax():
    call = Problem(8, 70, 64, BF16, BF16, terms="alpha c", out=E4M3).call()
    call = call.replace(a=jnp.round(call.a), b=jnp.round(8 * call.b), alpha=jnp.float32(64))
    call = call.replace(c=call.c.astype(E4M3))
    expected = np.asarray(call.reference()).astype(np.float32)
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(interpret(call).astype(np.float32), expected)


@pytest.mark.parametrize("tiny", ["a", "b"])
@pytest.mark.thorough
def test_values_whose_pieces_would_flush_keep_their_accuracy(tiny):
    problem = Problem(8, 70, 64, trans="NT")
    call = problem.call()
    exponents = {name: -105 if name == tiny else 105 for name in "ab"}
    scaled = {name: getattr(call, name) * 2.0**exponent for name, exponent in exponents.items()}
    assert problem.error(interpret(call.replace(**scaled))) <= 1


@pytest.mark.parametrize("kind", [F32, BF16])
@pytest.mark.thorough
def test_infinity_times_a_split_value_is_infinite(kind):
    call = Problem(8, 70, 64, F32, kind).call()
    call = call.replace(a=jnp.ones_like(call.a), b=call.b.at[3, 5].set(-jnp.inf))
    result = interpret(call)
    assert (result[:, 5] == -np.inf).all()
    assert np.isfinite(np.delete(result, 5, axis=1)).all()


def test_the_interpreter_finds_a_planted_race(monkeypatch):
    monkeypatch.setattr(consumers, "_fence_reads", lambda run: None)
    try:
        with pytest.raises(Exception, match="RACE DETECTED"):
            interpret(Problem(8, 64, 1280, BF16, E4M3, "NT").call())
    finally:
        gpu_callbacks.reset_gpu_interpret_mode_state()
        jax._src.dispatch.runtime_tokens.clear()
