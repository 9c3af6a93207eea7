"""Level 3 and grouped products on the TPU's matmul: interpreted, and lowered for each chip."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tpu_interpreter import RaceError, interpret
from tpu_lowering import kernels_in, lower, mesh_of
from tpu_problems import CHIPS

import jblas
from jblas import mx
from jblas.check.grouped import GroupedGradientProblem, GroupedProblem, groups_of_rows
from jblas.check.kernels import only, visit_calls
from jblas.check.routine_problem import RoutineProblem
from jblas.lowering.kernel import Target
from jblas.lowering.structured import StructuredGemm
from jblas.lowering.tpu import schedules, tiles
from jblas.lowering.tpu.gemm import Matmul, declines
from jblas.lowering.tpu.groups import GroupsOfRows, GroupsOfTerms
from jblas.lowering.tpu.tiles import VMEM_BUDGET, Tiles, vmem_bytes
from jblas.primitives.gemm import Gemm
from jblas.primitives.grouped import GroupedGemm, group_offsets

TINY = Tiles(128, 128, 128)
BF16, F32, C64 = "bfloat16", "float32", "complex64"
UNEVEN = (3, 0, 140, 1, 0, 37, 9, 90)
HOSTILE = (5, -7, 130, -(2**31), 2**31 - 1, 2**31 - 1, 4)
thorough = pytest.mark.thorough


def error_in_interpreter(problem, tiles):
    """Runs the public function eagerly, with the interpreter in place of each primitive."""
    inputs = problem.inputs()
    with pytest.MonkeyPatch.context() as patch, jax.disable_jit():
        launches = []

        def run(p, form):
            def on_leaves(*leaves):
                call = form.fill(leaves)
                if call.family in (None, "map"):
                    return call.reference()
                launches.append(call)
                return jnp.asarray(interpret(call, tiles))

            return on_leaves

        patch.setattr("jblas.primitives.routine._jitted", run)
        result = problem.compute(inputs)
    assert launches
    return problem.error(result, *[inputs] * isinstance(problem, RoutineProblem))


def level_3():
    """With tiles of 128: three along the matrix and two along the vectors, the last partial."""
    dtypes = itertools.cycle((F32, BF16, F32))
    for routine, choices in (
        ("symm", itertools.product("LR", "LU")),
        (
            "trmm",
            ((*x, "NU"[i % 3 == 0]) for i, x in enumerate(itertools.product("LR", "LU", "NT"))),
        ),
        ("syrk", itertools.product("NT", "LU-")),
        ("syr2k", ("NL", "TU", "N-")),
    ):
        for flags in map("".join, choices):
            sizes = (140, 300) if flags[0] == "R" else (300, 140)
            yield RoutineProblem(routine, sizes, next(dtypes), flags)
    yield RoutineProblem("syrk", (300, 140), BF16, "NU", "")
    yield RoutineProblem("syrk", (256, 256), F32, "N-", "")
    yield RoutineProblem("syrkx", (300, 140), "float16", "TL", "alpha c beta=0")
    yield RoutineProblem("symm", (256, 128), BF16, "LU", "")
    yield RoutineProblem("trmm", (256, 5), "float16", "LUNU", "alpha=0")
    yield RoutineProblem("hemm", (140, 20), C64, "LU")
    yield RoutineProblem("trmm", (20, 140), C64, "RLCU")
    yield RoutineProblem("her2k", (140, 20), C64, "CU")
    yield RoutineProblem("herk", (140, 20), C64, "N-")
    for routine, flags in (("symm", "LL"), ("trmm", "LLNN"), ("syr2k", "NL")):
        yield RoutineProblem(routine, (140, 20), F32, flags, batches=((2, 1), (2,), (2,)))


def grouped():
    yield GroupedProblem(420, 140, 140, terms="bias*", activation="sigmoid", sizes=UNEVEN)
    yield GroupedProblem(280, 140, 128, BF16, BF16, "NT", "bias", sizes=UNEVEN)
    yield GroupedProblem(270, 20, 140, trans="NT", terms="bias*", sizes=HOSTILE)
    yield GroupedProblem(270, 20, 140, terms="bias", activation="sigmoid", sizes=(0, 0, 0))
    yield GroupedProblem(140, 20, 30, C64, C64, "NC", "bias*", sizes=(20, 0, 110))
    yield GroupedProblem(140, 140, 140, BF16, "mxfp4", "NT", "bias*", sizes=(20, 0, 110))
    yield GroupedProblem(4, 140, 140, F32, "nvfp4", "NN", sizes=(0, 1, 0, 0, 2, 0, 1, 0))
    yield GroupedGradientProblem(420, 140, 140, F32, UNEVEN)
    yield GroupedGradientProblem(400, 20, 30, BF16, (0, 384, 0))
    yield GroupedGradientProblem(270, 20, 30, F32, HOSTILE)
    yield GroupedGradientProblem(270, 20, 30, F32, (0, 0))


PROBLEMS = [
    pytest.param(problem, marks=[thorough] if index % 12 else [], id=str(problem))
    for index, problem in enumerate([*level_3(), *grouped()])
]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_interpreted_at_ragged_edges(problem):
    assert error_in_interpreter(problem, TINY) <= 1


def at_shipped_tiles():
    for t in tiles.SQUARE_LEFT:
        yield t, RoutineProblem("symm", (t.m + 3, t.n + 21), BF16, "LL")
        yield t.swapped, RoutineProblem("trmm", (t.n + 21, t.m + 3), BF16, "RUNN")
    for t in tiles.MANY_ROWS:
        yield t, RoutineProblem("syrk", (t.m + 3, t.k + 45), BF16, "N-")
    for t in (*tiles.FEW_ROWS, *tiles.LARGE_GROUPS):
        yield t, GroupedProblem(t.m + 3, t.n + 21, t.k + 45, BF16, BF16, sizes=(7, t.m - 5))
    for t in tiles.GROUP_SUMS:
        yield t, GroupedGradientProblem(t.k + 45, t.n + 21, t.m + 3, BF16, (7, t.k))


@thorough
@pytest.mark.parametrize(("tiles", "problem"), list(at_shipped_tiles()), ids=str)
def test_shipped_tiles_at_ragged_edges(tiles, problem):
    assert error_in_interpreter(problem, tiles) <= 1


def test_groups_whose_sizes_differ_along_the_batch():
    rng = np.random.default_rng(0)
    a, b = (
        rng.standard_normal((1, 140, 9), np.float32),
        rng.standard_normal((1, 3, 9, 5), np.float32),
    )
    sizes = np.array([[130, 0, 4], [0, 7, 0]], np.int32)
    found = interpret(GroupedGemm(a=a, b=b, group_sizes=sizes, out_dtype=a.dtype), TINY)
    for entry, groups in zip(found, (groups_of_rows(x, 140) for x in sizes), strict=True):
        expected = np.einsum("mk,mkn->mn", a[0].astype(float), b[0, groups])
        np.testing.assert_allclose(entry, expected * (groups >= 0)[:, None], atol=1e-5)


@thorough
def test_cores_that_share_a_trmm_in_place_would_race(monkeypatch):
    semantics = schedules.Schedule.semantics
    monkeypatch.setattr(schedules.TriangularFactor, "semantics", semantics)
    with pytest.raises(RaceError):
        error_in_interpreter(RoutineProblem("trmm", (1024, 8), F32, "LLNN"), TINY)


@pytest.mark.parametrize("kind", [GroupsOfRows, GroupsOfTerms])
def test_visits_cover_each_row_once_and_stay_in_bounds(kind):
    rows, groups, rng = 600, 5, np.random.default_rng(0)
    sizes = rng.choice([0, 0, 0, 1, 5, 127, 128, 129, 256, 600, -3, 2**31 - 1], (300, groups))
    square = jax.ShapeDtypeStruct((len(sizes), groups, rows, rows), F32)
    problem = StructuredGemm(Gemm(a=square, b=square, out_dtype=square.dtype))
    schedule = kind(problem, TINY, group_offsets(jnp.asarray(sizes), rows))
    tables = np.reshape(jax.jit(schedule.tables)(), (4, len(sizes), -1))
    for own_sizes, (group, tile, starts, ends) in zip(sizes, tables.swapaxes(0, 1), strict=True):
        expected, found = groups_of_rows(own_sizes, rows), np.full(rows, -1)
        for g, t, start, end in zip(group, tile, starts.clip(0), ends.clip(0, 128), strict=True):
            assert (found[128 * t :][start:end] == -1).all()
            found[128 * t :][start:end] = g
        np.testing.assert_array_equal(found, expected)
        assert set(tile) <= set(range(5)) and set(group) <= set(range(groups))
        # Each block of the result is visited, in one run.
        runs = [x for x, _ in itertools.groupby(tile if kind is GroupsOfRows else group)]
        assert sorted(runs) == list(range(5))
        if kind is GroupsOfRows and expected[0] >= 0:
            assert set(group) <= set(expected)


@thorough
@pytest.mark.parametrize(
    ("problem", "chip"), list(zip([*level_3(), *grouped()], itertools.cycle(CHIPS))), ids=str
)
def test_every_kind_lowers(problem, chip, x64):
    inputs = jax.eval_shape(dataclasses.replace(problem).inputs)
    with jblas.use_backend("pallas"):
        kernels = kernels_in(lower(problem.compute, inputs, mesh=mesh_of(chip)))
    assert kernels
    for kernel in kernels:
        assert "xf16" not in kernel.mosaic
        assert not re.search(r"-> \S*[if]64", kernel.mosaic)


def large_calls(dtype, n=8190):
    a, few = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((n, n), (n, 3)))
    experts, sizes = jax.ShapeDtypeStruct((32, n, n), dtype), jax.ShapeDtypeStruct((32,), "int32")
    packed = jax.eval_shape(lambda x: mx.quantize(x, "mxfp4"), experts)

    def gradient(a, b, sizes):
        return jax.linear_transpose(lambda b: jblas.grouped_gemm(a, b, sizes), b)(a)

    def by_eights(a, b, sizes):
        return jblas.grouped_gemm(a, b[:8], sizes[:8])

    return {
        "symm": (jblas.symm, a, a, a),
        "symm right": (functools.partial(jblas.symm, side="R"), a, a, a),
        "trmm": (jblas.trmm, a, a),
        "trmm few": (jblas.trmm, a, few),
        "syrk": (jblas.syrk, a),
        "syrk into c": (functools.partial(jblas.syrk, uplo="L"), a, a),
        "syr2k": (jblas.syr2k, a, a, a),
        "small groups": (functools.partial(jblas.grouped_gemm, trans_b="T"), a, packed, sizes),
        "large groups": (by_eights, a, experts, sizes),
        "group sums": (gradient, a, experts, sizes),
    }


IN_PLACE = ("symm", "symm right", "trmm", "trmm few", "syrk into c", "syr2k")


@pytest.mark.parametrize("name", large_calls(BF16))
@pytest.mark.parametrize(
    ("dtype", "kernel_name", "chips"),
    [
        (BF16, "tpu_matmul", ["v5p"]),
        pytest.param(BF16, "tpu_matmul", CHIPS, marks=thorough),
        pytest.param(BF16, "tpu_matmul_small", CHIPS, marks=thorough),
        pytest.param(F32, "tpu_matmul", CHIPS, marks=thorough),
    ],
    ids=["v5p", "bf16", "small", "f32"],
)
def test_a_large_call_is_one_kernel_within_the_vmem_budget(name, dtype, kernel_name, chips):
    fn, *arguments = large_calls(dtype)[name]
    plans, matmul = [], Matmul(small=kernel_name.endswith("small"))
    visit_calls(lambda call: plans.extend(matmul.plans(call, Target("tpu"))), fn, *arguments)
    ((schedule, factors),) = plans
    estimate = vmem_bytes(schedule.problem, schedule.tiles, factors)
    if name.startswith(("trmm", "syrk")):
        assert schedule.share_of_work < 0.6
    for chip in chips:
        with only(kernel_name, "pallas"):
            lowered = lower(fn, *arguments, mesh=mesh_of(chip))
        (kernel,) = kernels_in(lowered)
        assert 0 < kernel.buffer_bytes < estimate <= kernel.vmem_limit == VMEM_BUDGET
        assert ("output_operand_alias" in lowered.as_text()) == (name in IN_PLACE)


def test_a_list_of_tiles_past_scalar_memory_is_declined():
    a, b, sizes = (
        jax.ShapeDtypeStruct(*x)
        for x in (((8, 8), F32), ((40_000, 8, 8), F32), ((40_000,), "int32"))
    )
    call = GroupedGemm(a=a, b=b, group_sizes=sizes, out_dtype=a.dtype)
    assert "its list of tiles can take 625 KiB" in declines(call, Target("tpu"))
