"""Checked rows, and their division into those that train a fit and those that are held out."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pm_vae._base import hashed
from pm_vae._data.dataset import Dataset
from pm_vae._model.structure import Input


@dataclass(frozen=True)
class Rows:
    """Checked data, and which of its inputs have missing cells."""

    dataset: Dataset
    missing: frozenset[Input]

    def __len__(self) -> int:
        return len(self.dataset)

    def select(self, positions: np.ndarray) -> "Rows":
        return Rows(self.dataset.select(positions), self.missing)

    def spread(self, most: int) -> "Rows":
        """At most that many of the rows, evenly spaced."""
        if len(self) <= most:
            return self
        return self.select(np.linspace(0, len(self) - 1, most).astype(int))

    @cached_property
    def fingerprint(self) -> int:
        """Of the contents, however they are held. A file is read only in part."""
        dataset, result = self.dataset, len(self)
        chunks = list(dataset.chunks())
        for rows in chunks[:: max(1, len(chunks) // 16) if dataset.on_disk else 1]:
            for _, values in sorted(dataset.raw(rows).items(), key=lambda pair: pair[0].name):
                result = zlib.crc32(hashed.fingerprints(values).tobytes(), result)
        return result


@dataclass
class Split:
    # The rows in the model or in `data=`, of which `validation` may be a part.
    given: Rows
    train: Rows
    validation: Rows | None

    def __post_init__(self) -> None:
        self._seen = self._spot_check()

    def _spot_check(self) -> list[int]:
        parts = filter(None, [self.given, self.validation])
        # A copy, since rows remember their fingerprint.
        return [replace(rows.spread(64)).fingerprint for rows in parts if rows.dataset.is_borrowed]

    def require_unchanged(self) -> None:
        """Rows that were too large to copy are still the caller's, who may have edited them."""
        if self._spot_check() != self._seen:
            raise ValueError(
                "The array or file that holds this fit's rows has changed since the fit began. "
                "Undo the change, or pass the rows that you mean as data=."
            )
