"""The decoder's outputs for a column, and what each of a column's levels makes of them."""

import numpy as np

from pm_vae.models._table.columns import Column, is_number, levels_of

# The logit of a level that is never drawn lies so far below that of the nearest one that is.
_NEVER = 20.0
SLOTS = ["location", "spread"]


def slots_of(column: Column) -> list[str]:
    """The names of its outputs."""
    if column["kind"] == "category":
        return list(map(str, levels_of(column)))
    return SLOTS[:1] if column["kind"] == "boolean" else SLOTS


def shares_of(column: Column) -> np.ndarray:
    return np.array(column["counts"]) / np.sum(column["counts"])


def nearest_drawn(column: Column) -> np.ndarray:
    """For each level, the position of the nearest one that is drawn."""
    drawn = np.flatnonzero(column["counts"])
    return drawn[np.abs(np.arange(len(column["counts"]))[:, None] - drawn).argmin(axis=1)]


def penalties_of(column: Column) -> np.ndarray:
    return np.where(column["counts"], 0.0, -_NEVER)


def statistics_of(column: Column) -> np.ndarray:
    """By (level, output), the centred factor of each output in each level's logit.

    Ordered levels have adjacent-category logits, with one output for the level and one for how
    extreme it is. A category's outputs are its logits.
    """
    assert not is_number(column)
    shares = shares_of(column)
    if column["kind"] == "category":
        found = np.eye(len(shares))
    elif column["kind"] == "boolean":
        found = np.array([[0.0], [1.0]])
    else:
        ranks = np.cumsum(shares > 0)[nearest_drawn(column)]
        ranks = ranks - shares @ ranks
        scores = ranks / max(np.sqrt(shares @ ranks**2), 0.5)
        found = np.stack([scores, scores**2 / 4], axis=1)
    return found - shares @ found


def variances_of(column: Column) -> np.ndarray:
    return np.maximum(shares_of(column) @ statistics_of(column) ** 2, 1e-6)
