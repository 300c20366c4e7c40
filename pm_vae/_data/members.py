"""Which observations belong to which group."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pm_vae._base import hashed
from pm_vae._data.batch import runs
from pm_vae._data.table import Table


@dataclass(frozen=True, eq=False)
class Members:
    """The observations of each group, along one axis of observations."""

    # The group of each observation, and its label if they have any, in the user's order.
    codes: np.ndarray
    labels: pd.Index | np.ndarray | None
    # Their positions, group by group, and where each group's begin among those.
    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(
        cls,
        codes: np.ndarray,
        n_groups: int,
        tables: Sequence[Table],
        labels: pd.Index | np.ndarray | None,
    ) -> "Members":
        # Their order follows from their contents, so that not even rounding sees a shuffle.
        contents = (hashed.fingerprints(table.raw(slice(None))) for table in tables)
        order = np.lexsort([hashed.key(np.zeros(len(codes), int), *contents), codes])
        sizes = np.bincount(codes, minlength=n_groups)
        return cls(codes, labels, order, np.cumsum(sizes) - sizes, sizes)

    def find(self, groups: np.ndarray, kept: np.ndarray | bool = True) -> tuple[np.ndarray, ...]:
        """The positions of the observations of those groups that are `kept`, and their index."""
        places, index = runs(self.starts[groups], self.sizes[groups] * kept)
        return self.order[places], index
