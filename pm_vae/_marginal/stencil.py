"""The mode of a log density of a few values, and its curvature, from its values alone.

Each round fits a parabola through points one standard deviation apart, so a skewed density gets
the Gaussian that fits it over its width.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from pm_vae._marginal.peak import Peak, Values


@dataclass(frozen=True)
class Tolerances:
    """When the search ends, and how it steps.

    Attributes
    ----------
    first_sd
        The first guess of each value's standard deviation.
    distance
        In standard deviations. The search ends with a step that is shorter.
    pairs_within, pairs_from
        Pairs of values are costly to measure, so that is done only within so many standard
        deviations of the mode, or from that round on.
    least_curvature, settled_curvature
        In the units so far. The first bounds how fast those grow. Within a factor of the second,
        the points were about a standard deviation apart.
    longest_step
        In a value that is a logarithm or the like.
    most_rounds, most_trials
        Rounds of the search, and trials of each step.
    """

    first_sd: float = 0.1
    distance: float = 1.0
    pairs_within: float = 3.0
    pairs_from: int = 8
    least_curvature: float = 0.04
    settled_curvature: float = 5.0
    longest_step: float = 1.5
    most_rounds: int = 50
    most_trials: int = 6


TOLERANCES = Tolerances()


def _with_pairs(
    values: Values, peak: Peak, gradient: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """The whole matrix of curvatures, from its diagonal and one point for each pair of axes."""
    pairs, whole = list(itertools.combinations(range(len(gradient)), 2)), np.diag(curvature)
    moves = [peak.factor[:, i] + peak.factor[:, j] for i, j in pairs]
    alone = gradient - curvature / 2
    for (i, j), value in zip(pairs, values(peak.point + np.reshape(moves, (-1, len(gradient))))):
        if math.isfinite(value):
            whole[i, j] = whole[j, i] = peak.value + alone[i] + alone[j] - value
    return whole


def _stepped(values: Values, peak: Peak, move: np.ndarray, is_bounded: np.ndarray) -> Peak:
    move = move / max(1, np.abs(move[is_bounded]).max(initial=0) / TOLERANCES.longest_step)
    for _ in range(TOLERANCES.most_trials):
        (value,) = values((peak.point + move)[None])
        # The parabola of a skewed density has its top a little beside the mode.
        if value > peak.value - 0.1:
            return peak._replace(point=peak.point + move, value=value)
        move = move / 3
    return peak


def find_peak(values: Values, start: np.ndarray, is_bounded: np.ndarray) -> Peak:
    """`is_bounded` marks the entries that PyMC has transformed."""
    size, (value,) = len(start), values(start[None])
    peak = Peak(start, value, TOLERANCES.first_sd * np.eye(size), False)
    if not (size and math.isfinite(value)):
        return peak._replace(is_mode=math.isfinite(value))
    for number in range(TOLERANCES.most_rounds):
        up, down = np.split(values(peak.point + np.r_[peak.factor.T, -peak.factor.T]), 2)
        if not np.isfinite(up + down).all():
            peak = peak._replace(factor=peak.factor * np.where(np.isfinite(up + down), 1, 0.2))
            continue
        gradient, curvature = (up - down) / 2, 2 * peak.value - up - down
        sizes, axes = np.maximum(np.abs(curvature), TOLERANCES.least_curvature), np.eye(size)
        is_near = gradient**2 @ (1 / sizes) < TOLERANCES.pairs_within**2
        if is_near or number >= TOLERANCES.pairs_from:
            sizes, axes = np.linalg.eigh(_with_pairs(values, peak, gradient, curvature))
            sizes = np.maximum(np.abs(sizes), TOLERANCES.least_curvature)
        # The symmetric root turns the axes least.
        root = axes / np.sqrt(sizes) @ axes.T
        step, factor = root @ gradient, peak.factor @ root
        is_settled = np.abs(np.log(sizes)).max() < math.log(TOLERANCES.settled_curvature)
        is_there = is_near and is_settled and np.linalg.norm(step) < TOLERANCES.distance
        move = factor @ step
        widest = np.abs(factor[is_bounded]).max(axis=0, initial=0) / TOLERANCES.longest_step
        peak = peak._replace(factor=factor / np.maximum(widest, 1))
        peak = _stepped(values, peak, move, is_bounded)
        if is_there or (is_near and widest.max() > 1 and number >= TOLERANCES.pairs_from):
            return peak._replace(is_mode=True)
    return peak
