"""Which rungs a trained fit climbs, and in what order."""

import math

import numpy as np

from pm_vae._api.rungs import (
    Answer,
    as_fit,
    by_rows,
    given_the_weights,
    holding_the_weights,
    is_as_written,
    with_warnings,
)
from pm_vae._base.validate import warn
from pm_vae._integrate import lattice
from pm_vae._integrate.solutions import Solutions
from pm_vae._marginal.calibration import Calibration
from pm_vae._marginal.method import Outcome, Posterior, require_within_limits
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.run import Run
from pm_vae._problem.layout import Layout
from pm_vae._results import climbing, evidence
from pm_vae._runners.interrupts import listening
from pm_vae._runners.numba_runner import NumbaRunner
from pm_vae._variational.calibrated import posing_as_q
from pm_vae._variational.fit import Fit
from pm_vae._variational.snapshot import replaced_since
from pm_vae._whole.groups import Sampled
from pm_vae._whole.ladder import Whole


def _row_by_row(fit: Fit, seed: int) -> Fit:
    """Without global variables, each row's own ladder is all that there is to climb."""
    problem = fit.problem
    rows = problem.train_rows("be calibrated")
    found = evidence.by_ladder(fit, rows, evidence.USUAL_DRAWS, seed).estimate
    variance = float(np.sum(found.error**2))
    error = math.hypot(math.sqrt(variance), variance / 2)
    checks = holding_the_weights(
        Calibration("rows", [], float(found.log_integral.sum()), error), fit
    )
    if count := np.sum(~found.is_reliable):
        checks.warnings.append(
            f"{count:,} rows failed their last check, so their draws may be off. "
            "approx.log_evidence() says which."
        )
    for message in checks.warnings:
        warn(message)
    return given_the_estimates(fit, checks)


def given_the_estimates(fit: Fit, checks: Calibration | None = None) -> Fit:
    """A fit without global variables, whose rows are drawn from their posterior when asked for."""
    problem, checks = fit.problem, checks or Calibration("rows")
    unsolved = Solutions.unsolved(problem.structure, problem.n_train)
    layout = Layout.of(problem, with_estimates=False)
    return posing_as_q(Posterior(layout, np.zeros((1, 0)), np.zeros(0), checks, unsolved), fit)


def _whole_of(fit: Fit, run: Run, progressbar: bool) -> Whole | None:
    if not is_as_written(fit.problem) or replaced_since(fit.snapshot, fit.model):
        return None
    names, others = [rv.name for rv in fit.model.free_RVs], {"progressbar": progressbar}
    may_use_jax = not isinstance(fit.runner, NumbaRunner)
    return Whole(fit.model, names, run, lambda: Progress(progressbar), others, may_use_jax)


def _from_whole(sampled: Sampled, fit: Fit, whole: Whole) -> Fit:
    for message in sampled.calibration.warnings:
        warn(message)
    return as_fit(sampled, fit, whole.estimates.weights if whole.estimates else None)


def _with_large_rows(fit: Fit, whole: Whole | None, run: Run) -> Fit:
    """No lattice takes the rows, so each climbs its own ladder given the global draws."""
    is_plain = not (fit.structure.has_network or fit.program.frozen)
    fit.update_model()
    if whole and is_plain and whole.finds_estimates(must_be_exact=False):
        return _from_whole(whole.sample(), fit, whole)
    if not fit.structure.globals:
        return _row_by_row(fit, run.seed)
    if whole is None:
        require_within_limits(fit.problem, run.wanted)
    assert whole is not None
    return _from_whole(given_the_weights(whole.sample(), fit), fit, whole)


def calibrated(fit: Fit, wanted: int, seed: int, progressbar: bool) -> Fit | None:
    """A new fit, unless Ctrl-C has come before any answer."""
    run = Run(wanted, chains=2, wanted=wanted, seed=seed)
    whole, answer = _whole_of(fit, run, progressbar), Answer(None, Outcome(None))
    has_large_rows = bool(lattice.obstacle(fit.structure))
    try:
        with listening():
            if has_large_rows and climbing.can_climb(fit):
                return _with_large_rows(fit, whole, run)
            if has_large_rows or not fit.structure.globals:
                whole = None
            if whole is None or not whole.is_ready or not whole.goes_first(fit.problem):
                answer = by_rows(fit, run, lambda: Progress(progressbar), whole)
            if answer.fit or answer.outcome.is_interrupted or whole is None:
                return answer.fit
            sampled = with_warnings(whole.sample(), answer.outcome)
    except KeyboardInterrupt:
        return answer.fit
    return _from_whole(sampled, fit, whole)
