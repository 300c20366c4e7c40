"""The best Gaussians for each row's density, by natural gradients from several starts.

Gradients at mirrored points along a random orthogonal frame give the mean gradient and the mean
curvature (Opper and Archambeau 2009), exactly so for a Gaussian. Later steps average over frames.
Unlike the lattice's solver it needs no graph, and so takes rows of any size.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from pm_vae._anneal.density import Densities, chain_keys
from pm_vae._anneal.mixture import Mixture, blocks_of, times
from pm_vae._base import hashed

# The share of Newton's step that is taken, which falls each time that a step has gained little.
_RATES = np.array([1, 0.8, 0.5, 0.35, 0.25])
# In nats, a change of the ELBO that counts as little beside its noise.
_LITTLE = 1.0
_MOST_STEPS = 30
# In nats below the best component's ELBO.
_NEGLIGIBLE = 5.0
# Up to so many values a step is cheap, and so are more starts.
_FEW_VALUES = 8
_MORE_STARTS = 3
# Each further start is the best of so many draws from the prior's range.
_CANDIDATES = 32
# A frame has a multiple of so many points.
_POINTS_AT_ONCE = 8
# A step at most doubles a standard deviation.
_LEAST_CURVATURE = 0.25
# A step that has failed is cut to this share.
_BACKTRACK = 0.25


def starts(
    densities: Densities, mean: np.ndarray, sd: np.ndarray, centre: np.ndarray, scale: np.ndarray
) -> Mixture:
    """A guess for each row, and for few values also the best points of a range that all share."""
    n_rows, size = mean.shape
    if size > _FEW_VALUES:
        return Mixture.diagonal(mean[:, None], sd[:, None])
    keys = chain_keys(densities, _MORE_STARTS * _CANDIDATES, "starts")
    candidates = centre + scale * hashed.normal(keys, size)
    values, _ = densities(candidates)
    best = values.reshape(n_rows, _MORE_STARTS, _CANDIDATES).argmax(axis=2)
    others = candidates[np.arange(n_rows)[:, None], best + _CANDIDATES * np.arange(_MORE_STARTS)]
    means = np.concatenate([mean[:, None], others], axis=1)
    return Mixture.diagonal(means, np.broadcast_to(sd[:, None], means.shape))


def _frame(size: int, rng: np.random.Generator) -> np.ndarray:
    """Points by (point, value), whose mean square is exactly the identity within each block."""
    widths = [block.stop - block.start for block in blocks_of(size)]
    count = _POINTS_AT_ONCE * math.ceil(max(widths) / _POINTS_AT_ONCE)
    parts = [np.linalg.qr(rng.normal(size=(count, width)))[0] for width in widths]
    return math.sqrt(count) * np.concatenate(parts, axis=1)


class _Seen(NamedTuple):
    """What a frame shows of each component. Gradients are by its noise."""

    elbo: np.ndarray
    elbo_error: np.ndarray
    gradient: np.ndarray
    curvatures: list[np.ndarray]


def _evaluate(densities: Densities, q: Mixture, frame: np.ndarray) -> _Seen:
    arms, mean = times(frame, q.roots), q.mean[:, :, None]
    # Both points of a pair go to the same chain, whose density may be its own.
    sides = [densities(x.reshape(len(x), -1, q.size)) for x in (mean + arms, mean - arms)]
    values = (sides[0][0] + sides[1][0]).reshape(arms.shape[:3]) / 2
    up, down = (times(x.reshape(arms.shape), [root.mT for root in q.roots]) for _, x in sides)
    slopes = (down - up) / (2 * len(frame))
    curvatures = [frame[:, block].T @ slopes[..., block] for block in blocks_of(q.size)]
    weights = values + np.vecdot(frame, frame) / 2 + q.log_volume[..., None]
    return _Seen(
        weights.mean(axis=2),
        weights.std(axis=2) / math.sqrt(len(frame)),
        (up + down).mean(axis=2) / 2,
        [np.nan_to_num(x + x.mT, posinf=0, neginf=0) / 2 for x in curvatures],
    )


def _stepped(q: Mixture, seen: _Seen, rates: np.ndarray) -> Mixture:
    stretches = []
    for curvature in seen.curvatures:
        values, vectors = np.linalg.eigh(curvature)
        values = np.maximum(1 + rates[..., None] * (values - 1), _LEAST_CURVATURE)
        stretches.append((vectors / np.sqrt(values)[..., None, :]) @ vectors.mT)
    roots = [stretch @ root for stretch, root in zip(stretches, q.roots)]
    shift = times(times(seen.gradient[:, :, None], stretches), roots)[:, :, 0]
    return Mixture(q.mean + rates[..., None] * shift, roots, q.log_shares)


def _either(is_first: np.ndarray, first: Mixture, second: Mixture) -> Mixture:
    mean = np.where(is_first[..., None], first.mean, second.mean)
    roots = [np.where(is_first[..., None, None], *x) for x in zip(first.roots, second.roots)]
    return Mixture(mean, roots, first.log_shares)


def _towards(origin: Mixture, other: Mixture) -> Mixture:
    mean = origin.mean + _BACKTRACK * (other.mean - origin.mean)
    roots = [a + _BACKTRACK * (b - a) for a, b in zip(origin.roots, other.roots)]
    return Mixture(mean, roots, origin.log_shares)


def _weighed(q: Mixture, elbo: np.ndarray) -> Mixture:
    """Components share the mass by their ELBOs, and those that have met share one part."""
    whitened = q.whitened(q.mean)
    n_alike = np.exp(-np.vecdot(whitened, whitened) / 2).sum(axis=1)
    masses = np.maximum(elbo, -1e300) - np.log(n_alike)
    return Mixture(q.mean, q.roots, special.log_softmax(masses, axis=1))


def solved(densities: Densities, q: Mixture, label: str) -> Mixture:
    """Each row takes as many steps as it needs."""
    rng, shape = hashed.generator(label), q.log_shares.shape
    # The last mixture that was no worse than the one before, with its ELBO and the error of that.
    good, elbo, error = q, np.full(shape, -np.inf), np.zeros(shape)
    stages, rows = np.zeros(shape, int), np.arange(shape[0])
    for _ in range(_MOST_STEPS):
        tried = q.select(rows)
        seen = _evaluate(densities, tried, _frame(q.size, rng))
        gain, noise = seen.elbo - elbo[rows], _LITTLE + 3 * np.fmin(seen.elbo_error, error[rows])
        is_good = np.isfinite(seen.elbo) & (gain > -noise)
        stages[rows] += is_good & (gain < noise)
        elbo[rows] = np.where(is_good, seen.elbo, elbo[rows])
        error[rows] = np.where(is_good, seen.elbo_error, error[rows])
        kept = _either(is_good, tried, good.select(rows))
        # Until a density has been finite, its points draw in towards the start.
        narrower = Mixture(tried.mean, [_BACKTRACK * x for x in tried.roots], tried.log_shares)
        back = _either(np.isfinite(elbo[rows]), _towards(kept, tried), narrower)
        following = _stepped(tried, seen, _RATES.take(stages[rows], mode="clip"))
        good, q = good.with_rows(rows, kept), q.with_rows(rows, _either(is_good, following, back))
        # A component that has stayed far below the best one needs no more steps.
        is_last = (stages[rows] >= len(_RATES) - 1) & is_good
        leads = elbo[rows] >= elbo[rows].max(axis=1, keepdims=True) - _NEGLIGIBLE
        goes_on = np.flatnonzero((leads & ~is_last).any(axis=1))
        if not len(goes_on):
            return _weighed(q, elbo)
        if len(goes_on) < len(rows):
            densities, rows = densities.select(goes_on), rows[goes_on]
    return _weighed(q.with_rows(rows, good.select(rows)), elbo)
