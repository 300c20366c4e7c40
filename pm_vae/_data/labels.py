"""Labels of rows, columns and categories: their plain form, and their codes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pm_vae._base.types import Categories, Labels, TableLike
from pm_vae._base.validate import quoted
from pm_vae._data.arrow import ArrowFrame, Coding
from pm_vae._data.misread import explained_labels
from pm_vae._data.native import as_pandas


def coded(name: str, labels: object, categories: Categories) -> TableLike:
    """The position of each label among `categories`, or NaN for a missing one.

    For a table, `categories` may have an entry for each column, with None for one of numbers.
    """
    if isinstance(labels, ArrowFrame):
        function = partial(coded, name, categories=categories)
        return replace(labels, coding=Coding(repr(categories), function))
    index = labels.index if isinstance(labels, pd.Series | pd.DataFrame) else None
    given = as_pandas(labels)
    if isinstance(categories, Mapping):
        names = None if hasattr(given, "columns") else list(categories)
        frame = pd.DataFrame(given, columns=names, copy=True)
        for column in frame:
            own = categories.get(str(column))
            if own is not None:
                frame[column] = coded(f"{name}[{column}]", frame[column], own)
        return frame
    if isinstance(given, pd.DataFrame):
        parts = [coded(f"{name}[{key}]", column, categories) for key, column in given.items()]
        return pd.concat(parts, axis=1).set_axis(given.columns, axis=1)
    if isinstance(getattr(given, "dtype", None), pd.CategoricalDtype):
        given = pd.Categorical(given)
        if set(categories).isdisjoint(given.categories):
            # Intervals, for one, are known by their text.
            given = given.rename_categories(plain_labels(given.categories))
    values = np.asarray(given, object)
    codes = pd.Index(list(categories)).get_indexer(pd.Index(values.ravel())).reshape(values.shape)
    # Labels of mixed types are known by their text too.
    lost = (codes < 0) & pd.notna(values)
    codes[lost] = pd.Index(list(categories)).get_indexer(
        pd.Index([*map(str, values[lost])], object)
    )
    unknown = lost & (codes < 0)
    if unknown.any():
        message = (
            f"{name!r} has {values[unknown][0]!r} in row {np.argwhere(unknown)[0, 0]}, which the "
            f"model does not know. Use {quoted(list(categories))}, or drop those rows."
        )
        raise ValueError(message + explained_labels(name, values, values[unknown], categories))
    found = np.where(codes < 0, np.nan, codes) if (codes < 0).any() else codes
    return found if index is None else pd.Series(found, index)


def has_labels(labels: Labels | None) -> bool:
    """Whether labels say more than 0, 1, 2, ... does."""
    return labels is not None and not np.array_equal(plain_labels(labels), np.arange(len(labels)))


def can_match(given: Labels | None, wanted: Labels | None) -> bool:
    """Whether to match by label. Against 0, 1, 2, ... only those same numbers can be matched."""
    if given is None or wanted is None:
        return False
    are_same = set(plain_labels(given).astype(str)) == set(plain_labels(wanted).astype(str))
    return are_same or (has_labels(given) and has_labels(wanted))


def plain_labels(labels: object) -> np.ndarray:
    """Labels as numbers, dates or text, which any file format can hold."""
    values = np.asarray(labels)
    if values.ndim > 1:
        return np.array([str(tuple(label)) for label in values.tolist()])
    if values.dtype != object:
        return values
    inferred = np.asarray(pd.Index(values, tupleize_cols=False).infer_objects())
    return np.array([str(label) for label in values]) if inferred.dtype == object else inferred
