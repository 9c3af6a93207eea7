"""Which gemm calls a TPU takes, and how each reduces to the tiled kernel."""

from jax import Array
from jax.experimental.pallas import tpu as pltpu

from jblas.lowering.complex import from_real_products
from jblas.lowering.kernel import Target
from jblas.lowering.tpu.matmul import tiled_matmul
from jblas.lowering.tpu.mxu import factor_dtype
from jblas.lowering.tpu.tiles import VMEM_BUDGET, Tiles, choose_tiles
from jblas.primitives.dtypes import C128, F64
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.storage import BlockScaled

_SMALL_VMEM_KINDS = ("TPU v2", "TPU v3", "TPU v4", "TPU v4 lite")


def lacks_decoder(call: Gemm, _: Target) -> str | None:
    for x in call.mx_operands:
        if x.format.name not in ("mxfp4", "mxfp8_e4m3", "mxfp8_e5m2"):
            return f"it has no decoder for {x.format}"
    return None


def declines(call: Gemm, target: Target) -> str | None:
    if call.epilogue_dtype in (F64, C128):
        return f"a TPU kernel has no 64-bit arithmetic, and this call is {call.epilogue_dtype}"
    if target.device_kind in _SMALL_VMEM_KINDS:
        return f"it needs {VMEM_BUDGET >> 20} MiB of VMEM, and a {target.device_kind} has 16 MiB"
    return lacks_decoder(call, target)


def run(
    call: Gemm,
    target: Target,
    *,
    tiles: Tiles | None = None,
    interpret: bool | pltpu.InterpretParams = False,
) -> Array:
    """Computes the call. `tiles`, if given, replaces the choice of `choose_tiles`."""

    def run_ordinary(call: Gemm) -> Array:
        dtype = factor_dtype(call, target)
        return tiled_matmul(call, tiles or choose_tiles(call, dtype), dtype, interpret)

    def run_real(call: Gemm) -> Array:
        if call.raw_dtype != F64:
            return call.at_any_scale(run_ordinary)
        # Only the interpreter gets here. float64 holds MX values at any scale.
        a, b = (x.values(F64) if isinstance(x, BlockScaled) else x for x in (call.a, call.b))
        return run_ordinary(call.replace(a=a, b=b))

    return from_real_products(call, run_real)
