"""Finding the mode of the marginal posterior, with enough points for each row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pm_vae._base import hashed
from pm_vae._base.validate import quoted
from pm_vae._data.rows import Rows
from pm_vae._integrate.integrand import continuous
from pm_vae._integrate.lattice import Marginal, Rule, first_rule
from pm_vae._marginal.averaged import Averaged
from pm_vae._marginal.maximum import Maximum, maximum
from pm_vae._marginal.peak import Peak, Target, find_peak
from pm_vae._problem.layout import Layout
from pm_vae._variational.fit import Fit

# With at most this many values, other starts are tried, on about this many rows.
FEW_VALUES, _FEW_ROWS = 30, 500
# Where those disagree there are more, of which half are the best of this many points.
_MORE_STARTS, _SCREENED = 20, 200
# So few values can be searched well, so that is always done.
_FEWEST = 2
# Of a global mean, in posterior standard deviations: what is aimed at, and what gets a warning.
_ERROR, _LARGE_ERROR = 0.07, 0.15
# On a log scale, how far a search that finds no mode may take a start: about nine digits.
_FARTHEST = 20.0
_MOST_POINTS, _MOST_WORK = 2**13, 2**27


@dataclass
class Search:
    fit: Fit
    rows: Rows
    layout: Layout
    seed: int
    tick: Callable[[], None]
    warnings: list[str] = field(default_factory=list)
    # What the rows' points do to the mode, and to the log marginal likelihood.
    row_error: float = 0.0
    variance: float = 0.0
    # For each warning about other modes, the entries in which those differ.
    _apart: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._use(first_rule(self.fit))
        self.rng = hashed.generator(self.seed, "calibrate")
        # The point estimates stay here while the variables move.
        self.start = self.layout.flatten(self.fit.weights).astype("float64")
        self.points = self.start[self.layout.n_variables :]

    def _use(self, rule: Rule) -> None:
        self.marginal = Marginal(self.fit, self.rows, self.layout.free, rule, self.seed, self.tick)

    def whole(self, theta: np.ndarray, most_rows: float = math.inf) -> tuple[float, np.ndarray]:
        return self.marginal.evaluate(theta, most_rows=most_rows)[:2]

    def target(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Of the variables alone."""
        value, gradient = self.whole(np.r_[x, self.points])
        return value, gradient[: len(x)]

    def value(self, x: np.ndarray) -> float:
        # Leaving out the gradient is worth compiling again only for many rows.
        is_cheap = self.marginal.work < 2**16
        return self.marginal.evaluate(np.r_[x, self.points], gradient=is_cheap).value

    def _from(self, target: Target, start: np.ndarray, root: np.ndarray | None = None) -> Peak:
        self.marginal.restart()
        return find_peak(target, start, self.layout.is_bounded[: len(start)], root)

    def _jittered(self, target: Target, start: np.ndarray, size: float) -> np.ndarray:
        """Off any saddle at which the start may lie, and not where the density overflows."""
        move, least = size * self.rng.uniform(-1, 1, len(start)), target(start)[0]
        for _ in range(8):
            if target(start + move)[0] > least - 5 * abs(least) - 100:
                return start + move
            move = move / 10
        return start

    def _off_zero(self, target: Target, start: np.ndarray) -> np.ndarray:
        """A start of 0 may be a saddle. Any other was chosen, and stays."""
        return np.where(start == 0, self._jittered(target, start, 0.01), start)

    def nearest(self, start: np.ndarray) -> Peak:
        """The mode of all the values that a search from `start` reaches."""
        return self._from(self.whole, self._off_zero(self.whole, start))

    def highest(self, start: np.ndarray) -> Peak:
        """The best of the modes that a few searches find on some of the rows."""

        def target(x: np.ndarray, most_rows: float = math.inf) -> tuple[float, np.ndarray]:
            value, gradient = self.whole(np.r_[x, self.start[len(x) :]], most_rows)
            return value, gradient[: len(x)]

        if len(start) > FEW_VALUES:
            return self._from(target, self._off_zero(target, start))
        rough = partial(target, most_rows=_FEW_ROWS)
        starts = [
            self._off_zero(rough, start),
            *(self._jittered(rough, start, x) for x in (1, 2, 2)),
        ]
        peaks = [self._from(rough, x) for x in starts]
        if len(start) <= _FEWEST or not all(x.is_mode and _is_near(x, peaks[0]) for x in peaks):
            others = [self._jittered(rough, start, 3) for _ in range(_SCREENED)]
            ranked = sorted(others, key=lambda x: -rough(x)[0])
            peaks += [
                self._from(rough, x)
                for x in ranked[: _MORE_STARTS // 2] + others[: _MORE_STARTS // 2]
            ]
        modes = _distinct(peaks) or peaks[:1]
        best = modes[0].value
        if len(modes) > 2 and sum(_is_near(modes[0], peak) for peak in peaks) < 2:
            self.warnings.append(
                f"{len(peaks)} starts found {len(modes)} modes of the posterior, and only one "
                "found the highest, so there may be a higher one. Give the variables an initval or "
                "a narrower prior, or use pm.sample_smc."
            )
            differ = [_differing(other, modes[0]) for other in modes[1:]]
            self._apart[self.warnings[-1]] = np.flatnonzero(np.any(differ, axis=0))
        # On a part of the rows, values are off by about a root of the number of rows.
        close = [peak for peak in modes if peak.value >= best - 10 - 0.1 * len(self.rows)]
        peaks = [self._from(target, x.point, x.root if x.is_mode else None) for x in close[:4]]
        peak = max(peaks, key=lambda x: (x.is_mode, round(x.log_mass, 1)))
        for other in (x for x in peaks if x.is_mode and not _is_near(x, peak)):
            if other.log_mass > peak.log_mass - 3 and not self.warnings:
                apart = _differing(other, peak)
                self.warnings.append(
                    f"The posterior has another mode of about the same mass, in "
                    f"{self.layout.named(apart)}, which the result may "
                    "leave out. If the modes differ only in labels or signs, order or constrain "
                    "those variables. Otherwise use pm.sample_smc."
                )
                self._apart[self.warnings[-1]] = np.flatnonzero(apart)
        return peak

    def warnings_beside(self, found: Maximum) -> list[str]:
        """Without those about starts that ended at different places of one ridge or plain."""
        loose = self.layout.n_variables + np.flatnonzero(found.is_loose)
        mistaken = [text for text, apart in self._apart.items() if np.isin(apart, loose).all()]
        return [text for text in self.warnings if text not in mistaken]

    def _errors(self, theta: np.ndarray, root: np.ndarray) -> tuple[float, float]:
        """How far other points would move the mode, and that over what is tolerated."""
        found = [self.marginal.evaluate(theta, variant=i) for i in range(3)]
        pulls = np.array([x.gradient[: len(root)] @ root for x in found])
        # An estimate that is held on a boundary has no standard deviation to be measured in.
        root = root[root.any(axis=1)]
        shifts = (pulls @ root.T).std(axis=0, ddof=1) / np.linalg.norm(root, axis=1)
        self.variance = float(np.var([x.rows for x in found], axis=0, ddof=1).sum())
        # The logarithm of a noisy mean is too low, by half its variance.
        bias = self.variance / 2 / math.sqrt(max(len(self.rows), 25))
        error = max(float(np.sqrt(np.mean(np.sort(shifts**2)[len(root) * 3 // 4 :]))), bias)
        # Importance weights and NUTS feel all directions at once.
        excess = max(error / _ERROR, math.sqrt(pulls.var(axis=0, ddof=1).sum()) / 0.6)
        return (error, excess) if math.isfinite(error + excess) else (math.inf, 4.0)

    def refined(self, peak: Peak, search: bool = True) -> Peak:
        """Raise the points of each row until their error is small. The mode is found again."""
        while self.marginal.model.size and peak.root.any() and not self.marginal.rule.exact:
            theta = self._at(peak.point)
            self.row_error, excess = self._errors(theta, peak.root)
            count = self.marginal.rule.n_points
            room = min(_MOST_POINTS // count, _MOST_WORK // self.marginal.work)
            if excess <= 1 or room < 2:
                break
            self._use(
                Rule(count << min(math.ceil(1.5 * math.log2(excess)), 3, room.bit_length() - 1))
            )
            if search:
                target = self.whole if len(peak.point) == len(self.start) else self.target
                peak = self._from(target, peak.point, peak.root)
        if unsettled := self.marginal.evaluate(self._at(peak.point)).unsettled:
            self.warnings.append(
                f"In {unsettled:,} rows or groups the search for the local variables did not "
                "settle, so their part of the posterior may be wrong. Use pm.sample."
            )
        if self.marginal.model.size and not self.marginal.rule.exact:
            count, tried = self.marginal.rows_with_other_modes(self._at(peak.point))
            names = quoted([site.name for site in continuous(self.fit.program)])
            self.warnings += [
                f"In {count:,} of {tried:,} rows or groups that were tried, the posterior of "
                f"{names} has a second mode, which the result may leave out. Constrain it, write a "
                "mixture with a Categorical variable, or use pm.sample_smc."
            ] * bool(count)
        if self.row_error > _LARGE_ERROR:
            self.warnings.append(
                f"With {self.marginal.rule.n_points:,} points for each row, integrating the local "
                f"variables out still moves the global ones by {self.row_error:.2g} standard "
                "deviations. Their posterior is far from a Gaussian in some rows. Use pm.sample."
            )
        return peak

    def mode(self) -> Peak:
        """Of all the values if they are all point estimates, and else of the variables."""
        count, size = self.layout.n_variables, self.marginal.model.size
        start = self.start[:count] if count else self.start
        if size and self._is_linear(self.start):
            self._use(Rule(2 * size, exact=True))
        if count and len(self.points) and len(self.start) <= FEW_VALUES and not self.fit.state.step:
            # Nothing has moved the point estimates yet.
            joint = self.highest(self.start)
            # With its effects among the variables, a variance can fall without end.
            reach = np.where(self.layout.is_bounded & (not joint.is_mode), _FARTHEST, math.inf)
            self.start = np.clip(joint.point, self.start - reach, self.start + reach)
            start, self.points = self.start[:count], self.start[count:]
        peak = self.highest(start)
        # A slope that began at zero may have hidden a curve.
        if self.marginal.rule.exact and not self._is_linear(self._at(peak.point)):
            self._use(first_rule(self.fit))
            return self.highest(start)
        return peak

    def _at(self, x: np.ndarray) -> np.ndarray:
        return np.r_[x, self.points][: len(self.start)]

    def _is_linear(self, theta: np.ndarray) -> bool:
        return self.marginal.evaluate(theta).is_gaussian

    def estimates_alone(self, peak: Peak) -> Maximum:
        """The point estimates of a model without global variables, with enough points."""
        found, rule = self._maximum_from(peak.point), self.marginal.rule
        peak = self.refined(found.peak, search=not found.rivals)
        return found if self.marginal.rule == rule else self._maximum_from(peak.point)

    def _maximum_from(self, start: np.ndarray) -> Maximum:
        self.marginal.restart()
        return maximum(self.whole, start, self.layout.is_bounded)

    def estimates(self, peak: Peak) -> tuple[Maximum, Peak]:
        """The point estimates with the variables integrated out too, and the variables there."""
        count, root = len(peak.point), None
        is_bounded, units = self.layout.is_bounded[count:], np.zeros(len(self.points))
        half = self.rng.normal(size=(int(np.clip(count, 8, 32)), count))
        if count <= len(half):
            half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
        noise = np.r_[half, -half]
        for _ in range(8):
            origin = self.points
            steps = np.where(units > 0, 1e-3 * units, 1e-5 * (1 + np.abs(origin)))
            averaged = Averaged(self.whole, peak, origin, noise, steps, is_bounded)
            # A search would wander over a plain, so only `maximum` goes on from one.
            is_plain = root is not None and not units.all()
            end = origin if is_plain else find_peak(averaged, origin, is_bounded, root).point
            found = maximum(averaged, end, is_bounded)
            self.points, root, sd = found.peak.point, found.peak.root, found.peak.sd
            # The draws hold over about one unit of a logarithm, however large its error.
            units = np.where(is_bounded, np.minimum(sd, 1), sd)
            peak = self._from(self.target, averaged.centre(self.points), peak.root)
            # On a plain, one more step from the boundary makes no difference.
            if np.all(np.abs(self.points - origin) < np.where(units > 0, 0.2 * units, 1.5)):
                return found, peak
        return found._replace(peak=found.peak._replace(is_mode=False)), peak


def _distinct(peaks: list[Peak]) -> list[Peak]:
    """The modes among them, the highest first."""
    found: list[Peak] = []
    for peak in sorted((x for x in peaks if x.is_mode), key=lambda x: -x.value):
        found += [] if any(_is_near(peak, other) for other in found) else [peak]
    return found


def _differing(other: Peak, peak: Peak) -> np.ndarray:
    """The entries that are three standard deviations apart, or else the farthest."""
    apart = np.abs(other.point - peak.point) / peak.sd
    return apart >= min(3, apart.max())


def _is_near(a: Peak, b: Peak) -> bool:
    return bool(np.all(np.abs(a.point - b.point) < 2 * np.minimum(a.sd, b.sd)))
