"""Complex products from a kernel that knows only real numbers, on any platform."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jblas.primitives.dtypes import is_complex
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.storage import BlockScaled, Matrix


def from_real_products(call: Gemm, run_real: Callable[[Gemm], Array]) -> Array:
    """Computes any call with `run_real`, which never sees a complex number.

    A real call goes to it whole. Any other takes one raw product for each pair of real or
    imaginary parts, and XLA applies the epilogue. Three products in place of four would lose the
    accuracy of a small imaginary part.
    """
    if not is_complex(call.epilogue_dtype):
        return run_real(call)
    real = call.replace(
        trans_a=call.trans_a.replace("C", "T"), trans_b=call.trans_b.replace("C", "T")
    )
    products = [
        run_real(real.replace(a=a, b=b).without_epilogue())
        for a in _parts(call.a, call.trans_a)
        for b in _parts(call.b, call.trans_b)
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
