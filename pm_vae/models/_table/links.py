"""Strong links: a category that fixes another column, or nearly so.

A continuous latent cannot keep such pairs apart, since some of its values lie between them.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

import numpy as np

from pm_vae._data.rounding import rounded
from pm_vae.models._table.columns import Column, is_number, levels_of, name_of
from pm_vae.models._table.knots import scores_at

# The share of a column's entropy, or of its scores' variance, that a category must explain in rows
# that are left out one at a time. Less will do if one of its levels leaves a number no choice.
_LEAST_SHARE, _LEAST_SHARE_OF_NUMBERS, _LEAST_SHARE_WITH_A_CONSTANT = 0.7, 0.85, 0.3
_FEWEST_ROWS = 30
# The rows with which each level is shrunk towards all of them. The first is chosen by the data.
_SHRINKING_ROWS = np.geomspace(1e-3, 100, 11)
_SHRINKING_ROWS_OF_A_SPREAD = 2
# Of the scores within a level.
_LEAST_SPREAD = 0.02
# A level that has one value in so many rows has no other.
_ROWS_OF_A_CONSTANT = 20


class AtLevel(TypedDict):
    """A column, in the rows that have one level of the category."""

    # For a column with levels, the log probability of each, by its text.
    logits: NotRequired[dict[str, float]]
    # For one of numbers, the mean and the sd of its scores, and any range of its own.
    mean: NotRequired[float]
    spread: NotRequired[float]
    range: NotRequired[list[float | None]]


# By the name of the category, that of the other column, and the text of the category's level.
Links = dict[str, dict[str, dict[str, AtLevel]]]
# The share that is explained, and the column at each level, or nothing for a weak link.
_Found = tuple[float, list[AtLevel]]


def _of_levels(codes: np.ndarray, size: int, child: Column, x: np.ndarray) -> _Found:
    counts = np.zeros((size, len(levels_of(child))))
    np.add.at(counts, (codes, x.astype(int)), 1)
    totals, base = counts.sum(axis=1, keepdims=True), (counts.sum(axis=0) + 0.5) / len(x)

    def loss(rows: float) -> float:
        others = np.maximum(counts - 1, 0) + rows * base
        return -np.sum(counts * np.log(others / (np.maximum(totals - 1, 0) + rows)))

    rows = min(_SHRINKING_ROWS, key=loss)
    entropy = -np.sum(counts * np.log(base))
    logits, names = np.log((counts + rows * base) / (totals + rows)), map(str, levels_of(child))
    texts = list(names)
    tables = [AtLevel(logits=dict(zip(texts, row.round(3).tolist()))) for row in logits]
    share = 1 - loss(rows) / entropy if entropy > 1 else 0.0
    return share, tables if share >= _LEAST_SHARE else []


def _ranges(codes: np.ndarray, child: Column, x: np.ndarray) -> dict[int, list[float | None]]:
    """The ranges of the levels that have one value, or of all where none overlaps another."""
    x = rounded(x, **child["rounding"])
    ends = {k: [x[codes == k].min(), x[codes == k].max()] for k in np.unique(codes).tolist()}
    if all(low == high for low, high in ends.values()):
        return ends
    order, sizes = sorted(ends, key=ends.__getitem__), np.bincount(codes)
    constant = {
        k: [a, b] for k, (a, b) in ends.items() if a == b and sizes[k] >= _ROWS_OF_A_CONSTANT
    }
    if not all(ends[a][1] < ends[b][0] for a, b in itertools.pairwise(order)):
        return constant
    # These are bands. The outer ones reach as far as the column does.
    ends[order[0]][0] = ends[order[-1]][1] = None
    return ends | constant


def _of_numbers(codes: np.ndarray, size: int, child: Column, x: np.ndarray) -> _Found:
    scores = scores_at(child["knots"], x)
    centre, sizes = scores.mean(), np.bincount(codes, minlength=size)
    sums = np.bincount(codes, scores - centre, size)

    def loss(rows: float) -> float:
        others = (sums[codes] - (scores - centre)) / (sizes[codes] - 1 + rows)
        return np.mean((scores - centre - others) ** 2)

    rows = min(_SHRINKING_ROWS, key=loss)
    share = 1 - loss(rows) / scores.var() if np.ptp(scores) else 0.0
    ranges = _ranges(codes, child, x) if share >= _LEAST_SHARE_WITH_A_CONSTANT else {}
    if share < _LEAST_SHARE_OF_NUMBERS and not ranges:
        return share, []
    means = centre + sums / (sizes + rows)
    squares = np.bincount(codes, (scores - means[codes]) ** 2, size)
    extra = _SHRINKING_ROWS_OF_A_SPREAD
    variances = (squares + extra * loss(rows)) / (np.maximum(sizes - 1, 0) + extra)
    spreads = np.sqrt(np.where(sizes, variances, scores.var())).clip(_LEAST_SPREAD)
    found = [AtLevel(mean=mean, spread=spread) for mean, spread in zip(means, spreads)]
    for k, own in ranges.items():
        found[k]["range"] = own
    return share, found


def _link(parent: Column, child: Column, values: Mapping[str, np.ndarray]) -> _Found:
    codes, x = values[name_of(parent)], values[name_of(child)]
    both = ~(np.isnan(codes) | np.isnan(x))
    if both.sum() < _FEWEST_ROWS:
        return 0.0, []
    measure = _of_numbers if is_number(child) else _of_levels
    return measure(codes[both].astype(int), len(levels_of(parent)), child, x[both])


def links_in(columns: Sequence[Column], values: Mapping[str, np.ndarray]) -> Links:
    """Each column is in one link at most. The category that explains most is taken first."""
    strong: dict[str, dict[str, _Found]] = {}
    parents = {name_of(x): x for x in columns if not is_number(x)}
    for name, parent in parents.items():
        found = ((name_of(x), _link(parent, x, values)) for x in columns if x is not parent)
        strong[name] = {child: link for child, link in found if link[1]}
    links: Links = {}
    while any(strong.values()):
        name = max(strong, key=lambda x: sum(share**4 for share, _ in strong[x].values()))
        texts = list(map(str, levels_of(parents[name])))
        links[name] = {child: dict(zip(texts, x)) for child, (_, x) in strong[name].items()}
        taken = {name, *links[name]}
        strong = {
            parent: {child: x for child, x in children.items() if child not in taken}
            for parent, children in strong.items()
            if parent not in taken
        }
    return links


def by_level(parent: Column, rows: Mapping[str, AtLevel]) -> list[AtLevel]:
    return [rows.get(str(level), AtLevel()) for level in levels_of(parent)]


def centres_and_spreads(parent: Column, rows: Mapping[str, AtLevel]) -> np.ndarray:
    """Of a number's scores at each level."""
    return np.array([[x.get("mean", 0.0), x.get("spread", 1.0)] for x in by_level(parent, rows)]).T
