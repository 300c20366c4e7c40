"""The maximum of a likelihood, where some estimates may lie on a boundary or not be identified.

A curvature that is measured across a flat direction is wrong in every direction. So the entries are
taken one by one. Each is moved by its standard error while the earlier ones follow, and if the
likelihood does not fall, it is held where it is and stays out of the curvature.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pm_vae._marginal.peak import Peak, Target, find_peak, gradient_change


@dataclass(frozen=True)
class Tolerances:
    """What tells a flat direction from a curved one.

    Attributes
    ----------
    no_fall, slight_fall
        In nats. A move of one standard error should lose 0.5. An entry is held if it loses under
        the first to one side, or under the second, which allows for noise, to both.
    different
        An estimate means little if an equally likely point differs by this many standard errors.
    gain, most_searches
        A gain of this many nats shows that a search had stopped short, and it is taken up again.
    difference
        The step of a difference, in standard errors, and at most in a transformed entry's units.
    longest_move, largest_error
        In the units of a logarithm or the like: of a trial move, and of a standard error.
    most_compensation
        Where others must move by this many standard errors to make up for an entry, rounding rules.
    most_steps_inward
        Steps of a factor of e away from a boundary, enough for a start that is 20 digits off.
    """

    no_fall: float = 0.003
    slight_fall: float = 0.05
    different: float = 0.5
    gain: float = 0.01
    most_searches: int = 6
    difference: float = 0.01
    longest_move: float = 3.0
    largest_error: float = 100.0
    most_compensation: float = 1e7
    most_steps_inward: int = 46


TOLERANCES = Tolerances()


class Place(NamedTuple):
    point: np.ndarray
    value: float


class Maximum(NamedTuple):
    # Its factor has zeros in the row and the column of each entry that is held.
    peak: Peak
    # Other points that are as likely. An estimate that differs between them means little.
    rivals: list[Place]

    @property
    def is_loose(self) -> np.ndarray:
        """The entries that are held, or that follow those."""
        moves = [np.abs(rival.point - self.peak.point) for rival in self.rivals]
        return (
            np.max([np.zeros_like(self.peak.sd), *moves], axis=0)
            >= TOLERANCES.different * self.peak.sd
        )


def _profile(
    target: Target, start: np.ndarray, factor: np.ndarray, is_bounded: np.ndarray
) -> Place:
    """The best that the entries with a place in `factor` can do, while the others stay."""
    value, gradient = target(start)
    # Within a twentieth of a standard error, there is no more to gain than rounding.
    if not math.isfinite(value) or np.linalg.norm(gradient @ factor) < 0.05:
        return Place(start, value)
    moves = factor.any(axis=1)

    def placed(x: np.ndarray) -> np.ndarray:
        point = start.copy()
        point[moves] = x
        return point

    def restricted(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = target(placed(x))
        return value, gradient[moves]

    peak = find_peak(restricted, start[moves], is_bounded[moves], factor[np.ix_(moves, moves)])
    return Place(placed(peak.point), peak.value)


def _share_within(move: np.ndarray, limit: float) -> float:
    """The factor that brings the largest entry of a move to `limit`."""
    return limit / float(np.abs(move).max(initial=1e-100))


def _one_error(
    target: Target, point: np.ndarray, entry: int, factor: np.ndarray, is_bounded: np.ndarray
) -> np.ndarray:
    """A move of one standard error in an entry, with those in `factor` following it."""
    move, compensation = np.zeros(len(point)), np.zeros(len(point))
    move[entry] = 1e-3 * (1 + abs(point[entry]))
    # Each round measures over a better distance, and takes out what the last has left.
    for _ in range(6):
        step = TOLERANCES.difference * min(1.0, _share_within(move[is_bounded], 1))
        change = -gradient_change(target, point, None, step * move) / step
        overlap = change @ factor
        move, compensation = move - factor @ overlap, compensation + overlap
        stretch = min(
            max(abs(move @ change), 1e-6) ** -0.5,
            _share_within(move[is_bounded], TOLERANCES.largest_error),
            _share_within(compensation, TOLERANCES.most_compensation),
        )
        move, compensation = stretch * move, stretch * compensation
        if 0.2 < stretch < 5 and np.linalg.norm(overlap) < 5:
            break
    return move


def _rivals_along(
    target: Target, top: Place, move: np.ndarray, factor: np.ndarray, is_bounded: np.ndarray
) -> list[Place]:
    """The ends of a move to either side, as far as they show that the likelihood is flat."""
    move = move * min(1.0, _share_within(move[is_bounded], TOLERANCES.longest_move))
    ends = [top.point + move, top.point - move]
    heights = [target(end) for end in ends]
    # A parabola needs no search for where the other entries go.
    if all(
        0.2 < top.value - x < 1 and np.linalg.norm(slope @ factor) < 0.5 for x, slope in heights
    ):
        return []
    places = []
    for side in np.argsort([-value for value, _ in heights]):
        places.append(_profile(target, ends[side], factor, is_bounded))
        if places[-1].value > top.value - TOLERANCES.no_fall:
            return places[-1:]
    return places if all(x.value > top.value - TOLERANCES.slight_fall for x in places) else []


def _way_inward(target: Target, top: Place, entry: int) -> list[Place]:
    """Even steps in one entry, to the side where the likelihood first falls. None if it is flat."""
    step = np.zeros(len(top.point))
    step[entry] = 1
    ways: dict[int, list[Place]] = {1: [top], -1: [top]}
    for _ in range(TOLERANCES.most_steps_inward):
        for sign, way in ways.items():
            point = way[-1].point + sign * step
            way.append(Place(point, target(point)[0]))
            if way[-1].value < top.value - TOLERANCES.slight_fall:
                return way
    return []


def _off_boundaries(target: Target, top: Place, is_bounded: np.ndarray) -> Place:
    """As far from each boundary as costs nothing. Close to one, gradients drown in rounding."""
    for entry in np.flatnonzero(is_bounded).tolist():
        if way := _way_inward(target, top, entry):
            highest = max(place.value for place in way)
            top = [place for place in way if place.value > highest - TOLERANCES.no_fall / 3][-1]
    return top


def _rivals_inward(
    target: Target, top: Place, entry: int, factor: np.ndarray, is_bounded: np.ndarray
) -> list[Place]:
    """Near a boundary a logarithm is flat whatever lies further in: a ridge, or a higher point."""
    way = _way_inward(target, top, entry)
    if not way:
        return []
    places, place, step = [], top, way[1].point - top.point
    for _ in range(TOLERANCES.most_steps_inward):
        place = _profile(target, place.point + step, factor, is_bounded)
        if place.value < top.value - TOLERANCES.slight_fall:
            break
        if place.value > top.value - TOLERANCES.no_fall:
            places.append(place)
    return places


def _examined(target: Target, top: Place, is_bounded: np.ndarray) -> Maximum:
    factor, rivals = np.zeros((len(top.point),) * 2), []
    # Transformed entries come last, since the others are seldom led astray by each other.
    for entry in np.argsort(is_bounded, kind="stable").tolist():
        move = _one_error(target, top.point, entry, factor, is_bounded)
        if found := _rivals_along(target, top, move, factor, is_bounded):
            rivals += found
        else:
            factor[:, entry] = move
    for entry in np.flatnonzero(is_bounded & ~factor.any(axis=1)).tolist():
        rivals += _rivals_inward(target, top, entry, factor, is_bounded)
    return Maximum(Peak(top.point, top.value, factor, True), rivals)


def maximum(target: Target, start: np.ndarray, is_bounded: np.ndarray) -> Maximum:
    """From where a search has ended. The peak is no mode if the likelihood keeps rising."""
    top = Place(start, target(start)[0])
    for _ in range(TOLERANCES.most_searches):
        top = _off_boundaries(target, top, is_bounded)
        found = _examined(target, top, is_bounded)
        polished = _profile(target, top.point, found.peak.factor, is_bounded)
        best = max([polished, *found.rivals], key=lambda place: place.value)
        if best.value < top.value + TOLERANCES.gain:
            return found._replace(peak=found.peak._replace(**polished._asdict()))
        top = best
        if best is not polished:
            top = Place(*find_peak(target, best.point, is_bounded)[:2])
    return found._replace(peak=found.peak._replace(is_mode=False))
