"""Scores of series, each of which is computed at about its own length."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from pm_vae._data.rows import Rows
from pm_vae._data.series import any_in_step, for_inputs
from pm_vae._model.series import covariates
from pm_vae._model.twins import is_read
from pm_vae._problem.lengths import time_dims
from pm_vae._results.collect import by_row
from pm_vae._variational.fit import Fit
from pm_vae._variational.lengths import cut, strata_of
from pm_vae._variational.widening import at_length, for_length_of

# Scores are computed for about so many rows at once.
_ROWS_AT_ONCE = 256


def parts_of(fit: Fit, rows: Rows) -> list[tuple[np.ndarray, Fit, Rows]]:
    """Some rows' positions, a fit that skips their padding, and those rows as it reads them."""
    fit, found = for_length_of(fit, rows), []
    if not set(rows.dataset.tables) <= set(fit.structure.inputs):
        rows = for_inputs(rows, fit.structure.inputs)
    for stratum in strata_of(fit.program, rows, min(1, _ROWS_AT_ONCE / len(rows))):
        own = at_length(fit, stratum.n_steps, skips_padding=True)
        found.append((stratum.positions, own, cut(rows, stratum, own.program)))
    return found or [(np.arange(len(rows)), fit, rows)]


def by_length(fit: Fit, rows: Rows, score: Callable[[Fit, Rows], xr.Dataset]) -> xr.Dataset:
    """`score` gives a few numbers for each row."""
    parts = parts_of(fit, rows)
    found = [score(own, some) for _, own, some in parts]
    if parts[0][2] is rows:
        return found[0]
    order = np.argsort(np.concatenate([positions for positions, _, _ in parts]))
    columns = {name: np.concatenate([x[name] for x in found])[order] for name in found[0]}
    return by_row(fit.structure, columns, rows).assign_attrs(found[0].attrs)


def without_guesses(found: xr.Dataset, fit: Fit, rows: Rows) -> xr.Dataset:
    """NaN at each step whose covariates are missing, unless the model has a rule for that."""
    structure = fit.structure
    for item in covariates(structure) if structure.series else ():
        if item in rows.missing and is_read(structure, item):
            is_unknown = any_in_step(np.isnan(rows.dataset.whole()[item]), item.time_axis)
            for name, x in found.items():
                for dim in time_dims(structure) & set(x.dims):
                    found[name] = x.where(xr.DataArray(~is_unknown, dims=(structure.row_dim, dim)))
    return found
