"""Three things that shape a program's default q, each of which a file records."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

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
        is_solved = structure.observations or structure.series
        return cls(full_rank, correlated=True, solved="unchosen" if is_solved else "none")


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
    Neighbouring rows were drawn far apart, so that any few of them are nearly independent.
    """

    chol: np.ndarray
    noise: np.ndarray
    # Row i was drawn at position i times this, modulo the number of rows.
    stride: int

    @classmethod
    def of(cls, draws: np.ndarray) -> "PosteriorAsNoise":
        total, sd = len(draws), draws.std(axis=0) + 1e-300
        scaled = (draws - draws.mean(axis=0)) / sd
        # Few draws of many values have a singular covariance.
        ridge = 1e-12 if total > 2 * len(sd) else 1e-3
        chol = np.linalg.cholesky(scaled.T @ scaled / total + ridge * np.eye(len(sd)))
        noise, stride = np.linalg.solve(chol, scaled.T).T, _even_stride(total)
        return cls(sd[:, None] * chol, noise[np.arange(total) * stride % total], stride)

    def positions(self, count: int, seed: int) -> np.ndarray:
        """When each of a seed's first rows was drawn. ArviZ can tell their worth only in order."""
        total = len(self.noise)
        return (np.arange(count) + seed % total) * self.stride % total


def _even_stride(total: int) -> int:
    """A stride that visits every position, and spreads any run of visits evenly.

    The gaps between visits are most even where stride / total has small partial quotients.
    """

    def largest_quotient(stride: int) -> int:
        above, below, largest = total, stride, 0
        while below:
            largest = max(largest, above // below)
            above, below = below, above % below
        return largest

    coprime = (x for x in range(1, max(total, 2)) if math.gcd(x, total) == 1)
    return min(coprime, key=largest_quotient)
