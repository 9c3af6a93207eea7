"""The GPU's matmul kernels, by the family of routines that each serves, and what they decline."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

from jblas.lowering.complex import from_real_products
from jblas.lowering.gpu.arithmetic import FEW_LINES, MMA, TCGEN05, WGMMA
from jblas.lowering.gpu.plan import Style, group_tile_height, plan_gemm
from jblas.lowering.gpu.support import HOPPER, current_gpu, mosaic_declines
from jblas.lowering.kernel import Kernel, Target
from jblas.lowering.structured import (
    StructuredGemm,
    declines_structure,
    structured_product,
    structured_update,
)
from jblas.primitives.dtypes import C128, F64, INT32
from jblas.primitives.gemm import Gemm
from jblas.primitives.grouped import GroupedGemm, GroupedOuter
from jblas.primitives.product import Product, Update

# Indices are int32, and the last tile may reach past the end of an axis.
_MAX_EXTENT = 2**31 - 2**10
_SMALLEST_TILE = 64
_OLDEST_JAX_FOR_FLOAT64 = (0, 12, 2)
# With an older one, ptxas ignores `setmaxnreg` on sm_120, and the main loops spill.
_OLDEST_JAX_FOR_SM_120 = (0, 12, 2)

STYLES = {
    "hopper": Style(WGMMA),
    "blackwell": Style(TCGEN05),
    "mma": Style(MMA),
    # Only for gemm, where `tune` may find one of them faster than the rules of thumb.
    "hopper_alternating": Style(WGMMA, alternates=True),
    "hopper_cooperative": Style(WGMMA, alternates=False),
    "hopper_unclustered": Style(WGMMA, alternates=False, clusters=False),
    "hopper_unsplit": Style(WGMMA, splits=False, most_consumers=2),
}


def run(style: Style, call: Any, _: Target | None = None) -> Array:
    # On a JAX that is too old these imports fail, and the kernel must still be able to say so.
    from jblas.lowering.gpu.gemm import structured_gemm
    from jblas.lowering.gpu.grouped import grouped_gemm, grouped_outer

    gpu = current_gpu()
    multiply = functools.partial(structured_gemm, gpu=gpu, style=style)
    match call:
        case Product():
            return structured_product(call, multiply)
        case Update():
            return structured_update(call, multiply)
        case GroupedGemm():
            return from_real_products(call, lambda real: grouped_gemm(real, gpu, style))
        case GroupedOuter():
            return from_real_products(call, lambda real: grouped_outer(real, gpu, style))
    return from_real_products(call, lambda real: multiply(StructuredGemm(real)))


def _declines(instruction: str, call: Any, target: Target) -> str | None:
    is_structured = isinstance(call, Product | Update)
    return (
        mosaic_declines(target)
        or (declines_structure(call) if is_structured else None)
        or _instruction_declines(instruction, call)
        or _declines_size(call)
    )


def _instruction_declines(instruction: str, call: Any) -> str | None:
    gpu, is_64_bit = current_gpu(), call.raw_dtype in (F64, C128)
    if instruction == WGMMA and gpu.capability != HOPPER:
        return f"it needs a Hopper GPU, such as an H100 or H200, not {gpu}"
    if instruction == TCGEN05:
        if gpu.capability[0] != 10:
            return f"it needs a data-centre Blackwell GPU, such as a B200, not {gpu}"
        if min(_result_tile(call)) <= FEW_LINES:
            return f"it needs more than {FEW_LINES} rows and columns"
        if call.raw_dtype == INT32 and gpu.capability != (10, 0):
            return f"tcgen05 has no int8 at {gpu}"
    if gpu.capability >= (12, 0) and jax.__version_info__ < _OLDEST_JAX_FOR_SM_120:
        return f"GPUs of {gpu} need JAX 0.12.2 or later, not {jax.__version__}"
    if not is_64_bit:
        is_needless = instruction == MMA and gpu.capability == HOPPER
        return "on a Hopper GPU it serves only 64-bit types" if is_needless else None
    if instruction != MMA:
        return f"{instruction} has no 64-bit types"
    if gpu.capability < HOPPER:
        return f"Mosaic GPU has no 64-bit products before Hopper, and this GPU has {gpu}"
    if jax.__version_info__ < _OLDEST_JAX_FOR_FLOAT64:
        return f"64-bit types need JAX 0.12.2 or later, not {jax.__version__}"
    return None


def _result_tile(call: Any) -> tuple[int, int]:
    """The rows and columns of each matrix that the kernel computes."""
    if isinstance(call, GroupedGemm):
        return group_tile_height(call.sizes["m"], call.sizes["g"]), call.sizes["n"]
    return (call.sizes["n"],) * 2 if isinstance(call, Update) else call.shape[-2:]


def _declines_size(call: Any) -> str | None:
    rows, columns = _result_tile(call)
    matrices, extents = math.prod(call.shape[:-2]), list(call.sizes.values())
    if "g" in call.sizes:
        m, groups = call.sizes["m"], call.sizes["g"]
        # Each group may gain most of a tile, and each tile is paired with every group.
        padded = m + 256 * min(m, groups)
        matrices = padded // rows if isinstance(call, GroupedGemm) else groups
        extents += [padded, matrices * groups]
    tiles = matrices * -(-rows // _SMALLEST_TILE) * -(-columns // _SMALLEST_TILE)
    if max(tiles, *extents) > _MAX_EXTENT:
        return f"each size, and the number of tiles, must be at most {_MAX_EXTENT}"
    return None


def _repeats_the_default(style: Style, call: Gemm, _: Target) -> str | None:
    first, second = (
        plan_gemm(StructuredGemm(call), current_gpu(), x) for x in (STYLES["hopper"], style)
    )
    is_same = (first.tiles, first.splits) == (second.tiles, second.splits)
    return "for this call it is the same as hopper_gemm" if is_same else None


def _kernels(family: str) -> Iterator[Kernel]:
    for name, style in STYLES.items():
        prefix, _, variant = name.partition("_")
        kernel: Kernel = Kernel(
            name=f"{prefix}_{family}",
            backend="pallas",
            run=functools.partial(run, style),
            declines=functools.partial(_declines, style.instruction),
        )
        if not variant:
            yield kernel
        elif family == "gemm":
            repeats = functools.partial(_repeats_the_default, style)
            yield dataclasses.replace(
                kernel, name=f"{kernel.name}_{variant}", declines_auto=repeats
            )


MATMUL_KERNELS = {
    family: list(_kernels(family))
    for family in ("gemm", "product", "update", "grouped", "grouped_outer")
}
