"""The CPU kernels of the structured products, solves and updates, and when `auto` uses them."""

import math
from collections.abc import Callable
from typing import Any

from jax import Array

from jblas.lowering.complex import from_real_products
from jblas.lowering.cpu import crossovers, diagonals, library_solve, lines, rearrange, tasks
from jblas.lowering.cpu.gemm import method_fields, run_blocked, run_openblas
from jblas.lowering.cpu.huge_pages import HUGE_PAGES
from jblas.lowering.cpu.triangular import Triangular
from jblas.lowering.kernel import Kernel
from jblas.lowering.scipy_routines import LARGEST_SIZE
from jblas.primitives.dtypes import is_complex
from jblas.primitives.gemm import Gemm
from jblas.primitives.on_vectors import OnVectors
from jblas.primitives.product import Product, Update
from jblas.primitives.solve import Solve
from jblas.primitives.structure import BAND, FULL, PACKED, TRIANGULAR

# With fewer vectors, one pass over the matrix for each is faster than decoding it.
_MANY_VECTORS = 8
_TINY_MATRIX = 16
# Register tiles would cover most of such a matrix anyway.
_SMALL_TRIANGLE = 64


def _run_gemm(call: Product) -> Array:
    structure, a = call.structure, call.a
    if structure.is_mirrored and structure.storage == FULL:
        a = rearrange.dense(structure, a, in_place=False)
    else:
        a = structure.dense(a)
    return call.as_gemm(a).bind()


def _run_triangular(call: OnVectors) -> Array:
    structure, a = call.structure, call.a
    if structure.storage == PACKED or is_complex(a.dtype):
        # A unit diagonal is written out, since it belongs to the real part alone.
        a, structure = structure.dense(a), structure.replace(unit=False)

    def run_real(gemm: Gemm) -> Array:
        method = Triangular(
            **method_fields(gemm),
            mirrored=call.layout != "nr",
            lower=(structure.uplo == "L") != call.transposed,
            unit=structure.unit,
            solves=isinstance(call, Solve),
        )
        return tasks.run(gemm, method)

    return from_real_products(call.as_gemm(a), run_real)


def _run_half_gemm(call: Update) -> Array:
    call, structure = call.with_real_alpha(), call.structure
    gemm = call.as_gemm(*call.pairs()[0])
    if call.both_ways:
        # The second product is the mirror image of the first, and one whole beats two halves.
        mirrored = structure.replace(uplo=None)
        return call.finish(rearrange.dense(mirrored, gemm.bind(), in_place=True))
    if call.sizes["n"] <= _SMALL_TRIANGLE:
        raw = gemm.bind()
    else:
        # OpenBLAS packs again for each strip of a triangle, which only complex numbers repay.
        suits_library = is_complex(gemm.raw_dtype) and crossovers.fastest(gemm)[0] == "openblas"
        raw = (run_openblas if suits_library else run_blocked)(gemm, structure.uplo or "L")
    if not structure.uplo:
        raw = rearrange.dense(structure.replace(uplo="L"), raw, in_place=True)
    return call.finish(raw)


def _is_few(call: OnVectors) -> bool:
    return call.sizes.get("r", 1) < _MANY_VECTORS


def _is_tiny(call: Any) -> bool:
    return max(math.prod(call.batch_shape), *call.sizes.values()) <= _TINY_MATRIX


def _kernel(
    name: str,
    run: Callable[[Any], Array],
    takes: Callable[[Any], bool],
    what: str,
) -> Kernel:
    def declines_auto(call: Any, _: Any) -> str | None:
        # XLA's own solve is a call that nothing fuses with either.
        if _is_tiny(call) and not isinstance(call, Solve):
            return "XLA can fuse so small a call with its neighbours"
        is_band_product = isinstance(call, Product) and _is_band(call)
        if is_band_product and call.sizes["n"] < _TINY_MATRIX and not is_complex(call.raw_dtype):
            return "its diagonals do not fill a vector"
        return None

    return Kernel(
        name,
        "native",
        lambda call, _: run(call),
        lambda call, _: None if takes(call) else f"it takes {what}",
        declines_auto,
    )


def _is_band(call: OnVectors) -> bool:
    return call.structure.storage == BAND


def _suits_triangular(call: OnVectors) -> bool:
    is_complex_solve = isinstance(call, Solve) and is_complex(call.raw_dtype)
    is_triangle = call.structure.kind == TRIANGULAR and not _is_band(call)
    return is_triangle and not _is_few(call) and not is_complex_solve


def _suits_library(call: OnVectors) -> bool:
    return not _is_band(call) and "r" in call.sizes and max(call.sizes.values()) <= LARGEST_SIZE


def _is_complex_triangle_update(call: Any) -> bool:
    is_triangle = isinstance(call, Update) and bool(call.structure.uplo) and call.beta is None
    return is_triangle and is_complex(call.raw_dtype) and call.sizes["n"] > _SMALL_TRIANGLE


_TRIANGULAR = _kernel(
    "triangular",
    _run_triangular,
    _suits_triangular,
    f"a full or packed triangle and {_MANY_VECTORS} or more vectors, which in a solve are real",
)

STRUCTURED_KERNELS = {
    "product": [
        _kernel("diagonals", diagonals.multiply, _is_band, "band storage"),
        _TRIANGULAR,
        _kernel(
            "lines",
            lines.multiply,
            lambda call: call.structure.uplo and not _is_band(call) and _is_few(call),
            f"a full or packed triangle and fewer than {_MANY_VECTORS} vectors",
        ),
        _kernel("gemm", _run_gemm, lambda call: not _is_band(call), "full or packed storage"),
    ],
    "solve": [
        _kernel("diagonals", diagonals.solve, _is_band, "band storage"),
        _TRIANGULAR,
        _kernel("lines", lines.solve, _is_few, f"fewer than {_MANY_VECTORS} vectors"),
        _kernel(
            "openblas",
            library_solve.solve,
            _suits_library,
            "a full or packed triangle, a matrix of vectors and 32-bit sizes",
        ),
    ],
    "map": [
        # XLA's loop over complex numbers is not vectorised.
        _kernel(
            "lines",
            lines.update,
            _is_complex_triangle_update,
            f"an update of one complex triangle of order over {_SMALL_TRIANGLE}",
        ),
        HUGE_PAGES,
    ],
    "repack": [_kernel("repack", rearrange.repack, lambda _: True, "anything")],
    "update": [
        _kernel("lines", lines.update, lambda c: c.structure.storage == PACKED, "packed storage"),
        _kernel("half_gemm", _run_half_gemm, lambda c: c.structure.storage == FULL, "full storage"),
    ],
}
