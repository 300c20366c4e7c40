"""Rows in chunks of one size, ready for a kernel."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pm_vae import _noise
from pm_vae._data.dataset import Batch
from pm_vae._data.rows import Rows
from pm_vae._fit import Fit
from pm_vae._graph.precision import Precision, of_values
from pm_vae._results.refiner import Refiner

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


def _unlike_training(fit: Fit, values: Batch, n_rows: int) -> np.ndarray:
    """The rows for which an encoder's answer would be a guess."""
    program, unlike = fit.program, np.zeros(n_rows, bool)
    for item in fit.structure.fit_inputs:
        if (extent := fit.origin.extents.get(item.name)) is None:
            unlike |= np.isnan(values[item]).reshape(n_rows, -1).any(axis=1) & (
                item not in program.masked
            )
            continue
        unlike |= extent.has_new_holes(values[item])
        # A q that the user wrote may be a formula that holds everywhere.
        if not fit.structure.written_q:
            unlike |= extent.is_far(values[item])
    return unlike


def chunks(
    fit: Fit, rows: Rows, size: int, seed: int, refine: int | None = None
) -> Iterator[Chunk]:
    """A row's noise follows from its contents, so it scores the same wherever it stands.

    Repeats of a row are told apart by their count, which keeps their errors independent.
    `refine` steps optimize every row's q. By default only rows unlike the training rows get any.
    """
    dataset, inputs = rows.dataset, fit.structure.fit_inputs
    repeats: Counter[int] = Counter()
    for part in dataset.chunks(size):
        values = dataset.read(part)
        precision = of_values(values.values())
        values = {item: np.asarray(x, "float64") for item, x in values.items()}
        prints = _noise.key(
            np.zeros(part.stop - part.start, int),
            *(_noise.fingerprints(values[item]) for item in inputs if item in values),
        )
        if dataset.on_disk:
            counts = list(range(part.start, part.stop))  # a count per row would outgrow memory
        else:
            counts = []
            for fingerprint in prints.tolist():
                counts.append(repeats[fingerprint])
                repeats[fingerprint] += 1
        filled = np.arange(size) % len(prints)
        keys = _noise.key(seed, prints, counts)[filled]
        chunk = Chunk(part, {item: x[filled] for item, x in values.items()}, keys, precision)
        if refine != 0 and fit.structure.locals:
            chosen = (
                np.ones(len(chunk), bool) if refine else _unlike_training(fit, values, len(chunk))
            )
            if chosen.any():
                refiner = fit.compiled((Refiner, rows.missing), lambda: Refiner(fit, rows.missing))
                steps, places = refine or _STEPS_FOR_UNLIKE_ROWS, np.flatnonzero(chosen)
                chunk.offsets = refiner(fit, chunk.values, keys, places, steps, seed, precision)
        yield chunk
