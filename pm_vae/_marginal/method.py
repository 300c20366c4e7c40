"""The marginal method: from a `Problem` to the posterior of its global values.

It finds the mode, and then takes the first of a Gaussian, reweighting and NUTS whose checks pass.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted
from pm_vae._integrate import lattice
from pm_vae._integrate.protocol import Integral
from pm_vae._integrate.solutions import RowModes, Solutions
from pm_vae._marginal import nuts, reweighting
from pm_vae._marginal.calibration import Calibration, GlobalDraws
from pm_vae._marginal.errors import standard_errors, warnings_about
from pm_vae._marginal.maximum import Maximum
from pm_vae._marginal.peak import Peak
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.run import Run
from pm_vae._marginal.search import Search
from pm_vae._model.refusals import Refusal
from pm_vae._problem.layout import Layout
from pm_vae._problem.problem import Problem
from pm_vae._runners.interrupts import listening

# The curvature takes a gradient for each global value, and memory for each pair.
MOST_GLOBAL_VALUES = 2000
# Rows of the table of global draws for each effective draw.
_KEPT_PER_DRAW = 4
# How many such tables are held at once, while it is shuffled and standardized.
_COPIES_OF_THE_DRAWS = 6
# Without a trained q or a mode, NUTS begins with this scale for each value.
_FIRST_SCALE_OF_NUTS = 0.1


class Posterior(NamedTuple):
    """What the method finds."""

    layout: Layout
    # The variables by (draw, value), unconstrained and in the order drawn, and the point estimates.
    draws: np.ndarray
    estimates: np.ndarray
    calibration: Calibration
    # Of the training rows, near the mode.
    solutions: Solutions
    modes: RowModes | None = None
    # Of any chains, each by (chain, draw).
    statistics: Mapping[str, np.ndarray] = {}


class Outcome(NamedTuple):
    # The best answer so far, if there is any.
    posterior: Posterior | None
    is_interrupted: bool = False
    # Where the model has been left to another rung: the warnings about other modes, which hold.
    warnings: Sequence[str] = ()


class Stage(NamedTuple):
    """The best answer so far."""

    variables: GlobalDraws
    estimates: Maximum | None


def obstacle(problem: Problem, layout: Layout) -> str | None:
    """Why the method cannot take a problem."""
    if layout.size <= MOST_GLOBAL_VALUES:
        return lattice.obstacle(problem.structure)
    largest = max(dict.fromkeys(layout.names), key=layout.names.count)
    return (
        f"the model has {layout.size:,} global values, {layout.names.count(largest):,} of "
        f"them in {largest!r}, above the limit of {MOST_GLOBAL_VALUES:,}"
    )


def require_within_limits(problem: Problem, wanted: int) -> None:
    layout = Layout.of(problem)
    if why := obstacle(problem, layout):
        raise Refusal(
            f"This fit cannot be calibrated: {why}. Give any point estimates priors, declare the "
            "model on all its rows, and call pv.sample without data or validation."
        )
    table = {"the global draws": (_KEPT_PER_DRAW * wanted, layout.n_variables)}
    require_memory(table, "Ask for fewer draws.", "Calibration", _COPIES_OF_THE_DRAWS)
    lattice.require_room(problem.structure, problem.n_train)


def _require_finite(search: Search, peak: Peak) -> None:
    if math.isfinite(peak.value):
        return
    message = (
        f"{quoted(dict.fromkeys(search.layout.names))}: the posterior is not finite at the start. "
        "Check model.point_logps(), or give those variables an initval."
    )
    if local := [site.name for site in search.integral.problem.structure.continuous_locals]:
        message += f" If the data puts hard bounds on {quoted(local)}, write those as transforms."
    raise Refusal(message)


def _start_of_chains(search: Search, peak: Peak, covariance: np.ndarray | None) -> Peak:
    """In a funnel the mode lies far from the mass, and a trained q is the better guess."""
    start = search.start[: search.layout.n_variables]
    is_far_from_q = covariance is not None and np.abs(peak.point - start).max() > 1
    if peak.is_mode and not is_far_from_q:
        return peak
    factor = _FIRST_SCALE_OF_NUTS * np.eye(len(start))
    if covariance is not None:
        factor = np.linalg.cholesky(covariance)
    search.integrator.restart()
    search.of_variables()(start)
    found = search.refined(Peak(start, math.nan, factor, False), finds_mode_again=False)
    search.integrator.settle()
    return found


def stages(
    search: Search,
    covariance: np.ndarray | None,
    run: Run,
    progress: Progress,
    may_leave: bool,
) -> Iterator[Stage]:
    """Answers that get better.

    `covariance` is that of a trained q whose mean is the start. If another rung is at hand, the
    method `may_leave` the model to it where a check fails. Its last answer is then an unchecked
    one, with the method "mode".
    """
    layout, rng, count = search.layout, search.rng, _KEPT_PER_DRAW * run.wanted
    progress.stage("rows integrated out: finding the mode")
    peak, estimates = search.mode(is_trained=covariance is not None), None
    _require_finite(search, peak)
    if not layout.n_variables:
        alone = search.estimates_alone(peak)
        checks = Calibration("mode", [], alone.peak.value, 0.0)
        yield Stage(GlobalDraws(np.zeros((1, 0)), checks), alone)
        return
    if peak.is_mode:
        peak = search.refined(peak)
    if layout.estimates:
        progress.stage("rows integrated out: finding the point estimates")
        estimates, peak = search.estimates_beside(peak)
    search.integrator.settle()
    density = search.of_variables()
    if peak.is_mode:
        unchecked = Calibration("mode", [], peak.log_mass)
        yield Stage(GlobalDraws(reweighting.gaussian(peak, count, rng), unchecked), estimates)
        if may_leave and search.has_doubts and not search.has_row_modes:
            return
        progress.stage("rows integrated out: reweighting")
        work = search.integrator.work
        found, peak = reweighting.around(density, search.values, peak, work, run.wanted, count, rng)
        if found:
            yield Stage(found, estimates)
            return
    # No chain on the whole model would cross between a row's modes.
    if search.has_row_modes or not may_leave:
        progress.stage("rows integrated out: NUTS on the global variables")
        start = _start_of_chains(search, peak, covariance)
        yield Stage(
            nuts.sampled(density, start, run, layout.names[: layout.n_variables], rng), estimates
        )


def _calibration(search: Search, stage: Stage, is_interrupted: bool) -> Calibration:
    layout, checks, errors = search.layout, stage.variables.checks, {}
    warnings = search.warnings_beside(stage.estimates) + checks.warnings
    if stage.estimates is not None:
        errors = standard_errors(layout, stage.estimates)
        warnings += warnings_about(stage.estimates, errors)
    if is_interrupted and checks.method == "mode" and layout.n_variables:
        warnings.append(
            "Calibration was interrupted, so its posterior is a Gaussian at the mode, which no "
            "weights have checked. Call calibrate on it again."
        )
    fixed = set(search.integral.problem.structure.used_parameters) - set(layout.estimates)
    # The logarithm of each row's estimate is too low, by half its variance.
    variance = search.accuracy.variance
    error = math.hypot(checks.log_marginal_likelihood_error, math.sqrt(variance), variance / 2)
    return replace(
        checks,
        warnings=warnings,
        standard_errors=errors,
        log_marginal_likelihood_error=error,
        draws_per_row=search.integrator.n_points,
        row_error=search.accuracy.error,
        fixed_weights=sum(math.prod(p.shape) for p in fixed),
    )


def _posterior(search: Search, stage: Stage, is_interrupted: bool) -> Posterior:
    return Posterior(
        search.layout,
        stage.variables.draws,
        stage.estimates.peak.point if stage.estimates else np.zeros(0),
        _calibration(search, stage, is_interrupted),
        search.integrator.solutions(),
        search.integrator.row_modes(),
        stage.variables.statistics,
    )


def find_posterior(
    integral: Integral, covariance: np.ndarray | None, run: Run, progress: Progress, may_leave: bool
) -> Outcome:
    """The arguments are as for `stages`."""
    latest = None
    try:
        with listening():
            search = Search(integral, progress.tick)
            for stage in stages(search, covariance, run, progress, may_leave):
                latest = stage
            if latest is None or (
                latest.variables.checks.method == "mode" and search.layout.n_variables
            ):
                about_modes = [text for text, apart in search.warnings.items() if apart is not None]
                return Outcome(None, warnings=about_modes)
            return Outcome(_posterior(search, latest, is_interrupted=False))
    except KeyboardInterrupt:
        return Outcome(latest and _posterior(search, latest, is_interrupted=True), True)
