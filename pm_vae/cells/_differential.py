"""Differential expression."""

import numpy as np
import pandas as pd
from scipy import special, stats

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._base import limits
from pm_vae._base.compat import double_precision
from pm_vae._base.types import DataLike, Seed, TableLike
from pm_vae._base.validate import non_negative
from pm_vae.cells._changes import between_cells, between_donors
from pm_vae.cells._choice import Cells, chosen_cells, donors_of
from pm_vae.cells._reading import genes_of

# The prior of the changes is fitted by this many steps of EM. Each of its components keeps this
# many pseudo-genes, so that no weight reaches zero.
_EM_STEPS = 200
_PSEUDO_GENES = 0.01


def _of_the_usual_gene(estimates: np.ndarray, errors: np.ndarray) -> float:
    """Where some genes rise, the shares of all others fall. Their median change tells how far."""
    weights = 1 / (errors**2 + np.median(errors) ** 2)
    return float(np.quantile(estimates, 0.5, weights=weights, method="inverted_cdf"))


def _shrunk(estimates: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each gene's posterior as a mixture, by (component, gene): its weights, means and sds.

    The prior is a mixture of normal distributions about zero, fitted to all genes (Stephens 2017).
    With a flat one, a gene of which nothing is known would most likely have changed.
    """
    scales = 2.0 ** np.arange(-6, 4)[:, None]
    logs = stats.norm.logpdf(estimates, 0, np.hypot(scales, errors))
    prior = np.ones_like(scales)
    for _ in range(_EM_STEPS):
        weights = special.softmax(np.log(prior) + logs, axis=0)
        prior = weights.sum(axis=1, keepdims=True) + _PSEUDO_GENES
    kept = scales**2 / (scales**2 + errors**2)
    return weights, kept * estimates, np.sqrt(kept) * errors


@double_precision()
def differential_expression(
    approx: AmortizedApproximation,
    first: Cells,
    second: Cells | None = None,
    data: DataLike | None = None,
    *,
    donor: str | TableLike | None = None,
    delta: float = 0.5,
    n_samples: int = 10,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """How the mean normalized expression of each gene differs between two sets of cells.

    The change is measured in the counts, so it is found even where the decoder has not learned it.
    The fit steadies its variance where cells are few, and its prior is fitted to all genes. Both
    sets are given the same mix of batches and categorical covariates, which then cannot pass for a
    difference. Numerical covariates are not balanced.

    Parameters
    ----------
    first, second : mask, positions or names
        Cells of `data`. By default `second` is all other cells.
    donor : str or array_like, optional
        Each cell's donor or sample; or the name of the fit's batch, of one of its covariates, or of
        a column of ``data.obs``. Donors are then the replicates, and are paired if most have cells
        in both sets. Without it, cells are, and the answer holds only for these donors.
    delta : float
        The least change that counts, in log2 units.
    n_samples : int
        Draws from q for each cell.

    Returns
    -------
    DataFrame
        By gene: `log2_fold_change` of the first set's share of the counts over the second's, and
        its `sd`; each set's mean per 10,000 counts, as `first` and `second`;
        `log2_relative_change`, which is the change less that of the median gene; and the
        `probability` that this lies beyond `delta` in either direction.
    """
    fit = fit_of(approx)
    n_draws = limits.draws("n_samples", n_samples)
    rows = fit.rows(data)
    delta = non_negative("delta", delta)
    seed = fit.seed(random_seed)
    ones = chosen_cells("first", first, rows)
    rest = np.setdiff1d(np.arange(len(rows)), ones)
    others = chosen_cells("second", rest if second is None else second, rows)
    if donor is None:
        found = between_cells(fit, rows, [ones, others], n_draws, seed)
    else:
        donors = donors_of(donor, data, rows)
        found = between_donors(fit, rows, [ones, others], donors, n_draws, seed)
    estimates, errors = found.estimates / np.log(2), found.errors / np.log(2)
    usual = _of_the_usual_gene(estimates, errors)
    weights, means, sds = _shrunk(estimates - usual, errors)
    beyond = stats.norm.sf(delta, means, sds) + stats.norm.cdf(-delta, means, sds)
    mean = (weights * means).sum(axis=0)
    columns = {
        "probability": (weights * beyond).sum(axis=0),
        "log2_fold_change": usual + mean,
        "sd": np.sqrt((weights * (sds**2 + (means - mean) ** 2)).sum(axis=0)),
        "first": 10_000 * found.shares[0],
        "second": 10_000 * found.shares[1],
        "log2_relative_change": mean,
    }
    return pd.DataFrame(columns, genes_of(fit))
