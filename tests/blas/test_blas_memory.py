"""Band and packed routines, and their gradients, never build the dense matrix."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jblas

LONG, BANDS, ORDER = 100_000, 8, 2048
BAND, PACKED = ((BANDS, LONG), (LONG,)), ((ORDER * (ORDER + 1) // 2,), (ORDER,))
CALLS = {
    "gbmv": (BAND, {"m": LONG, "kl": 3, "ku": 4}),
    "sbmv": (BAND, {}),
    "tbmv": (BAND, {"uplo": "U", "trans": "T"}),
    "tbsv": (BAND, {"uplo": "U"}),
    "spmv": (PACKED, {}),
    "tpmv": (PACKED, {"trans": "T"}),
    "tpsv": (PACKED, {"uplo": "U"}),
    "spr": (PACKED[::-1], {}),
    "spr2": (((ORDER,), *PACKED[::-1]), {"uplo": "U"}),
}


def with_gradients(routine, **options):
    def run(*operands):
        result, pull_back = jax.vjp(lambda *xs: getattr(jblas, routine)(*xs, **options), *operands)
        return result, pull_back(result)

    return jax.jit(run)


@pytest.mark.parametrize("routine", CALLS)
@pytest.mark.parametrize("backend", ["native", "xla"])
def test_scratch_memory_is_in_proportion_to_storage(backend, routine):
    shapes, options = CALLS[routine]
    operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    with jblas.use_backend(backend):
        memory = with_gradients(routine, **options).lower(*operands).compile().memory_analysis()
    # A dense matrix is 12,500 times a band here, but only twice a packed triangle.
    most = 1.5 if backend == "native" and shapes != BAND else 8
    assert memory.temp_size_in_bytes <= most * memory.argument_size_in_bytes


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_band_solve_with_a_million_unknowns(backend):
    n, rng = 1_000_000, np.random.default_rng(0)
    ab = rng.random((BANDS, n), np.float32) / BANDS
    ab[0] += 2
    b = rng.standard_normal(n, np.float32)
    with jblas.use_backend(backend):
        compiled = with_gradients("tbsv").lower(ab, b).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400e6
    x, (d_ab, d_b) = jax.device_get(compiled(ab, b))
    a_times_x, transpose_times_d_b = np.zeros((2, n))
    for k in range(BANDS):
        a_times_x[k:] += ab[k, : n - k] * x[: n - k]
        transpose_times_d_b[: n - k] += ab[k, : n - k] * d_b[k:]
        assert_allclose(d_ab[k], np.pad(-d_b[k:] * x[: n - k], (0, k)), atol=1e-5)
    assert_allclose(a_times_x, b, atol=1e-5)
    assert_allclose(transpose_times_d_b, x, atol=1e-5)


def test_sizes_past_32_bit_indices_are_refused():
    with pytest.raises(ValueError, match="too long for an int32 index"):
        jax.eval_shape(jblas.iamax, jax.ShapeDtypeStruct((2**31 + 8,), np.float32))
    with pytest.raises(ValueError, match="order 65535 at most, got 65536"):
        jax.eval_shape(jblas.spr, jax.ShapeDtypeStruct((65536,), np.float32))
