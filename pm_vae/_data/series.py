"""The steps of rows that are series: where each ends, and the same rows with more or fewer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset
from pm_vae._data.rows import Rows
from pm_vae._model.series import outcomes
from pm_vae._model.structure import Input, Structure


def any_in_step(flags: np.ndarray, axis: int) -> np.ndarray:
    """By (row, step), whether any of its cells has a flag."""
    return np.asarray(flags.any(axis=tuple(i for i in range(1, flags.ndim) if i != axis)))


def seen_steps(structure: Structure, batch: Batch) -> np.ndarray:
    """By (row, step), whether anything is observed there."""
    given = [item for item in outcomes(structure) if item in batch]
    flags = [any_in_step(~np.isnan(batch[item]), item.time_axis) for item in given]
    n_rows = len(next(iter(batch.values())))
    return np.any([np.zeros((n_rows, structure.n_steps), bool), *flags], axis=0)


def lengths_in(structure: Structure, batch: Batch) -> np.ndarray:
    """A series ends at the last step where anything is observed."""
    return (seen_steps(structure, batch) * np.arange(1, structure.n_steps + 1)).max(axis=1)


def lengths_of(structure: Structure, dataset: Dataset) -> np.ndarray:
    return np.concatenate([lengths_in(structure, dataset.raw(part)) for part in dataset.chunks()])


def n_steps_of(rows: Rows) -> int | None:
    """The length that some rows were read with."""
    timed = (item for item in rows.dataset.tables if item.time_axis)
    return next((item.shape[item.time_axis - 1] for item in timed), None)


def along_steps(flags: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """An array by (row, step), such that it broadcasts against one with its steps on that axis."""
    return np.expand_dims(flags, tuple(i for i in range(1, ndim) if i != axis))


def as_steps(item: Input, values: np.ndarray) -> np.ndarray:
    """An input's steps as rows of their own, without those that hold nothing."""
    moved = np.moveaxis(values, item.time_axis, 1)
    return moved[any_in_step(~np.isnan(moved), 1)]


def for_inputs(rows: Rows, inputs: Sequence[Input]) -> Rows:
    """The same rows for the same model at another length: cut short, or padded with NaN."""
    new: Mapping[str, Input] = {item.name: item for item in inputs}
    dataset, tables = rows.dataset, {}
    missing = {new[item.name] for item in rows.missing}
    for old, table in dataset.tables.items():
        item = new[old.name]
        tables[item] = table.with_shape(item.shape)
        if item.shape > old.shape:
            missing.add(item)
    frames = {
        new[x.name]: frame for x, frame in dataset.frames.items() if new[x.name].shape == x.shape
    }
    return Rows(replace(dataset, tables=tables, frames=frames), frozenset(missing))
