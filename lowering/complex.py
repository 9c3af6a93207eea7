"""Complex products from a kernel that knows only real numbers, on any platform."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jblas.primitives.dtypes import is_complex
from jblas.primitives.gemm import Gemm
from jblas.primitives.grouped import GroupedGemm, GroupedOuter
from jblas.primitives.mx.storage import BlockScaled, Matrix

Matmul = TypeVar("Matmul", Gemm, GroupedGemm, GroupedOuter)


def from_real_products(call: Matmul, run_real: Callable[[Matmul], Array]) -> Array:
    """Computes any call with `run_real`, which never sees a complex number.

    A real call goes to it whole. Any other takes one raw product for each pair of real or
    imaginary parts, and XLA applies the epilogue. Three products in place of four would lose the
    accuracy of a small imaginary part.
    """
    if not is_complex(call.epilogue_dtype):
        return run_real(call)
    flags = {name: getattr(call, name, "N") for name in ("trans_a", "trans_b")}
    real = call.replace(**{name: "T" for name, flag in flags.items() if flag == "C"})
    products = [
        run_real(real.replace(a=a, b=b).without_epilogue())
        for a in _parts(call.a, flags["trans_a"])
        for b in _parts(call.b, flags["trans_b"])
    ]
    if len(products) == 4:
        real_real, real_imag, imag_real, imag_imag = products
        products = [real_real - imag_imag, real_imag + imag_real]
    return call.finish(lax.complex(*products) if len(products) == 2 else products[0])


def _parts(x: Matrix, trans: str) -> list[Matrix]:
    """Returns the real part and, if there is one, the imaginary part as the product reads it."""
    if isinstance(x, BlockScaled) or not is_complex(x.dtype):
        return [x]
    return [jnp.real(x), -jnp.imag(x) if trans == "C" else jnp.imag(x)]
