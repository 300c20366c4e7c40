"""Chunks of rows for a fit's kernels, in which the rows that its encoder never met are refined."""

from collections.abc import Iterator

import numpy as np

from pm_vae._data.batch import with_sizes
from pm_vae._data.rows import Rows
from pm_vae._data.series import any_in_step, lengths_in
from pm_vae._model.structure import Input
from pm_vae._problem.chunks import Chunk, Chunker
from pm_vae._results.refiner import Refiner
from pm_vae._variational.fit import Fit

_STEPS_FOR_UNLIKE_ROWS = 400


def _has_odd_steps(fit: Fit, item: Input, values: np.ndarray, chunk: Chunk) -> np.ndarray:
    """Whether each series has a step that is far out, or a gap where training had no holes."""
    extent, steps = fit.origin.extents[item.name], np.moveaxis(values, item.time_axis, 1)
    is_odd = extent.is_far(steps.reshape(-1, *steps.shape[2:])).reshape(steps.shape[:2])
    if item not in fit.program.masked:
        is_live = np.arange(steps.shape[1]) < lengths_in(fit.structure, chunk.unfilled)[:, None]
        is_odd |= any_in_step(np.isnan(steps), 1) & is_live
    return np.asarray(is_odd.any(axis=1))


def _unlike_training(fit: Fit, chunk: Chunk) -> np.ndarray:
    """The rows for which an encoder's answer would be a guess."""
    program, unlike = fit.program, np.zeros(len(chunk), bool)
    if len(program.solved) == len(program.local_qs):
        return unlike
    for item, x in with_sizes(chunk.unfilled, len(chunk)).items():
        if item not in fit.structure.fit_inputs or not len(x):
            continue
        extent = fit.origin.extents[item.name]
        if item.time_axis:
            unlike |= _has_odd_steps(fit, item, x, chunk)
            continue
        found = extent.has_new_holes(x)
        # A q that the user wrote may be a formula that holds everywhere.
        if not fit.structure.written_q:
            found |= extent.is_far(x)
        if item.within and not item.is_index:
            found = chunk.unfilled[item.within.index][found].astype(int)
        unlike[found] = True
    return unlike


def chunks(
    fit: Fit, rows: Rows, size: int, seed: int, refine: int | None = None
) -> Iterator[Chunk]:
    """`refine` steps optimize the q of every row, and by default only that of an unusual row."""
    for chunk in Chunker(fit.structure, fit.program.scaling, size)(rows, seed):
        if refine != 0 and fit.structure.locals:
            chosen = np.ones(len(chunk), bool) if refine else _unlike_training(fit, chunk)
            if chosen.any():
                refiner = fit.compiled((Refiner, rows.missing), lambda: Refiner(fit, rows.missing))
                steps = refine or _STEPS_FOR_UNLIKE_ROWS
                chunk.offsets = refiner(fit, chunk, np.flatnonzero(chosen), steps, seed)
        yield chunk
