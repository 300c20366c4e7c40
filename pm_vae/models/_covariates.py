"""Covariates of a decoder, in which a category is a set of indicators and never a number."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.table import as_pandas, plain_labels

# For one column its categories; for a table, those of each column, or None for one of numbers.
Levels = list[Any] | dict[str, list[Any] | None]


def _column_levels(column: pd.Series) -> list[Any] | None:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return plain_labels(column.cat.remove_unused_categories().cat.categories).tolist()
    is_text = pd.api.types.infer_dtype(column) == "string"
    return sorted(column.dropna().unique()) if is_text else None


def levels_of(covariates: Any) -> Levels | None:
    """None where all are numbers."""
    covariates = as_pandas(covariates)
    if isinstance(covariates, pd.DataFrame):
        levels = {str(label): _column_levels(column) for label, column in covariates.items()}
        return levels if any(levels.values()) else None
    is_column = isinstance(covariates, pd.Series | pd.Categorical | list | np.ndarray)
    return _column_levels(pd.Series(covariates)) if is_column and np.ndim(covariates) == 1 else None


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
    return pt.concatenate(columns, axis=1), sum(len(own or [0]) for own in levels.values())
