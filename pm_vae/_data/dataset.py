"""The rows that a model is fitted on or asked about: one table for each of its inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae import _noise
from pm_vae._data.table import Table, as_pandas, can_match, coded, has_labels
from pm_vae._model.structure import Input, Structure
from pm_vae._validate import quoted, warn

Batch = dict[Input, np.ndarray]


@dataclass(frozen=True)
class Dataset:
    tables: dict[Input, Table]
    n_rows: int
    index: Any = None
    # The rows of the tables that belong to this set, where not all do.
    subset: np.ndarray | None = None

    def __len__(self) -> int:
        return self.n_rows

    @property
    def on_disk(self) -> bool:
        return any(table.on_disk for table in self.tables.values())

    @property
    def is_borrowed(self) -> bool:
        return any(table.is_borrowed for table in self.tables.values())

    def copied(self) -> "Dataset":
        return replace(self, tables={item: table.copied() for item, table in self.tables.items()})

    @property
    def row_size(self) -> int:
        return max(1, sum(math.prod(item.shape) for item in self.tables))

    def select(self, rows: np.ndarray) -> "Dataset":
        index = rows if self.index is None else self.index[rows]
        subset = rows if self.subset is None else self.subset[rows]
        return replace(self, n_rows=len(rows), index=index, subset=subset)

    def raw(self, rows: np.ndarray | slice) -> Batch:
        stored = rows if self.subset is None else self.subset[rows]
        return {item: table.raw(stored) for item, table in self.tables.items()}

    def observe(self, raw: Batch, keys: np.ndarray) -> Batch:
        return {item: self.tables[item].observe(block, keys) for item, block in raw.items()}

    def read(self, rows: np.ndarray | slice) -> Batch:
        """Rows as the model sees them outside training."""
        numbers = np.arange(*rows.indices(self.n_rows)) if isinstance(rows, slice) else rows
        stored = numbers if self.subset is None else self.subset[numbers]
        return self.observe(self.raw(rows), _noise.key("fixed", stored))

    def chunks(self, size: int | None = None) -> Iterator[slice]:
        size = size or max(1, 2**21 // self.row_size)
        for start in range(0, self.n_rows, size):
            yield slice(start, min(start + size, self.n_rows))


def _by_name(data: Any, structure: Structure, needed: Sequence[Input]) -> dict[Input, Any]:
    keys = {key: item for item in structure.inputs for key in item.keys}
    frame = as_pandas(data)
    if isinstance(frame, pd.DataFrame) and all(
        not item.shape and set(item.keys) & set(frame.columns) for item in needed
    ):
        data = {key: frame[key] for key in frame.columns if key in keys}
    if not isinstance(data, Mapping):
        named = [item for item in needed if item.keys]
        if len(named) != 1:
            raise ValueError(
                f"The model has the per-row inputs {quoted([item.name for item in named])}, so "
                "one array is ambiguous. Pass a dict with an array for each."
            )
        return {named[0]: data}
    found: dict[Input, Any] = {}
    for key, values in data.items():
        name = getattr(key, "name", key)
        if name not in keys:
            if isinstance(data, xr.Dataset):
                continue
            raise ValueError(
                f"{name!r} is not a per-row input of the model. Use {quoted(keys)}; data that is "
                "not per row is fixed when the fit starts."
            )
        if found.setdefault(keys[name], values) is not values:
            raise ValueError(
                f"{quoted(keys[name].keys)} name the same data. Pass only one of them."
            )
    return found


def _table(item: Input, values: Any, structure: Structure) -> Table:
    if item.categories is not None:
        values = coded(item.name, values, item.categories)
    if isinstance(values, xr.DataArray) and set(item.dims) < set(values.dims):
        return Table(item.name, values.transpose(..., *item.dims))
    return Table(item.name, values, item.axis)


def bind(structure: Structure, data: Any, needed: Sequence[Input]) -> Dataset:
    """Match `data`, in any form that `data=` takes, to the inputs. None means the model's own."""
    if data is None:
        given = {item: item.values for item in structure.inputs if item.values is not None}
    else:
        given = _by_name(data, structure, needed)
    tables = {item: _table(item, values, structure) for item, values in given.items()}
    for item in needed:
        if item in tables:
            continue
        if not item.keys:
            raise ValueError(
                f"The model or local_rv holds a plain array of shape {np.shape(item.values)} with "
                "one entry per row, which other data cannot replace. Wrap it in pm.Data, and pass "
                "its new values by name."
            )
        raise ValueError(
            f"There is no data for {item.name!r}. Pass a dict with an array for each of "
            f"{quoted([item.name for item in needed])}."
        )
    lengths = {item.name: len(table) for item, table in tables.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The inputs differ in their number of rows: {lengths}. Make them equal.")

    n_rows = next(iter(lengths.values()), 1)
    labelled = [table for table in tables.values() if table.index is not None]
    for table in labelled[1:]:
        if not table.index.equals(labelled[0].index):  # type: ignore[union-attr]
            raise ValueError(
                f"The row labels of {table.name!r} and {labelled[0].name!r} differ, so their rows "
                "may not match. Align them with .loc or .reindex, or pass plain arrays."
            )
    index: Any = labelled[0].index if labelled else None
    if data is None and index is None:
        index = structure.coords.get(structure.row_dim)
    tables = {
        item: table.conform(item.shape, item.dims, structure.coords)
        for item, table in tables.items()
    }
    return Dataset(tables, n_rows, index if index is not None and len(index) == n_rows else None)


def column_labels(dataset: Dataset, structure: Structure) -> dict[str, np.ndarray]:
    """The labels that the data gives to dimensions which the model left without."""
    return {
        dim: np.asarray(table.labels[axis])
        for item, table in dataset.tables.items()
        for axis, dim in enumerate(item.dims, start=1)
        if len(table.labels.get(axis, ())) == item.shape[axis - 1]
        if not has_labels(known := structure.coords.get(dim))
        if not can_match(table.labels[axis], known)
    }


def bind_new(structure: Structure, data: Any, needed: Sequence[Input]) -> Dataset:
    """`bind` for rows beside those of the fit, whose column labels it is too late to learn."""
    dataset = bind(structure, data, needed)
    for dim, labels in column_labels(dataset, structure).items():
        if len(labels) > 1 and has_labels(labels):
            warn(
                f"These rows have the columns {quoted(labels.tolist(), 4)}, but the fit never saw "
                f"labels along {dim!r}, so it takes them by position. Check their order, or fit "
                "with data=frame, pv.Data or coords; pm.Data drops a frame's labels."
            )
    return dataset
