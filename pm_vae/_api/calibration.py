"""The marginal method on a draft or a trained fit, with its posterior as a fit again."""

from pm_vae._base.validate import warn
from pm_vae._integrate.protocol import Integral
from pm_vae._integrate.solutions import Solutions
from pm_vae._marginal.method import find_posterior, require_within_limits
from pm_vae._problem.layout import Layout
from pm_vae._results.integrals import integral_of, trained_covariance
from pm_vae._runners.interrupts import listening
from pm_vae._variational.begin import Draft
from pm_vae._variational.calibrated import posing_as_q
from pm_vae._variational.conditions import require_valid
from pm_vae._variational.fit import Fit


def _integral(start: Draft | Fit, seed: int) -> Integral:
    problem = start.problem
    rows = problem.train_rows("be calibrated")
    if isinstance(start, Fit):
        return integral_of(start, rows, seed, with_estimates=True)
    unsolved = Solutions.unsolved(problem.structure, len(rows))
    return Integral(problem, rows, Layout.of(problem), start.runner, seed, unsolved)


def calibrated(
    start: Draft | Fit, wanted: int, seed: int, progressbar: bool
) -> tuple[Fit | None, bool]:
    """A new fit, unless Ctrl-C has come before any answer, and whether Ctrl-C has come at all."""
    require_within_limits(start.problem, wanted)
    try:
        with listening():
            integral = _integral(start, seed)
    except KeyboardInterrupt:
        return None, True
    covariance = trained_covariance(start) if isinstance(start, Fit) else None
    posterior, is_interrupted = find_posterior(integral, covariance, wanted, progressbar)
    if posterior is None:
        return None, True
    try:
        with listening():
            fit = posing_as_q(posterior, start)
            require_valid(fit, is_last=True)
    except KeyboardInterrupt:
        # The posterior took far longer than this step does.
        fit, is_interrupted = posing_as_q(posterior, start), True
    for message in posterior.calibration.warnings:
        warn(message)
    fit.update_model()
    return fit, is_interrupted
