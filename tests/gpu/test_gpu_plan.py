"""What the matmul kernels take, and what they plan for each call."""

import dataclasses
import itertools

import jax
import pytest
from gpu_compiler import A100, B200, H100, RTX_5090, require_jax
from gpu_configurations import (
    BF16,
    CONFIGURATIONS,
    E4M3,
    F16,
    F32,
    INT8,
    LARGE,
    MX4,
    MX6,
    MX8,
    NV4,
    SHALLOW,
    SMALL,
    Configuration,
    few,
)

from jblas.check.cases import CASES
from jblas.check.problem import Problem
from jblas.lowering.gpu.matmul_kernels import MATMUL_KERNELS, STYLES
from jblas.lowering.gpu.plan import plan_gemm
from jblas.lowering.gpu.support import Gpu
from jblas.lowering.kernel import Target
from jblas.lowering.structured import StructuredGemm

KERNELS = {kernel.name: kernel for kernel in MATMUL_KERNELS["gemm"]}
UNKNOWN = Target("cuda")
KINDS = (BF16, F16, F32, INT8, E4M3, MX4, MX6, MX8, NV4, f"{MX4}/free", f"{MX8}/free")


def plan_of(configuration):
    gpu = Gpu(configuration.chip.capability, configuration.chip.multiprocessors)
    return plan_gemm(StructuredGemm(configuration.abstract_call()), gpu, configuration.style)


def loader_kind(plan):
    left = plan.left
    if not plan.converts_in_registers or left.holds(plan.arithmetic.dtypes[0]):
        return ("direct",)
    return ("decoding", left.has_blocks_along_k) if left.is_mx else ("converting",)


@pytest.fixture(scope="module")
def sweep():
    """Pairs of operand kinds, at the sizes and precisions that the planner tells apart."""
    narrow = [few(1), few(16), few(32, 4096), few(64), (28672, 1, 512), (8, 64, 512)]
    kernels = [
        *((chip, "mma_gemm", [LARGE, *narrow]) for chip in (A100, RTX_5090)),
        (H100, "hopper_gemm", [LARGE, SHALLOW, SMALL, *narrow]),
        (B200, "blackwell_gemm", [LARGE, SMALL]),
    ]
    configurations = [
        Configuration(chip, kernel, Problem(*size, a, b, trans), precision)
        for chip, kernel, sizes in kernels
        for size, b, trans in itertools.product(sizes, KINDS, ("NT", "TN"))
        for a in dict.fromkeys([b, BF16, F32])
        for precision in (("full", "tf32", "bf16") if a == b else ("full",))
    ]
    return [(configuration, plan_of(configuration)) for configuration in configurations]


def test_the_checked_configurations_reach_every_tile_size_loader_and_instruction(sweep):
    def features(plan):
        arithmetic = plan.arithmetic
        own = [
            *dataclasses.asdict(plan.tiles).items(),
            ("splits", plan.splits > 1),
            ("any scale", plan.takes_any_scale),
            ("types", arithmetic.dtypes[0].name, arithmetic.promotes, arithmetic.block_scaled),
            loader_kind(plan),
        ]
        return {(plan.instruction, *feature) for feature in own}

    checked = set().union(*(features(plan_of(x)) for x in CONFIGURATIONS))
    assert set().union(*(features(plan) for _, plan in sweep)) - checked == set()


@pytest.mark.thorough
def test_every_plan_has_two_stages_and_promotes_often_enough(sweep):
    require_jax()
    from jblas.lowering.gpu.matmul import stage_count

    def check(launch):
        # With one, a consumer that releases a step late would wait for ever.
        assert stage_count(launch.problem, launch.plan) >= 2, configuration
        assert launch.plan.tiles.depth <= 128 or not launch.plan.arithmetic.promotes

    distinct = {
        (x.chip, plan.tiles, plan.arithmetic.pieces, plan.left.bits, loader_kind(plan)): x
        for x, plan in sweep
    }
    for configuration in distinct.values():
        configuration.inspect(check)


def test_the_weight_of_a_few_rows_is_the_left_factor(sweep):
    for configuration, plan in sweep:
        rows = min(configuration.problem.m, configuration.problem.n)
        if rows <= 64 and plan.left.is_mx == plan.right.is_mx:
            assert plan.right.lines == rows <= plan.tiles.columns
        assert plan.left.is_mx or not plan.right.is_mx or plan.instruction == "tcgen05"


@pytest.mark.parametrize("sizes", [few(16), few(1, 4096), (16, 8192, 28672), (256, 256, 2**16)])
def test_the_contraction_is_split_until_the_gpu_is_busy(sizes):
    plan = plan_of(Configuration(H100, "hopper_gemm", Problem(*sizes, BF16, MX4, "NT")))
    assert plan.busy_share >= 0.75
    assert (plan.splits == 1) == (sizes == few(16))


@pytest.mark.parametrize("chip", [A100, H100, B200, RTX_5090], ids=str)
def test_some_kernel_takes_every_case_but_for_64_bits_on_ampere(chip, x64):
    require_jax((0, 12, 2))
    problems = {(p.a, p.b, p.m > 64 < p.n): p for p in CASES}.values()
    with chip.as_default_device():
        for problem in problems:
            a, b = (
                jax.ShapeDtypeStruct(shape, kind if "float" in kind or "complex" in kind else BF16)
                for shape, kind in [((problem.m, 8), problem.a), ((8, problem.n), problem.b)]
            )
            call = Problem(1, 1, 1).call().replace(a=a, b=b)
            reasons = [kernel.declines(call, UNKNOWN) for kernel in KERNELS.values()]
            assert (None in reasons) != (chip == A100 and problem.needs_x64), problem


@pytest.mark.parametrize(
    ("chip", "name", "reason"),
    [
        (A100, "hopper_gemm", "needs a Hopper"),
        (B200, "hopper_gemm", "needs a Hopper"),
        (RTX_5090, "blackwell_gemm", "data-centre Blackwell"),
        (B200, "blackwell_gemm", "more than 64 rows"),
        (H100, "mma_gemm", "only 64-bit"),
        (dataclasses.replace(A100, capability=(7, 5)), "mma_gemm", "Ampere GPU or a later"),
    ],
    ids=str,
)
def test_a_kernel_declines_with_its_reason(chip, name, reason):
    require_jax()
    with chip.as_default_device():
        assert reason in KERNELS[name].declines(Problem(8, 8, 8).call(), UNKNOWN)


def test_only_a_hopper_can_be_compiled_for_without_being_at_hand():
    require_jax()
    call, kernel = Problem(8, 8, 8).call(), KERNELS["hopper_gemm"]
    for kind in ["NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA GH200 480GB", "H800"]:
        assert kernel.declines(call, Target("cuda", kind)) is None
    for kind in ["NVIDIA A100-SXM4-80GB", "NVIDIA B200", "NVIDIA GB200", "L40S"]:
        assert kind in kernel.declines(call, Target("cuda", kind))


def test_a_variant_is_offered_only_where_it_differs():
    call = Configuration(H100, "hopper_gemm", Problem(*LARGE, BF16, BF16)).abstract_call()
    variants = [name for name in KERNELS if name.startswith("hopper_gemm_")]
    assert len(variants) == len(STYLES) - 3
    offered = [name for name in variants if not KERNELS[name].declines_auto(call, UNKNOWN)]
    assert offered == ["hopper_gemm_alternating", "hopper_gemm_unclustered"]


def test_it_declines_an_old_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "needs JAX 0.11.2" in KERNELS["hopper_gemm"].declines(Problem(8, 8, 8).call(), UNKNOWN)


@pytest.mark.parametrize(("m", "n", "k"), [(8, 8, 2**31), (2**22, 2**22, 8)])
def test_it_declines_sizes_beyond_its_indices(m, n, k):
    require_jax()
    a, b = jax.ShapeDtypeStruct((m, k), F32), jax.ShapeDtypeStruct((k, n), F32)
    call = Problem(8, 8, 8).call().replace(a=a, b=b)
    assert "at most" in KERNELS["hopper_gemm"].declines(call, UNKNOWN)
