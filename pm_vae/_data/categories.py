"""Columns of categories: their labels, and the indicators that a network reads in their place."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted
from pm_vae._data.labels import plain_labels
from pm_vae._data.native import as_pandas

# For one column its categories; for a table, those of each column, or None for one of numbers.
Levels = list[Hashable] | dict[str, list[Hashable] | None]


def labels_in(column: object) -> list[Hashable]:
    """The labels that occur, in the order of a Categorical, or else sorted."""
    found = pd.Series(as_pandas(column)).astype("category").cat.remove_unused_categories()
    return plain_labels(found.cat.categories).tolist()


def column_levels(column: pd.Series, is_coded: bool = False) -> list[Hashable] | None:
    is_text = pd.api.types.infer_dtype(column) in ("string", "categorical")
    return labels_in(column) if is_coded or is_text else None


def levels_of(covariates: object, coded: Levels | Collection[str] = ()) -> Levels | None:
    """The levels of the covariates, or None if all are numbers.

    A column that has levels in `coded` is a category whatever its dtype.
    """
    covariates = as_pandas(covariates)
    if isinstance(covariates, pd.DataFrame):
        names = [key for key, x in coded.items() if x] if isinstance(coded, dict) else coded
        levels = {str(key): column_levels(x, str(key) in names) for key, x in covariates.items()}
        if not any(levels.values()):
            return None
        labels = covariates.columns.map(str)
        if labels.has_duplicates:
            raise ValueError(
                f"The covariates repeat {quoted(labels[labels.duplicated()])}. Rename one."
            )
        return levels
    is_column = isinstance(covariates, pd.Series | pd.Categorical | list | np.ndarray)
    if is_column and np.ndim(covariates) == 1:
        return column_levels(pd.Series(covariates), bool(coded))
    return None


def merged(old: Any, new: Levels | None) -> Any:
    """The old levels, in their places, and then the new ones."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: own and merged(own, new.get(key)) for key, own in old.items()}
    return old + [x for x in new if x not in old] if isinstance(new, list) else old


def as_predictors(
    given: Variable, centre: np.ndarray, unit: np.ndarray, levels: Levels | None
) -> tuple[Variable, int]:
    """A matrix of standardized numbers and indicators, and its number of columns."""
    if isinstance(levels, list):
        return pt.eye(len(levels))[given.astype("int64")], len(levels)
    standardized = (given - centre) / unit
    if levels is None:
        return standardized if centre.ndim else standardized[:, None], centre.size
    columns = [
        standardized[:, j, None] if own is None else pt.eq(given[:, j, None], np.arange(len(own)))
        for j, own in enumerate(levels.values())
    ]
    width = sum(1 if own is None else len(own) for own in levels.values())
    return pt.specify_shape(pt.concatenate(columns, axis=1), (None, width)), width
