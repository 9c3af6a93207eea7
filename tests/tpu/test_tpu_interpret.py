"""The kernel in the TPU interpreter, with race detection and NaN-filled memory."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from tpu_interpreter import RaceError, interpret
from tpu_problems import EVERYTHING, RAGGED, SHIPPED_TILES

from jblas.check.problem import Problem
from jblas.lowering.tpu import matmul
from jblas.lowering.tpu.schedules import Schedule
from jblas.lowering.tpu.tiles import Tiles
from jblas.primitives.gemm import Gemm

SMALL = Tiles(256, 256, 256)


@pytest.mark.parametrize("problem", RAGGED, ids=str)
@pytest.mark.thorough
def test_every_operand_kind_at_ragged_edges(problem):
    assert problem.error(interpret(problem.call(), SMALL)) <= 1


@pytest.mark.parametrize("tiles", SHIPPED_TILES, ids=str)
@pytest.mark.parametrize("weight", ["bfloat16", "mxfp4"])
def test_shipped_tiles_at_ragged_edges(tiles, weight):
    a, b = ("bfloat16", weight) if tiles.m <= tiles.n else (weight, "bfloat16")
    sizes = tiles.m + 3, tiles.n + 21, tiles.k + 45
    problem = Problem(*sizes, a, b, "NT", EVERYTHING, "gelu", "float32")
    assert problem.error(interpret(problem.call(), tiles)) <= 1


@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 600, 4200, "bfloat16", "mxfp4", "NN", out="float32"),
        Problem(600, 3, 4200, "mxfp8_e4m3/free", "float32"),
        Problem(1100, 130, 2048, "bfloat16", "bfloat16", out="float32"),
    ],
    ids=str,
)
def test_chosen_tiles(problem):
    assert problem.error(interpret(problem.call())) <= 1


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_byte_types_on_the_chip_that_treats_them_differently(dtype):
    problem = Problem(20, 140, 300, dtype, dtype, "NT")
    assert problem.error(interpret(problem.call(), SMALL, "7x")) <= 1


def test_int8_sums_past_float32_stay_exact_without_an_int8_unit():
    a = jnp.full((8, 4095), 127, jnp.int8)
    call = Gemm(a=a, b=a, trans_b="T", out_dtype=np.dtype("int32"))
    np.testing.assert_array_equal(interpret(call, chip="7x"), 4095 * 127 * 127)


def test_every_float16_is_decoded_exactly():
    c = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    zeros = jnp.zeros((256, 1))
    call = Gemm(a=zeros, b=zeros.T, c=jnp.asarray(c), out_dtype=np.dtype("float32"))
    np.testing.assert_array_equal(interpret(call), c.astype(np.float32))


def test_with_x64_enabled(x64):
    problem = Problem(9, 260, 300, "float32", "mxfp4", "NT", EVERYTHING, "relu", batch_b=(2,))
    assert problem.error(interpret(problem.call(), SMALL)) <= 1


def test_a_planted_race_is_detected(monkeypatch):
    monkeypatch.setattr(Schedule, "semantics", (pltpu.PARALLEL,) * 4)
    with pytest.raises(RaceError):
        interpret(Problem(256, 256, 1024).call(), SMALL)


def test_a_planted_read_past_the_edge_is_detected(monkeypatch):
    load_factor = matmul.load_factor
    monkeypatch.setattr(matmul, "load_factor", lambda *args: load_factor(*args[:-1], None))
    assert np.isnan(interpret(Problem(8, 128, 300).call(), SMALL)).all()
