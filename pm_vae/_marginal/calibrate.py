"""From a fit to one whose global posterior has the local variables integrated out."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted, warn
from pm_vae._integrate.integrand import continuous
from pm_vae._integrate.lattice import require_room_for_rows
from pm_vae._marginal import nuts, reweighting
from pm_vae._marginal.calibration import Calibration
from pm_vae._marginal.errors import standard_errors, warnings_about
from pm_vae._marginal.maximum import Maximum
from pm_vae._marginal.peak import Peak
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.reweighting import Posterior
from pm_vae._marginal.search import Search
from pm_vae._model.parameters import first_weights
from pm_vae._problem.layout import Layout
from pm_vae._q.form import Form
from pm_vae._q.precision import needed
from pm_vae._q.program import Program
from pm_vae._results import symbolic
from pm_vae._runners.interrupts import listening
from pm_vae._variational.fit import Fit
from pm_vae._variational.history import History
from pm_vae._variational.state import EarlyStopping, TrainState

# Below this many numbers in an evaluation, all draws are reweighted whatever the first few say.
_CHEAP, _DEAR, _WORK = 2**16, 2**19, 2**26
# Rows of the table of global draws for each effective draw, and how many such tables are held at
# once while it is shuffled and standardized.
_KEPT_PER_DRAW, _COPIES_OF_THE_DRAWS = 4, 6


class Stage(NamedTuple):
    """The best answer so far. `points` has the point estimates, if there are any."""

    posterior: Posterior
    points: Maximum | None


def stages(
    search: Search, wanted: int, progress: Progress, may_sample: bool = True
) -> Iterator[Stage]:
    """Answers that get better. The last has failed, with the method "mode", only without NUTS."""
    layout, rng, count = search.layout, search.rng, _KEPT_PER_DRAW * wanted
    progress.stage("finding the mode")
    peak, points = search.mode(), None
    if not math.isfinite(peak.value):
        local = quoted([site.name for site in continuous(search.fit.program)])
        raise ValueError(
            f"{quoted(dict.fromkeys(layout.names))}: the posterior is not finite at the start. "
            "Check model.point_logps(), or give those variables an initval."
            + f" If the data puts hard bounds on {local}, use pm.sample."
            * bool(local)
        )
    if not layout.n_variables:
        alone = search.estimates_alone(peak)
        found = Calibration("mode", [], alone.peak.value, 0.0)
        yield Stage(Posterior(np.zeros((1, 0)), found), alone)
        return
    if peak.is_mode:
        peak = search.refined(peak)
    if layout.free:
        progress.stage("finding the point estimates")
        points, peak = search.estimates(peak)
    search.marginal.settle()
    if peak.is_mode:
        rough = Calibration("mode", [], peak.log_mass)
        yield Stage(Posterior(reweighting.gaussian(peak, count, rng), rough), points)
        progress.stage("reweighting")
        pilot = reweighting.pilot(search.target, peak, reweighting.PILOT, rng)
        peak, work, best = pilot.peak, search.marginal.work, None
        if work > _CHEAP:
            best = reweighting.if_gaussian(search.target, pilot, work > _DEAR, count, rng)
        # More than was asked for, where that costs little.
        size = int(np.clip(_WORK // work, wanted, count))
        if best := best or reweighting.reweighted(search.value, peak, size, count, rng):
            yield Stage(best, points)
            return
    if may_sample:
        progress.stage("sampling the global variables with NUTS")
        start = _start_of_chains(search, peak)
        best = nuts.sampled(search.target, start.point, start.root, wanted, layout.names, rng)
        yield Stage(best, points)


def _start_of_chains(search: Search, peak: Peak) -> Peak:
    """In a funnel the mode lies far from the mass, and a trained q is the better guess."""
    fit, count = search.fit, search.layout.n_variables
    if peak.is_mode and not (
        fit.state.step and np.abs(peak.point - search.start[:count]).max() > 1
    ):
        return peak
    root = np.linalg.cholesky(symbolic.cov(fit)) if fit.state.step else 0.1 * np.eye(count)
    start = Peak(search.start[:count], math.nan, root, False)
    search.marginal.restart()
    search.target(start.point)
    start = search.refined(start, search=False)
    search.marginal.settle()
    return start


def _report(search: Search, stage: Stage) -> Calibration:
    layout, found, points = search.layout, stage.posterior.found, stage.points
    warnings, errors = search.warnings + found.warnings, {}
    if points is not None:
        errors = standard_errors(layout, points)
        warnings = search.warnings_beside(points) + found.warnings + warnings_about(points, errors)
    fixed = [p for p in search.fit.structure.used_parameters if p not in layout.free]
    return replace(
        found,
        warnings=warnings,
        standard_errors=errors,
        log_marginal_likelihood_error=math.hypot(
            found.log_marginal_likelihood_error, math.sqrt(search.variance)
        ),
        draws_per_row=search.marginal.rule.n_points,
        row_error=search.row_error,
        fixed_weights=sum(math.prod(p.shape) for p in fixed),
    )


def _program(fit: Fit, basis: np.ndarray, draws: np.ndarray) -> Program:
    old, solved = fit.program, not fit.structure.has_deep_network
    form = Form(False, old.form.correlated, solved, basis, None, draws, old.form.frozen)
    try:
        return Program.build(old.structure, old.choices, old.scaling, old.masked, form)
    except ValueError:  # a hand-written q of a discrete variable reads a continuous one
        form = replace(form, solved=False)
        return Program.build(old.structure, old.choices, old.scaling, old.masked, form)


def _calibrated(search: Search, stage: Stage, found: Calibration) -> Fit:
    """The same fit with the posterior's moments as its q, and with the draws as q's noise."""
    fit, draws = search.fit, search.rng.permutation(stage.posterior.draws)
    mean, sd = draws.mean(axis=0), draws.std(axis=0) + 1e-300
    scaled = (draws - mean) / sd
    root = np.linalg.cholesky(scaled.T @ scaled / len(draws) + 1e-12 * np.eye(len(mean)))
    program = _program(fit, sd[:, None] * root, np.linalg.solve(root, scaled.T).T)
    weights, old = first_weights(program.parameters, fit.settings.seed), fit.weights
    spreads = {x.name for gaussian in program.gaussians.values() for x in gaussian.spreads}
    weights |= {
        name: old[name]
        for name, x in weights.items()
        if name in old and name not in spreads and old[name].shape == x.shape
    }
    weights |= search.layout.split(np.r_[mean, stage.points.peak.point if stage.points else []])
    return Fit(
        fit.model,
        program,
        fit.settings,
        fit.origin,
        fit.split,
        fit.runner.at(needed(program, {})),
        TrainState(fit.state.step, weights),
        fit.cycle,
        EarlyStopping(stopped=fit.stopping.stopped),
        History(fit.history.statistics, fit.history.validation),
        calibration=found,
        held=fit.held,
    )


def require_within_limits(fit: Fit, wanted: int) -> None:
    layout = Layout.of(fit)
    if why := layout.obstacle(fit):
        raise ValueError(
            f"This fit cannot be calibrated: {why}. Pass group= if those are the effects of "
            "groups; otherwise use pv.fit alone, or pm.sample."
        )
    table = {"the global draws": (_KEPT_PER_DRAW * wanted, layout.n_variables)}
    require_memory(table, "Ask for fewer draws.", "Calibration", _COPIES_OF_THE_DRAWS)
    require_room_for_rows(fit, fit.n_train)


def until_interrupted(fit: Fit, wanted: int, seed: int, progressbar: bool) -> tuple[Fit, bool]:
    """The best answer so far, which may be `fit` itself, and whether Ctrl-C has ended the work."""
    require_within_limits(fit, wanted)
    rows, stage, is_interrupted = fit.train_rows("be calibrated"), None, False
    try:
        with listening(), Progress(progressbar and fit.runner.process_index == 0) as progress:
            search = Search(fit, rows, Layout.of(fit), seed, progress.tick)
            for stage in stages(search, wanted, progress):  # noqa: B007
                pass
            assert stage is not None
            found = _report(search, stage)
            result = _calibrated(search, stage, found)
    except KeyboardInterrupt:
        if stage is None:
            return fit, True
        found, is_interrupted = _report(search, stage), True
        if found.method == "mode" and search.layout.n_variables:
            found.warnings.append(
                "Calibration was interrupted, so its posterior is a Gaussian at the mode, which no "
                "weights have checked. Call calibrate on it again."
            )
        result = _calibrated(search, stage, found)
    for message in found.warnings:
        warn(message)
    return result, is_interrupted


def calibrate(fit: Fit, wanted: int, seed: int, progressbar: bool) -> Fit:
    """After Ctrl-C, the best answer so far, which may be `fit` itself."""
    result, _ = until_interrupted(fit, wanted, seed, progressbar)
    if result is fit:
        warn("Calibration was interrupted before it had an answer. This is the fit as it was.")
    return result
