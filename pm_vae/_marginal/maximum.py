"""The maximum of a likelihood, where some estimates may lie on a boundary or not be identified.

A curvature that is measured across a flat direction is wrong in every direction. So the entries are
taken one by one. Each is moved by its standard error while the earlier ones follow, and if the
likelihood does not fall, it is held where it is and stays out of the curvature.
"""

import math
from typing import NamedTuple

import numpy as np

from pm_vae._marginal.peak import Peak, Target, find_peak, gradient_change

# In nats. A move of one standard error should lose 0.5. An entry is held if it loses under the
# first of these to one side, or under the second, which allows for noise, to both.
_NO_FALL, _SLIGHT_FALL = 0.003, 0.05
# An estimate means little if an equally likely point differs by this many of its standard errors.
DIFFERENT = 0.5
# A gain of this many nats shows that the search had stopped short, and it is taken up again.
_GAIN, _MOST_SEARCHES = 0.01, 6
# The step of a difference, in standard errors, and at most in a transformed entry's own units.
_DIFFERENCE = 0.01
# In the units of a logarithm or the like: the longest trial move, and the largest standard error.
_LONGEST_MOVE, _LARGEST_ERROR = 3.0, 100.0
# Where others must move by this many standard errors to make up for an entry, rounding rules.
_MOST_COMPENSATION = 1e7
# Steps of a factor of e away from a boundary, enough for a start that is 20 digits off.
_MOST_STEPS_INWARD = 46


class Place(NamedTuple):
    point: np.ndarray
    value: float


class Maximum(NamedTuple):
    # Its root has zeros in the row and the column of each entry that is held.
    peak: Peak
    # Other points that are as likely. An estimate that differs between them means little.
    rivals: list[Place]

    @property
    def is_loose(self) -> np.ndarray:
        """The entries that are held, or that follow those."""
        moves = [np.abs(rival.point - self.peak.point) for rival in self.rivals]
        return np.max([np.zeros_like(self.peak.sd), *moves], axis=0) >= DIFFERENT * self.peak.sd


def _profile(target: Target, start: np.ndarray, root: np.ndarray, is_bounded: np.ndarray) -> Place:
    """The best that the entries with a place in `root` can do, while the others stay."""
    value, gradient = target(start)
    # Within a twentieth of a standard error, there is no more to gain than rounding.
    if not math.isfinite(value) or np.linalg.norm(gradient @ root) < 0.05:
        return Place(start, value)
    moves = root.any(axis=1)

    def placed(x: np.ndarray) -> np.ndarray:
        point = start.copy()
        point[moves] = x
        return point

    def restricted(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = target(placed(x))
        return value, gradient[moves]

    peak = find_peak(restricted, start[moves], is_bounded[moves], root[np.ix_(moves, moves)])
    return Place(placed(peak.point), peak.value)


def _share_within(move: np.ndarray, limit: float) -> float:
    """The factor that brings the largest entry of a move to `limit`."""
    return limit / float(np.abs(move).max(initial=1e-100))


def _one_error(
    target: Target, point: np.ndarray, entry: int, root: np.ndarray, is_bounded: np.ndarray
) -> np.ndarray:
    """A move of one standard error in an entry, with those in `root` following it."""
    move, compensation = np.zeros(len(point)), np.zeros(len(point))
    move[entry] = 1e-3 * (1 + abs(point[entry]))
    # Each round measures over a better distance, and takes out what the last has left.
    for _ in range(6):
        step = _DIFFERENCE * min(1.0, _share_within(move[is_bounded], 1))
        change = -gradient_change(target, point, None, step * move) / step
        overlap = change @ root
        move, compensation = move - root @ overlap, compensation + overlap
        factor = min(
            max(abs(move @ change), 1e-6) ** -0.5,
            _share_within(move[is_bounded], _LARGEST_ERROR),
            _share_within(compensation, _MOST_COMPENSATION),
        )
        move, compensation = factor * move, factor * compensation
        if 0.2 < factor < 5 and np.linalg.norm(overlap) < 5:
            break
    return move


def _rivals_along(
    target: Target, top: Place, move: np.ndarray, root: np.ndarray, is_bounded: np.ndarray
) -> list[Place]:
    """The ends of a move to either side, as far as they show that the likelihood is flat."""
    move = move * min(1.0, _share_within(move[is_bounded], _LONGEST_MOVE))
    ends = [top.point + move, top.point - move]
    heights = [target(end) for end in ends]
    # A parabola needs no search for where the other entries go.
    if all(0.2 < top.value - x < 1 and np.linalg.norm(slope @ root) < 0.5 for x, slope in heights):
        return []
    places = []
    for side in np.argsort([-value for value, _ in heights]):
        places.append(_profile(target, ends[side], root, is_bounded))
        if places[-1].value > top.value - _NO_FALL:
            return places[-1:]
    return places if all(x.value > top.value - _SLIGHT_FALL for x in places) else []


def _way_inward(target: Target, top: Place, entry: int) -> list[Place]:
    """Even steps in one entry, to the side where the likelihood first falls. None if it is flat."""
    step = np.zeros(len(top.point))
    step[entry] = 1
    ways: dict[int, list[Place]] = {1: [top], -1: [top]}
    for _ in range(_MOST_STEPS_INWARD):
        for sign, way in ways.items():
            point = way[-1].point + sign * step
            way.append(Place(point, target(point)[0]))
            if way[-1].value < top.value - _SLIGHT_FALL:
                return way
    return []


def _off_boundaries(target: Target, top: Place, is_bounded: np.ndarray) -> Place:
    """As far from each boundary as costs nothing. Close to one, gradients drown in rounding."""
    for entry in np.flatnonzero(is_bounded).tolist():
        if way := _way_inward(target, top, entry):
            highest = max(place.value for place in way)
            top = [place for place in way if place.value > highest - _NO_FALL / 3][-1]
    return top


def _rivals_inward(
    target: Target, top: Place, entry: int, root: np.ndarray, is_bounded: np.ndarray
) -> list[Place]:
    """Near a boundary a logarithm is flat whatever lies further in: a ridge, or a higher point."""
    if not (way := _way_inward(target, top, entry)):
        return []
    places, place, step = [], top, way[1].point - top.point
    for _ in range(_MOST_STEPS_INWARD):
        place = _profile(target, place.point + step, root, is_bounded)
        if place.value < top.value - _SLIGHT_FALL:
            break
        if place.value > top.value - _NO_FALL:
            places.append(place)
    return places


def _examined(target: Target, top: Place, is_bounded: np.ndarray) -> Maximum:
    root, rivals = np.zeros((len(top.point),) * 2), []
    # Transformed entries come last, since the others are seldom led astray by each other.
    for entry in np.argsort(is_bounded, kind="stable").tolist():
        move = _one_error(target, top.point, entry, root, is_bounded)
        if found := _rivals_along(target, top, move, root, is_bounded):
            rivals += found
        else:
            root[:, entry] = move
    for entry in np.flatnonzero(is_bounded & ~root.any(axis=1)).tolist():
        rivals += _rivals_inward(target, top, entry, root, is_bounded)
    return Maximum(Peak(top.point, top.value, root, True), rivals)


def maximum(target: Target, start: np.ndarray, is_bounded: np.ndarray) -> Maximum:
    """From where a search has ended. The peak is no mode if the likelihood keeps rising."""
    top = Place(start, target(start)[0])
    for _ in range(_MOST_SEARCHES):
        top = _off_boundaries(target, top, is_bounded)
        found = _examined(target, top, is_bounded)
        polished = _profile(target, top.point, found.peak.root, is_bounded)
        best = max([polished, *found.rivals], key=lambda place: place.value)
        if best.value < top.value + _GAIN:
            return found._replace(peak=found.peak._replace(**polished._asdict()))
        top = best
        if best is not polished:
            top = Place(*find_peak(target, best.point, is_bounded)[:2])
    return found._replace(peak=found.peak._replace(is_mode=False))
