"""The field's Gaussian as a function of the scales: factorized at each call, or once in a cell."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pm_vae._marginal.peak import Peak
from pm_vae._whole.cholesky import Root
from pm_vae._whole.laplace import TOLERANCES, Gaussian, Laplace

# From the scales to the field's Gaussian, if it has one. It must not depend on earlier calls.
Conditional = Callable[[np.ndarray], Gaussian | None]

# In standard deviations of the scales. The field's mode is not extrapolated beyond.
_FARTHEST_GUESS = 3.0
# A cell's width in a logarithm, across which a scale changes little; and in any other value's sds.
_CELL = 0.15
_CELL_IN_SDS = 2.0
# Entries of all the roots that are remembered.
_ENTRIES_KEPT = 2**26


class _Scaled(NamedTuple):
    """A root each of whose values is scaled."""

    inner: Root
    factors: np.ndarray
    log_det: float

    def times(self, noise: np.ndarray) -> np.ndarray:
        return self.factors * self.inner.times(noise)

    def transposed_times(self, gradient: np.ndarray) -> np.ndarray:
        return self.inner.transposed_times(self.factors * gradient)


class Anchor:
    """The field's Gaussian at the scales' peak, and how it changes along each of their axes."""

    def __init__(self, peak: Peak, middle: Gaussian, arms: list[Gaussian]) -> None:
        """`arms` are one standard deviation up each axis, and then one down each."""
        self.peak, self.middle = peak, middle
        self._standardizing = np.linalg.inv(peak.factor)
        shape = (2, len(peak.point), len(middle.mean))
        up, down = np.reshape([x.mean for x in arms], shape)
        self._slopes, self._bends = (up - down) / 2, (up + down) / 2 - middle.mean
        up, down = np.log(np.reshape([x.diagonal for x in arms], shape) + 1e-300)
        self._widenings = (down - up) / 4

    def standardized(self, scales: np.ndarray) -> np.ndarray:
        return self._standardizing @ (scales - self.peak.point)

    def guess(self, scales: np.ndarray) -> np.ndarray:
        """About where the field's mode lies."""
        at = self.standardized(scales).clip(-_FARTHEST_GUESS, _FARTHEST_GUESS)
        return self.middle.mean + at @ self._slopes + at**2 @ self._bends

    def widened(self, root: Root, move: np.ndarray) -> Root:
        """A root as it would be after a short move of the scales."""
        logs = self._standardizing @ move @ self._widenings
        return _Scaled(root, np.exp(logs), root.log_det + float(logs.sum()))


def refitted(laplace: Laplace, anchor: Anchor) -> Conditional:
    return lambda scales: laplace.solve(scales, anchor.guess(scales), TOLERANCES.rough)


def remembered(laplace: Laplace, conditional: Conditional) -> Conditional:
    """The same function, which keeps as many of its last results as memory allows."""
    size = laplace.cholesky.operations_of_product + 4 * laplace.density.size
    cached = lru_cache(max(8, int(_ENTRIES_KEPT / size)))(lambda key: conditional(np.array(key)))
    return lambda scales: cached(tuple(scales))


def by_cells(laplace: Laplace, anchor: Anchor, is_bounded: np.ndarray) -> Conditional:
    """The scales lie in a grid. A well known one stays in one cell, and a vague one visits tens."""
    origin, solve = anchor.peak.point, remembered(laplace, refitted(laplace, anchor))
    widths = np.where(is_bounded, _CELL, _CELL_IN_SDS * anchor.peak.sd)

    def conditional(scales: np.ndarray) -> Gaussian | None:
        place = np.round((scales - origin) / widths)
        centre = origin + widths * place
        cell = solve(centre) if place.any() else anchor.middle
        if cell is None:
            return None
        root = anchor.widened(cell.root, scales - centre)
        mean = cell.mean + anchor.guess(scales) - anchor.guess(centre)
        if not place.any() and np.abs(anchor.standardized(scales)).max(initial=0) < _FARTHEST_GUESS:
            return Gaussian(mean, root)
        # One step of Newton's method mends the mean where the data pins it down.
        value, gradient = laplace.density.gradient(scales, mean)
        if not math.isfinite(value):
            return Gaussian(cell.mean, root)
        return Gaussian(mean + root.times(root.transposed_times(gradient)), root)

    return conditional
