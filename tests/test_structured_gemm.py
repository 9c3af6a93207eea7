"""The reduction of level 3 to structured gemms, and the tile lists, which accelerators share."""

import jax
import numpy as np
import pytest

from jblas.check.routine_cases import ROUTINE_CASES
from jblas.lowering import structured, tile_lists
from jblas.primitives.product import Product, Update
from jblas.primitives.structure import SYMMETRIC, TRIANGULAR, Structure

LEVEL_3 = ["symm", "hemm", "trmm", "syrk", "herk", "syr2k", "her2k", "syrkx", "herkx"]
SMALL = [p for p in ROUTINE_CASES if p.routine in LEVEL_3 and 0 < min(p.sizes) <= max(p.sizes) < 99]


@pytest.mark.parametrize("problem", SMALL, ids=str)
def test_level_3_from_structured_gemms(problem, monkeypatch, request):
    seen = []

    def run(call):
        seen.append(call)
        return call.reference()

    for cls, reduce in [
        (Product, structured.structured_product),
        (Update, structured.structured_update),
    ]:
        monkeypatch.setattr(cls, "bind", lambda call, f=reduce: f(call.with_one_batch_rank(), run))
    # No other test may meet what is traced here, nor this test what they traced.
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    with jax.enable_x64(problem.needs_x64):
        inputs = problem.inputs()
        assert problem.error(jax.jit(problem.compute)(inputs), inputs) <= 1
    assert seen


@pytest.mark.parametrize("uplo", "LU")
@pytest.mark.parametrize(
    ("kind", "unit"), [(SYMMETRIC, False), (TRIANGULAR, False), (TRIANGULAR, True)]
)
def test_diagonal_blocks(kind, unit, uplo):
    values = np.random.default_rng(0).standard_normal((11, 11)).astype(np.float32)
    is_read = np.tri(11, k=-unit, dtype=bool)
    is_read = is_read if uplo == "L" else is_read.T
    dense = np.where(is_read, values, values.T if kind == SYMMETRIC else unit * np.eye(11))
    dense = np.pad(dense, (0, 1))
    blocks = structured.diagonal_blocks(
        jax.numpy.where(is_read, values, np.nan)[None], Structure(kind, uplo=uplo, unit=unit), 4
    )
    expected = np.concatenate([dense[i : i + 4, i : i + 4] for i in (0, 4, 8)])
    np.testing.assert_array_equal(blocks[0], expected)


@pytest.mark.parametrize("uplo", "LU")
@pytest.mark.parametrize("shape", [(2, 4), (4, 2), (3, 3)])
def test_the_tiles_of_a_triangle_are_those_with_one_of_its_entries(shape, uplo):
    triangle = np.tri(12, dtype=bool) if uplo == "L" else np.tri(12, dtype=bool).T
    rows, columns = 12 // shape[0], 12 // shape[1]
    expected = triangle.reshape(rows, shape[0], columns, shape[1]).any((1, 3))
    tiles = tile_lists.banded_tiles(rows, columns, band=2)
    inside, outside = tile_lists.split_at_diagonal(tiles, shape, uplo)
    assert sorted(inside.tolist()) == np.argwhere(expected).tolist()
    assert sorted(outside.tolist()) == np.argwhere(~expected).tolist()


def test_workers_finish_a_triangular_product_together():
    tiles = tile_lists.banded_tiles(64, 32, band=16)
    dealt = tile_lists.evenly_dealt(tiles, tiles[:, 0] + 1, 132)
    assert sorted(dealt.tolist()) == sorted(tiles.tolist())
    loads = [(dealt[worker::132, 0] + 1).sum() for worker in range(132)]
    assert max(loads) <= 1.02 * np.mean(loads)
