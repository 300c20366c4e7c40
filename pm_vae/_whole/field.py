"""A model as its scales and its field: the scales' peak, and the field's Gaussian around it."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from pm_vae._marginal import stencil
from pm_vae._marginal.peak import Peak
from pm_vae._model.refusals import Refusal
from pm_vae._whole.cholesky import Cholesky
from pm_vae._whole.conditionals import Anchor
from pm_vae._whole.costs import Costs, Overrun
from pm_vae._whole.joint import Joint
from pm_vae._whole.laplace import TOLERANCES, Gaussian, Laplace
from pm_vae._whole.pattern import pattern_of
from pm_vae._whole.scales import Parts

A = TypeVar("A")
B = TypeVar("B")
Mapper = Callable[..., Iterable[B]]

# In seconds. Shorter tasks lose more to Python's lock than they gain from a second thread.
_THREADS_FROM = 6e-4
# About the factorizations that the search for the peak takes, for each point of its stencil.
_ROUNDS_OF_A_SEARCH = 6
# Draws at which a density must equal its Gaussian, to count as one.
_PROBES = 3


class Field:
    """`patience` multiplies the budget, `in_threads` is like `map`, and `tick` counts the work."""

    def __init__(
        self,
        joint: Joint,
        parts: Parts,
        patience: float,
        in_threads: Mapper,
        tick: Callable[[], None],
    ) -> None:
        # JAX takes a while to import.
        from pm_vae._whole.compiled import FieldDensity

        self.joint, self.parts, self._in_threads, self._tick = joint, parts, in_threads, tick
        pattern = pattern_of(joint, parts.field)
        cholesky = Cholesky(pattern.upper)
        self.costs = Costs.of(joint, pattern, cholesky, patience)
        n_points = (joint.size_of(parts.scales) + 1) ** 2
        if _ROUNDS_OF_A_SEARCH * n_points * self.costs.factorization > self.costs.budget:
            raise Overrun("The search for the scales would take longer than NUTS.")
        self.density = FieldDensity(joint, parts, pattern)
        self.laplace = Laplace(self.density, cholesky)
        sizes = [joint.size_of([x]) for x in parts.scales]
        self.is_bounded = np.repeat([joint.is_bounded(x) for x in parts.scales], sizes).astype(bool)

    def each(self, function: Callable[[A], B], items: Iterable[A], seconds: float) -> list[B]:
        """The results in order, from several threads if each step takes about so long."""
        found = []
        for result in (self._in_threads if seconds > _THREADS_FROM else map)(function, items):
            found.append(result)
            self._tick()
        return found

    def _solved(self, points: np.ndarray, start: np.ndarray) -> list[Gaussian | None]:
        def solve(scales: np.ndarray) -> Gaussian | None:
            return self.laplace.solve(scales, start, TOLERANCES.exact)

        return self.each(solve, points, self.costs.factorization)

    def anchor_at(self, peak: Peak, start: np.ndarray) -> Anchor:
        points = peak.point + np.r_[np.zeros((1, len(peak.point))), peak.factor.T, -peak.factor.T]
        middle, *arms = self._solved(points, start)
        if middle is None:
            raise Refusal("The effects have no mode at the scales' peak.")
        return Anchor(peak, middle, [arm or middle for arm in arms])

    def find_anchor(self, rng: np.random.Generator) -> Anchor:
        """The peak of Laplace's approximation to the marginal density of the scales."""
        start, field = (self.joint.flat_start(variables) for variables in self.parts)
        (best,) = self._solved(start[None], field)
        if best is None:
            raise Refusal("The effects have no mode at the start.")
        noises = rng.normal(size=(_PROBES, len(field)))
        self.laplace.is_quadratic = all(self.laplace.is_exact_at(start, best, x) for x in noises)

        def values(points: np.ndarray) -> np.ndarray:
            nonlocal best
            assert best is not None
            found = self._solved(points, best.mean)
            best = max([best, *filter(None, found)], key=lambda x: x.log_mass)
            return np.array([x.log_mass if x else -math.inf for x in found])

        peak = stencil.find_peak(values, start, self.is_bounded)
        if not peak.is_mode:
            raise Refusal("The scales have no peak.")
        return self.anchor_at(peak, best.mean)
