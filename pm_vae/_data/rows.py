"""Checked rows, and their division into those that train a fit and those that are held out."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pm_vae._base import hashed
from pm_vae._data.dataset import Dataset
from pm_vae._model.structure import Input

# The fingerprint of a file reads about this many chunks, so that its cost is bounded.
_FINGERPRINT_CHUNKS = 16
# This many rows are compared to tell whether the caller has edited an array.
_SPOT_CHECK_ROWS = 64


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
        """A hash of the contents, however they are held. A file is read only in part."""
        dataset = self.dataset
        result = len(self)
        chunks = list(dataset.chunks())
        if dataset.on_disk:
            chunks = chunks[:: max(1, len(chunks) // _FINGERPRINT_CHUNKS)]
        for rows in chunks:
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

    @property
    def sources(self) -> list[Rows]:
        """The rows as they were passed: those given, and any that came as `validation`."""
        is_apart = self.validation and len(self.train) == len(self.given)
        return [self.given, self.validation] if self.validation and is_apart else [self.given]

    def _spot_check(self) -> list[int]:
        parts = [
            rows for rows in (self.given, self.validation) if rows and rows.dataset.is_borrowed
        ]
        # Rows remember their fingerprint, so it is taken of a copy.
        return [replace(rows.spread(_SPOT_CHECK_ROWS)).fingerprint for rows in parts]

    def require_unchanged(self) -> None:
        """Rows that were too large to copy are still the caller's, who may have edited them."""
        if self._spot_check() != self._seen:
            raise ValueError(
                "The array or file that holds this fit's rows has changed since the fit began. "
                "Undo the change, or pass the rows that you mean as data=."
            )
