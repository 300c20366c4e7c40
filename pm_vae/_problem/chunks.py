"""Rows in chunks of one size, ready for a compiled kernel, each with a random key of its own."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pm_vae._base import hashed
from pm_vae._data.batch import Batch, Capacity, fingerprints, padded, take
from pm_vae._data.dataset import Dataset
from pm_vae._data.rows import Rows
from pm_vae._graph.precision import Precision, of_values
from pm_vae._model.structure import Observations, Structure
from pm_vae._problem.scaling import Scaling

# A chunk of groups has capacity for this multiple of their usual observations, and this many more.
_SPARE_FACTOR = 1.1
_SPARE_OBSERVATIONS = 8
# For a very large group the capacity grows by this factor, since each size has to be compiled.
_GROWTH = 4


@dataclass
class Chunk:
    rows: slice
    # The rows as they are, and filled up to the kernel's size.
    unfilled: Batch
    values: Batch
    keys: np.ndarray
    # What the size of these rows' numbers calls for.
    precision: Precision
    # By which each parameter of each row's q has been refined, if any has.
    offsets: Sequence[np.ndarray] = ()

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start

    def length(self, within: Observations | None) -> int:
        """How many rows, or observations, come before the filling."""
        return len(self) if within is None else len(self.unfilled[within.index])


def even_size(n_rows: int, most: int) -> int:
    """The size of the fewest equal chunks of at most that many rows."""
    return math.ceil(n_rows / math.ceil(n_rows / max(most, 1)))


@dataclass(frozen=True)
class Chunker:
    """It cuts rows into chunks of `size`."""

    structure: Structure
    scaling: Scaling
    size: int

    @property
    def _capacity(self) -> Capacity:
        usual = {axis: self.scaling.usual_size(axis) for axis in self.structure.observations}
        return {
            axis: math.ceil(_SPARE_FACTOR * self.size * per_group) + _SPARE_OBSERVATIONS
            for axis, per_group in usual.items()
        }

    def _parts(self, dataset: Dataset) -> Iterator[slice]:
        """Runs of rows that fit into the usual capacity, unless a single group does not."""
        capacity, start = self._capacity, 0
        before = {axis: np.r_[0, np.cumsum(dataset.sizes(axis))] for axis in capacity}
        while start < len(dataset):
            stop = min(start + self.size, len(dataset))
            for axis, totals in before.items():
                fitting = np.searchsorted(totals, totals[start] + capacity[axis], "right") - 1
                stop = min(stop, int(fitting))
            stop = max(stop, start + 1)
            yield slice(start, stop)
            start = stop

    def _filled(self, batch: Batch, n_rows: int) -> Batch:
        capacity, again = self._capacity, np.arange(self.size) % n_rows
        batch = {item: x if item.within else x[again] for item, x in batch.items()}
        while any(len(batch[axis.index]) > length for axis, length in capacity.items()):
            capacity = {axis: _GROWTH * length for axis, length in capacity.items()}
        return {item: x[0] for item, x in padded(batch, 1, self.size, capacity).items()}

    def part_of(self, chunk: Chunk, places: np.ndarray) -> Chunk:
        """Some rows of a chunk of any size, with the keys and offsets that they have there."""
        again, batch = np.resize(places, self.size), take(self.structure, chunk.unfilled, places)
        values, offsets = self._filled(batch, len(places)), [x[again] for x in chunk.offsets]
        rows = slice(0, len(places))
        return Chunk(rows, batch, values, chunk.keys[again], chunk.precision, offsets)

    def __call__(self, rows: Rows, seed: int) -> Iterator[Chunk]:
        """A row's noise follows from its contents, so it scores the same wherever it stands.

        Repeats of a row are told apart by their count, which keeps their errors independent.
        """
        dataset, repeats = rows.dataset, Counter[int]()
        for part in self._parts(dataset):
            raw, n_rows = dataset.read(part), part.stop - part.start
            batch = {item: np.asarray(x, "float64") for item, x in raw.items()}
            prints = fingerprints(batch, n_rows, self.structure.fit_inputs)
            if dataset.on_disk:
                # A count for each distinct row would outgrow memory.
                counts = list(range(part.start, part.stop))
            else:
                counts = []
                for fingerprint in prints.tolist():
                    counts.append(repeats[fingerprint])
                    repeats[fingerprint] += 1
            keys = np.resize(hashed.key(seed, prints, counts), self.size)
            yield Chunk(part, batch, self._filled(batch, n_rows), keys, of_values(raw.values()))
