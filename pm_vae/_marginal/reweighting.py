"""Draws of the global variables by importance sampling, from around their mode."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from pm_vae._base import compat
from pm_vae._marginal.calibration import Calibration, GlobalDraws
from pm_vae._marginal.peak import Peak, Target, Values
from pm_vae._marginal.proposal import Proposal, mirrored


@dataclass(frozen=True)
class Checks:
    """What the importance weights must pass, and what they may cost.

    Attributes
    ----------
    pareto_k
        Weights are trusted with a lighter tail than the usual 0.7, near which they can lose one.
    tail, tail_share, enough_in_tails
        The quantiles this far from each end of every value must be as well known as from this
        share of the wanted draws, or of so many, were those independent.
    good_efficiency, least_efficiency, hopeless_efficiency
        Shares of the draws that are effective. Below the first the proposal is matched to the
        weights, as long as two rounds are left. Below the last that would not help.
    equal_weights
        The sd of the log weights below which no mean can be off by more sds than that.
    even_weights, near_gradient
        With log weights within the first, each variable is judged by its own gradient, which must
        be within the second of the Gaussian's, in its sds.
    pilot, long_pilot, rounds
        Numbers of draws. Each round tries one proposal.
    wide_share
        Of each round, which comes from a wider proposal.
    always_reweight_below, long_pilot_above
        In numbers for each evaluation. A cheap density is reweighted whatever the pilot says.
    budget
        Numbers in all evaluations. Within it, more effective draws are made than were asked for.
    """

    pareto_k: float = 0.5
    tail: float = 0.025
    tail_share: float = 0.5
    enough_in_tails: int = 1400
    good_efficiency: float = 0.5
    least_efficiency: float = 0.2
    hopeless_efficiency: float = 0.02
    equal_weights: float = 0.12
    even_weights: float = 0.6
    near_gradient: float = 0.25
    pilot: int = 32
    long_pilot: int = 128
    rounds: tuple[int, ...] = (300, 400, 400, 400)
    wide_share: float = 0.15
    always_reweight_below: int = 2**16
    long_pilot_above: int = 2**19
    budget: int = 2**27


CHECKS = Checks()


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

    @property
    def worth(self) -> float:
        """The effective number of draws."""
        weights, _ = self.smoothed()
        return float(1 / (weights @ weights))

    def resampled(self, count: int, rng: np.random.Generator) -> GlobalDraws:
        weights, k = self.smoothed()
        edges = (np.arange(count) + rng.random()) / count
        # Mirrored neighbours would look to ArviZ like more draws than there are.
        order = rng.permutation(len(weights))
        chosen = np.searchsorted(np.cumsum(weights[order]), edges).clip(max=len(weights) - 1)
        return GlobalDraws(self.draws[order[chosen]], self.summary("reweighted", k, self.worth))

    def summary(self, method: str, k: float, size: float) -> Calibration:
        total = special.logsumexp(self.log_weights) - math.log(len(self.draws))
        # Only the pairs of mirrored draws are independent.
        pairs = np.exp(self.log_weights - total).reshape(-1, 2).mean(axis=1)
        error = pairs.std(ddof=1) / math.sqrt(len(pairs))
        return Calibration(
            method,
            log_marginal_likelihood=float(total),
            log_marginal_likelihood_error=float(error),
            pareto_k=k,
            effective_size=size,
        )


def gaussian(peak: Peak, count: int, rng: np.random.Generator) -> np.ndarray:
    return peak.point + rng.permutation(mirrored(rng, count, len(peak.point))) @ peak.factor.T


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
    noise = mirrored(rng, count, len(peak.point))
    draws = peak.point + noise @ peak.factor.T
    values, gradients = map(np.array, zip(*map(target, draws)))
    log_weights = values + peak.log_volume + (noise**2).sum(axis=1) / 2
    residuals = gradients @ peak.factor + noise
    shift = residuals.mean(axis=0)
    if not (np.isfinite(values).all() and np.abs(shift).max() < 1):
        return Pilot(peak, _Weighted(draws, log_weights), math.inf)
    weighted = _Weighted(draws, log_weights - noise @ shift + shift @ shift / 2)
    misfit = float(np.max((residuals @ peak.factor.T).std(axis=0) / peak.sd))
    return Pilot(peak._replace(point=peak.point + peak.factor @ shift), weighted, misfit)


def if_gaussian(
    target: Target, first: Pilot, is_costly: bool, count: int, rng: np.random.Generator
) -> GlobalDraws | None:
    """With many rows the weights are all but equal, and more of them would change nothing.

    Many variables add up small differences in the weights, so where those are costly a longer pilot
    judges each variable by its gradient.
    """
    found, is_good = first, first.spread < CHECKS.equal_weights
    if not is_good and first.spread < CHECKS.even_weights and is_costly:
        found = pilot(target, first.peak, CHECKS.long_pilot, rng)
        is_near = found.spread < CHECKS.even_weights and found.misfit < CHECKS.near_gradient
        is_good = is_near or found.spread < CHECKS.equal_weights
    if is_good:
        summary = found.weighted.summary("gaussian", math.nan, count)
        return GlobalDraws(gaussian(found.peak, count, rng), summary)
    return None


def _weighted(
    values: Values, proposal: Proposal, count: float, rng: np.random.Generator
) -> _Weighted:
    """Some wider draws bound the weights in a tail that the proposal has not learned."""
    wide = proposal._replace(factor=(1 + 2 / math.sqrt(len(proposal.mean))) * proposal.factor)
    n_pairs, share = math.ceil(count / 2), CHECKS.wide_share
    n_wide = rng.binomial(n_pairs, share)
    draws = np.concatenate([proposal.draw(rng, 2 * (n_pairs - n_wide)), wide.draw(rng, 2 * n_wide)])
    terms = [x.log_density(draws) + math.log(p) for x, p in ((proposal, 1 - share), (wide, share))]
    return _Weighted(draws, values(draws) - np.logaddexp(*terms))


def _joined(parts: list[_Weighted]) -> _Weighted:
    return _Weighted(*map(np.concatenate, zip(*parts)))


def _worth_in_tails(draws: np.ndarray, weights: np.ndarray) -> float:
    """How many independent draws would tell the worst tail quantile as well as these do."""
    ordered = weights[np.argsort(draws, axis=0)]
    variances = []
    for from_end in (ordered, ordered[::-1]):
        is_beyond = np.cumsum(from_end, axis=0) - from_end < CHECKS.tail
        variances.append((from_end**2 * (is_beyond - CHECKS.tail) ** 2).sum(axis=0))
    return CHECKS.tail * (1 - CHECKS.tail) / np.max(variances)


def _is_sound(found: _Weighted, least_efficiency: float, least_in_tails: float) -> bool:
    weights, k = found.smoothed()
    is_efficient = 1 / (weights @ weights) > least_efficiency * len(weights)
    has_tails = _worth_in_tails(found.draws, weights) > least_in_tails
    return is_efficient and has_tails and k < CHECKS.pareto_k


def reweighted(
    values: Values, peak: Peak, wanted: int, count: int, rng: np.random.Generator
) -> GlobalDraws | None:
    """`count` draws with an effective size of about `wanted`, or None if the weights fail.

    A draw that repeats does so at once, so that ArviZ sees it.
    """
    proposal, rounds, n_failed = Proposal.plain(peak.point, peak.factor), [], 0
    for attempt, n_draws in enumerate(CHECKS.rounds):
        found = _weighted(values, proposal, n_draws, rng)
        if not np.isfinite(found.log_weights).any():
            return None
        is_late = attempt >= len(CHECKS.rounds) - 2
        least = CHECKS.least_efficiency if is_late else CHECKS.good_efficiency
        # The Gaussian at the mode is a poor proposal wherever it is thin in a tail.
        if _is_sound(found, least, CHECKS.tail_share * found.worth if attempt == 0 else 0):
            while CHECKS.least_efficiency * len(found.draws) < found.worth < wanted:
                lacking = len(found.draws) * (wanted / found.worth - 1)
                found = _joined([found, _weighted(values, proposal, lacking + 50, rng)])
            in_tails = CHECKS.tail_share * min(wanted, CHECKS.enough_in_tails)
            if _is_sound(found, CHECKS.least_efficiency, in_tails):
                return found.resampled(count, rng)
            n_failed += 1
        if found.worth < CHECKS.hopeless_efficiency * len(found.draws) or n_failed > 1:
            return None
        # Earlier rounds teach the proposal. To count them in its answer would bias that.
        rounds.append(found)
        seen = _joined(rounds)
        proposal = proposal.matched(seen.draws, seen.smoothed()[0], seen.worth)
    return None


def around(
    target: Target,
    values: Values,
    peak: Peak,
    work: int,
    wanted: int,
    count: int,
    rng: np.random.Generator,
) -> tuple[GlobalDraws | None, Peak]:
    """`count` draws, unless the checks fail, and the peak as the pilot has centred it.

    `values` is the target without its gradient, and `work` the numbers in one evaluation.
    """
    first = pilot(target, peak, CHECKS.pilot, rng)
    if work > CHECKS.always_reweight_below:
        is_costly = work > CHECKS.long_pilot_above
        if found := if_gaussian(target, first, is_costly, count, rng):
            return found, first.peak
    effective = int(np.clip(CHECKS.budget // work, wanted, count))
    return reweighted(values, first.peak, effective, count, rng), first.peak
