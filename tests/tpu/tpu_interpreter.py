"""Runs the matmul in the TPU interpreter, with race detection and NaN-filled memory."""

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


@mock.patch.object(interpret_pallas_call, "interpret_pallas_call", _unpadded)
def interpret(call, tiles=None, chip="v5p"):
    target = Target("tpu", CHIPS[chip][0])
    pltpu.reset_tpu_interpret_mode_state()
    run = jax.jit(lambda call: Matmul(tiles=tiles, interpret=STRICT)(call, target))
    try:
        result = np.asarray(run(call))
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
    assert (result.shape, result.dtype) == (call.shape, call.out_dtype)
    return result
