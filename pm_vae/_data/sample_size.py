"""Which rows of a data set are read to find its scale."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class _SampleSize:
    """How much of a data set is read to find its scale."""

    # This many cells take 16 MB in float64.
    cells: int = 2**21
    # Wide data still gets enough rows for a steady mean, and narrow data no more than it needs.
    fewest_rows: int = 1024
    most_rows: int = 16384
    # The rows come in this many runs, which are quick to read from a file and cover a sorted one.
    runs: int = 64


_SIZE = _SampleSize()


def sampled_rows(n_rows: int, row_size: int) -> np.ndarray:
    """All rows of a small data set; of a large one, runs of rows spread evenly over it."""
    most = int(np.clip(_SIZE.cells // max(row_size, 1), _SIZE.fewest_rows, _SIZE.most_rows))
    if n_rows <= most:
        return np.arange(n_rows)
    length = most // _SIZE.runs
    starts = np.linspace(0, n_rows - length, _SIZE.runs).astype(int)
    return (starts[:, None] + np.arange(length)).ravel()
