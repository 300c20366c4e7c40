"""Expression from a fit of `pm_vae.models.count_vae`, or of any model with one table of counts.

Both functions take `data` in any form that the fit's methods take, an AnnData included. None means
the cells that the fit was given.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special, stats

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._base import hashed, limits
from pm_vae._base.compat import double_precision
from pm_vae._base.types import DataLike, Seed, TableLike
from pm_vae._base.validate import non_negative, positive, quoted, warn
from pm_vae._data.annotated import is_anndata
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Site
from pm_vae._results import decoding, posterior
from pm_vae._results.centres import row_likelihoods
from pm_vae._variational.fit import Fit

__all__ = ["differential_expression", "normalized_expression"]

# Cells of a data set, chosen by a mask, positions or names, or as a part of an AnnData.
_Cells: TypeAlias = TableLike | Sequence[Hashable]

# A population's mean gets this many draws of the Bayesian bootstrap.
_BOOTSTRAP_DRAWS = 1000
# Cells are decoded in parts of about this many numbers, which take 16 MB.
_NUMBERS_PER_PART = 2**21
# The prior of the changes is fitted by this many steps of EM. Each of its components keeps this
# many pseudo-genes, so that no weight reaches zero.
_EM_STEPS = 200
_PSEUDO_GENES = 0.01


def _counts(fit: Fit) -> Site:
    tables = [x for x in row_likelihoods(fit) if x.discrete and len(x.shape) == 1 and not x.within]
    if len(tables) != 1 or not fit.structure.locals:
        raise ValueError(
            "The model must have local variables and one observed table of counts, as "
            "pv.models.count_vae has."
        )
    return tables[0]


def _names(rows: Rows) -> pd.Index:
    index = rows.dataset.index
    return pd.Index([] if index is None else index)


def _by_name(chosen: pd.Index, names: pd.Index) -> np.ndarray | str:
    """The positions of the named cells, or else what is wrong."""
    asked = chosen.value_counts(dropna=False)
    held = names.value_counts(dropna=False).reindex(asked.index, fill_value=0)
    if (held == 0).any():
        return f"has the unknown {quoted(asked.index[held == 0].tolist(), 3)}"
    if (asked > held).any():
        return f"repeats {quoted(asked.index[asked > held].tolist(), 3)}"
    if (asked < held).any():
        return (
            f"has {quoted(asked.index[asked < held].tolist(), 3)}, which other cells are called "
            "too; obs_names_make_unique() before the fit tells them apart"
        )
    return np.flatnonzero(names.isin(chosen))


def _in_order(name: str, mask: pd.Series, names: pd.Index) -> pd.Series:
    """A mask in the order of the cells, if it is labelled with their names."""
    if mask.index.equals(names) or not mask.index.isin(names).any():
        return mask
    if names.is_unique and names.isin(mask.index).all():
        return mask.reindex(names)
    if mask.index.equals(pd.RangeIndex(len(mask))):
        return mask  # pandas' own numbering says nothing about the cells
    if names.is_unique:
        cause = f"lacks {quoted(names[~names.isin(mask.index)].tolist(), 3)}"
    else:
        repeated = names[names.duplicated()].unique().tolist()
        cause = f"is in another order, and several cells are called {quoted(repeated, 3)}"
    raise ValueError(
        f"The mask {name} cannot be matched to the cells by name, since it {cause}. Make it from "
        "the obs of these cells as they are, or pass a plain array in their order."
    )


def _is_mask(values: np.ndarray, rows: Rows) -> bool:
    return values.shape == (len(rows),) and set(values.tolist()) <= {0, 1}


def _positions(values: np.ndarray, rows: Rows) -> np.ndarray | str:
    """The positions of the cells that were chosen, or else what is wrong."""
    if values.ndim != 1:
        return f"has shape {values.shape}"
    if _is_mask(values, rows):
        return np.flatnonzero(values)
    if values.dtype == bool:
        return f"is a mask of length {len(values):,}"
    if values.dtype.kind not in "iu":
        return _by_name(pd.Index(values), _names(rows))
    if len(np.unique(values)) < len(values):
        return "repeats a position"
    return values if np.all((values >= 0) & (values < len(rows))) else "has other positions"


def _chosen(name: str, cells: Any, rows: Rows) -> np.ndarray:
    if isinstance(cells, xr.DataArray) and cells.ndim == 1:
        cells = cells.to_series()
    if isinstance(cells, pd.Series) and _is_mask(np.asarray(cells), rows):
        cells = _in_order(name, cells, _names(rows))
    found = _positions(np.asarray(cells.obs_names if is_anndata(cells) else cells), rows)
    if isinstance(found, str) or not len(found):
        raise ValueError(
            f"{name} must choose some of the {len(rows):,} cells, but it "
            f"{found if isinstance(found, str) else 'chooses none'}. Pass a mask with one entry "
            "for each cell, positions, or names that are unique."
        )
    return np.sort(found)


def _proportions(
    fit: Fit, rows: Rows, like: Rows | None, n_draws: int, seed: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """The genes' shares of the expected counts, for each part of the cells and each draw from q.

    With `like`, each is decoded with the batch and the covariates of a random one of those cells.
    """
    site = _counts(fit)
    rng = hashed.generator(seed, "like")
    for part in rows.dataset.chunks(max(1, _NUMBERS_PER_PART // site.size)):
        some = rows.select(np.arange(part.start, part.stop))
        draws = posterior.local_values(fit, some, n_draws, seed)
        for number in range(n_draws):
            given = like.select(rng.integers(len(like), size=len(some))) if like else some
            values = {name: x[number] for name, x in draws.items()}
            means = decoding.decode(fit, values, given, seed)[site.name].to_numpy()
            yield part, means / means.sum(axis=1, keepdims=True)


def _genes(fit: Fit) -> pd.Index:
    site = _counts(fit)
    return pd.Index(fit.structure.coords.get(site.dims[0], range(site.size)), name=site.dims[0])


@double_precision()
def normalized_expression(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    *,
    total: float = 10_000,
    like: _Cells | None = None,
    n_samples: int = 10,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Each cell's expected counts, scaled to one total, by cell and gene.

    Parameters
    ----------
    total : float
    like : mask, positions or names, optional
        Cells of `data` whose batch and covariates all cells are given, which removes those effects.
        By default each cell keeps its own. Where batches differ in their mix of cell types, the
        model takes a part of that for their effect, and this removes that part too.
    n_samples : int
        Draws from q for each cell.
    """
    fit = fit_of(approx)
    n_draws = limits.draws("n_samples", n_samples)
    rows = fit.rows(data)
    genes = _genes(fit)
    total = positive("total", total)
    limits.require_memory({"the result": (len(rows), len(genes))}, "Pass fewer cells.")
    reference = None if like is None else rows.select(_chosen("like", like, rows))
    result = np.zeros((len(rows), len(genes)))
    for part, found in _proportions(fit, rows, reference, n_draws, fit.seed(random_seed)):
        result[part] += found * (total / n_draws)
    return pd.DataFrame(result, rows.dataset.index, genes)


def _strata(fit: Fit, rows: Rows) -> np.ndarray:
    """A number for each cell's combination of batch and categorical covariates."""
    columns = [np.zeros((len(rows), 1))]
    for item, table in rows.dataset.tables.items():
        if item.categories is not None and not fit.structure.observers(item):
            levels = item.categories.values() if isinstance(item.categories, Mapping) else [True]
            codes = table.raw(slice(None)).reshape(len(rows), -1)
            columns.append(codes[:, [x is not None for x in levels]])
    return np.unique(np.hstack(columns), axis=0, return_inverse=True)[1].ravel()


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


def _draws_of_mean(
    fit: Fit, rows: Rows, weights: np.ndarray, n_draws: int, seed: int
) -> np.ndarray:
    """Draws of a population's mean proportions, by (draw, gene)."""
    site = _counts(fit)
    rng = hashed.generator(seed, "bootstrap")
    rows = rows.select(np.flatnonzero(weights))
    weights = weights[weights > 0]
    sums = np.zeros((_BOOTSTRAP_DRAWS, site.size))
    for i, (part, found) in enumerate(_proportions(fit, rows, None, n_draws, seed)):
        own = sums[i % n_draws :: n_draws]
        own += rng.exponential(weights[part], (len(own), len(found))) @ found
    means = sums / sums.sum(axis=1, keepdims=True)
    # The decoder is a point estimate. It knows a gene no better than these cells' counts tell it.
    (item,) = fit.structure.inputs_of([site.observed])
    depth = sum(np.nansum(rows.dataset.raw(part)[item]) for part in rows.dataset.chunks())
    depth *= weights.mean() ** 2 / np.mean(weights**2)
    return rng.gamma(depth * means + 0.5) / depth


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
    first: _Cells,
    second: _Cells | None = None,
    data: DataLike | None = None,
    *,
    delta: float = 0.5,
    n_samples: int = 10,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """How the mean normalized expression of each gene differs between two sets of cells.

    Cells are weighted so that both sets have the same mix of batches and categorical covariates,
    which then cannot pass for a difference. Numerical covariates are not balanced. The posterior
    covers each cell's latents, the sampling of cells (by the Bayesian bootstrap) and Poisson noise
    in each set's counts, under a prior that is fitted to all genes. It takes the decoder as right
    and the cells as independent, so it says nothing of variation between donors.

    Parameters
    ----------
    first, second : mask, positions or names
        Cells of `data`. By default `second` is all other cells.
    delta : float
        The least change that counts, in log2 units.
    n_samples : int
        Draws from q for each cell.

    Returns
    -------
    DataFrame
        By gene: the `probability` of a change beyond `delta` in either direction;
        `log2_fold_change` of the first set over the second, and its `sd`; and each set's mean per
        10,000 counts, as `first` and `second`.
    """
    fit = fit_of(approx)
    n_draws = min(limits.draws("n_samples", n_samples), _BOOTSTRAP_DRAWS)
    rows = fit.rows(data)
    delta = non_negative("delta", delta)
    seed = fit.seed(random_seed)
    ones = _chosen("first", first, rows)
    rest = np.setdiff1d(np.arange(len(rows)), ones)
    others = _chosen("second", rest if second is None else second, rows)
    sets = [ones, others]
    a, b = (
        _draws_of_mean(fit, rows.select(cells), weights, n_draws, int(hashed.key(seed, i)[0]))
        for i, (cells, weights) in enumerate(zip(sets, _balanced(_strata(fit, rows), sets)))
    )
    change = np.log2(a / b)
    weights, means, sds = _shrunk(change.mean(axis=0), change.std(axis=0))
    beyond = stats.norm.sf(delta, means, sds) + stats.norm.cdf(-delta, means, sds)
    mean = (weights * means).sum(axis=0)
    columns = {
        "probability": (weights * beyond).sum(axis=0),
        "log2_fold_change": mean,
        "sd": np.sqrt((weights * (sds**2 + (means - mean) ** 2)).sum(axis=0)),
        "first": 10_000 * a.mean(axis=0),
        "second": 10_000 * b.mean(axis=0),
    }
    return pd.DataFrame(columns, _genes(fit))
