"""Rows to generate from: their covariates, and any of their observations."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae._base.validate import quoted, warn
from pm_vae._data.arrow import in_memory
from pm_vae._data.binding import bind_new
from pm_vae._data.checks import check
from pm_vae._data.naming import columns_of
from pm_vae._data.native import as_pandas
from pm_vae._data.rows import Rows
from pm_vae._data.table import Table
from pm_vae._model.structure import Input, Structure


def read_by_rows(structure: Structure) -> list[Input]:
    """The inputs that the distribution of any variable with rows reads."""
    return structure.inputs_of(site.rv for site in structure.sites if site.per_row)


def _column_names(structure: Structure, item: Input) -> list[str]:
    if not item.shape:
        return [name for name in (item.source, *item.keys) if name]
    return [str(x) for x in structure.coords.get(item.dims[0], ())] if len(item.dims) == 1 else []


def _by_columns(structure: Structure, data: object) -> object:
    """A frame for a dict of columns, or else the data as it is. A single value is one row."""
    keys = {key for item in structure.inputs for key in item.keys}
    columns = {name for item in structure.inputs for name in _column_names(structure, item)}
    if isinstance(data, pd.Series) and columns & {x for x in data.index if isinstance(x, str)}:
        data = data.to_dict()
    if not isinstance(data, Mapping) or isinstance(data, xr.Dataset):
        data = in_memory(data)
        return as_pandas(data) if isinstance(as_pandas(data), pd.DataFrame) else data
    given = {key: [x] if np.ndim(x) == 0 else x for key, x in data.items()}
    names = {str(getattr(key, "name", key)) for key in given}
    # A table's inputs have names that its user never chose.
    is_table = all(item.name.endswith("_data") and item.shape for item in structure.inputs)
    if not names & (columns - keys) and (names <= keys or not is_table):
        return given
    if not names <= columns:
        raise ValueError(
            f"data has {quoted(sorted(names - columns))} beside columns of the model. Name each "
            f"entry as one of {quoted(sorted(columns))}."
        )
    return pd.DataFrame(given)


def _with_all_columns(structure: Structure, frame: pd.DataFrame, item: Input) -> pd.DataFrame:
    """A matrix that the frame has in part gets its other columns, with nothing observed."""
    wanted = _column_names(structure, item) if item.shape else []
    lacking = [name for name in wanted if name not in map(str, frame.columns)]
    if len(lacking) in (0, len(wanted)):
        return frame
    return pd.concat([frame, pd.DataFrame(np.nan, frame.index, lacking)], axis=1)


def _without_unread_columns(structure: Structure, frame: pd.DataFrame) -> pd.DataFrame:
    read = {name for item in structure.inputs for name in _column_names(structure, item)}
    unread = [label for label in frame.columns if str(label) not in read]
    if unread:
        warn(
            f"The model does not read the columns {quoted(unread)}, so the new rows do not depend "
            f"on them. Drop them, or name them as one of {quoted(sorted(read))}."
        )
    return frame.drop(columns=unread)


def partial_rows(structure: Structure, data: object) -> Rows:
    """Checked rows, with NaN for each observation that `data` leaves out."""
    covariates = [item for item in read_by_rows(structure) if not structure.observers(item)]
    observed = structure.inputs_of(site.observed for site in structure.observed if site.per_row)
    outcomes = [item for item in observed if item not in covariates and not item.is_index]
    data = _by_columns(structure, data)
    named = []
    if isinstance(data, pd.DataFrame):
        for item in outcomes:
            data = _with_all_columns(structure, data, item)
        named = [item for item in outcomes if columns_of(item, data, structure) is not None]
        if named or any(columns_of(item, data, structure) is not None for item in covariates):
            data = _without_unread_columns(structure, data)
    if not (covariates or named or structure.observations or isinstance(data, Mapping)):
        # A bare array can only be the observations.
        named = [item for item in outcomes if item not in structure.twins] or outcomes
    dataset = bind_new(structure, data, [*covariates, *named])
    missing = check(structure, dataset, dataset.chunks(), may_lack=outcomes)
    absent = {
        item: Table(item.name, np.full((dataset.length(item.within), *item.shape), np.nan), 0, True)
        for item in outcomes
        if item not in dataset.tables
    }
    # New groups repeat these observations, and should have them in the order given.
    members = {
        axis: replace(x, order=np.argsort(x.codes, kind="stable"))
        for axis, x in dataset.members.items()
    }
    dataset = replace(dataset, tables=dataset.tables | absent, members=members)
    return Rows(dataset, missing | frozenset(absent))
