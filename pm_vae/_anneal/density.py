"""What the algorithms are given."""

from typing import Protocol, Self

import numpy as np

from pm_vae._base import hashed


class Densities(Protocol):
    """One unnormalized density for each row. No row's answer may depend on the other rows.

    The density may differ a little from chain to chain. Its integral is then the mean over chains.
    """

    @property
    def keys(self) -> np.ndarray:
        """Each row's source of random numbers."""

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log densities and their gradients, at points by (row, chain, value).

        Where a density is zero or undefined its logarithm is -inf. All gradients are finite.
        """

    def select(self, rows: np.ndarray) -> Self: ...


def chain_keys(densities: Densities, n_chains: int, *labels: str | int) -> np.ndarray:
    """Keys by (row, chain), which differ with the labels."""
    return hashed.key(densities.keys[:, None], *labels, np.arange(n_chains))
