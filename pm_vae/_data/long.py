"""Reading long data: the group of each observation, and each group's own values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pm_vae._base.types import TableLike
from pm_vae._base.validate import quoted, warn
from pm_vae._data.labels import coded, has_labels, plain_labels
from pm_vae._data.misread import examine_labels
from pm_vae._data.native import as_pandas
from pm_vae._data.table import Table
from pm_vae._model.structure import Input, Observations, Structure


class Groups(NamedTuple):
    n_groups: int
    labels: pd.Index | np.ndarray | None
    codes: dict[Observations, np.ndarray]
    # The inputs with one entry per group, in the groups' order.
    tables: dict[Input, Table]


def column(item: Input, values: Any) -> pd.Series:
    """An index as a series, which has the labels of its rows if it came with any."""
    values = as_pandas(values.to_pandas() if hasattr(values, "indexes") else values)
    if np.ndim(values) != 1 and np.shape(values)[1:] != (1,):
        raise ValueError(
            f"The index {item.name!r} has shape {np.shape(values)}. Pass the group of each "
            "observation, as a vector."
        )
    if isinstance(values, pd.DataFrame | pd.Series):
        series = values if values.ndim == 1 else values.iloc[:, 0]
        return pd.Series(series.to_numpy(), series.index).infer_objects()
    is_masked = np.ma.is_masked(values)
    plain = values.astype(object).filled(np.nan) if is_masked else np.asarray(values)
    # A list may mix text with NaN, which NumPy would make text too.
    if isinstance(values, list | tuple):
        plain = np.array(values, object)
    return pd.Series(plain.ravel()).infer_objects()


def _checked(item: Input, index: pd.Series, n_groups: int | None) -> np.ndarray:
    """The values of a valid index: labels, or with `n_groups` positions among that many."""

    def refuse(bad: ArrayLike, problem: str, fix: str) -> None:
        if np.any(bad):
            row = int(np.argmax(np.asarray(bad)))
            label = f" (labelled {index.index[row]})" if index.index[row] != row else ""
            raise ValueError(
                f"The index {item.name!r} {problem}, but row {row}{label} has {index.iloc[row]}. "
                + fix
            )

    drop = "Drop those observations, or give them their group."
    refuse(index.isna(), "cannot be missing", drop)
    if index.dtype.kind not in "biuf":
        refuse(
            np.full(len(index), n_groups is not None),
            "must hold positions",
            "Code the groups with pd.factorize.",
        )
        return index.to_numpy()
    values = index.to_numpy()
    refuse(values % 1 != 0, "must hold whole numbers", "Code the groups with pd.factorize.")
    refuse(values < 0, "cannot be negative", f"pandas codes a missing group as -1. {drop}")
    if n_groups is not None:
        problem = f"picks among {n_groups} groups and must be from 0 to {n_groups - 1}"
        refuse(
            values >= n_groups, problem, "Count the groups from 0, for example with pd.factorize."
        )
    return values.astype("int64")


def declared_groups(structure: Structure, tables: Mapping[Input, Table]) -> Groups:
    """The model's own groups, in its own order."""
    n_groups = structure.declared_rows
    codes = {}
    for axis in structure.observations:
        item = axis.index
        values = item.values
        if item.categories is not None:
            values = coded(item.name, values, item.categories)
        codes[axis] = _checked(item, column(item, values), n_groups)
    labelled = (table.index for table in tables.values() if table.index is not None)
    labels = structure.coords.get(structure.row_dim, next(labelled, None))
    index = structure.observations[0].index
    if has_labels(labels):
        examine_labels(structure.row_dim, pd.Series(plain_labels(labels)), "groups")
    elif index.categories is not None:
        examine_labels(index.name, pd.Series(list(index.categories)), "groups")
    return Groups(n_groups, labels, codes, dict(tables))


def _sorted(name: str, parts: list[np.ndarray | pd.Index]) -> pd.Index:
    labels = pd.Index(np.concatenate([part for part in parts if len(part)] or [[]])).unique()
    try:
        return labels.infer_objects().sort_values()
    except TypeError:
        kinds = quoted({type(label).__name__: None for label in labels})
        raise ValueError(
            f"The index {name!r} has labels of the kinds {kinds}. Make them one, such as text."
        ) from None


def _from_observations(table: Table, labels: np.ndarray) -> pd.Series:
    """The first row of each group, in a column that repeats each group's value."""
    codes, groups = pd.factorize(labels)
    first = np.unique(codes, return_index=True)[1]
    values = table.raw(slice(None))
    same = np.isclose(values, values[first[codes]], rtol=0, atol=0, equal_nan=True)
    if not same.all():
        row = int(np.argwhere(~same)[0, 0])
        raise ValueError(
            f"{table.name!r} has one entry per group, but rows {first[codes[row]]} and {row} "
            f"differ within the group {plain_labels(labels[[row]]).tolist()[0]!r}. Repeat one "
            "value on all of a group's rows, or pass a Series with the groups as its index."
        )
    return pd.Series(first, groups)


def _is_deliberate(index: pd.Index) -> bool:
    """Whether the user set an index. pandas' own numbering may hold a group's label by chance."""
    return bool(index.name) or index.dtype.kind not in "iu"


def _rows_by_label(
    table: Table, columns: Mapping[Input, pd.Series], seen: pd.Index, is_frame: bool
) -> pd.Series:
    """The row of a table that each group has."""
    own = table.index
    length = len(table)
    long = [index for index in columns.values() if len(index) == length]
    covers = own is not None and own.is_unique and seen.isin(own).all()
    is_meant = own is not None and own.is_unique and _is_deliberate(own)
    is_named = covers and is_meant
    is_column = own is not None and any(
        index.attrs["has_index"] and index.index.equals(own) for index in long
    )
    if long and (is_frame or (not is_named and (is_column or length != len(seen)))):
        return _from_observations(table, long[0].to_numpy())
    if covers:
        return pd.Series(np.arange(length), own)
    if is_meant:
        raise ValueError(
            f"{table.name!r} has no entry for the groups {quoted(seen.difference(own).tolist())}. "
            "Label it as the index labels the groups, or pass a plain array in their sorted order."
        )
    if own is not None and own.has_duplicates and own.isin(seen).all() and _is_deliberate(own):
        raise ValueError(
            f"{table.name!r} has several entries for the groups "
            f"{quoted(own[own.duplicated()].unique().tolist())}. Keep one for each group."
        )
    if length == len(seen):
        if long and not seen.equals(pd.Index(long[0])):
            warn(
                f"Each group has one observation, so {table.name!r} could be in their order. It is "
                "read in the sorted order of the groups' labels. Pass a DataFrame to be clear."
            )
        return pd.Series(np.arange(length), seen)
    if length > len(seen) and all(index.dtype.kind in "iu" for index in columns.values()):
        for item, index in columns.items():
            _checked(item, index, length)
        return pd.Series(np.arange(length))
    raise ValueError(
        f"{table.name!r} has {length} entries, but the index {next(iter(columns)).name!r} has "
        f"{len(seen)} groups. Pass one entry for each group, in the sorted order of their labels "
        "or as a Series with those as its index; or one for each observation."
    )


def labelled_groups(
    indices: Mapping[Input, TableLike], tables: Mapping[Input, Table], is_frame: bool
) -> Groups:
    """Groups with any labels, in their sorted order. Those that only `tables` list are empty."""
    columns = {}
    name = next(iter(indices)).name
    for item, values in indices.items():
        index = column(item, values)
        columns[item] = pd.Series(_checked(item, index, None), index.index)
        columns[item].attrs["has_index"] = isinstance(values, pd.Series | pd.DataFrame)
    seen = _sorted(name, [index.unique() for index in columns.values()])
    examine_labels(name, pd.Series(seen), "groups")
    if seen.empty and (is_frame or not tables):
        raise ValueError(f"The index {name!r} is empty. Pass at least one observation.")
    rows = {item: _rows_by_label(x, columns, seen, is_frame) for item, x in tables.items()}
    labels = _sorted(name, [seen, *(found.index for found in rows.values())])
    for item, found in rows.items():
        if len(found) < len(labels):
            raise ValueError(
                f"{item.name!r} has no entry for the groups "
                f"{quoted(labels.difference(found.index).tolist())}. Add them, or drop their data."
            )
    return Groups(
        len(labels),
        labels,
        {item.within: labels.get_indexer(x) for item, x in columns.items() if item.within},
        {item: tables[item].loaded(found.loc[labels].to_numpy()) for item, found in rows.items()},
    )
