"""Gathering results over chunks and draws, and labelling them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pm_vae._data.dataset import Dataset
from pm_vae._data.labels import plain_labels
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Input, Observations, Quantity, Structure

Outputs = dict[Any, np.ndarray]


def label(
    structure: Structure,
    variables: Mapping[str, tuple[Sequence[str], np.ndarray]],
    data: Dataset | None = None,
) -> xr.Dataset:
    """A dataset with the model's coords. `data` labels the rows; by default they count."""
    dataset = xr.Dataset({name: (tuple(dims), x) for name, (dims, x) in variables.items()})
    if data and data.joined:
        # The observations that a group had in the fit were not asked about.
        asked = {axis.dim: slice(data.joined.given.length(axis)) for axis in structure.observations}
        dataset = dataset.isel(asked, missing_dims="ignore")
    varying = [structure.row_dim, *(axis.dim for axis in structure.observations)]
    known = structure.coords | dict.fromkeys(varying) | (data.labels(structure) if data else {})
    return dataset.assign_coords(
        {
            dim: np.arange(size) if known.get(str(dim)) is None else plain_labels(known[str(dim)])
            for dim, size in dataset.sizes.items()
        }
    )


def with_categories(structure: Structure, dataset: xr.Dataset) -> xr.Dataset:
    """With the labels of each observed variable's classes, where its data has any."""
    coords = {
        f"{site.name}_category": list(item.categories)
        for item in structure.inputs
        if not isinstance(item.categories, Mapping | None)
        for site in structure.observers(item)
        if dataset.sizes.get(f"{site.name}_category") == len(item.categories)
    }
    return dataset.assign_coords(coords)


def _has_rows(quantity: Quantity | Input) -> bool:
    return isinstance(quantity, Input) or quantity.per_row


def dims_of(structure: Structure, quantity: Quantity | Input) -> tuple[str, ...]:
    if not _has_rows(quantity):
        return quantity.dims
    return (quantity.within.dim if quantity.within else structure.row_dim, *quantity.dims)


def by_row(structure: Structure, arrays: Outputs, rows: Rows) -> xr.Dataset:
    """A dataset of one number for each row."""
    variables = {name: ([structure.row_dim], x) for name, x in arrays.items()}
    return label(structure, variables, rows.dataset)


def within_of(key: object) -> Observations | None:
    """An output runs over observations if its key, or the first part of that, does."""
    return getattr(key[0] if isinstance(key, tuple) else key, "within", None)


def shape_of(dataset: Dataset, quantity: Quantity | Input) -> tuple[int, ...]:
    if not _has_rows(quantity):
        return quantity.shape
    return (dataset.length(quantity.within), *quantity.shape)


class Collector:
    """Arrays for all rows, or for their observations, filled one chunk of rows at a time."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.arrays: Outputs = {}

    def __setitem__(self, rows: slice | np.ndarray, outputs: Outputs) -> None:
        for name, values in outputs.items():
            if name not in self.arrays:
                length = self.dataset.length(within_of(name))
                self.arrays[name] = np.empty((length, *values.shape[1:]), values.dtype)
            self.arrays[name][self.dataset.places(rows, within_of(name))] = values


def mean_of(draws: Iterator[Outputs]) -> Outputs:
    sums: dict[Any, Any] = {}
    count = 0
    for outputs in draws:
        count += next(iter(outputs.values())).shape[1]
        for name, values in outputs.items():
            sums[name] = sums.get(name, 0) + values.sum(axis=1, dtype="float64")
    return {name: total / count for name, total in sums.items()}


def all_of(draws: Iterator[Outputs]) -> Outputs:
    parts = list(draws)
    return {name: np.concatenate([part[name] for part in parts], axis=1) for name in parts[0]}
