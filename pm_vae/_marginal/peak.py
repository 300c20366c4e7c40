"""The mode of a log-density and its curvature, at any scale of the variables.

Newton's method takes the curvature from differences of gradients, and BFGS keeps it up to date
between those. Both work in the units of the curvature found so far, so a slope on birth years or
on incomes is no harder than any other.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# From a point to its value, which is -inf where it has none, and its gradient.
Target = Callable[[np.ndarray], tuple[float, np.ndarray]]
# From points by (point, entry) to their values alone, which may be computed side by side.
Values = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Tolerances:
    """When a search ends, and how it steps.

    Attributes
    ----------
    distance
        In standard deviations. A mode is found when it is expected to lie within this.
    least_curvature
        In the units of the curvature so far. A direction that curves less is flat.
    longest_step
        In a variable that is a logarithm or the like, where a longer one could land on a plain.
    most_steps, most_trials
        Steps of a search, and trials of each.
    two_sided_up_to
        With at most this many values, the last curvature takes differences to both sides.
    """

    distance: float = 0.02
    least_curvature: float = 1e-4
    longest_step: float = 2.0
    most_steps: int = 300
    most_trials: int = 25
    two_sided_up_to: int = 30


TOLERANCES = Tolerances()


class Peak(NamedTuple):
    point: np.ndarray
    value: float
    # A matrix F such that F Fᵀ is the inverse of the curvature.
    factor: np.ndarray
    # Whether the point is a mode, with a curvature in every direction.
    is_mode: bool

    @property
    def sd(self) -> np.ndarray:
        return np.linalg.norm(self.factor, axis=1)

    @property
    def log_volume(self) -> float:
        """The log of the normalizing constant of the Gaussian with this curvature."""
        return (
            float(np.linalg.slogdet(self.factor)[1]) + len(self.point) * math.log(2 * math.pi) / 2
        )

    @property
    def log_mass(self) -> float:
        """Laplace's approximation of the log of the integral."""
        return self.value + self.log_volume


def gradient_change(
    target: Target, point: np.ndarray, gradient: np.ndarray | None, move: np.ndarray
) -> np.ndarray:
    """The gradient's change along a move, from one side or, without `gradient`, from both."""
    for fraction in 10.0 ** -np.arange(0, 12, 2):
        value, ahead = target(point + fraction * move)
        if gradient is None:
            other, behind = target(point - fraction * move)
            if math.isfinite(value + other):
                return (ahead - behind) / fraction / 2
        elif math.isfinite(value):
            return (ahead - gradient) / fraction
    return np.zeros_like(point)


def curvature(
    target: Target,
    point: np.ndarray,
    gradient: np.ndarray | None,
    factor: np.ndarray | None,
    is_bounded: np.ndarray,
) -> tuple[np.ndarray, bool]:
    """A new factor from an old one, and whether the density curves down in every direction."""
    is_first = factor is None
    factor = np.diag(1 + np.abs(point)) if factor is None else factor
    # In standard deviations. A difference to one side must be shorter to be as accurate.
    step = 0.5 if gradient is None else 0.1
    if is_first:
        step = 1e-7
    # Near a boundary a standard deviation is vast, and half of one would end in rounding errors.
    steps = np.minimum(
        step, TOLERANCES.longest_step / np.abs(factor[is_bounded]).max(axis=0, initial=1e-300)
    )
    changes = np.array([gradient_change(target, point, gradient, x) for x in (factor * steps).T])
    hessian = -changes @ factor / steps[:, None]
    units = np.sqrt(np.abs(np.diag(hessian))) if is_first else np.ones(len(point))
    units = np.where(units > 1e-6, units, 1)
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2 / units / units[:, None])
    sizes = np.maximum(np.abs(values), 1e-10 if is_first else TOLERANCES.least_curvature)
    return factor / units @ vectors / np.sqrt(sizes), bool(
        values.min() > TOLERANCES.least_curvature
    )


def _updated(factor: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """BFGS on the factor. The step and the fall of the gradient are in its units."""
    bend, length = step @ change, step @ step
    if not bend > 1e-6 * length:
        return factor
    return factor + np.outer(factor @ step, step / math.sqrt(bend * length) - change / bend)


def _line_search(
    target: Target, peak: Peak, standardized: np.ndarray, is_bounded: np.ndarray
) -> tuple[float, float, np.ndarray] | None:
    """A fraction of Newton's step that helps, with the value and the gradient there."""
    move = peak.factor @ standardized
    rate = min(1.0, TOLERANCES.longest_step / np.abs(move[is_bounded]).max(initial=1e-300))
    for _ in range(TOLERANCES.most_trials):
        value, gradient = target(peak.point + rate * move)
        # Values and gradients have errors of their own. Near the mode, the gradient decides.
        is_near = standardized @ standardized < 4 and value > peak.value - 1
        if value > peak.value or (
            is_near and np.linalg.norm(gradient @ peak.factor) < 0.9 * np.linalg.norm(standardized)
        ):
            return rate, value, gradient
        rate /= 3 if value > peak.value - 10 * rate * (standardized @ standardized) else 10
        if rate * np.linalg.norm(standardized) < TOLERANCES.distance / 10 and math.isfinite(value):
            break
    return None


def find_peak(
    target: Target, start: np.ndarray, is_bounded: np.ndarray, factor: np.ndarray | None = None
) -> Peak:
    """`is_bounded` marks the entries that PyMC has transformed."""
    value, gradient = target(start)
    if not (math.isfinite(value) and len(start)):
        return Peak(start, value, np.eye(len(start)), math.isfinite(value))
    # Steps since the curvature was last measured.
    age = 0 if factor is None else 1
    if factor is None:
        factor, _ = curvature(target, start, gradient, None, is_bounded)
    peak = Peak(start, value, factor, False)
    # How often in a row the curvature was measured at this very point.
    n_measured = 0
    for _ in range(TOLERANCES.most_steps):
        standardized = gradient @ peak.factor
        is_there = np.linalg.norm(standardized) < TOLERANCES.distance
        found = None if is_there else _line_search(target, peak, standardized, is_bounded)
        if found is not None:
            rate, value, ahead = found
            factor = _updated(peak.factor, rate * standardized, (gradient - ahead) @ peak.factor)
            peak, gradient = (
                Peak(peak.point + rate * peak.factor @ standardized, value, factor, False),
                ahead,
            )
            age, n_measured = age + 1, 0
            if age < 2 * len(start) + 10:
                continue
        is_small = len(start) <= TOLERANCES.two_sided_up_to
        known = None if found is None and is_small else gradient
        factor, is_curved = curvature(target, peak.point, known, peak.factor, is_bounded)
        # It was measured over a fair distance only if the old factor was about right.
        ratios = np.linalg.svd(np.linalg.solve(peak.factor, factor), compute_uv=False)
        is_sure = ratios.min() > 0.2 and ratios.max() < 20
        distance = np.linalg.norm(gradient @ factor)
        peak, age, n_measured = peak._replace(factor=factor), 0, n_measured + 1
        if found is None and ((is_sure and distance < 5 * TOLERANCES.distance) or n_measured > 2):
            return peak._replace(is_mode=is_curved and bool(distance < 1))
    return peak
