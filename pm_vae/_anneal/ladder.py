"""The rungs above q's own draws: a solved mixture with importance weights, and then annealing."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pm_vae._anneal import annealing, weights
from pm_vae._anneal.density import Densities
from pm_vae._anneal.mixture import Mixture
from pm_vae._anneal.solve import solved
from pm_vae._anneal.weights import SOLVED, Estimate

# A share of the importance draws comes from Gaussians that are wider by this factor.
_WIDER, _WIDER_SHARE = 2.5, 0.1
# For each row. More are made in blocks, to bound their memory.
_DRAWS_AT_ONCE = 2048
# In nats. By Markov's inequality, one estimate in a thousand is too high by more.
_IMPLAUSIBLE = 7.0


@dataclass(frozen=True)
class Effort:
    """The work for one row.

    Attributes
    ----------
    pilot, draws
        Importance draws from the solved mixture. A row gets the second if the first show promise.
    chains, steps
        Of the first annealing run. Each step takes three gradients.
    runs, growth
        A row that fails gets up to so many runs, and each multiplies the chains and the steps so.
    kept
        Draws of the density that are kept, for chains to start from.
    solves
        Whether the mixture is solved for. One that is near the density already needs only moves.
    """

    pilot: int = 64
    draws: int = 384
    chains: int = 16
    steps: int = 16
    runs: int = 3
    growth: tuple[int, int] = (1, 4)
    kept: int = 128
    solves: bool = True

    def times(self, factor: float) -> "Effort":
        """More work, which goes equally into more chains and longer ones."""
        root = math.sqrt(max(factor, 1))
        chains = self.chains * round(root)
        steps = round(max(factor, 1) * self.steps / round(root))
        return replace(self, draws=round(self.draws * max(factor, 1)), chains=chains, steps=steps)


class Climbed(NamedTuple):
    estimate: Estimate
    q: Mixture
    # Draws of the density by (row, draw, value), some of which repeat.
    points: np.ndarray
    # The length of each row's last annealing run, or 0.
    n_steps: np.ndarray

    def select(self, rows: np.ndarray) -> "Climbed":
        parts = (self.estimate.select(rows), self.q.select(rows))
        return Climbed(*parts, self.points[rows], self.n_steps[rows])


def is_better(lower: Estimate, higher: Estimate) -> np.ndarray:
    """Whether a higher rung's answer should stand, as it does unless that rung has lost its way.

    Weights that have failed look most precise where they have missed the most, so their own error
    has no say.
    """
    is_far_below = higher.log_integral < lower.log_integral - _IMPLAUSIBLE
    return np.isfinite(higher.log_integral) & ~is_far_below


def _by_importance(densities: Densities, q: Mixture, effort: Effort) -> tuple[Estimate, np.ndarray]:
    """The pilot's draws are not counted again, since they have been chosen for their weights."""
    wide = q.widened(_WIDER, _WIDER_SHARE)
    found = annealing.importance(densities, wide, effort.pilot, "pilot")
    estimate = weights.of_draws(found.log_weights, SOLVED)
    points = found.resampled(effort.kept, densities.keys)
    efficiency = 1 / (1 + effort.pilot * estimate.error**2)
    estimate.is_good[:] = False
    if len(rows := np.flatnonzero(efficiency > weights.CHECKS.efficiency)):
        some, own, log_weights = densities.select(rows), wide.select(rows), []
        n_blocks = math.ceil(effort.draws / _DRAWS_AT_ONCE)
        for block in range(n_blocks):
            found = annealing.importance(some, own, effort.draws // n_blocks, f"solved {block}")
            log_weights.append(found.log_weights)
        estimate.put(rows, weights.of_draws(np.concatenate(log_weights, axis=1), SOLVED))
        points[rows] = found.resampled(effort.kept, some.keys)
    return estimate, points


@np.errstate(all="ignore")
def climbed(densities: Densities, start: Mixture, effort: Effort) -> Climbed:
    q = solved(densities, start, "solved") if effort.solves else start
    (estimate, points), lengths = _by_importance(densities, q, effort), np.zeros(len(q.mean), int)
    rows = np.flatnonzero(~estimate.is_good)
    for run in range(effort.runs):
        if not len(rows):
            break
        some, own = densities.select(rows), q.select(rows)
        if run and effort.solves:
            own = solved(some, own, f"solved {run}")
            q = q.with_rows(rows, own)
        n_chains = effort.chains * effort.growth[0] ** run
        lengths[rows] = n_steps = effort.steps * effort.growth[1] ** run
        angles = annealing.tuned_angles(some, own, points[rows])
        found = annealing.annealed(some, own, angles, n_chains, n_steps)
        higher = weights.of_chains(found.log_weights)
        is_taken = is_better(estimate.select(rows), higher)
        estimate.put(rows[is_taken], higher.select(is_taken))
        points[rows[is_taken]] = found.resampled(effort.kept, some.keys)[is_taken]
        rows = rows[~(is_taken & higher.is_good)]
    return Climbed(estimate, q, points, lengths)
