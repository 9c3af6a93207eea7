"""Which calls, devices and versions of JAX the Hopper kernel takes."""

import importlib.util
import math
import re

import jax

from jblas.lowering.kernel import Target
from jblas.primitives.dtypes import F32, INT32
from jblas.primitives.gemm import Gemm

OLDEST_JAX = (0, 11, 2)

_HOPPER = re.compile(r"\b(G?H[128]00|H20)(?!\d)")
# Indices are int32, and the last tile may reach past the end of an axis.
_MAX_EXTENT = 2**31 - 2**10
_SMALLEST_TILE = 64


def hopper_declines(call: Gemm, target: Target) -> str | None:
    """Returns why the kernel cannot compute `call`. An unknown device is taken to be a Hopper."""
    if call.epilogue_dtype not in (F32, INT32):
        return f"it computes in float32 or int32, and this call needs {call.epilogue_dtype}"
    for x in call.mx_operands:
        if x.format.name not in ("mxfp4", "mxfp8_e4m3", "mxfp8_e5m2"):
            return f"it has no decoder for {x.format}"
    if target.device_kind is not None and not _HOPPER.search(target.device_kind):
        return f"it needs a Hopper GPU, such as an H100 or H200, not {target.device_kind}"
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs JAX {'.'.join(map(str, OLDEST_JAX))} or later, not {jax.__version__}"
    if importlib.util.find_spec("absl") is None:
        return "Mosaic GPU needs the package absl-py, which is not installed"
    m, n, k = call.mnk
    tiles = math.prod(call.batch_shape) * -(-m // _SMALLEST_TILE) * -(-n // _SMALLEST_TILE)
    if max(m, n, k, tiles) > _MAX_EXTENT:
        return f"m, n, k and the number of tiles must each be at most {_MAX_EXTENT}"
    return None
