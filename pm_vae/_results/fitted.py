"""A fit as the functions that answer questions about it see it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pm_vae import _noise
from pm_vae._data.checks import check
from pm_vae._data.dataset import bind
from pm_vae._data.table import plain_labels
from pm_vae._model.structure import Input, Quantity, Structure
from pm_vae._q.program import Program
from pm_vae._results.evaluator import Evaluator, Outputs, Query, Rows
from pm_vae._training.settings import Settings


@dataclass
class Fitted:
    evaluator: Evaluator
    settings: Settings
    # The parameters' values, as the runner likes them.
    weights: list[Any]
    # All the rows that the fit was given, held-out ones too. A loaded fit may have none.
    own_rows: Rows | None
    n_train: int

    @property
    def program(self) -> Program:
        return self.evaluator.program

    @property
    def structure(self) -> Structure:
        return self.program.structure

    def seed(self, random_seed: Any) -> int:
        return self.settings.seed if random_seed is None else _noise.seed_from(random_seed)

    def rows(self, data: Any, needed: Sequence[Input] | None = None) -> Rows:
        if isinstance(data, Rows):
            return data
        if data is None:
            if self.own_rows is None:
                raise ValueError(
                    "This fit was loaded without its training data. Pass data= here or to pv.load."
                )
            return self.own_rows
        dataset = bind(
            self.structure, data, self.structure.fit_inputs if needed is None else needed
        )
        return Rows(dataset, check(self.structure, dataset, dataset.chunks()))

    def run(
        self, query: Query, rows: Rows, n_draws: int, seed: int, chunk_size: int | None = None
    ) -> Iterator[tuple[slice, Iterator[Outputs]]]:
        """For each chunk of rows, the query's outputs by (row, draw), a few draws at a time."""
        evaluator = self.evaluator
        kernel = evaluator.kernel(query, rows.missing, n_draws, chunk_size=chunk_size)
        for chunk in evaluator.chunks(rows, kernel.n_rows, seed):
            yield chunk.rows, evaluator.draws(kernel, self.weights, chunk, n_draws, seed)

    def means(
        self, query: Query, rows: Rows, n_draws: int, seed: int, chunk_size: int | None = None
    ) -> Outputs:
        """Each output's mean over draws, for every row."""
        result = Collector(len(rows))
        for part, draws in self.run(query, rows, n_draws, seed, chunk_size):
            result[part] = mean_of(draws)
        return result.arrays

    def label(
        self, variables: Mapping[str, tuple[Sequence[str], np.ndarray]], index: Any = None
    ) -> xr.Dataset:
        """A dataset with the model's coords. `index` labels the rows; by default they count."""
        dataset = xr.Dataset({name: (tuple(dims), x) for name, (dims, x) in variables.items()})
        known = {**self.structure.coords, self.structure.row_dim: index}
        return dataset.assign_coords(
            {
                dim: np.arange(size)
                if known.get(str(dim)) is None
                else plain_labels(known[str(dim)])
                for dim, size in dataset.sizes.items()
            }
        )

    def dims(self, quantity: Quantity | Input) -> tuple[str, ...]:
        per_row = isinstance(quantity, Input) or quantity.per_row
        return (self.structure.row_dim,) * per_row + quantity.dims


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
