"""A sample of the training rows, from which encoders and starting values get their scale."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset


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


class Scale(NamedTuple):
    """Where the values of an input or a free variable lie, and how widely."""

    centre: np.ndarray
    unit: np.ndarray


def sampled_rows(n_rows: int, row_size: int) -> np.ndarray:
    """All rows of a small data set; of a large one, runs of rows spread evenly over it."""
    most = int(np.clip(_SIZE.cells // max(row_size, 1), _SIZE.fewest_rows, _SIZE.most_rows))
    if n_rows <= most:
        return np.arange(n_rows)
    length = most // _SIZE.runs
    starts = np.linspace(0, n_rows - length, _SIZE.runs).astype(int)
    return (starts[:, None] + np.arange(length)).ravel()


def sample(dataset: Dataset) -> Batch:
    rows = sampled_rows(len(dataset), dataset.row_size)
    # One dtype and memory order, so that sums come out the same however the data is held.
    return {item: np.ascontiguousarray(x, "float64") for item, x in dataset.read(rows).items()}


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation over rows, of the cells that are not missing."""
    seen = ~np.isnan(values)
    if seen.all() and len(values):
        return values.mean(axis=0), values.std(axis=0)
    count = np.maximum(seen.sum(axis=0), 1)
    mean = np.nansum(values, axis=0) / count
    return mean, np.sqrt(np.nansum((values - mean) ** 2, axis=0) / count)
