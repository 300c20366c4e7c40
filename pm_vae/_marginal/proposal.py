"""A skewed Student-t, from which the global values are proposed.

The logarithm of a scale that may be near zero has one long tail and one short one. A symmetric
proposal loses the first or wastes its draws on the second.
"""

import itertools
import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

# A proposal has as many degrees of freedom as values, but no fewer than these.
_LEAST_FREEDOM = 6
# With this bend, one tail is nine times as long as the other.
_MOST_BEND = 0.8
# The knees that are tried, as logarithms of a scale's sd, and the sds of logarithms that may gain.
_KNEES = (-1.5, -0.75, 0, 0.75, 1.5)
_WARPED_SDS = (0.05, 4.0)
# In nats of all the effective draws together. A warp must gain as much, or it fits their noise.
_GAIN_OF_A_WARP = 0.5
_LARGEST_LOG = 600.0
# A scouting draw goes so many times as far along one axis.
_REACH = 3.0


def mirrored(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Standard normal draws, each of which is followed by its negative."""
    half = rng.normal(size=(math.ceil(count / 2), size))
    return np.stack([half, -half], axis=1).reshape(2 * len(half), size)[:count]


def _bent(noise: np.ndarray, bend: np.ndarray) -> np.ndarray:
    """A hyperbola through zero, whose slope goes from 1 - bend to 1 + bend."""
    return noise + bend * (np.hypot(noise, 1) - 1)


def _straightened(bent: np.ndarray, bend: np.ndarray) -> np.ndarray:
    lifted = bent + bend
    return (lifted - bend * np.sqrt(lifted**2 + 1 - bend**2)) / (1 - bend**2)


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, sd and skewness of each column."""
    mean = weights @ values
    sd = np.sqrt(weights @ (values - mean) ** 2) + 1e-300
    return mean, sd, weights @ ((values - mean) / sd) ** 3


def _root(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A root of the covariance, in which the most skewed value keeps an axis of its own."""
    mean, sd, skewness = _moments(values, weights)
    order, root = np.argsort(-np.abs(skewness)), np.empty((len(sd), len(sd)))
    standardized = ((values - mean) / sd)[:, order]
    correlation = (standardized.T * weights) @ standardized
    root[order] = np.linalg.cholesky(correlation + 1e-13 * np.eye(len(sd)))
    return sd[:, None] * root


@cache
def _bend_table() -> np.ndarray:
    """Bends, and the mean, sd and skewness that each gives to a standard normal variable."""
    bends = np.linspace(-_MOST_BEND, _MOST_BEND, 33)
    nodes, weights = special.roots_hermitenorm(60)
    return np.array([bends, *_moments(_bent(nodes[:, None], bends), weights / weights.sum())])


class Warp(NamedTuple):
    """A map of each value that undoes a logarithm beyond a knee, and is linear before it.

    A scale's posterior is nearer to a Gaussian than its logarithm's is, if it reaches zero.
    """

    # 1 where the long tail is the lower one, -1 where it is the upper, and 0 for no warp.
    side: np.ndarray
    knee: np.ndarray

    def forward(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The warped values, and the log of the map's slope at each."""
        logs = np.clip(self.side * (values - self.knee), -_LARGEST_LOG, _LARGEST_LOG)
        beyond = np.exp(logs)
        lack = np.log(-np.expm1(-beyond))
        return np.where(self.side, beyond + lack, values), np.where(self.side, logs - lack, 0)

    def backward(self, warped: np.ndarray) -> np.ndarray:
        logs = np.log(np.logaddexp(0, np.maximum(warped, -_LARGEST_LOG)))
        return np.where(self.side, self.knee + self.side * logs, warped)

    @classmethod
    def best(cls, draws: np.ndarray, weights: np.ndarray, worth: float) -> "Warp":
        """For each value, the one under which its draws are likeliest to be Gaussian."""
        mean, sd, _ = _moments(draws, weights)
        side, knee = np.zeros(len(mean)), mean
        best = -np.log(sd) + _GAIN_OF_A_WARP / worth
        for sign, offset in itertools.product((1, -1), _KNEES):
            other = mean + sign * (np.log(np.minimum(sd, 1)) + offset)
            warped, log_slopes = cls(np.full(len(mean), sign), other).forward(draws)
            with np.errstate(all="ignore"):
                likelihood = weights @ log_slopes - np.log(_moments(warped, weights)[1])
            is_better = (likelihood > best) & (sd > _WARPED_SDS[0]) & (sd < _WARPED_SDS[1])
            side, knee = np.where(is_better, sign, side), np.where(is_better, other, knee)
            best = np.where(is_better, likelihood, best)
        return cls(side, knee)


class Proposal(NamedTuple):
    """Student-t noise is bent, multiplied by `factor`, added to `centre`, and then unwarped."""

    # About the mean of its draws, and a root of their covariance.
    mean: np.ndarray
    spread: np.ndarray
    centre: np.ndarray
    factor: np.ndarray
    bend: np.ndarray
    warp: Warp
    # The share of draws that scout for a tail which the others would miss.
    scouts: float = 0.0

    @classmethod
    def plain(cls, mean: np.ndarray, spread: np.ndarray) -> "Proposal":
        zeros = np.zeros(len(mean))
        return cls(mean, spread, mean, spread, zeros, Warp(zeros, zeros))

    @property
    def _freedom(self) -> int:
        return max(_LEAST_FREEDOM, len(self.centre))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws in pairs, whose noise is mirrored."""
        squares = np.repeat(rng.chisquare(self._freedom, math.ceil(count / 2)), 2)[:count]
        noise = mirrored(rng, count, len(self.centre)) * np.sqrt(self._freedom / squares)[:, None]
        if self.scouts:
            rows = np.flatnonzero(rng.random(count) < self.scouts)
            noise[rows, rng.integers(len(self.centre), size=len(rows))] *= _REACH
        return self.warp.backward(self.centre + _bent(noise, self.bend) @ self.factor.T)

    def _log_kernel(self, noise: np.ndarray) -> np.ndarray:
        freedom, size = self._freedom, len(self.centre)
        power, squares = -(freedom + size) / 2, (noise**2).sum(axis=1, keepdims=True)
        usual = power * np.log1p(squares[:, 0] / freedom)
        if not self.scouts:
            return usual
        by_axis = power * np.log1p((squares - noise**2 + (noise / _REACH) ** 2) / freedom)
        scouting = np.logaddexp.reduce(by_axis, axis=1) + math.log(self.scouts / size / _REACH)
        return np.logaddexp(usual + math.log1p(-self.scouts), scouting)

    def log_density(self, draws: np.ndarray) -> np.ndarray:
        freedom, size = self._freedom, len(self.centre)
        warped, log_slopes = self.warp.forward(draws)
        noise = _straightened(np.linalg.solve(self.factor, (warped - self.centre).T).T, self.bend)
        constant = math.lgamma((freedom + size) / 2) - math.lgamma(freedom / 2)
        constant -= size * math.log(freedom * math.pi) / 2 + np.linalg.slogdet(self.factor)[1]
        log_slopes -= np.log1p(self.bend * noise / np.hypot(noise, 1))
        return constant + self._log_kernel(noise) + log_slopes.sum(axis=1)

    def matched(self, draws: np.ndarray, weights: np.ndarray, worth: float) -> "Proposal":
        """This one moved to the weighted draws, as far as `worth` effective ones can tell."""
        size = len(self.centre)
        trust = 1 / (1 + 2 * size / worth)
        # Points with the old spread stand in for what the draws cannot tell.
        mean = trust * (weights @ draws) + (1 - trust) * self.mean
        arms = math.sqrt(size) * self.spread.T
        draws = np.concatenate([draws, mean + arms, mean - arms])
        weights = np.r_[trust * weights, np.full(2 * size, (1 - trust) / max(2 * size, 1))]

        warp = Warp.best(draws, weights, worth)
        warped, _ = warp.forward(draws)
        centre, factor = weights @ warped, _root(warped, weights)
        skewness = _moments(np.linalg.solve(factor, (warped - centre).T).T, weights)[2]
        # A skewness within its standard error counts for little.
        skewness *= skewness**2 / (skewness**2 + 6 / worth + 1e-300)
        *columns, skewnesses = _bend_table()
        bend, shift, sd = (np.interp(skewness, skewnesses, column) for column in columns)
        centre, factor = centre - factor @ (shift / sd), factor / sd
        return Proposal(mean, _root(draws, weights), centre, factor, bend, warp)
