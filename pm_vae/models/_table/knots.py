"""A column's normal scores as a broken line, with corners only where its values call for them."""

import heapq
import itertools
from typing import NamedTuple, TypedDict

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import norm

from pm_vae._graph.precision import LARGE

_MOST_SEGMENTS = 24
# A segment is split where its Kolmogorov-Smirnov statistic is above this.
_LEAST_MISFIT = 0.9
# A value with so many rows may be a spike. If all have as many on average, each is one.
_ROWS_OF_A_SPIKE = 3
# Beyond each end lie two segments, for new rows and for wider bounds. These are their widths, in
# units of the column's outermost unit of score, and their heights.
_TAIL_WIDTHS, _TAIL_HEIGHTS = np.array([1.0, 20.0]), np.array([1.0, 3.0])
N_TAILS = len(_TAIL_WIDTHS)
# A gap that holds no value keeps this height.
LEAST_HEIGHT = 1e-3


class Knots(TypedDict):
    """The line's corners, and for each segment the one value that it holds, if it is a spike."""

    edges: list[float]
    scores: list[float]
    spikes: list[float | None]


class _Corners(NamedTuple):
    """All the corners that there could be: one on either side of each distinct value."""

    edges: np.ndarray
    scores: np.ndarray
    # The rows below each.
    counts: np.ndarray


def _corners(values: np.ndarray, counts: np.ndarray, step: float) -> _Corners:
    gaps = np.diff(values) if len(values) > 1 else np.ones(1)
    nearest = np.minimum(np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]])[: len(values)]
    # A spike must be wide enough for float32 to find it. Large numbers are fitted in float64.
    size = np.abs(values)
    least = size * np.where(size > LARGE, 1e-15, 3e-7)
    if step:
        margins = np.minimum(np.maximum(step / 2, least), nearest / 2)
    else:
        narrow = np.minimum(np.maximum(least, 1e-4 * nearest), nearest / 4)
        margins = np.where(counts >= _ROWS_OF_A_SPIKE, narrow, nearest / 4)
    below = np.cumsum(counts)
    rows = np.stack([below - counts, below], axis=1).ravel()
    edges = np.stack([values - margins, values + margins], axis=1).ravel()
    return _Corners(edges, ndtri(np.clip(rows + 0.5, 1, below[-1]) / (below[-1] + 1)), rows)


def _misfit(corners: _Corners, first: int, last: int) -> tuple[float, int]:
    """How badly a straight segment fits its rows, and the corner at which it is worst."""
    edges, scores, counts = (x[first : last + 1] for x in corners)
    total = counts[-1] - counts[0]
    if len(edges) < 3 or not total:
        return 0.0, first
    line = ndtr(np.interp(edges, edges[[0, -1]], scores[[0, -1]]))
    errors = np.abs((line - line[0]) / (line[-1] - line[0]) - (counts - counts[0]) / total)
    return float(errors.max() * np.sqrt(total)), first + int(errors.argmax())


def _chosen(corners: _Corners) -> np.ndarray:
    kept, waiting = {0, len(corners.edges) - 1}, list[tuple[float, int, int, int]]()

    def consider(first: int, last: int) -> None:
        misfit, worst = _misfit(corners, first, last)
        if misfit > _LEAST_MISFIT:
            heapq.heappush(waiting, (-misfit, first, worst, last))

    consider(*sorted(kept))
    while waiting and len(kept) <= _MOST_SEGMENTS:
        _, first, worst, last = heapq.heappop(waiting)
        kept.add(worst)
        consider(first, worst)
        consider(worst, last)
    return np.array(sorted(kept))


def _with_tails(edges: np.ndarray, scores: np.ndarray, least: float) -> list[np.ndarray]:
    inner = np.interp([scores[0] + 1, scores[-1] - 1], scores, edges)
    low, high = np.maximum(np.abs(edges[[0, -1]] - inner), least)
    widths, heights = np.cumsum(_TAIL_WIDTHS), np.cumsum(_TAIL_HEIGHTS)
    return [
        np.r_[edges[0] - low * widths[::-1], edges, edges[-1] + high * widths],
        np.r_[scores[0] - heights[::-1], scores, scores[-1] + heights],
    ]


def knots_of(x: np.ndarray, step: float) -> Knots:
    values, counts = np.unique(x, return_counts=True)
    corners = _corners(values, counts, step)
    is_few = len(values) <= min(_MOST_SEGMENTS // 2, len(x) / _ROWS_OF_A_SPIKE)
    chosen = np.arange(len(corners.edges)) if is_few else _chosen(corners)
    # Neighbours on a grid share an edge.
    chosen = chosen[np.r_[True, np.diff(corners.edges[chosen]) > 1e-6 * step]]
    edges, scores = corners.edges[chosen], corners.scores[chosen]
    scores = scores[0] + np.r_[0, np.cumsum(np.maximum(np.diff(scores), LEAST_HEIGHT))]
    edges, scores = _with_tails(edges, scores, max(step, 0.1 * (x.std() or 1.0)))

    spikes: list[float | None] = []
    for low, high in itertools.pairwise(edges):
        first, stop = np.searchsorted(values, [low, high])
        is_alone = stop - first == 1
        is_spike = is_alone and (counts[first] >= _ROWS_OF_A_SPIKE or high - low < 1.5 * step)
        spikes.append(float(values[first]) if is_spike else None)
    return Knots(edges=edges.tolist(), scores=scores.tolist(), spikes=spikes)


def scores_at(knots: Knots, x: np.ndarray) -> np.ndarray:
    """A spike has the mean of the standard normal scores that give it."""
    found = np.interp(x, knots["edges"], knots["scores"])
    for spike, ends in zip(knots["spikes"], itertools.pairwise(knots["scores"])):
        if spike is not None:
            is_at = np.isclose(x, spike, rtol=1e-12, atol=0)
            found[is_at] = -np.diff(norm.pdf(ends))[0] / np.diff(ndtr(ends))[0]
    return found
