"""Which cells a user means, and which donor each is from."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae._base.types import DataLike, TableLike
from pm_vae._base.validate import quoted
from pm_vae._data import annotated
from pm_vae._data.annotated import is_anndata
from pm_vae._data.misread import examine_labels
from pm_vae._data.native import as_pandas
from pm_vae._data.rows import Rows

# Cells of a data set, chosen by a mask, positions or names, or as a part of an AnnData.
Cells: TypeAlias = TableLike | Sequence[Hashable]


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


def _in_order(name: str, mask: pd.Series, names: pd.Index, what: str = "mask") -> pd.Series:
    """A Series in the order of the cells, if it is labelled with their names."""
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
        f"The {what} {name} cannot be matched to the cells by name, since it {cause}. Make it from "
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


def chosen_cells(name: str, cells: Any, rows: Rows) -> np.ndarray:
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


def _column(name: str, data: DataLike | None, rows: Rows) -> TableLike:
    """A column of an AnnData's obs, or else the codes of the batch or covariate of that name."""
    if is_anndata(data):
        return annotated.column("donor", data, name)
    for item, table in rows.dataset.tables.items():
        if isinstance(item.categories, Mapping) and name in item.categories:
            return table.raw(slice(None))[:, list(item.categories).index(name)]
        if not item.shape and name in (item.source, item.name):
            return table.raw(slice(None))
    raise ValueError(
        f"donor is {name!r}, which is not the fit's batch or one of its covariates. Pass each "
        f"cell's label, as in donor=adata.obs[{name!r}]."
    )


def donors_of(donor: str | TableLike, data: DataLike | None, rows: Rows) -> np.ndarray:
    """A number for each cell's donor, or -1 where that is missing."""
    labels = as_pandas(_column(donor, data, rows) if isinstance(donor, str) else donor)
    if isinstance(labels, pd.Series):
        labels = _in_order("donor", labels, _names(rows), "Series")
    if np.shape(labels) != (len(rows),):
        raise ValueError(
            f"donor has shape {np.shape(labels)}. Pass a label for each of the {len(rows):,} cells."
        )
    examine_labels("donor", pd.Series(labels), "donors")
    return pd.factorize(pd.Series(labels))[0]
