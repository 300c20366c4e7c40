"""The choices that shape the q of the variables for which the user made none, and its training."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Form:
    # Whether the global variables' Gaussian has correlations.
    full_rank: bool
    # Whether a few local variables of a row get one q with correlations. Format 1 had none.
    correlated: bool
    # Whether a row's continuous variables are solved for, as a group's are, whatever was chosen.
    solved: bool = False
    # A lower triangular root of a covariance of the global values, in whose units q is trained.
    basis: np.ndarray | None = None
    # The same for the default optimizer's steps in the global means and the point estimates.
    steps: np.ndarray | None = None
    # A calibrated posterior: draws in the units of `basis`, which stand in for normal noise.
    draws: np.ndarray | None = None
    # By weight, the rows that training leaves as they are.
    frozen: Mapping[str, np.ndarray] = field(default_factory=dict)
