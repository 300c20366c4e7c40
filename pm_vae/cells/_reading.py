"""What a fit knows of some cells: their counts, covariates and expected proportions."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from pm_vae._data.rows import Rows
from pm_vae._model.structure import Site
from pm_vae._results import decoding, posterior
from pm_vae._results.centres import row_likelihoods
from pm_vae._variational.fit import Fit

# Cells are decoded in parts of about this many numbers, which take 16 MB.
_NUMBERS_PER_PART = 2**21


def counts_site(fit: Fit) -> Site:
    tables = [x for x in row_likelihoods(fit) if x.discrete and len(x.shape) == 1 and not x.within]
    if len(tables) != 1 or not fit.structure.locals:
        raise ValueError(
            "The model must have local variables and one observed table of counts, as "
            "pv.models.count_vae has."
        )
    return tables[0]


def genes_of(fit: Fit) -> pd.Index:
    site = counts_site(fit)
    return pd.Index(fit.structure.coords.get(site.dims[0], range(site.size)), name=site.dims[0])


def counts_of(fit: Fit, rows: Rows, part: slice) -> np.ndarray:
    """By (cell, gene), with NaN for a gene that was not measured."""
    (item,) = fit.structure.inputs_of([counts_site(fit).observed])
    return np.asarray(rows.dataset.raw(part)[item], "float64")


def proportions(
    fit: Fit, rows: Rows, n_draws: int, seed: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """For each part of the cells, the genes' shares of the expected counts, averaged over q."""
    site = counts_site(fit)
    for part in rows.dataset.chunks(max(1, _NUMBERS_PER_PART // site.size)):
        some = rows.select(np.arange(part.start, part.stop))
        draws, found = posterior.local_values(fit, some, n_draws, seed), np.zeros(())
        for number in range(n_draws):
            values = {name: x[number] for name, x in draws.items()}
            means = decoding.decode(fit, values, some, seed)[site.name].to_numpy()
            found = found + means / means.sum(axis=1, keepdims=True) / n_draws
        yield part, found


def covariates_of(fit: Fit, rows: Rows) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The codes of the batch and of each categorical covariate, and the numerical ones."""
    codes, numbers = list[np.ndarray](), list[np.ndarray]()
    for item, table in rows.dataset.tables.items():
        if not fit.structure.observers(item):
            columns = table.raw(rows.dataset.origins(None)).reshape(len(rows), -1).T
            own = item.categories
            levels = own.values() if isinstance(own, Mapping) else [own] * len(columns)
            for column, labels in zip(columns, levels):
                (numbers if labels is None else codes).append(column)
    return codes, numbers
