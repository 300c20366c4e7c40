"""The log marginal likelihood from draws of the posterior (Meng and Wong 1996)."""

import math

import numpy as np
from scipy import special

from pm_vae._marginal.peak import Values
from pm_vae._marginal.proposal import Proposal

# A proposal is fitted only with this many draws for each value.
_DRAWS_PER_VALUE = 3
_ITERATIONS = 200
# The number of draws that must lie where the two overlap, for the usual error to hold.
_LEAST_OVERLAP = 3


def bridged(sampled: np.ndarray, proposed: np.ndarray, worth: float) -> tuple[float, float]:
    """The log of the integral of p, and its standard error.

    Both arrays hold log p - log q: the first at draws of p, which are `worth` so many independent
    ones, and the second at draws of q.
    """
    odds = math.log(len(sampled) / len(proposed))
    total = float(np.median(sampled))
    for _ in range(_ITERATIONS):
        up, down = special.expit(proposed - total + odds), special.expit(total - sampled - odds)
        total += math.log(max(up.mean(), 1e-300) / down.mean()) - odds
    if not up.any():
        return math.nan, math.nan
    variance = up.var() / up.mean() ** 2 / len(up) + down.var() / down.mean() ** 2 / worth
    if min(up.sum(), down.sum()) < _LEAST_OVERLAP:
        # By Jensen's inequality the integral lies between the two means, and no more is known.
        variance = max(variance, (sampled.mean() - np.median(proposed)) ** 2 / 16)
    return total, math.sqrt(variance)


class _Frequencies:
    """Independent discrete values, each as often as in some draws."""

    def __init__(self, draws: np.ndarray) -> None:
        self._draws = draws

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        rows = rng.integers(len(self._draws), size=(count, self._draws.shape[1]))
        return np.take_along_axis(self._draws, rows, axis=0)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return np.array([np.log((self._draws == x).mean(axis=0)).sum() for x in points])


def from_draws(
    values: Values,
    draws: np.ndarray,
    worth: float,
    rng: np.random.Generator,
    is_discrete: np.ndarray | None = None,
) -> tuple[float, float]:
    """The same, with q fitted to half of the draws. It is NaN if they are too few for that."""
    is_discrete = np.zeros(draws.shape[1], bool) if is_discrete is None else is_discrete
    fitted, others = np.array_split(draws, 2)
    continuous, counts = fitted[:, ~is_discrete], _Frequencies(fitted[:, is_discrete])
    if len(fitted) < _DRAWS_PER_VALUE * continuous.shape[1]:
        return math.nan, math.nan
    proposed, q = np.empty(others.shape), None
    proposed[:, is_discrete] = counts.draw(rng, len(others))
    if continuous.size:
        rough = Proposal.plain(continuous.mean(axis=0), np.diag(continuous.std(axis=0)))
        q = rough.matched(continuous, np.full(len(fitted), 1 / len(fitted)), math.inf)
        # The second draw of each pair mirrors the first, and is not independent.
        proposed[:, ~is_discrete] = q.draw(rng, 2 * len(others))[::2]

    def excess(points: np.ndarray) -> np.ndarray:
        found = values(points) - counts.log_density(points[:, is_discrete])
        return found - q.log_density(points[:, ~is_discrete]) if q else found

    return bridged(excess(others), excess(proposed), worth / 2)
