"""Matching data, in any form that `data=` takes, to a model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae._base.types import TableLike
from pm_vae._base.validate import quoted, warn
from pm_vae._data import annotated
from pm_vae._data.arrow import in_memory
from pm_vae._data.dataset import Dataset
from pm_vae._data.labels import can_match, coded, has_labels
from pm_vae._data.long import declared_groups, labelled_groups
from pm_vae._data.members import Members
from pm_vae._data.naming import by_input
from pm_vae._data.native import as_frame, as_pandas
from pm_vae._data.table import Table
from pm_vae._model.structure import Input, Structure


def _table(item: Input, values: TableLike, structure: Structure) -> Table:
    if annotated.is_anndata(values):
        values = annotated.matrix(item.name, values, item.source)
    if item.convert:
        values = item.convert(values)
    if item.categories is not None:
        values = coded(item.name, values, item.categories)
    if isinstance(values, xr.DataArray) and set(item.dims) < set(values.dims):
        return Table(item.name, values.transpose(..., *item.dims))
    if structure.observations and np.shape(values) == (0,):
        values = np.zeros((0, *item.shape))
    return Table(item.name, values, item.axis, may_be_empty=bool(structure.observations))


def _n_steps(item: Input, table: Table) -> int | None:
    """How many steps a table has for an input with steps, if its other axes are in place."""
    if not item.time_axis or len(table.shape) <= item.time_axis:
        return None
    return table.shape[item.time_axis]


def _conformed(item: Input, table: Table, structure: Structure) -> Table:
    """Series that are shorter than the model's are padded."""
    count = _n_steps(item, table)
    if count is None or count >= structure.n_steps:
        return table.conform(item.shape, item.dims, structure.coords)
    shape = tuple(count if i == item.time_axis else n for i, n in enumerate(item.shape, start=1))
    coords = {dim: x for dim, x in structure.coords.items() if dim != item.dims[item.time_axis - 1]}
    return table.conform(shape, item.dims, coords).with_shape(item.shape)


def n_steps_in(structure: Structure, data: object, needed: Sequence[Input]) -> int:
    """The most steps that any input has in `data`."""
    given = {item: x for item, x in by_input(data, structure, needed).items() if item.time_axis}
    counts = (_n_steps(item, _table(item, x, structure)) for item, x in given.items())
    return max(filter(None, counts), default=structure.n_steps)


def _shared_index(
    lengths: Mapping[str, int], indices: Mapping[str, pd.Index | None]
) -> pd.Index | None:
    """The row labels of some inputs that must have the same rows."""
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The inputs differ in their number of rows: {lengths}. Make them equal.")
    labelled = [(name, index) for name, index in indices.items() if index is not None]
    for name, index in labelled[1:]:
        if not index.equals(labelled[0][1]):
            raise ValueError(
                f"The row labels of {name!r} and {labelled[0][0]!r} differ, so their rows "
                "may not match. Align them with .loc or .reindex, or pass plain arrays."
            )
    return labelled[0][1] if labelled else None


def _grouped(
    structure: Structure,
    data: object,
    given: Mapping[Input, TableLike],
    tables: Mapping[Input, Table],
) -> Dataset:
    for table in tables.values():
        if table.binarize:
            raise ValueError(f"{table.name!r} is pv.Binarized, which groups lack. Threshold it.")
    own = {item: table for item, table in tables.items() if not item.within}
    if data is None:
        groups = declared_groups(structure, own)
    else:
        indices = {axis.index: given[axis.index] for axis in structure.observations}
        groups = labelled_groups(indices, own, isinstance(as_pandas(data), pd.DataFrame))
    found = {item: table.loaded() for item, table in groups.tables.items()}
    members = {}
    for axis, codes in groups.codes.items():
        long = {item: table for item, table in tables.items() if item.within is axis}
        index = given[axis.index]
        name = axis.index.name
        labels = _shared_index(
            {name: len(codes)} | {item.name: len(table) for item, table in long.items()},
            {name: index.index if isinstance(index, pd.Series) else None}
            | {item.name: table.index for item, table in long.items()},
        )
        if data is None and len(structure.coords.get(axis.dim, ())) == len(codes):
            labels = structure.coords[axis.dim]
        found |= {item: table.loaded() for item, table in long.items()}
        contents = [found[item] for item in structure.fit_inputs if item in long]
        members[axis] = Members.of(codes, groups.n_groups, contents, labels)
    return Dataset(found, groups.n_groups, groups.labels, members=members)


def bind(structure: Structure, data: object, needed: Sequence[Input]) -> Dataset:
    """Match `data`, in any form that `data=` takes, to the inputs. None means the model's own."""
    needed = list(dict.fromkeys([*(axis.index for axis in structure.observations), *needed]))
    if data is None:
        given = {item: item.values for item in structure.inputs if item.values is not None}
    else:
        # A group's observations may lie anywhere in a file.
        data = in_memory(data) if structure.observations else data
        given = by_input(data, structure, needed)
    tables = {i: _table(i, values, structure) for i, values in given.items() if not i.is_index}
    for item in needed:
        if item in given:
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
    n_rows = next(iter(lengths.values()), 1)
    index = None
    if not structure.observations:
        index = _shared_index(lengths, {item.name: table.index for item, table in tables.items()})
    if data is None and index is None:
        index = structure.coords.get(structure.row_dim)
    tables = {item: _conformed(item, table, structure) for item, table in tables.items()}
    if structure.observations:
        dataset = _grouped(structure, data, given, tables)
    else:
        dataset = Dataset(tables, n_rows, None if index is None or len(index) != n_rows else index)
    frames = {item: as_frame(item.source or item.name, as_pandas(x)) for item, x in given.items()}
    series = [x for item, x in given.items() if item.convert and isinstance(x, xr.DataArray)]
    return replace(
        dataset,
        long=series[0].attrs.get("frame") if series else None,
        columns=list(data.columns) if isinstance(data, pd.DataFrame) else [],
        frames={item: frame for item, frame in frames.items() if frame is not None},
        is_declared=data is None,
    )


def column_labels(dataset: Dataset, structure: Structure) -> dict[str, np.ndarray]:
    """The labels that the data gives to dimensions which the model left without."""
    found = {}
    for item, table in dataset.tables.items():
        for axis, dim in enumerate(item.dims, start=1):
            if len(table.labels.get(axis, ())) != item.shape[axis - 1]:
                continue
            known = structure.coords.get(dim)
            if not has_labels(known) and not can_match(table.labels[axis], known):
                found[dim] = np.asarray(table.labels[axis])
    return found


def bind_new(structure: Structure, data: object, needed: Sequence[Input]) -> Dataset:
    """Bind rows other than those of the fit, whose column labels it is too late to learn."""
    dataset = bind(structure, data, needed)
    for dim, labels in column_labels(dataset, structure).items():
        if len(labels) > 1 and has_labels(labels):
            warn(
                f"These rows have the columns {quoted(labels.tolist(), 4)}, but the fit never saw "
                f"labels along {dim!r}, so it takes them by position. Check their order, or fit "
                "with data=frame, pv.Data or coords; pm.Data drops a frame's labels."
            )
    return dataset
