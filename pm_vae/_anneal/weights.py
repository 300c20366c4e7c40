"""What each row's importance weights say of its integral, and whether to believe them."""

import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from pm_vae._base import compat

FROM_Q, SOLVED, ANNEALED = 1, 2, 3


@dataclass(frozen=True)
class Checks:
    """What a row's weights must pass.

    Attributes
    ----------
    pareto_k
        Above it, importance sampling is unreliable (Vehtari and others 2024).
    fewest_for_k
        Fewer draws leave too short a tail to estimate k from.
    negligible_spread
        The weights' sd over their mean, below which a heavy tail weighs little. To send such a row
        on for one large weight would leave the rows that stay too low.
    efficiency
        The share of the draws that must be effective, or else a higher rung is tried.
    light_tail, least_efficiency
        With a Pareto k below the first, q's own draws pass with the second share. A solved
        mixture's do not, since its wider part hides a heavy tail from k.
    annealed_error, trusted_error
        In nats. Chains with a larger error than the first run again, if they may. Up to the second,
        a few chains can tell their own error.
    few_chains
        The factor on the error of a few chains with which two errors cover 95% of skewed targets.
    """

    pareto_k: float = 0.7
    fewest_for_k: int = 30
    negligible_spread: float = 0.6
    efficiency: float = 0.5
    light_tail: float = 0.5
    least_efficiency: float = 0.25
    annealed_error: float = 0.3
    trusted_error: float = 0.5
    few_chains: float = 1.25


CHECKS = Checks()


class Estimate(NamedTuple):
    """Each field has one entry for each row."""

    log_integral: np.ndarray
    error: np.ndarray
    pareto_k: np.ndarray
    rung: np.ndarray
    is_reliable: np.ndarray
    # Whether no higher rung need be tried.
    is_good: np.ndarray

    @classmethod
    def blank(cls, n_rows: int) -> "Estimate":
        log_integral, error, k = np.full((3, n_rows), np.nan)
        is_reliable, is_good = np.ones((2, n_rows), bool)
        return cls(log_integral, error, k, np.zeros(n_rows, int), is_reliable, is_good)

    def select(self, rows: np.ndarray) -> "Estimate":
        return Estimate(*(x[rows] for x in self))

    def put(self, rows: slice | np.ndarray, other: "Estimate") -> None:
        for whole, part in zip(self, other):
            whole[rows] = part


def log_mean_exp(log_weights: np.ndarray) -> np.ndarray:
    return logsumexp(log_weights.astype("float64"), axis=1) - math.log(log_weights.shape[1])


def _pareto_k(log_weights: np.ndarray, precision: float) -> np.ndarray:
    k, are_enough = np.full(len(log_weights), np.nan), log_weights.shape[1] >= CHECKS.fewest_for_k
    # Weights that differ by rounding alone have no tail: q is exact, which is the best case.
    spread, size = np.ptp(log_weights, axis=1), np.abs(log_weights).max(axis=1)
    is_flat = np.isfinite(spread) & (spread <= np.maximum(1e-3, 64 * precision * size))
    k[is_flat] = -np.inf
    usable = ~is_flat & np.isfinite(log_weights.max(axis=1))
    if are_enough and usable.any():
        # Discrete draws tie, which the Pareto fit cannot take; the offsets are far below any error.
        untied = log_weights[usable] + np.linspace(0, 1e-6, log_weights.shape[1])
        with warnings.catch_warnings(action="ignore"):
            k[usable] = compat.psis(untied - untied.max(axis=1, keepdims=True))[1]
    # No finite weight, or for ArviZ 1 a tail too heavy to fit, is the worst case.
    return np.where(np.isnan(k) & are_enough, np.inf, k)


def _moments(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of the mean weight, and the weights' variance relative to it."""
    log_mean = log_mean_exp(log_weights)
    return log_mean, np.exp(log_weights - log_mean[:, None]).var(axis=1)


@np.errstate(all="ignore")
def of_draws(log_weights: np.ndarray, rung: int, precision: float = 0.0) -> Estimate:
    """From independent draws, by (row, draw). `precision` is that of the weights' arithmetic."""
    log_weights = log_weights.astype("float64")
    log_mean, variance = _moments(log_weights)
    k = _pareto_k(log_weights, precision)
    is_even = ~np.isnan(k) & (variance < CHECKS.negligible_spread**2)
    is_reliable = (k <= CHECKS.pareto_k) | is_even
    is_light = (k < CHECKS.light_tail) & (rung == FROM_Q)
    least = np.where(is_light, CHECKS.least_efficiency, CHECKS.efficiency)
    is_good = is_reliable & (1 / (1 + variance) >= least)
    # The delta method: the relative error of the mean weight.
    error = np.sqrt(variance / (log_weights.shape[1] - 1))
    return Estimate(log_mean, error, k, np.full(len(k), rung), is_reliable, is_good)


@np.errstate(all="ignore")
def of_chains(log_weights: np.ndarray) -> Estimate:
    """From a few annealed chains, whose log weights are nearly normal.

    Those tell the variance of the weights better than the weights do, which miss their tail.
    """
    (log_mean, variance), count = _moments(log_weights), log_weights.shape[1]
    # A chain that began beyond a hard bound has no weight, however long it runs.
    spread = np.ma.masked_invalid(log_weights).std(axis=1, ddof=1).filled(np.inf)
    if count >= CHECKS.fewest_for_k:
        # Enough chains show the upper half alone, and a long lower tail adds no error.
        above = np.maximum(log_weights - np.median(log_weights, axis=1, keepdims=True), 0)
        spread = np.fmin(spread, np.sqrt(2 * np.mean(above**2, axis=1)))
    of_lognormal = np.logaddexp(0, spread**2 + np.log(-np.expm1(-(spread**2)) / (count - 3)))
    variance = np.maximum(variance / (count - 3), of_lognormal)
    # The logarithm of a noisy mean is too low, by half its variance.
    error = CHECKS.few_chains * np.sqrt(variance + variance**2 / 4)
    checks = (error <= CHECKS.trusted_error, error <= CHECKS.annealed_error)
    return Estimate(
        log_mean, error, np.full(len(error), np.nan), np.full(len(error), ANNEALED), *checks
    )
