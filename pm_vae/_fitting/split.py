"""The rows of a fit: those that train it, and those that are held out."""

import numbers
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pm_vae import _noise
from pm_vae._data.checks import check
from pm_vae._data.dataset import Dataset, bind
from pm_vae._model.structure import Structure
from pm_vae._results.evaluator import Rows
from pm_vae._runners.base import Runner


@dataclass
class Split:
    # The rows in the model or in `data=`, of which `validation` may be a part.
    given: Rows
    train: Rows
    validation: Rows | None

    @cached_property
    def fingerprint(self) -> int:
        """Of the training rows, however they are held. A file is read only in part."""
        dataset, result = self.train.dataset, len(self.train)
        chunks = list(dataset.chunks())
        for rows in chunks[:: max(1, len(chunks) // 16) if dataset.on_disk else 1]:
            for _, values in sorted(dataset.raw(rows).items(), key=lambda pair: pair[0].name):
                result = zlib.crc32(_noise.fingerprints(values).tobytes(), result)
        return result


def share_of(validation: Any) -> float | None:
    if not isinstance(validation, numbers.Real):
        return None
    if not 0 < float(validation) < 1:
        raise ValueError(
            f"validation must be held-out data or a share between 0 and 1, not {validation!r}."
        )
    return float(validation)


def _checked(structure: Structure, dataset: Dataset, runner: Runner) -> Rows:
    own = list(dataset.chunks())[runner.process_index :: runner.n_processes]
    found = check(structure, dataset, own)
    flags = runner.gather(np.array([item in found for item in structure.inputs]))
    return Rows(dataset, frozenset(x for x, flag in zip(structure.inputs, flags.T) if flag.any()))


def split(
    structure: Structure, dataset: Dataset, validation: Any, seed: int, runner: Runner
) -> Split:
    given = _checked(structure, dataset, runner)
    if validation is None:
        return Split(given, given, None)
    if (share := share_of(validation)) is None:
        held_out = bind(structure, validation, structure.fit_inputs)
        return Split(given, given, _checked(structure, held_out, runner))
    if dataset.on_disk:
        raise ValueError(
            "A share of rows on disk cannot be held out. Pass the held-out rows themselves as "
            "validation=."
        )
    count = max(1, round(share * len(dataset)))
    if count >= len(dataset):
        raise ValueError(f"validation={share} leaves none of the {count} rows to fit. Lower it.")
    order = _noise.generator(seed, "validation").permutation(len(dataset))
    train, held = (dataset.select(np.sort(rows)) for rows in (order[count:], order[:count]))
    return Split(given, Rows(train, given.missing), Rows(held, given.missing))
