"""The technical effects of batches and covariates: one factor for each gene.

A decoder may explain a batch's mix of cell types by its label. So the factors are measured apart
from that, only among cells in the same state.
"""

import warnings

import numpy as np
from scipy.special import softmax

from pm_vae._base import hashed
from pm_vae._base.validate import warn
from pm_vae._data.rows import Rows
from pm_vae._results import posterior
from pm_vae._variational.fit import Fit
from pm_vae.cells._reading import counts_of, counts_site, covariates_of, proportions

# So many cells are compared, or fewer where they would hold more counts than this.
_MOST_CELLS, _MOST_COUNTS = 6000, 2**24
_CELLS_IN_A_STATE, _MOST_STATES = 50, 60
# The states are found again so many times, among counts without the effects found so far, in this
# many principal components.
_ROUNDS, _COMPONENTS = 3, 15
_NEWTON_STEPS, _LONGEST_STEP = 6, 1.0
# The precision of a prior on each log factor, which keeps that of a gene without counts at 0.
_RIDGE = 1.0
# With less of its variance within states, a covariate cannot be told from the cells' type.
_LEAST_OVERLAP = 0.02


def design_of(fit: Fit, rows: Rows, like: np.ndarray) -> np.ndarray:
    """By (cell, effect): how each cell's indicators and numbers differ from those in `like`."""
    codes, numbers = covariates_of(fit, rows)
    columns = [x == level for x in codes for level in np.unique(x)]
    columns += [x / x.std() for x in numbers if np.ptp(x)]
    design = np.array([x for x in columns if np.ptp(x * 1.0)], float).reshape(-1, len(rows)).T
    return design - design[like].mean(axis=0)


def _states(points: np.ndarray, seed: int) -> np.ndarray:
    """By (cell, state), the indicators of k-means."""
    # scikit-learn takes a while to import, and few programs need it.
    from sklearn.cluster import KMeans

    count = int(np.clip(len(points) // _CELLS_IN_A_STATE, 1, _MOST_STATES))
    with warnings.catch_warnings(action="ignore"):  # identical cells only make fewer states
        labels = KMeans(count, n_init=3, random_state=seed).fit_predict(points)
    return (labels[:, None] == np.unique(labels)).astype(float)


def _components(counts: np.ndarray, seed: int) -> np.ndarray:
    from sklearn.utils.extmath import randomized_svd

    totals = counts.sum(axis=1, keepdims=True)
    roots = np.sqrt(counts / np.maximum(totals, 1))
    left, sizes, _ = randomized_svd(roots - roots.mean(axis=0), _COMPONENTS, random_state=seed)
    return left * sizes


def _within(design: np.ndarray, states: np.ndarray) -> np.ndarray:
    return design - states @ (states.T @ design / states.sum(axis=0)[:, None])


def _effects(counts: np.ndarray, design: np.ndarray, states: np.ndarray) -> np.ndarray:
    """By (effect, gene), from a multinomial regression with a profile for each state."""
    size, totals, centred = (
        design.shape[1],
        counts.sum(axis=1, keepdims=True),
        _within(design, states),
    )
    products = (centred[:, :, None] * centred[:, None]).reshape(len(design), -1)
    sums, effects = states.T @ counts + 1e-6, np.zeros((size, counts.shape[1]))
    profiles = np.log(sums)
    for _ in range(_NEWTON_STEPS):
        means = totals * softmax(states @ profiles + centred @ effects, axis=1)
        change = sums / (states.T @ means + 1e-6)
        profiles, means = profiles + np.log(change), means * (states @ change)
        slopes = (counts - means).T @ centred - _RIDGE * effects.T
        curvatures = (means.T @ products).reshape(-1, size, size) + _RIDGE * np.eye(size)
        steps = np.linalg.solve(curvatures, slopes[..., None])[..., 0].T
        effects += steps / np.maximum(1, np.abs(steps).max(axis=0) / _LONGEST_STEP)
    return effects


def technical_effects(
    fit: Fit, rows: Rows, design: np.ndarray, n_draws: int, seed: int
) -> np.ndarray:
    """By (effect, gene), the log factors on the fit's expected proportions."""
    rng, n_genes = hashed.generator(seed, "states"), counts_site(fit).size
    count = min(len(rows), _MOST_CELLS, max(_MOST_COUNTS // n_genes, 1000))
    # Each batch gets about as many cells as any other.
    batches = np.unique(design > 0, axis=0, return_inverse=True)[1].ravel()
    chances = 1 / np.bincount(batches)[batches]
    chosen = np.sort(rng.choice(len(rows), count, replace=False, p=chances / chances.sum()))
    rows, design, state = rows.select(chosen), design[chosen], int(rng.integers(2**31))

    counts = counts_of(fit, rows, slice(0, count))
    shares = np.concatenate([x for _, x in proportions(fit, rows, n_draws, seed)])
    expected = shares * np.nansum(counts, axis=1, keepdims=True)
    counts = np.where(np.isnan(counts), expected, counts)
    draws = posterior.local_values(fit, rows, n_draws, seed).values()
    states = _states(np.hstack([x.mean(axis=0).reshape(count, -1) for x in draws]), state)
    for _ in range(_ROUNDS):
        corrected = counts * np.exp(-design @ _effects(counts, design, states))
        states = _states(_components(corrected, state), state)
    if np.any(_within(design, states).var(axis=0) < _LEAST_OVERLAP * design.var(axis=0)):
        warn(
            "A batch or category shares hardly any type of cell with the others, so its technical "
            "effect cannot be told from its cells' own expression, and may remain."
        )
    return _effects(expected, design, states)
