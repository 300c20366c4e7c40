"""A step's capacity for the observations of its groups.

Nearly all steps share one size, so that they run in one compiled loop. A step with a very large
group runs alone, with a capacity that is doubled until it fits.
"""

import math

import numpy as np

from pm_vae._base import hashed
from pm_vae._data.batch import Capacity
from pm_vae._data.dataset import Dataset

# What a step outside the loop costs, in observations.
_COST_OF_A_CALL = 2000


def _doublings(totals: np.ndarray, capacity: int) -> np.ndarray:
    return np.ceil(np.log2(np.maximum(totals / capacity, 1))).astype(int)


def _cheapest(sizes: np.ndarray, batch_size: int) -> int:
    # Sorted, so that the groups' order makes no difference.
    rng, sizes = hashed.generator("room"), np.sort(sizes)
    totals = np.array([rng.choice(sizes, batch_size, replace=False).sum() for _ in range(400)])
    typical = np.quantile(totals, [0.5, 0.75, 0.9, 0.99, 1])
    most = max(1, sizes[-batch_size:].sum())
    capacities = np.clip(np.ceil(1.08 * typical), 1, most).astype(int)
    costs = [
        np.mean(x * 2.0 ** _doublings(totals, x) + _COST_OF_A_CALL * (totals > x))
        for x in capacities
    ]
    # A little more capacity is cheaper than compiling for a second size.
    return int(capacities[-1] if costs[-1] < 1.25 * min(costs) else capacities[np.argmin(costs)])


class Packing:
    def __init__(self, dataset: Dataset, batch_size: int, n_devices: int) -> None:
        self._sizes = {axis: dataset.sizes(axis) for axis in dataset.members}
        self._capacity = {
            axis: math.ceil(_cheapest(sizes, batch_size) / n_devices) * n_devices
            for axis, sizes in self._sizes.items()
        }

    def capacity(self, doublings: int = 0) -> Capacity:
        return {axis: length << doublings for axis, length in self._capacity.items()}

    def doublings(self, rows: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """For each step, how often the capacity must double to hold its rows that count."""
        totals = {axis: (sizes[rows] * kept).sum(axis=1) for axis, sizes in self._sizes.items()}
        return np.max([_doublings(x, self._capacity[axis]) for axis, x in totals.items()], axis=0)
