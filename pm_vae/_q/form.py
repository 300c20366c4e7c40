"""Three things that shape a program's default q, each of which a file records."""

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
    """

    chol: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> "PosteriorAsNoise":
        sd = draws.std(axis=0) + 1e-300
        scaled = (draws - draws.mean(axis=0)) / sd
        chol = np.linalg.cholesky(scaled.T @ scaled / len(draws) + 1e-12 * np.eye(len(sd)))
        return cls(sd[:, None] * chol, np.linalg.solve(chol, scaled.T).T)
