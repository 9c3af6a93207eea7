"""What the Hopper kernel takes, and what it plans for each call."""

import itertools

import jax
import pytest
from hopper_configurations import (
    BF16,
    CONFIGURATIONS,
    E4M3,
    E5M2,
    F16,
    F32,
    INT8,
    MANY,
    MX4,
    MX8,
    Configuration,
    require_jax,
)

from jblas.check.cases import CASES
from jblas.check.problem import Problem
from jblas.lowering.gpu import KERNELS
from jblas.lowering.kernel import Target

[KERNEL] = KERNELS["gemm"]
UNKNOWN = Target("cuda")
KINDS = (BF16, F16, F32, INT8, E4M3, E5M2, MX4, MX8, f"{MX4}/free", f"{MX8}/free")


@pytest.fixture(scope="module")
def sweep():
    """Every pair of operand kinds, at every size and precision that the planner tells apart."""
    sizes = itertools.product((1, 16, 32, 64, -1, MANY), (False, True))
    return [
        Configuration(*size, a, b, trans, precision=precision)
        for size, a, b, trans in itertools.product(sizes, KINDS, KINDS, ("NT", "TN"))
        for precision in (("full", "tf32", "bf16") if a == b else ("full",))
    ]


def loader_kind(plan):
    x, dtype = plan.left.matrix, plan.arithmetic.dtypes[0]
    if plan.left.is_mx:
        return "decoding", plan.left.bits, plan.left.k_axis, x.matrix_axis
    if x.dtype == dtype:
        return "direct", plan.left.bits, plan.left.k_axis
    return "converting", plan.left.bits, plan.left.k_axis


def test_the_checked_configurations_reach_every_tile_loader_and_instruction(sweep):
    def features(configurations):
        plans = [configuration.plan() for configuration in configurations]
        instructions = {(p.arithmetic.dtypes[0], p.arithmetic.promotes) for p in plans}
        return {p.tiles for p in plans} | set(map(loader_kind, plans)) | instructions

    assert features(sweep) - features(CONFIGURATIONS) == set()


def test_every_plan_has_two_stages_and_promotes_often_enough(sweep):
    require_jax()
    from jblas.lowering.gpu.decode import shared_decoder
    from jblas.lowering.gpu.loaders import left_loader, right_streams
    from jblas.lowering.gpu.matmul import stage_count
    from jblas.lowering.gpu.plan import plan_gemm
    from jblas.lowering.gpu.writer import Writer

    def check(call):
        plan = plan_gemm(call, 132)
        left, right = left_loader(plan, shared_decoder), right_streams(plan)
        # With one, a consumer that releases a step late would wait for ever.
        assert stage_count(plan, left, right, Writer(call, plan)) >= 2
        assert plan.tiles.depth <= 128 or not plan.arithmetic.promotes

    distinct = {}
    for configuration in sweep:
        plan = configuration.plan()
        distinct[plan.tiles, plan.arithmetic.pieces, loader_kind(plan)] = configuration
    for configuration in distinct.values():
        jax.eval_shape(check, configuration.abstract_call())


def test_the_weight_of_a_few_rows_is_the_left_factor(sweep):
    for configuration in sweep:
        plan = configuration.plan()
        if configuration.rows != MANY and plan.left.is_mx == plan.right.is_mx:
            assert plan.right.free_size == abs(configuration.rows) <= plan.tiles.columns
        assert plan.left.is_mx or not plan.right.is_mx


def test_it_declines_only_64_bit_and_complex_cases(x64):
    require_jax()
    for problem in CASES:
        reason = KERNEL.declines(problem.call(), UNKNOWN)
        if problem.needs_x64 or "complex" in str(problem):
            assert "float32 or int32" in reason
        else:
            assert reason is None, problem


@pytest.mark.parametrize(
    "kind",
    ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA GH200 480GB", "H800"],
)
def test_it_takes_hopper_but_auto_waits_for_a_check(kind):
    require_jax()
    call, target = Problem(8, 8, 8).call(), Target("cuda", kind)
    assert KERNEL.declines(call, target) is None
    assert "not been verified" in KERNEL.declines_auto(call, target)


@pytest.mark.parametrize("kind", ["NVIDIA A100-SXM4-80GB", "NVIDIA B200", "NVIDIA GB200", "L40S"])
def test_it_declines_other_devices(kind):
    assert kind in KERNEL.declines(Problem(8, 8, 8).call(), Target("cuda", kind))


def test_it_declines_an_old_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "needs JAX 0.11.2" in KERNEL.declines(Problem(8, 8, 8).call(), UNKNOWN)


@pytest.mark.parametrize(("m", "n", "k"), [(8, 8, 2**31), (2**22, 2**22, 8)])
def test_it_declines_sizes_beyond_its_indices(m, n, k):
    require_jax()
    a, b = jax.ShapeDtypeStruct((m, k), F32), jax.ShapeDtypeStruct((k, n), F32)
    assert "at most" in KERNEL.declines(Problem(8, 8, 8).call().replace(a=a, b=b), UNKNOWN)
