"""Where the decoder's linear path starts: at a factor analysis of the columns' scores.

A fit that stops early would otherwise leave many weak links too weak, and regressions shrunk.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
from scipy.special import softmax

from pm_vae.models._table.columns import Column, is_number, levels_of, name_of
from pm_vae.models._table.knots import scores_at
from pm_vae.models._table.links import Links, centres_and_spreads
from pm_vae.models._table.outputs import shares_of, slots_of, statistics_of, variances_of

# A level takes part if it has so many rows, and such a share of them.
_FEWEST_ROWS, _LEAST_SHARE = 20, 0.02
_MOST_ROWS = 5000
# EM takes so many steps, or fewer where that would be more work than this, in patterns of missing
# cells times features.
_EM_STEPS, _EM_WORK = 100, 10**6
_FACTOR_STEPS, _MATCHING_STEPS = 100, 40
_ROWS_FOR_EACH_FEATURE = 2
# The share of a feature's variance that the factors leave. A sharp logit is hard to encode.
_LEAST_NOISE, _LEAST_NOISE_OF_LEVELS = 0.01, 0.25
_STEEPEST_LOGIT = 4.0
# Factors explain at least this much beside the noise. The network gets further dimensions.
_WEAKEST_FACTOR, _SPARE_FACTORS = 0.05, 4
_FEWEST_FACTORS, _MOST_FACTORS = 10, 40


class Start(TypedDict):
    """A column's start, by the name of each output or level. What is absent starts at zero."""

    loadings: dict[str, list[float]]
    # The share of its variance that they leave.
    noise: dict[str, float]
    intercepts: dict[str, float]


def _features(
    column: Column, values: Mapping[str, np.ndarray], parent: Column | None, links: Links
) -> dict[int, np.ndarray]:
    """By the number of its output, each of a column's statistics, with a variance of about 1."""
    x = values[name_of(column)]
    if is_number(column):
        scores = scores_at(column["knots"], x)
        if parent is None:
            return {0: (scores - np.nanmean(scores)) / max(np.nanstd(scores), 0.1)}
        codes = values[name_of(parent)]
        found = centres_and_spreads(parent, links[name_of(parent)][name_of(column)])
        centres, spreads = found[:, np.nan_to_num(codes).astype(int)]
        return {0: np.where(np.isnan(codes), np.nan, (scores - centres) / spreads)}
    if parent is not None:
        return {}
    scaled = statistics_of(column) / np.sqrt(variances_of(column))
    found = np.where(np.isnan(x)[:, None], np.nan, scaled[np.nan_to_num(x).astype(int)])
    if column["kind"] != "category":
        return {0: found[:, 0]}
    shares = shares_of(column)
    is_common = (shares >= _LEAST_SHARE) & (np.array(column["counts"]) >= _FEWEST_ROWS)
    return {k: found[:, k] for k in np.flatnonzero(is_common).tolist()}


def _covariance(x: np.ndarray, is_same_column: np.ndarray) -> np.ndarray:
    """By EM. Where rows are few for their features, some rows of independent ones are added."""
    n_rows, size = x.shape
    added = size * min(1, _ROWS_FOR_EACH_FEATURE * size / n_rows)
    is_missing = np.isnan(x)
    patterns, numbers = np.unique(is_missing, axis=0, return_inverse=True)
    groups = [(np.flatnonzero(numbers.ravel() == i), gone) for i, gone in enumerate(patterns)]
    groups = [(rows, np.flatnonzero(gone)) for rows, gone in groups if gone.any()]
    mean, cov = np.zeros(size), np.eye(size)
    steps = np.clip(_EM_WORK // (len(groups) * size), 3, _EM_STEPS) if groups else 1
    for _ in range(steps):
        precision, filled = np.linalg.inv(cov), np.where(is_missing, 0, x - mean)
        slopes, sums = filled @ precision, added * np.eye(size)
        for rows, gone in groups:
            left = np.linalg.inv(precision[np.ix_(gone, gone)])
            filled[np.ix_(rows, gone)] = -slopes[np.ix_(rows, gone)] @ left
            sums[np.ix_(gone, gone)] += len(rows) * left
        shift = filled.mean(axis=0)
        mean, cov = mean + shift, (sums + (filled - shift).T @ (filled - shift)) / (n_rows + added)
    # A category's levels exclude each other without any factor.
    return cov + np.where(is_same_column, np.maximum(-cov, 0), 0)


def _factors(cov: np.ndarray, least: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Loadings by (feature, factor) and noise variances, by maximum likelihood."""
    variances = np.diag(cov)
    noise = np.maximum(1 / np.abs(np.diag(np.linalg.pinv(cov))), least * variances)
    noise = np.minimum(noise, variances)
    for _ in range(_FACTOR_STEPS):
        sds = np.sqrt(noise)
        sizes, directions = np.linalg.eigh(cov / np.outer(sds, sds))
        count = min(most, int(np.sum(sizes > 1 + _WEAKEST_FACTOR)))
        loadings = sds[:, None] * directions[:, ::-1][:, :count] * np.sqrt(sizes[::-1][:count] - 1)
        noise = np.maximum(variances - np.sum(loadings**2, axis=1), least * variances)
    return loadings, noise


def _logits(column: Column, loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Slopes by (output, factor) that give these loadings, and intercepts that give the shares."""
    shares, statistics = np.maximum(shares_of(column), 1e-12), statistics_of(column)
    sds, sizes = np.sqrt(variances_of(column)), np.linalg.norm(loadings, axis=1)
    directions = loadings / np.maximum(sizes, 1e-12)[:, None]
    z = np.random.default_rng(0).normal(size=(500, loadings.shape[1])) @ directions.T
    z = np.vstack([z, -z]) / np.maximum(np.sqrt(np.mean(z**2, axis=0)), 1e-12)
    slopes, intercepts = sizes / sds, np.log(shares)
    for _ in range(_MATCHING_STEPS):
        chances = softmax(intercepts + (slopes * z) @ statistics.T, axis=1)
        intercepts += np.log(shares / chances.mean(axis=0))
        reached = np.mean(z * (chances @ statistics), axis=0) / sds
        slopes = np.minimum(
            slopes * sizes / np.maximum(reached, sizes / 2 + 1e-12), _STEEPEST_LOGIT
        )
    return slopes[:, None] * directions, intercepts - shares @ intercepts


def _start(column: Column, numbers: list[int], loadings: np.ndarray, noise: np.ndarray) -> Start:
    slots, intercepts = slots_of(column), {}
    if not is_number(column):
        every = np.zeros((len(slots), loadings.shape[1]))
        every[numbers] = loadings
        slopes, found = _logits(column, every)
        loadings, intercepts = slopes[numbers], dict(zip(map(str, levels_of(column)), found))
    names = [slots[k] for k in numbers]
    return Start(
        loadings=dict(zip(names, loadings.round(4).tolist())),
        noise=dict(zip(names, noise.tolist())),
        intercepts=intercepts,
    )


def start_of(column: Column) -> Start:
    """That of a column without loadings."""
    return _start(column, [], np.zeros((0, 0)), np.zeros(0))


def starts_of(
    columns: Sequence[Column], values: Mapping[str, np.ndarray], links: Links, latent: int | None
) -> tuple[dict[str, Start], int]:
    """Each column's start, and the number of latent dimensions."""
    named = {name_of(column): column for column in columns}
    parents = {child: named[parent] for parent, children in links.items() for child in children}
    features = [_features(x, values, parents.get(name), links) for name, x in named.items()]
    owners = np.repeat(np.arange(len(columns)), list(map(len, features)))
    loadings, noise = np.zeros((0, 0)), np.zeros(0)
    if len(owners):
        x = np.stack([x for own in features for x in own.values()], axis=1)
        x = x[np.linspace(0, len(x) - 1, min(len(x), _MOST_ROWS)).astype(int)]
        least = np.where(list(map(is_number, columns)), _LEAST_NOISE, _LEAST_NOISE_OF_LEVELS)
        cov = _covariance(x, owners[:, None] == owners)
        loadings, noise = _factors(cov, least[owners], latent or _MOST_FACTORS)
    starts = {
        name: _start(column, list(own), loadings[owners == i], noise[owners == i])
        for i, ((name, column), own) in enumerate(zip(named.items(), features))
    }
    wanted = np.clip(loadings.shape[1] + _SPARE_FACTORS, _FEWEST_FACTORS, _MOST_FACTORS)
    return starts, latent or int(wanted)
