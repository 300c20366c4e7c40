"""The mode of a problem's marginal posterior, with an integrator that is accurate enough there."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from pm_vae._base import hashed
from pm_vae._integrate.lattice import Lattice
from pm_vae._integrate.protocol import Evaluation, Integral, Integrator
from pm_vae._marginal import modes
from pm_vae._marginal.accuracy import TOLERANCES, Accuracy, accuracy
from pm_vae._marginal.density import LogDensity
from pm_vae._marginal.estimates import with_variables_integrated_out
from pm_vae._marginal.maximum import Maximum, maximum
from pm_vae._marginal.peak import Peak

# Other starts are tried on about this many rows.
_ROUGH_ROWS = 500
# In nats, how far that may be off: this much, and the second for each of all the rows.
_ROUGHNESS = 10
_ROUGHNESS_PER_ROW = 0.1
# On a log scale, how far a search that finds no mode may take a start: about nine digits.
_FARTHEST_DRIFT = 20.0
# Evaluations with other random numbers, from which the integrator's error is told.
_VARIANTS = 3
# In numbers for each evaluation. Below it, leaving out the gradient is not worth compiling again.
_GRADIENT_IS_FREE_BELOW = 2**16
# Where no error says how much finer a lattice must be, it is made for one this many times smaller.
_EXCESS_OF_A_STEP = 4.0


class Search:
    """It holds the integrator, and the point estimates while the variables move."""

    def __init__(self, integral: Integral, tick: Callable[[], None] = lambda: None) -> None:
        self.integral, self.layout, self._tick = integral, integral.layout, tick
        self.integrator: Integrator = Lattice(integral)
        self.rng = hashed.generator(integral.seed, "calibrate")
        self.start = self.layout.start_of(integral.problem)
        self.estimates = self.start[self.layout.n_variables :]
        self.accuracy = Accuracy()
        # Each warning, and for one about other modes the entries in which those differ.
        self.warnings: dict[str, np.ndarray | None] = {}

    @property
    def has_doubts(self) -> bool:
        """Whether a check of the rows' integrals has failed."""
        return any(apart is None for apart in self.warnings.values())

    @property
    def has_row_modes(self) -> bool:
        found = self.integrator.row_modes()
        return found is not None and len(found.rows) > 0

    def _evaluate(
        self,
        theta: np.ndarray,
        gradient: bool = True,
        variant: int = 0,
        most_rows: float = math.inf,
    ) -> Evaluation:
        found = self.integrator.log_marginal(theta, gradient, variant, most_rows)
        self._tick()
        return found

    def joint(self, most_rows: float = math.inf) -> LogDensity:
        """The log density of all the global values, from about `most_rows` of the rows."""
        evaluate = partial(self._evaluate, most_rows=most_rows)
        return LogDensity(
            lambda theta: evaluate(theta)[:2],
            self.layout.is_bounded,
            lambda: self.integrator.restart(),
        )

    def of_variables(self) -> LogDensity:
        """The log density and gradient, with the point estimates held fixed."""
        return self.joint().given(self.estimates)

    def values(self, points: np.ndarray) -> np.ndarray:
        """The same log density at several points, without its gradient."""
        gradient = self.integrator.work < _GRADIENT_IS_FREE_BELOW
        return np.array([self._evaluate(np.r_[x, self.estimates], gradient).value for x in points])

    def _held(self, first: np.ndarray) -> np.ndarray:
        """The entries of the vector that come after `first`, which may be none."""
        return self.estimates if len(first) < self.layout.size else np.zeros(0)

    def _highest(self, start: np.ndarray) -> Peak:
        density, rough = (self.joint(n).given(self._held(start)) for n in (math.inf, _ROUGH_ROWS))
        roughness = _ROUGHNESS + _ROUGHNESS_PER_ROW * len(self.integral.rows)
        found = modes.highest_mode(density, rough, roughness, start, self.rng)
        if not found.is_confirmed:
            text = (
                f"{found.n_starts} starts found {len(found.distinct)} modes of the posterior, and "
                "only one found the highest, so there may be a higher one. Give the variables an "
                "initval or a narrower prior."
            )
            first, *others = found.distinct
            self.warnings[text] = np.any([modes.differing(x, first) for x in others], axis=0)
        if found.rival and not self.warnings:
            apart = modes.differing(found.rival, found.highest)
            text = (
                "The posterior has another mode of about the same mass, in "
                f"{self.layout.named(apart)}, which the result may leave out. If the modes differ "
                "only in labels or signs, order or constrain those variables. Otherwise give "
                "them an initval in each mode, and compare the results."
            )
            self.warnings[text] = apart
        return found.highest

    def _move_estimates_with_variables(self) -> None:
        peak = self._highest(self.start)
        reach = np.full(self.layout.size, math.inf)
        if not peak.is_mode:
            # With its effects among the variables, a variance can fall without end.
            reach[self.layout.is_bounded] = _FARTHEST_DRIFT
        self.start = np.clip(peak.point, self.start - reach, self.start + reach)
        self.estimates = self.start[self.layout.n_variables :]

    def mode(self, is_trained: bool) -> Peak:
        """The peak of the variables, or of the point estimates if there are only those."""
        count = self.layout.n_variables
        self.integrator = self.integrator.suited_to(self.start)
        has_both = 0 < count < self.layout.size
        if has_both and self.layout.size <= modes.STARTS.most_values and not is_trained:
            self._move_estimates_with_variables()
        start = self.start[:count] if count else self.start
        peak, before = self._highest(start), self.integrator
        if before.is_exact:
            # A slope that began at zero may have hidden a curve.
            self.integrator = before.suited_to(np.r_[peak.point, self._held(peak.point)])
        return peak if self.integrator is before else self._highest(start)

    def refined(self, peak: Peak, finds_mode_again: bool = True) -> Peak:
        """Make the integrator finer until its error is small, and check the rows there."""
        held, before = self._held(peak.point), self.integrator
        self.integrator = before.with_row_modes(np.r_[peak.point, held])
        if finds_mode_again and self.integrator is not before:
            peak = self.joint().given(held).peak_from(peak.point, peak.factor)
        while not self.integrator.is_exact and peak.factor.any():
            theta = np.r_[peak.point, held]
            found = [self._evaluate(theta, variant=i) for i in range(_VARIANTS)]
            gradients, by_row = [x.gradient for x in found], [x.rows for x in found]
            self.accuracy = accuracy(gradients, by_row, peak.factor)
            finer = self.accuracy.excess > 1 and self.integrator.finer(self.accuracy.excess)
            if not finer:
                break
            self.integrator = finer
            if finds_mode_again:
                peak = self.joint().given(held).peak_from(peak.point, peak.factor)
        self.warnings |= dict.fromkeys(self.integrator.doubts(np.r_[peak.point, held]))
        if self.accuracy.error > TOLERANCES.warned_from:
            text = (
                f"With {self.integrator.n_points:,} points for each row, integrating the local "
                f"variables out still moves the global ones by {self.accuracy.error:.2g} standard "
                "deviations. Their posterior is far from a Gaussian in some rows. Write those "
                "variables on a scale on which it is less skewed."
            )
            self.warnings[text] = None
        return peak

    def _refine_the_value(self) -> None:
        """Without global values, only the marginal likelihood tells how fine is fine enough."""
        last = math.inf
        while not self.integrator.is_exact:
            found = [self._evaluate(self.start, variant=i) for i in range(_VARIANTS)]
            variance = float(np.var([x.rows for x in found], axis=0, ddof=1).sum())
            value = float(np.mean([x.value for x in found]))
            # A tail that few points reach shows in the change from the last lattice, not in noise.
            change = abs(value - last) if math.isfinite(last) else 0.0
            self.accuracy = Accuracy(variance=variance + change**2)
            is_enough = math.isfinite(last) and self.accuracy.variance < TOLERANCES.value**2
            if is_enough or not (finer := self.integrator.finer(_EXCESS_OF_A_STEP)):
                return
            self.integrator, last = finer, value

    def estimates_alone(self, peak: Peak) -> Maximum:
        """The point estimates of a model without global variables."""

        def maximum_from(start: np.ndarray) -> Maximum:
            self.integrator.restart()
            return maximum(self.joint(), start, self.layout.is_bounded)

        found, before = maximum_from(peak.point), self.integrator
        peak = self.refined(found.peak, finds_mode_again=not found.rivals)
        if not self.layout.size:
            self._refine_the_value()
        return found if self.integrator is before else maximum_from(peak.point)

    def estimates_beside(self, peak: Peak) -> tuple[Maximum, Peak]:
        """The point estimates of a model with global variables, and the peak of those there."""
        found, peak = with_variables_integrated_out(self.joint(), peak, self.estimates, self.rng)
        self.estimates = found.peak.point
        return found, peak

    def warnings_beside(self, found: Maximum | None) -> list[str]:
        """The warnings, but not about starts that ended at different places of one ridge."""
        if found is None:
            return list(self.warnings)
        loose = self.layout.n_variables + np.flatnonzero(found.is_loose)
        return [
            text
            for text, apart in self.warnings.items()
            if apart is None or not np.isin(np.flatnonzero(apart), loose).all()
        ]
