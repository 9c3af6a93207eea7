"""Which tiles of a structured matmul need work, how much, and in what order.

A list is an int32 array with one `(row, column)` of tiles in each of its rows.
"""

import numpy as np


def banded_tiles(rows: int, columns: int, band: int = 1) -> np.ndarray:
    """Lists all tiles, down the columns of each `band` rows, so that neighbours share operands."""
    row, column = np.indices((rows, columns), np.int32).reshape(2, -1)
    return np.stack([row, column], axis=1)[np.lexsort((row, column, row // band))]


def split_at_diagonal(
    tiles: np.ndarray, tile_shape: tuple[int, int], uplo: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tiles that hold an entry of a triangle, and the others, each in their order."""
    first = tiles * np.array(tile_shape, np.int64)
    last = first + tile_shape - 1
    is_inside = last[:, 0] >= first[:, 1] if uplo == "L" else first[:, 0] <= last[:, 1]
    return tiles[is_inside], tiles[~is_inside]


def evenly_dealt(tiles: np.ndarray, work: np.ndarray, workers: int) -> np.ndarray:
    """Orders tiles so that workers who take them in turn finish together.

    The longest come first, and every other round is dealt backwards. Equal tiles stay neighbours.
    """
    order = np.argsort(-work, kind="stable")
    for start in range(workers, len(order) - workers + 1, 2 * workers):
        order[start : start + workers] = order[start : start + workers][::-1]
    return tiles[order]
