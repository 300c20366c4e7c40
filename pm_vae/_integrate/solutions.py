"""Each row's Gaussian as Newton's method found it, from which the next search begins."""

from typing import NamedTuple

import numpy as np

from pm_vae._model.structure import Structure
from pm_vae._problem.outcomes import n_outcomes
from pm_vae._problem.unconstrained import size_of


class Solutions(NamedTuple):
    """A row has one for each case: each outcome of its discrete variables, in each of its modes.

    NaN stands for the usual start.
    """

    # By (row, case, value).
    mean: np.ndarray
    # By (row, case, value, value).
    chol: np.ndarray

    @classmethod
    def unsolved(
        cls, structure: Structure, n_rows: int, guesses: np.ndarray | None = None
    ) -> "Solutions":
        """`guesses` has a mean by (row, value). The result takes no memory of its own."""
        size = size_of(structure.continuous_locals)
        shape = (n_rows, n_outcomes(structure.discrete_locals), size)
        mean = np.broadcast_to(np.nan if guesses is None else guesses[:, None], shape)
        return cls(mean, np.broadcast_to(np.nan, (*shape, size)))

    def of_rows(self, rows: slice | np.ndarray) -> "Solutions":
        return Solutions(self.mean[rows], self.chol[rows])

    def with_rows(self, rows: np.ndarray, other: "Solutions") -> "Solutions":
        """A copy in which some rows have the solutions of `other`."""
        mean, chol = np.array(self.mean), np.array(self.chol)
        mean[rows], chol[rows] = other
        return Solutions(mean, chol)

    def filled(self, n_rows: int) -> list[np.ndarray]:
        """As a kernel for that many rows takes them. Without continuous variables it takes none."""
        size, again = self.mean.shape[-1], np.arange(n_rows) % len(self.mean)
        if not size:
            return []
        return [self.mean[again].reshape(-1, size), self.chol[again].reshape(-1, size, size)]


class RowModes(NamedTuple):
    """The rows whose posterior has several modes, with a solution in each of those."""

    rows: np.ndarray
    solutions: Solutions
