"""Arrays for some rows. Where the rows are groups, some arrays hold their observations."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from pm_vae._base import hashed
from pm_vae._model.structure import Input, Observations, Structure

Batch = dict[Input, np.ndarray]
# The capacity of a batch: how many observations it holds on each axis.
Capacity = Mapping[Observations, int]
K = TypeVar("K")


def count(batch: Batch) -> int:
    """The number of rows, as far as the arrays show it."""
    lengths = [len(x) for item, x in batch.items() if not item.within]
    indices = [x for item, x in batch.items() if item.is_index]
    if not lengths:
        lengths = [x.max(initial=0) + 1 for x in indices]
    return int(max([1, *lengths]))


def sizes(index: np.ndarray, n_rows: int) -> np.ndarray:
    return np.bincount(index[index >= 0].astype(int), minlength=n_rows)


def rows_with(flags: np.ndarray, item: Input, batch: Batch, n_rows: int) -> np.ndarray:
    """Whether each row has a flag in any cell of an input, or of its observations."""
    is_flagged = np.asarray(flags.any(axis=tuple(range(1, flags.ndim))))
    if item.within is None:
        return is_flagged
    return sizes(batch[item.within.index][is_flagged], n_rows) > 0


def with_sizes(batch: Batch, n_rows: int) -> Batch:
    """The batch with the size of each group in place of each index."""
    return {item: sizes(x, n_rows) * 1.0 if item.is_index else x for item, x in batch.items()}


def runs(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions in some runs, one run after another, and the number of each one's run."""
    numbers = np.repeat(np.arange(len(lengths)), lengths)
    return np.arange(len(numbers)) + (starts - np.cumsum(lengths) + lengths)[numbers], numbers


def take(structure: Structure, arrays: Mapping[K, np.ndarray], rows: np.ndarray) -> dict:
    """Some rows of a batch, with their observations. The keys may be placeholders too."""
    within = structure.within
    places = {}
    indices = {}
    for axis in structure.observations:
        for key in arrays:
            if key not in (axis.index, axis.index.variable):
                continue
            lengths = sizes(arrays[key], int(rows.max()) + 1)
            places[axis], index = runs((np.cumsum(lengths) - lengths)[rows], lengths[rows])
            indices[key] = index.astype("float64")
    return {
        key: x[places[within[key]] if key in within else rows] for key, x in arrays.items()
    } | indices


def _example(item: Input) -> np.ndarray:
    """An entry to fill up a batch that has none of its own."""
    is_plain = isinstance(item.values, np.ndarray) and item.values.dtype.kind in "buif"
    first = np.take(item.values, 0, item.axis) if is_plain else np.zeros(item.shape)
    return np.nan_to_num(np.resize(first, (1, *item.shape)))


def padded(batch: Batch, n_batches: int, n_rows: int, capacity: Capacity) -> Batch:
    """Consecutive batches of `n_rows` along a new first axis, with observations up to capacity.

    The filling repeats a batch's own observations, so that it is finite wherever they are.
    """
    found = {i: x.reshape(n_batches, n_rows, *i.shape) for i, x in batch.items() if not i.within}
    for axis, length in capacity.items():
        numbers, rows = np.divmod(batch[axis.index].astype(int), n_rows)
        totals = np.bincount(numbers, minlength=n_batches)[:, None]
        starts = np.cumsum(totals)[:, None] - totals
        slots = np.arange(length)
        places = np.where(totals > 0, starts + slots % np.maximum(totals, 1), len(rows))
        for item in batch:
            if item.within is axis and not item.is_index:
                found[item] = np.concatenate([batch[item], _example(item)])[places]
        owners = np.append(rows, 0)[places]
        found[axis.index] = np.where(slots < totals, owners, -1.0 - owners)
    return found


def _fingerprints(item: Input, values: np.ndarray) -> np.ndarray:
    """Padding leaves the key of a series as it is."""
    if not item.time_axis:
        return hashed.fingerprints(values)
    steps = np.moveaxis(values, item.time_axis, 1).reshape(
        len(values), values.shape[item.time_axis], -1
    )
    keys = hashed.fingerprints(steps.reshape(-1, steps.shape[2])).reshape(steps.shape[:2])
    keys = hashed.key(keys, np.arange(steps.shape[1]))
    return np.sum(keys, axis=1, where=~np.isnan(steps).all(axis=2))


def fingerprints(batch: Batch, n_rows: int, inputs: Sequence[Input]) -> np.ndarray:
    """A key for each row from its contents, whatever the order of its observations."""
    items = [item for item in inputs if item in batch]
    parts = [_fingerprints(item, batch[item]) for item in items if not item.within]
    indices = [item for item in items if item.is_index]
    for index in indices:
        own = [batch[item] for item in items if item.within is index.within and item is not index]
        keys = hashed.key(np.zeros(len(batch[index]), int), *map(hashed.fingerprints, own))
        parts.append(np.zeros(n_rows, "uint64"))
        np.add.at(parts[-1], batch[index].astype(int), keys)
    return hashed.key(np.zeros(n_rows, int), *parts)
