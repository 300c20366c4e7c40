"""The mode of a log-density and its curvature, at any scale of the variables.

Newton's method takes the curvature from differences of gradients, and BFGS keeps it up to date
between those. Both work in the units of the curvature found so far, so a slope on birth years or
on incomes is no harder than any other.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# From a point to its value, which is -inf where it has none, and its gradient.
Target = Callable[[np.ndarray], tuple[float, np.ndarray]]

_MOST_STEPS = 300
# The longest step in a variable that is a logarithm or the like, which could else land on a plain.
_LONGEST = 2.0
# A mode is found when it is expected to lie within this many standard deviations.
_TOLERANCE = 0.02
_FLAT = 1e-4


class Peak(NamedTuple):
    point: np.ndarray
    value: float
    # A square root of the inverse of the curvature.
    root: np.ndarray
    # Whether the point is a mode, with a curvature in every direction.
    is_mode: bool

    @property
    def sd(self) -> np.ndarray:
        return np.linalg.norm(self.root, axis=1)

    @property
    def log_volume(self) -> float:
        """Of the Gaussian with this curvature."""
        return float(np.linalg.slogdet(self.root)[1]) + len(self.point) * math.log(2 * math.pi) / 2

    @property
    def log_mass(self) -> float:
        """Laplace's approximation."""
        return self.value + self.log_volume


def gradient_change(
    target: Target, point: np.ndarray, gradient: np.ndarray | None, move: np.ndarray
) -> np.ndarray:
    """Of the gradient along a move, from one side or, without `gradient`, from both."""
    for fraction in 10.0 ** -np.arange(0, 12, 2):
        value, ahead = target(point + fraction * move)
        other, behind = (0, gradient) if gradient is not None else target(point - fraction * move)
        if math.isfinite(value + other):
            return (ahead - behind) / fraction / (1 + (gradient is None))
    return np.zeros_like(point)


def curvature(
    target: Target,
    point: np.ndarray,
    gradient: np.ndarray | None,
    root: np.ndarray | None,
    is_bounded: np.ndarray,
) -> tuple[np.ndarray, bool]:
    """A new root from an old one, and whether the density curves down in every direction."""
    is_first = root is None
    root = np.diag(1 + np.abs(point)) if root is None else root
    step = 1e-7 if is_first else 0.5 if gradient is None else 0.1
    # Near a boundary a standard deviation is vast, and half of one would end in rounding errors.
    steps = np.minimum(step, _LONGEST / np.abs(root[is_bounded]).max(axis=0, initial=1e-300))
    changes = np.array([gradient_change(target, point, gradient, x) for x in (root * steps).T])
    hessian = -changes @ root / steps[:, None]
    units = np.sqrt(np.abs(np.diag(hessian))) if is_first else np.ones(len(point))
    units = np.where(units > 1e-6, units, 1)
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2 / units / units[:, None])
    sizes = np.maximum(np.abs(values), 1e-10 if is_first else _FLAT)
    return root / units @ vectors / np.sqrt(sizes), bool(values.min() > _FLAT)


def _updated(root: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """BFGS on the root. The step and the fall of the gradient are in its units."""
    bend, length = step @ change, step @ step
    if not bend > 1e-6 * length:
        return root
    return root + np.outer(root @ step, step / math.sqrt(bend * length) - change / bend)


def _line_search(
    target: Target, peak: Peak, pull: np.ndarray, is_bounded: np.ndarray
) -> tuple[float, float, np.ndarray] | None:
    """A fraction of Newton's step that helps, with the value and the gradient there."""
    move = peak.root @ pull
    rate = min(1.0, _LONGEST / np.abs(move[is_bounded]).max(initial=1e-300))
    for _ in range(25):
        value, gradient = target(peak.point + rate * move)
        # Values and gradients have errors of their own. Near the mode, the gradient decides.
        is_near = pull @ pull < 4 and value > peak.value - 1
        if value > peak.value or (
            is_near and np.linalg.norm(gradient @ peak.root) < 0.9 * np.linalg.norm(pull)
        ):
            return rate, value, gradient
        rate /= 3 if value > peak.value - 10 * rate * (pull @ pull) else 10
        if rate * np.linalg.norm(pull) < _TOLERANCE / 10 and math.isfinite(value):
            break
    return None


def find_peak(
    target: Target, start: np.ndarray, is_bounded: np.ndarray, root: np.ndarray | None = None
) -> Peak:
    """`is_bounded` marks the entries that PyMC has transformed."""
    value, gradient = target(start)
    if not (math.isfinite(value) and len(start)):
        return Peak(start, value, np.eye(len(start)), math.isfinite(value))
    age = 0 if root is None else 1
    if root is None:
        root, _ = curvature(target, start, gradient, None, is_bounded)
    peak = Peak(start, value, root, False)
    # How often in a row the curvature was measured at this very point.
    looks = 0
    for _ in range(_MOST_STEPS):
        pull = gradient @ peak.root
        is_there = np.linalg.norm(pull) < _TOLERANCE
        found = None if is_there else _line_search(target, peak, pull, is_bounded)
        if found is not None:
            rate, value, ahead = found
            root = _updated(peak.root, rate * pull, (gradient - ahead) @ peak.root)
            peak, gradient = Peak(peak.point + rate * peak.root @ pull, value, root, False), ahead
            age, looks = age + 1, 0
            if age < 2 * len(start) + 10:
                continue
        is_small = len(start) <= 30
        known = None if found is None and is_small else gradient
        root, is_curved = curvature(target, peak.point, known, peak.root, is_bounded)
        # It was measured over a fair distance only if the old root was about right.
        ratios = np.linalg.svd(np.linalg.solve(peak.root, root), compute_uv=False)
        is_sure = ratios.min() > 0.2 and ratios.max() < 20
        distance = np.linalg.norm(gradient @ root)
        peak, age, looks = peak._replace(root=root), 0, looks + 1
        if found is None and ((is_sure and distance < 5 * _TOLERANCE) or looks > 2):
            return peak._replace(is_mode=is_curved and bool(distance < 1))
    return peak
