"""What the training rows looked like, so that rows which an encoder never met can be told."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pm_vae._base.validate import quoted, warn
from pm_vae._data.batch import Batch
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Input, Structure


@dataclass(frozen=True)
class _Novelty:
    """When a new row counts as unlike the training rows."""

    # An encoder learns to do without a cell that is missing in this many rows, or in this share.
    often_missing_rows: int = 10
    often_missing_share: float = 0.02
    # A row may lack this many times the cells that any training row lacked.
    missing_cells_ratio: float = 1.25
    # A cell is a little out if it lies this near an end of the widened range, as a share of that.
    # It is then a tenth of the training range beyond the training values.
    margin: float = 0.3
    # One such cell may be chance, but not this share of a row's cells.
    share_of_cells: float = 0.1


_NOVELTY = _Novelty()


class Extent(NamedTuple):
    """What one input held in training. The first three fields have the shape of a row."""

    # The range of each cell, widened by its own length on each side.
    low: np.ndarray
    high: np.ndarray
    # The cells that were missing often enough to learn from.
    often_missing: np.ndarray
    most_missing: int

    @classmethod
    def of(cls, values: np.ndarray) -> "Extent":
        if not len(values):
            values = np.full((1, *values.shape[1:]), np.nan)
        missing = np.isnan(values)
        finite = np.isfinite(values)
        low = np.min(values, axis=0, where=finite, initial=np.inf)
        high = np.max(values, axis=0, where=finite, initial=-np.inf)
        span = np.maximum(high - low, 0)
        seen = values[finite]
        if seen.size and seen.min() >= 0 and (seen.max() <= 1 or np.all(seen == np.floor(seen))):
            # Pixels and counts have one unit, so a cell that was always 0 may well be more.
            span = np.maximum(np.ptp(seen), 1)
        enough = min(_NOVELTY.often_missing_rows, _NOVELTY.often_missing_share * len(values))
        often = missing.sum(axis=0) >= enough
        most = int(missing.reshape(len(values), -1).sum(axis=1).max())
        return cls(np.asarray(low - span), np.asarray(high + span), np.asarray(often), most)

    def joined(self, other: "Extent") -> "Extent":
        """The extent of both sets of rows, each of which lies in the middle third of its range."""
        with np.errstate(invalid="ignore"):  # a cell that was never observed has no range
            low = np.fmin(*((2 * x.low + x.high) / 3 for x in (self, other)))
            high = np.fmax(*((x.low + 2 * x.high) / 3 for x in (self, other)))
        return Extent(
            np.where(np.isnan(low), np.inf, 2 * low - high),
            np.where(np.isnan(low), -np.inf, 2 * high - low),
            np.asarray(self.often_missing | other.often_missing),
            max(self.most_missing, other.most_missing),
        )

    def has_new_holes(self, values: np.ndarray) -> np.ndarray:
        missing = np.isnan(values).reshape(len(values), -1)
        is_rare = (missing & ~self.often_missing.ravel()).any(axis=1)
        return is_rare | (missing.sum(axis=1) > _NOVELTY.missing_cells_ratio * self.most_missing)

    def is_far(self, values: np.ndarray) -> np.ndarray:
        """Whether each row is far out in any cell, or a little out in many of them."""
        with np.errstate(invalid="ignore"):  # a cell that was never observed has no range
            beyond = np.maximum(self.low - values, values - self.high)
            beyond = np.where(np.isfinite(values), beyond, -np.inf)
            is_out = beyond > -_NOVELTY.margin * (self.high - self.low)
        far, out = (x.reshape(len(values), -1) for x in (beyond > 0, is_out))
        return far.any(axis=1) | (out.mean(axis=1) >= _NOVELTY.share_of_cells)


def _empty_cells(item: Input, values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isnan(values).all(axis=(0, item.time_axis) if item.time_axis else 0))


def warn_of_empty_columns(structure: Structure, rows: Rows, sample: Batch) -> None:
    empty: dict[Input, np.ndarray] = {
        item: _empty_cells(item, sample[item]) for item in rows.missing
    }
    for part in rows.dataset.chunks():
        empty = {item: cells for item, cells in empty.items() if cells.any()}
        if not empty:
            return
        block = rows.dataset.raw(part)
        empty = {item: cells & _empty_cells(item, block[item]) for item, cells in empty.items()}
    for item, cells in empty.items():
        axes = [structure.coords.get(dim, range(n)) for dim, n in zip(item.dims, item.shape)]
        axes = [labels for axis, labels in enumerate(axes, start=1) if axis != item.time_axis]
        places = [[axis[i] for axis, i in zip(axes, cell)] for cell in np.argwhere(cells)]
        names = [", ".join(map(str, place)) for place in places]
        if names:
            where = f" in column {quoted(names)}" if axes else ""
            warn(
                f"{item.name!r} has nothing observed{where}, so what the fit says there comes from "
                "its priors and starting values alone. Drop it."
            )
