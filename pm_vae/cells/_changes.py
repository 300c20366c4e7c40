"""The change in each gene's mean between two sets of cells, and its standard error.

The means are those of the counts. The fit only steadies their variances where cells are few.
"""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from pm_vae._base.validate import warn
from pm_vae._data.rows import Rows
from pm_vae._variational.fit import Fit
from pm_vae.cells._reading import counts_of, counts_site, covariates_of, proportions

# A set's own variance is averaged with the fit's, which counts for so many cells.
_CELLS_OF_THE_FIT = 10
# Bounds on the degrees of freedom for which other genes count in a gene's variance between donors.
_DEGREES_OF_THE_TREND = (2, 30)


class Means(NamedTuple):
    """The genes' mean shares in some units of cells, by (unit, gene)."""

    shares: np.ndarray
    # The variance of each, over its square.
    variances: np.ndarray
    # The counts behind each unit, as a column.
    depths: np.ndarray


class Changes(NamedTuple):
    """In natural logs."""

    estimates: np.ndarray
    errors: np.ndarray
    # By (set, gene).
    shares: np.ndarray


def _strata(fit: Fit, rows: Rows) -> np.ndarray:
    """A number for each cell's combination of batch and categorical covariates."""
    codes = np.array([np.zeros(len(rows)), *covariates_of(fit, rows)[0]])
    return np.unique(codes.T, axis=0, return_inverse=True)[1].ravel()


def _balanced(strata: np.ndarray, sets: list[np.ndarray]) -> list[np.ndarray]:
    """Weights for each set's cells that give both the same mix of strata."""
    counts = np.array([np.bincount(strata[x], minlength=strata.max() + 1) for x in sets])
    mix = counts.prod(axis=0) / np.maximum(counts.sum(axis=0), 1)
    if not mix.any():
        warn(
            "The two sets of cells have no batch or category in common, so their difference "
            "includes the effects of those."
        )
        return [np.ones(len(x)) for x in sets]
    return [mix[strata[x]] / count[strata[x]] for x, count in zip(sets, counts)]


def _means(
    fit: Fit, rows: Rows, units: np.ndarray, weights: np.ndarray, n_draws: int, seed: int
) -> Means:
    """`units` numbers the cells from 0, and leaves no number out."""
    sums = np.zeros((7, units.max() + 1, counts_site(fit).size))
    for part, expected in proportions(fit, rows, n_draws, seed):
        counts = counts_of(fit, rows, part)
        is_measured, counts = ~np.isnan(counts), np.nan_to_num(counts)
        # The genes that were not measured have their expected part of the total.
        totals = counts.sum(axis=1) / np.maximum((expected * is_measured).sum(axis=1), 1e-12)
        shares = counts / np.maximum(totals, 1)[:, None]
        w = (weights[part] * (totals > 0))[:, None] * is_measured
        terms = [w, w**2, w * shares, w * shares**2, w * expected, w * expected**2]
        terms.append(w**2 / np.maximum(totals, 1)[:, None])
        for own, term in zip(sums, terms):
            own += (units[part] == np.arange(len(own))[:, None]) @ term
    total, squares, *moments, noise = np.maximum(sums, 1e-150)
    shares, second, expected, expected_second = (x / total for x in moments)
    shares, n_cells, depths = np.where(sums[2] > 0, shares, 0), total**2 / squares, total**2 / noise
    poisson = 1 / (depths * shares + 0.5)
    own = np.maximum(second / np.maximum(shares, 1e-75) ** 2 - 1, 0) * (shares > 0)
    fitted = np.maximum(expected_second / expected**2 - 1, 0) + n_cells * poisson
    spread = (n_cells * own + _CELLS_OF_THE_FIT * fitted) / (n_cells - 1 + _CELLS_OF_THE_FIT)
    return Means(shares, np.maximum(spread / n_cells, poisson), depths)


def _above_zero(shares: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Each set gains half a count, but no more than makes a gene without counts unchanged."""
    total = np.maximum(depths.sum(axis=0), 1)
    pooled = ((shares * depths).sum(axis=0) + 0.5) / total
    return shares + np.minimum(0.5 / np.maximum(depths, 1), pooled)


def between_cells(fit: Fit, rows: Rows, sets: list[np.ndarray], n_draws: int, seed: int) -> Changes:
    weights = np.concatenate(_balanced(_strata(fit, rows), sets))
    units = np.repeat([0, 1], list(map(len, sets)))
    means = _means(fit, rows.select(np.concatenate(sets)), units, weights, n_draws, seed)
    first, second = np.log(_above_zero(means.shares, means.depths))
    return Changes(first - second, np.sqrt(means.variances.sum(axis=0)), means.shares)


def _design(is_first: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
    """The change, an intercept, and each other set of columns that leaves the change a test."""
    design = np.c_[is_first, np.ones(len(is_first))]
    for columns in others:
        wider = np.c_[design, columns]
        rank = np.linalg.matrix_rank(wider)
        if np.linalg.matrix_rank(wider[:, 1:]) < rank < len(design):
            design = wider
    return design


def _moderated(between: np.ndarray, within: np.ndarray, degrees: int) -> tuple[np.ndarray, float]:
    """Standard errors that borrow from other genes, and their degrees of freedom (Smyth 2004).

    `between` is each gene's own estimate of its variance, and `within` the part due to its cells.
    """
    is_precise = within <= np.median(within)
    # The median of a variance estimate lies below its mean.
    excess = between * degrees / stats.chi2.median(degrees) - within
    trend = within + max(np.median(excess[is_precise]), 0)
    logs = np.log(np.maximum(between, 1e-3 * trend) / trend)[is_precise]
    spread = max(logs.var() - special.polygamma(1, degrees / 2), 1e-6)
    borrowed = float(np.clip(2 / spread, *_DEGREES_OF_THE_TREND))
    variances = (degrees * between + borrowed * trend) / (degrees + borrowed)
    return np.sqrt(np.maximum(variances, within)), degrees + borrowed


def between_donors(
    fit: Fit, rows: Rows, sets: list[np.ndarray], donors: np.ndarray, n_draws: int, seed: int
) -> Changes:
    """A regression of each donor's means, which is paired where donors have cells in both sets."""
    cells, sides = np.concatenate(sets), np.repeat([0, 1], list(map(len, sets)))
    if np.any(donors[cells] < 0):
        raise ValueError(
            f"donor is missing for cell {cells[donors[cells].argmin()]}. Label it, or leave it out."
        )
    pairs, units = np.unique(np.c_[sides, donors[cells]], axis=0, return_inverse=True)
    units, is_first = units.ravel(), pairs[:, 0] == 0
    if min(is_first.sum(), (~is_first).sum()) < 2:
        raise ValueError(
            f"The sets have cells of {is_first.sum()} and {(~is_first).sum()} donors. Donors are "
            "the replicates, so each set needs two. Leave out donor to compare just these cells."
        )
    means = _means(fit, rows.select(cells), units, np.ones(len(cells)), n_draws, seed)
    strata = _strata(fit, rows)[cells]
    mixes = np.array(
        [np.bincount(units, strata == k) / np.bincount(units) for k in np.unique(strata)]
    )
    own = pairs[:, 1, None] == np.unique(pairs[:, 1])
    is_paired = np.sum(own.sum(axis=0) == 2) >= own.shape[1] / 2
    design = _design(is_first, [own, mixes.T] if is_paired else [mixes.T])

    # A donor with few cells counts for less, and one with very many for no more than is usual.
    sizes = np.bincount(units)
    weights = sizes / (sizes + _CELLS_OF_THE_FIT)
    averaging = np.array([is_first, ~is_first]) * weights
    averaging /= averaging.sum(axis=1, keepdims=True)
    shares = averaging @ means.shares
    depths = 1 / (averaging**2 @ (1 / means.depths))
    centres = _above_zero(shares, depths)[pairs[:, 0]]
    # The logs of small counts would be biased, unlike their first-order expansions.
    logs = np.log(centres) + (means.shares - shares[pairs[:, 0]]) / centres
    roots = np.sqrt(weights)[:, None]
    solver = np.linalg.pinv(roots * design) * roots.T
    degrees = len(design) - np.linalg.matrix_rank(design)
    residual = np.sum((roots * (logs - design @ (solver @ logs))) ** 2, axis=0) / degrees
    between = residual * np.sum(solver[0] ** 2 / weights)
    within = np.maximum(
        solver[0] ** 2 @ (means.variances * (means.shares / centres) ** 2),
        np.sum(1 / (depths * shares + 0.5), axis=0),
    )
    errors, total = _moderated(between, within, degrees)
    estimates = solver[0] @ logs
    # These give a normal distribution the tail probability of Student's t.
    t = np.clip(np.abs(estimates) / errors, 0.1, 1e3)
    return Changes(estimates, errors * t / -special.ndtri_exp(stats.t.logsf(t, total)), shares)
