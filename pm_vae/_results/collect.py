"""Gathering results over chunks and draws, and labelling them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pm_vae._data.rows import Rows
from pm_vae._data.table import plain_labels
from pm_vae._model.structure import Input, Quantity, Structure

Outputs = dict[Any, np.ndarray]


def label(
    structure: Structure,
    variables: Mapping[str, tuple[Sequence[str], np.ndarray]],
    index: Any = None,
) -> xr.Dataset:
    """A dataset with the model's coords. `index` labels the rows; by default they count."""
    dataset = xr.Dataset({name: (tuple(dims), x) for name, (dims, x) in variables.items()})
    known = {**structure.coords, structure.row_dim: index}
    return dataset.assign_coords(
        {
            dim: np.arange(size) if known.get(str(dim)) is None else plain_labels(known[str(dim)])
            for dim, size in dataset.sizes.items()
        }
    )


def dims_of(structure: Structure, quantity: Quantity | Input) -> tuple[str, ...]:
    per_row = isinstance(quantity, Input) or quantity.per_row
    return (structure.row_dim,) * per_row + quantity.dims


def by_row(structure: Structure, arrays: Outputs, rows: Rows) -> xr.Dataset:
    """A dataset of one number for each row."""
    variables = {name: ([structure.row_dim], x) for name, x in arrays.items()}
    return label(structure, variables, rows.dataset.index)


class Collector:
    """Arrays for all rows, filled one chunk at a time."""

    def __init__(self, n_rows: int) -> None:
        self.n_rows = n_rows
        self.arrays: Outputs = {}

    def __setitem__(self, rows: slice, outputs: Outputs) -> None:
        for name, values in outputs.items():
            if name not in self.arrays:
                self.arrays[name] = np.empty((self.n_rows, *values.shape[1:]), values.dtype)
            self.arrays[name][rows] = values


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
