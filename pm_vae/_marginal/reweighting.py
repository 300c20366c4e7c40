"""Draws of the global variables by importance sampling, from around their mode."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from pm_vae._base import compat
from pm_vae._marginal.calibration import Calibration
from pm_vae._marginal.peak import Peak, Target

# Weights are trusted with a lighter tail than the usual 0.7, and must keep this much of the draws.
_MOST_K, _LEAST_EFFICIENCY = 0.6, 0.2
# With log weights that vary less, no mean can be off by more standard deviations than this.
_FLAT = 0.12
# Of log weights and of gradients, where each variable is judged by itself.
_EVEN, _NEAR = 0.6, 0.25
PILOT, _ROUND, _ROUNDS = 32, 500, 3


class Posterior(NamedTuple):
    draws: np.ndarray
    found: Calibration


class _Weighted(NamedTuple):
    draws: np.ndarray
    log_weights: np.ndarray

    def smoothed(self) -> tuple[np.ndarray, float]:
        """The weights after Pareto smoothing, which sum to 1, and Pareto k."""
        raw = np.maximum(self.log_weights - self.log_weights.max(), -700)
        if np.ptp(raw) < 1e-6:
            return special.softmax(raw), -math.inf
        smooth, k = compat.psis(raw[None])
        return special.softmax(smooth[0]), float(k[0]) if np.isfinite(k[0]) else math.inf

    def summary(self, method: str, k: float, size: float) -> Calibration:
        total = special.logsumexp(self.log_weights) - math.log(len(self.draws))
        error = np.exp(self.log_weights - total).std() / math.sqrt(len(self.draws))
        return Calibration(
            method,
            log_marginal_likelihood=float(total),
            log_marginal_likelihood_error=float(error),
            pareto_k=k,
            effective_size=size,
        )


def _mirrored(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    half = rng.normal(size=(count // 2, size))
    return np.r_[half, -half]


def gaussian(peak: Peak, count: int, rng: np.random.Generator) -> np.ndarray:
    return peak.point + _mirrored(rng, count, len(peak.point)) @ peak.root.T


class Pilot(NamedTuple):
    """Laplace's Gaussian, moved to where its mean gradient is zero, and how well that fits."""

    peak: Peak
    weighted: _Weighted
    # The most by which the gradient differs from the Gaussian's, as a move of one variable in sds.
    misfit: float

    @property
    def spread(self) -> float:
        return float(self.weighted.log_weights.std()) if math.isfinite(self.misfit) else math.inf


def pilot(target: Target, peak: Peak, count: int, rng: np.random.Generator) -> Pilot:
    noise = _mirrored(rng, count, len(peak.point))
    draws = peak.point + noise @ peak.root.T
    values, gradients = map(np.array, zip(*map(target, draws)))
    log_weights = values + peak.log_volume + (noise**2).sum(axis=1) / 2
    residuals = gradients @ peak.root + noise
    if not (np.isfinite(values).all() and np.abs(shift := residuals.mean(axis=0)).max() < 1):
        return Pilot(peak, _Weighted(draws, log_weights), math.inf)
    weighted = _Weighted(draws, log_weights - noise @ shift + shift @ shift / 2)
    misfit = float(np.max((residuals @ peak.root.T).std(axis=0) / peak.sd))
    return Pilot(peak._replace(point=peak.point + peak.root @ shift), weighted, misfit)


def if_gaussian(
    target: Target, first: Pilot, is_dear: bool, count: int, rng: np.random.Generator
) -> Posterior | None:
    """With many rows the weights are all but equal, and more of them would change nothing.

    Many variables add up small differences in the weights, so where those are dear a longer pilot
    judges each variable by its gradient.
    """
    found = first
    if _FLAT <= first.spread < _EVEN and is_dear:
        found = pilot(target, first.peak, 4 * PILOT, rng)
    if found.spread < _FLAT or (
        found is not first and found.spread < _EVEN and found.misfit < _NEAR
    ):
        summary = found.weighted.summary("gaussian", math.nan, count)
        return Posterior(gaussian(found.peak, count, rng), summary)
    return None


def _weighted(
    value: Callable[[np.ndarray], float], peak: Peak, count: int, rng: np.random.Generator
) -> _Weighted:
    size = len(peak.point)
    freedom = max(6, size)
    stretch = np.sqrt(freedom / np.tile(rng.chisquare(freedom, count // 2), 2))
    noise = _mirrored(rng, count, size) * stretch[:, None]
    density = stats.multivariate_t(np.zeros(size), df=freedom).logpdf(noise)
    draws = peak.point + noise @ peak.root.T
    values = np.array([value(draw) for draw in draws])
    return _Weighted(draws, values - density + np.linalg.slogdet(peak.root)[1])


def _matched(peak: Peak, draws: np.ndarray, weights: np.ndarray) -> Peak:
    """Towards the weighted moments, as far as so many draws can tell them."""
    size, effective = len(peak.point), 1 / (weights @ weights)
    noise = np.linalg.solve(peak.root, (draws - peak.point).T).T
    trust, mean = effective / (effective + 2 * size), weights @ noise
    spread = trust * ((noise - mean).T * weights) @ (noise - mean) + (1 - trust) * np.eye(size)
    point = peak.point + peak.root @ (trust * mean)
    return peak._replace(point=point, root=peak.root @ np.linalg.cholesky(spread))


def reweighted(
    value: Callable[[np.ndarray], float],
    peak: Peak,
    wanted: int,
    count: int,
    rng: np.random.Generator,
) -> Posterior | None:
    """`count` draws with an effective size of about `wanted`, or None if the weights fail."""
    for attempt in range(_ROUNDS):
        found = _weighted(value, peak, _ROUND, rng)
        if not np.isfinite(found.log_weights).any():
            return None
        weights, k = found.smoothed()
        efficiency = 1 / (weights @ weights) / len(weights)
        least = 0.5 if attempt < _ROUNDS - 1 else _LEAST_EFFICIENCY
        while efficiency > least and efficiency * len(weights) < wanted:
            lacking = 2 * math.ceil((wanted / efficiency - len(weights)) / 2 + 25)
            more = _weighted(value, peak, lacking, rng)
            found = _Weighted(*map(np.concatenate, zip(found, more)))
            weights, k = found.smoothed()
            efficiency, least = 1 / (weights @ weights) / len(weights), _LEAST_EFFICIENCY
        if efficiency > least and k < _MOST_K:
            edges = (np.arange(count) + rng.random()) / count
            chosen = np.searchsorted(np.cumsum(weights), edges).clip(max=len(weights) - 1)
            summary = found.summary("reweighted", k, efficiency * len(weights))
            return Posterior(found.draws[chosen], summary)
        if efficiency < 0.02:
            return None
        peak = _matched(peak, found.draws, weights)
    return None
