"""The highest mode of a log density, by searches from several starts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pm_vae._marginal.density import LogDensity
from pm_vae._marginal.peak import Peak


@dataclass(frozen=True)
class Starts:
    """How widely the search looks.

    Attributes
    ----------
    most_values
        With more values than this there is one start, since a few would cover nothing.
    always_wide_up_to
        So few values can be searched well, so the wide search is always made.
    first_moves, wide_move
        How far each entry of a further start may lie from the first, on the unconstrained scale.
    wide_starts, screened
        The starts of the wide search. Half of them are the highest of `screened` random points.
    most_finalists
        Modes of the rough density that are found again on the exact one.
    rival_mass
        In nats. A second mode with less mass than this below the first does not matter.
    same_within, differing_by
        In standard deviations: two modes are one within the first, and an entry is named as one in
        which they differ from the second.
    """

    most_values: int = 30
    always_wide_up_to: int = 2
    first_moves: tuple[float, ...] = (1, 2, 2)
    wide_move: float = 3
    wide_starts: int = 20
    screened: int = 200
    most_finalists: int = 4
    rival_mass: float = 3
    same_within: float = 2
    differing_by: float = 3


STARTS = Starts()


class Modes(NamedTuple):
    highest: Peak
    n_starts: int = 1
    # The modes that were found, and whether a second start confirmed the highest of them.
    distinct: tuple[Peak, ...] = ()
    is_confirmed: bool = True
    # Another mode of about the same mass as the highest.
    rival: Peak | None = None


def is_near(a: Peak, b: Peak) -> bool:
    return bool(np.all(np.abs(a.point - b.point) < STARTS.same_within * np.minimum(a.sd, b.sd)))


def differing(other: Peak, peak: Peak) -> np.ndarray:
    """The entries in which two modes are clearly apart, or else the farthest."""
    apart = np.abs(other.point - peak.point) / peak.sd
    return apart >= min(STARTS.differing_by, apart.max())


def _distinct(peaks: list[Peak]) -> list[Peak]:
    """The modes among some peaks, the highest first."""
    found: list[Peak] = []
    for peak in sorted((x for x in peaks if x.is_mode), key=lambda x: -x.value):
        if not any(is_near(peak, other) for other in found):
            found.append(peak)
    return found


def _jittered(
    density: LogDensity, start: np.ndarray, size: float, rng: np.random.Generator
) -> np.ndarray:
    """A point off any saddle at which the start may lie, and not where the density overflows."""
    move, height = size * rng.uniform(-1, 1, len(start)), density(start)[0]
    far_below = height - 5 * abs(height) - 100
    for _ in range(8):
        if density(start + move)[0] > far_below:
            return start + move
        move = move / 10
    return start


def _off_zero(density: LogDensity, start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A start of 0 may be a saddle. Any other was chosen, and stays."""
    return np.where(start == 0, _jittered(density, start, 0.01, rng), start)


def nearest_mode(density: LogDensity, start: np.ndarray, rng: np.random.Generator) -> Peak:
    return density.peak_from(_off_zero(density, start, rng))


def _wide_starts(
    density: LogDensity, start: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    points = [_jittered(density, start, STARTS.wide_move, rng) for _ in range(STARTS.screened)]
    ranked, half = sorted(points, key=lambda x: -density(x)[0]), STARTS.wide_starts // 2
    return ranked[:half] + points[:half]


def highest_mode(
    density: LogDensity,
    rough: LogDensity,
    roughness: float,
    start: np.ndarray,
    rng: np.random.Generator,
) -> Modes:
    """The starts are tried on `rough`, a cheap stand-in that is off by up to `roughness` nats."""
    if len(start) > STARTS.most_values:
        return Modes(nearest_mode(density, start, rng))
    starts = [_off_zero(rough, start, rng)]
    starts += [_jittered(rough, start, size, rng) for size in STARTS.first_moves]
    peaks = [rough.peak_from(x) for x in starts]
    all_agree = all(peak.is_mode and is_near(peak, peaks[0]) for peak in peaks)
    if len(start) <= STARTS.always_wide_up_to or not all_agree:
        peaks += [rough.peak_from(x) for x in _wide_starts(rough, start, rng)]
    distinct = _distinct(peaks) or peaks[:1]
    is_confirmed = len(distinct) <= 2 or sum(is_near(distinct[0], peak) for peak in peaks) > 1

    close = [peak for peak in distinct if peak.value >= distinct[0].value - roughness]
    finalists = [
        density.peak_from(peak.point, peak.factor if peak.is_mode else None)
        for peak in close[: STARTS.most_finalists]
    ]
    highest = max(finalists, key=lambda peak: (peak.is_mode, round(peak.log_mass, 1)))
    rivals = [
        peak
        for peak in finalists
        if peak.is_mode and not is_near(peak, highest)
        if peak.log_mass > highest.log_mass - STARTS.rival_mass
    ]
    return Modes(highest, len(peaks), tuple(distinct), is_confirmed, rivals[0] if rivals else None)
