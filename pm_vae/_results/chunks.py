"""Rows in chunks of one size, ready for a kernel."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pm_vae._base import hashed
from pm_vae._data.batch import Batch, Room, fingerprints, padded, take, with_sizes
from pm_vae._data.dataset import Dataset
from pm_vae._data.rows import Rows
from pm_vae._graph.precision import Precision, of_values
from pm_vae._model.structure import Observations
from pm_vae._results.refiner import Refiner
from pm_vae._variational.fit import Fit

_STEPS_FOR_UNLIKE_ROWS = 400


@dataclass
class Chunk:
    """Some rows, filled up to the kernel's size, with a random key for each."""

    rows: slice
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
        return len(self) if within is None else int(np.sum(self.values[within.index] >= 0))


def _unlike_training(fit: Fit, values: Batch, n_rows: int) -> np.ndarray:
    """The rows for which an encoder's answer would be a guess."""
    program, unlike = fit.program, np.zeros(n_rows, bool)
    if len(program.solved) == len(program.local_qs):
        return unlike
    for item, x in with_sizes(values, n_rows).items():
        if item not in fit.structure.fit_inputs or not len(x):
            continue
        if (extent := fit.origin.extents.get(item.name)) is None:
            found = np.isnan(x).reshape(len(x), -1).any(axis=1) & (item not in program.masked)
        else:
            found = extent.has_new_holes(x)
            # A q that the user wrote may be a formula that holds everywhere.
            found |= False if fit.structure.written_q else extent.is_far(x)
        if item.within and not item.is_index:
            found = values[item.within.index][found].astype(int)
        unlike[found] = True
    return unlike


def even_size(n_rows: int, most: int) -> int:
    """The size of the fewest equal chunks of at most that many rows."""
    return math.ceil(n_rows / math.ceil(n_rows / max(most, 1)))


def _usual_room(fit: Fit, size: int) -> Room:
    axes = fit.structure.observations
    return {axis: math.ceil(1.1 * size * fit.program.usual_size(axis)) + 8 for axis in axes}


def parts(fit: Fit, dataset: Dataset, size: int) -> Iterator[slice]:
    """At most `size` rows each, and but for a single large group no more than the usual room."""
    room, start = _usual_room(fit, size), 0
    before = {axis: np.r_[0, np.cumsum(dataset.sizes(axis))] for axis in room}
    while start < len(dataset):
        ends = (np.searchsorted(x, x[start] + room[a], "right") - 1 for a, x in before.items())
        stop = max(start + 1, int(min([start + size, len(dataset), *ends])))
        yield slice(start, stop)
        start = stop


def filled(fit: Fit, values: Batch, places: np.ndarray, size: int) -> Batch:
    """Some rows of a batch, filled up to one of few shapes, since each has to be compiled."""
    batch, room = take(fit.structure, values, places), _usual_room(fit, size)
    again = np.arange(size) % len(places)
    batch = {item: x if item.within else x[again] for item, x in batch.items()}
    while any(len(batch[axis.index]) > length for axis, length in room.items()):
        room = {axis: 4 * length for axis, length in room.items()}
    return {item: x[0] for item, x in padded(batch, 1, size, room).items()}


def some_rows(fit: Fit, chunk: Chunk, places: np.ndarray, size: int) -> Chunk:
    """Some rows of a chunk, as refined there, for a kernel of another size."""
    again, values = np.resize(places, size), filled(fit, chunk.values, places, size)
    offsets = [x[again] for x in chunk.offsets]
    return Chunk(slice(0, len(places)), values, chunk.keys[again], chunk.precision, offsets)


def chunks(
    fit: Fit, rows: Rows, size: int, seed: int, refine: int | None = None
) -> Iterator[Chunk]:
    """A row's noise follows from its contents, so it scores the same wherever it stands.

    Repeats of a row are told apart by their count, which keeps their errors independent.
    `refine` steps optimize every row's q. By default only rows unlike the training rows get any.
    """
    dataset, inputs = rows.dataset, fit.structure.fit_inputs
    repeats: Counter[int] = Counter()
    for part in parts(fit, dataset, size):
        values, n_rows = dataset.read(part), part.stop - part.start
        precision = of_values(values.values())
        values = {item: np.asarray(x, "float64") for item, x in values.items()}
        prints = fingerprints(values, n_rows, inputs)
        if dataset.on_disk:
            counts = list(range(part.start, part.stop))  # a count per row would outgrow memory
        else:
            counts = []
            for fingerprint in prints.tolist():
                counts.append(repeats[fingerprint])
                repeats[fingerprint] += 1
        keys = np.resize(hashed.key(seed, prints, counts), size)
        chunk = Chunk(part, filled(fit, values, np.arange(n_rows), size), keys, precision)
        if refine != 0 and fit.structure.locals:
            chosen = np.ones(n_rows, bool) if refine else _unlike_training(fit, values, n_rows)
            if chosen.any():
                refiner = fit.compiled((Refiner, rows.missing), lambda: Refiner(fit, rows.missing))
                steps, places = refine or _STEPS_FOR_UNLIKE_ROWS, np.flatnonzero(chosen)
                read = partial(filled, fit, values)
                chunk.offsets = refiner(fit, read, keys, places, steps, seed, precision)
        yield chunk
