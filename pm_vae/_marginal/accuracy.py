"""How much the Monte Carlo error of a log density matters to its posterior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Tolerances:
    """The errors that are accepted.

    Attributes
    ----------
    mean
        Of a global mean, in posterior standard deviations. It is well under the error of a result.
    warned_from
        In the same unit. A larger error that cannot be mended gets a warning.
    gradient
        Of the whole standardized gradient, since weights and NUTS feel all directions at once.
    value
        In nats, of the log marginal likelihood of a model that has no global values.
    """

    mean: float = 0.07
    warned_from: float = 0.15
    gradient: float = 0.6
    value: float = 0.1


TOLERANCES = Tolerances()
# For an error that is not finite, by what factor it is taken to be too large.
_EXCESS_IF_UNKNOWN = 4.0
# The bias is taken per root of the rows, but of no fewer than these.
_FEWEST_ROWS = 25


class Accuracy(NamedTuple):
    # How far other random numbers would move the worst quarter of the means, in their sds.
    error: float = 0.0
    # By what factor the errors exceed their tolerances.
    excess: float = 0.0
    # Of the log density's value.
    variance: float = 0.0


def accuracy(
    gradients: Sequence[np.ndarray], by_row: Sequence[np.ndarray], factor: np.ndarray
) -> Accuracy:
    """From repeated evaluations at one point, where the posterior's covariance has `factor`."""
    standardized = np.array([gradient[: len(factor)] @ factor for gradient in gradients])
    # An estimate that is held on a boundary has no standard deviation to be measured in.
    factor = factor[factor.any(axis=1)]
    shifts = (standardized @ factor.T).std(axis=0, ddof=1) / np.linalg.norm(factor, axis=1)
    worst_quarter = np.sort(shifts**2)[len(factor) * 3 // 4 :]
    variance = float(np.var(by_row, axis=0, ddof=1).sum())
    # The logarithm of a noisy mean is too low, by half its variance.
    bias = variance / 2 / math.sqrt(max(len(by_row[0]), _FEWEST_ROWS))
    error = max(float(np.sqrt(worst_quarter.mean())), bias)
    in_all_directions = math.sqrt(standardized.var(axis=0, ddof=1).sum())
    excess = max(error / TOLERANCES.mean, in_all_directions / TOLERANCES.gradient)
    if not math.isfinite(error + excess):
        return Accuracy(math.inf, _EXCESS_IF_UNKNOWN, variance)
    return Accuracy(error, excess, variance)
