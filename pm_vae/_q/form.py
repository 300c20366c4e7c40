"""Three things that shape a program's default q, each of which a file records."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pm_vae._base import hashed
from pm_vae._model.structure import Structure


@dataclass(frozen=True)
class GuideChoice:
    """The kinds of q for the variables that the user has left to the fit."""

    # Whether the global variables' Gaussian has correlations.
    full_rank: bool
    # Whether a row's continuous variables get one q with correlations, if they are few.
    correlated: bool
    # Which of a row's continuous variables are solved for, if they are few, and get no encoder.
    solved: Literal["none", "unchosen", "all"]

    @classmethod
    def usual(cls, structure: Structure, full_rank: bool) -> "GuideChoice":
        """Behind a network, correlations gain little and solving costs too much."""
        if structure.has_network:
            return cls(full_rank, correlated=False, solved="none")
        solved: Literal["none", "unchosen"] = "unchosen" if structure.observations else "none"
        return cls(full_rank, correlated=True, solved=solved)


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """The units in which the global values are trained, where their own would be awkward."""

    # A Cholesky factor of a covariance of the variables, in whose units q's spread is held.
    basis: np.ndarray | None = None
    # The same for the default optimizer's steps in the global means and the point estimates.
    steps: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class PosteriorAsNoise:
    """Draws of the global variables' posterior, which pose as the noise of a Gaussian q.

    A draw is q's mean plus `chol` times a row of `noise`. So whatever reads q reads the posterior.
    The rows are shuffled, so that any few of them are nearly independent.
    """

    chol: np.ndarray
    noise: np.ndarray

    @staticmethod
    def _places(count: int) -> np.ndarray:
        """The row of each draw, in the order drawn."""
        return np.argsort(hashed.key("order", np.arange(count)))

    @classmethod
    def of(cls, draws: np.ndarray) -> "PosteriorAsNoise":
        sd = draws.std(axis=0) + 1e-300
        scaled = (draws - draws.mean(axis=0)) / sd
        # Few draws of many values have a singular covariance.
        ridge = 1e-12 if len(draws) > 2 * len(sd) else 1e-3
        chol = np.linalg.cholesky(scaled.T @ scaled / len(draws) + ridge * np.eye(len(sd)))
        noise = np.empty_like(scaled)
        noise[cls._places(len(draws))] = np.linalg.solve(chol, scaled.T).T
        return cls(sd[:, None] * chol, noise)

    def spaced(self, count: int, seed: int) -> np.ndarray:
        """The positions of so many draws, evenly spaced in the order drawn."""
        total = len(self.noise)
        return (np.arange(count) * total + seed % total) // count

    def in_order(self, count: int, seed: int) -> np.ndarray:
        """The rows of those draws. ArviZ can tell their worth only in this order."""
        return self._places(len(self.noise))[self.spaced(count, seed)]
