"""Each cell's normalized expression."""

import numpy as np
import pandas as pd

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._base import limits
from pm_vae._base.compat import double_precision
from pm_vae._base.types import DataLike, Seed
from pm_vae._base.validate import positive
from pm_vae.cells._choice import Cells, chosen_cells
from pm_vae.cells._reading import genes_of, proportions
from pm_vae.cells._technical import design_of, technical_effects


@double_precision()
def normalized_expression(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    *,
    total: float = 10_000,
    like: Cells | None = None,
    n_samples: int = 10,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Each cell's expected counts, scaled to one total, by cell and gene.

    Parameters
    ----------
    total : float
    like : mask, positions or names, optional
        Cells of `data` whose batch and covariates all cells are given, which removes those effects.
        By default each cell keeps its own. An effect is a factor on each gene, measured among cells
        in the same state, so batches may differ in their mix of cell types if they share some.
    n_samples : int
        Draws from q for each cell.
    """
    fit = fit_of(approx)
    n_draws = limits.draws("n_samples", n_samples)
    rows = fit.rows(data)
    genes = genes_of(fit)
    total = positive("total", total)
    limits.require_memory({"the result": (len(rows), len(genes))}, "Pass fewer cells.")
    seed, design, effects = (
        fit.seed(random_seed),
        np.zeros((len(rows), 0)),
        np.zeros((0, len(genes))),
    )
    if like is not None:
        design = design_of(fit, rows, chosen_cells("like", like, rows))
    if design.size:
        effects = technical_effects(fit, rows, design, n_draws, seed)
    result = np.zeros((len(rows), len(genes)))
    for part, found in proportions(fit, rows, n_draws, seed):
        found = found * np.exp(-design[part] @ effects)
        result[part] = total * found / found.sum(axis=1, keepdims=True)
    return pd.DataFrame(result, rows.dataset.index, genes)
