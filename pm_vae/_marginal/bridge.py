"""The log marginal likelihood from draws of the posterior (Meng and Wong 1996)."""

import math

import numpy as np
from scipy import special

from pm_vae._marginal.peak import Values
from pm_vae._marginal.proposal import Proposal

# A proposal is fitted only with this many draws for each value.
_DRAWS_PER_VALUE = 3
_ITERATIONS = 200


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
    return total, math.sqrt(variance)


def from_draws(
    values: Values, draws: np.ndarray, worth: float, rng: np.random.Generator
) -> tuple[float, float]:
    """The same, with q fitted to half of the draws. It is NaN if they are too few for that."""
    fitted, others = np.array_split(draws, 2)
    size = draws.shape[1]
    if len(fitted) < _DRAWS_PER_VALUE * size:
        return math.nan, math.nan
    rough = Proposal.plain(fitted.mean(axis=0), np.diag(fitted.std(axis=0)))
    q = rough.matched(fitted, np.full(len(fitted), 1 / len(fitted)), math.inf)

    def excess(points: np.ndarray) -> np.ndarray:
        return values(points) - q.log_density(points)

    # The second draw of each pair mirrors the first, and is not independent.
    return bridged(excess(others), excess(q.draw(rng, 2 * len(others))[::2]), worth / 2)
