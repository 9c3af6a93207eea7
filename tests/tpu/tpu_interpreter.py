"""Runs kernels in the TPU interpreter, with race detection and NaN-filled memory."""

import contextlib
from unittest import mock

import jax
import numpy as np
from jax._src import dispatch
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu
from tpu_problems import CHIPS

from jblas.lowering.kernel import Target
from jblas.lowering.tpu.gemm import Matmul

STRICT = pltpu.InterpretParams(
    detect_races=True, num_cores_or_threads=2, uninitialized_memory="nan", random_seed=1
)


class RaceError(Exception):
    pass


def _unpadded(*arguments, out_avals, _run=interpret_pallas_call.interpret_pallas_call, **options):
    """The interpreter returns a ragged result padded if it takes an operand's place."""
    results = _run(*arguments, out_avals=out_avals, **options)
    return [x[tuple(map(slice, aval.shape))] for x, aval in zip(results, out_avals, strict=True)]


@contextlib.contextmanager
def watching_for_races():
    pltpu.reset_tpu_interpret_mode_state()
    try:
        with mock.patch.object(interpret_pallas_call, "interpret_pallas_call", _unpadded):
            yield
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError as error:
        # The failed callback would otherwise fail every later one in this process.
        dispatch.runtime_tokens.clear()
        if "RACE DETECTED" in str(error):
            raise RaceError from error
        raise
    # Before JAX 0.12 a race is only recorded.
    if interpret_pallas_call.races.races_found:
        raise RaceError


def interpret(call, tiles=None, chip="v5p"):
    matmul, target = Matmul(tiles=tiles, interpret=STRICT), Target("tpu", CHIPS[chip][0])
    with watching_for_races():
        result = np.asarray(jax.jit(lambda call: matmul(call, target))(call))
    assert (result.shape, result.dtype) == (call.shape, call.out_dtype)
    return result
