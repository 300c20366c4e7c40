"""The rows of a fit: those that train it, and those that are held out."""

import numbers

import numpy as np

from pm_vae._base import hashed
from pm_vae._data.batch import fingerprints
from pm_vae._data.binding import bind_new, n_steps_in
from pm_vae._data.checks import check
from pm_vae._data.dataset import Dataset
from pm_vae._data.rows import Rows, Split
from pm_vae._model.structure import Structure
from pm_vae._problem.lengths import with_steps
from pm_vae._runners.base import Runner


def fraction_of(validation: object) -> float | None:
    if not isinstance(validation, numbers.Real):
        return None
    if not 0 < float(validation) < 1:
        raise ValueError(
            f"validation must be held-out data or a fraction between 0 and 1, not {validation!r}."
        )
    return float(validation)


def held_out_count(fraction: float | None, n_rows: int) -> int:
    return max(1, round(fraction * n_rows)) if fraction else 0


def _checked(structure: Structure, dataset: Dataset, runner: Runner) -> Rows:
    dataset = dataset.copied()
    own = list(dataset.chunks())[runner.process_index :: runner.n_processes]
    found = check(structure, dataset, own)
    flags = runner.gather(np.array([item in found for item in structure.inputs]))
    return Rows(dataset, frozenset(x for x, flag in zip(structure.inputs, flags.T) if flag.any()))


def _by_contents(structure: Structure, dataset: Dataset) -> np.ndarray:
    """An order of the groups that their labels have no say in."""
    prints = [
        fingerprints(dataset.raw(part), part.stop - part.start, structure.fit_inputs)
        for part in dataset.chunks()
    ]
    return np.argsort(np.concatenate(prints), kind="stable")


def split(
    structure: Structure, dataset: Dataset, validation: object, seed: int, runner: Runner
) -> Split:
    given = _checked(structure, dataset, runner)
    every = given.select(_by_contents(structure, dataset)) if dataset.members else given
    if validation is None:
        return Split(given, every, None)
    if (fraction := fraction_of(validation)) is None:
        if structure.series:
            n_steps = n_steps_in(structure, validation, structure.fit_inputs)
            structure = with_steps(structure, max(n_steps, structure.n_steps))
        held_out = bind_new(structure, validation, structure.fit_inputs)
        return Split(given, every, _checked(structure, held_out, runner))
    if dataset.on_disk:
        raise ValueError(
            "A fraction of rows on disk cannot be held out. Pass the held-out rows themselves as "
            "validation=."
        )
    count = held_out_count(fraction, len(dataset))
    if count >= len(dataset):
        raise ValueError(f"validation={fraction} leaves none of the {count} rows to fit. Lower it.")
    order = hashed.generator(seed, "validation").permutation(len(dataset))
    train, held = (every.select(np.sort(rows)) for rows in (order[count:], order[:count]))
    return Split(given, train, held)
