"""Numbers that probably stand for a missing cell, such as -999, or 99 beside a rating."""

from dataclasses import dataclass

import numpy as np

from pm_vae._graph.precision import LARGEST_VALUE

_NINES = [10**digits - 1 for digits in range(2, 10)]
# Surveys keep their reasons apart by the last digits: 97, 98 and 99, or 77, 88 and 99.
_LONG = {x - less for x in _NINES for less in (0, 1, 2)} | {
    x // 9 * digit for x in _NINES for digit in (6, 7, 8)
}
_LONG_WITH_POINT = {round(x + part, 2) for x in _NINES for part in (0.9, 0.99)}
_SHORT = {7, 8, 9}
_CODES = _LONG | _LONG_WITH_POINT | _SHORT
_NEGATIVE_CODES = {-x for x in _CODES} | {-1, -2}

# A rating scale has at most this many points.
MOST_POINTS = 11


@dataclass(frozen=True)
class _Evidence:
    """What it takes for a customary code to count as one, and not as a value."""

    # Fewer equal values than this come about by chance.
    fewest_repeats: int = 3
    # Fewer cells than this do not show that a column is never negative.
    fewest_cells: int = 20
    # A code lies beyond the other values by at least this many of their usual steps.
    gap_in_steps: int = 4
    # The usual step is the mean of this many, between the largest distinct values.
    last_steps: int = 5
    # The gap before a code that repeats is also this share of the range of the others.
    gap_in_ranges: float = 0.05
    # A code that hardly repeats lies this many whole ranges beyond them.
    lone_gap_in_ranges: int = 3
    # Scales from -1 or -2 are symmetric or nearly so, and never reach this value.
    beyond_signed_scales: int = 4
    # A count thins out towards its largest value, and the top of a rating holds this share.
    share_at_top: float = 0.03


_EVIDENCE = _Evidence()


def _is_scale(values: np.ndarray) -> bool:
    return 2 <= len(values) <= MOST_POINTS and bool(np.all(np.diff(values) == 1))


def _stands_apart(code: float, repeats: int, rest: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a code above the other distinct values is too far from them to be one of theirs."""
    if len(rest) < 2:
        return False
    gap = code - rest[-1]
    span = rest[-1] - rest[0]
    if gap < _EVIDENCE.gap_in_steps * np.diff(rest)[-_EVIDENCE.last_steps :].mean():
        return False
    if code in _SHORT:
        is_piled = repeats >= max(_EVIDENCE.fewest_repeats, _EVIDENCE.share_at_top * counts.sum())
        return is_piled and _is_scale(rest)
    if repeats >= _EVIDENCE.fewest_repeats:
        return gap > _EVIDENCE.gap_in_ranges * span
    # A long tail reaches two digits by chance, but it does not end in a pile before that.
    is_plausible = code < 100 and counts[-1] < _EVIDENCE.fewest_repeats
    return gap > _EVIDENCE.lone_gap_in_ranges * span and not is_plausible


def _is_only_negative(code: float, repeats: int, rest: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a negative code sits beside values that look as if they could not be negative."""
    if not len(rest) or rest[0] < 0:
        return code <= -999 and not len(rest)
    if code <= -99:
        return rest[-1] < -code / 2 or repeats >= _EVIDENCE.fewest_repeats
    if len(rest) < 2 or (code > -9 and counts.sum() < _EVIDENCE.fewest_cells):
        return False
    if rest[0] - code > 1:
        return _is_scale(rest) or repeats >= _EVIDENCE.fewest_repeats
    # Here -1 is next to 0, where it could also be the end of a tail.
    has_top = _is_scale(rest) and counts[-1] >= _EVIDENCE.share_at_top * counts.sum()
    # A tail rises from -1 to 0 and on to 1. The roots are the standard errors of those steps.
    is_piled = repeats > counts[0] + 2 * np.sqrt(repeats + counts[0])
    is_rising = counts[1] > counts[0] + np.sqrt(counts[0] + counts[1]) and counts[0] > repeats
    is_rating = has_top and not is_rising and repeats >= _EVIDENCE.fewest_repeats
    return (is_piled or is_rating) and rest[-1] >= _EVIDENCE.beyond_signed_scales


def _count_high(values: np.ndarray, counts: np.ndarray) -> int:
    """How many of the largest distinct values are codes."""
    found = 0
    for i in reversed(range(len(values))):
        if values[i] not in _CODES:
            break
        if _stands_apart(values[i], counts[i:].max(), values[:i], counts[:i]):
            found = len(values) - i
    return found


def _count_low(values: np.ndarray, counts: np.ndarray) -> int:
    """How many of the smallest distinct values are codes."""
    if values[0] >= -2 and values[-1] <= -values[0]:
        return 0  # a signed scale, such as -2 to 2
    found = 0
    for i, code in enumerate(values):
        if code not in _NEGATIVE_CODES:
            break
        repeats = counts[: i + 1].sum()
        rest = values[i + 1 :]
        others = counts[i + 1 :]
        is_far = code < -2 and _stands_apart(-code, repeats, -rest[::-1], others[::-1])
        if is_far or _is_only_negative(code, repeats, rest, others):
            found = i + 1
    return found


def missing_codes(x: np.ndarray) -> list[float]:
    """The values at either end of a column that are customary codes, and unlike the others."""
    # Rounding finds 999.9 in a column of float32 too.
    x = x[np.abs(x) < LARGEST_VALUE].round(3)
    if not len(x) or not (x.min() in _NEGATIVE_CODES or x.max() in _CODES):
        return []
    values, counts = np.unique(x, return_counts=True)
    high = len(values) - _count_high(values, counts)
    low = _count_low(values[:high], counts[:high])
    return [*values[:low].tolist(), *values[high:].tolist()]
