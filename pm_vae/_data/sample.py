"""A sample of the training rows, from which encoders and starting values get their scale."""

from typing import NamedTuple

import numpy as np

from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset
from pm_vae._data.sample_size import sampled_rows


class Scale(NamedTuple):
    """Where the values of an input or a free variable lie, and how widely."""

    centre: np.ndarray
    unit: np.ndarray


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
