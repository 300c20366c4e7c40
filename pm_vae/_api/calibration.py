"""The ladder for a draft or a trained fit, with its posterior as a fit again."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted, warn
from pm_vae._graph.interpret import Interpreter
from pm_vae._integrate import lattice
from pm_vae._integrate.protocol import Integral
from pm_vae._integrate.solutions import Solutions
from pm_vae._marginal.calibration import Calibration
from pm_vae._marginal.method import Outcome, Posterior, find_posterior, require_within_limits
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.run import Run
from pm_vae._model.refusals import Mistake, Refusal
from pm_vae._problem.layout import Layout
from pm_vae._problem.problem import Problem
from pm_vae._problem.unconstrained import unconstrained
from pm_vae._results import climbing, evidence
from pm_vae._results.integrals import integral_of, trained_covariance
from pm_vae._runners.base import Uncompilable
from pm_vae._runners.interrupts import listening
from pm_vae._runners.numba_runner import NumbaRunner
from pm_vae._variational.begin import Draft
from pm_vae._variational.calibrated import posing_as_q
from pm_vae._variational.conditions import require_valid
from pm_vae._variational.fit import Fit
from pm_vae._variational.snapshot import replaced_since
from pm_vae._whole.groups import Sampled
from pm_vae._whole.ladder import Whole, holds_its_data

# The global values' covariance is held with its root, and with the copies that make that.
_COPIES_OF_THE_COVARIANCE = 4


class Answer(NamedTuple):
    """What the rung that integrates out the rows has found. Without a fit, the next must try."""

    fit: Fit | None
    outcome: Outcome


def _integral(start: Draft | Fit, seed: int) -> Integral:
    problem = start.problem
    rows = problem.train_rows("be calibrated")
    if isinstance(start, Fit):
        return integral_of(start, rows, seed, with_estimates=True)
    unsolved = Solutions.unsolved(problem.structure, len(rows))
    return Integral(problem, rows, Layout.of(problem), start.runner, seed, unsolved)


def _by_rows(
    start: Draft | Fit, run: Run, progress: Callable[[], Progress], may_leave: bool
) -> Answer:
    require_within_limits(start.problem, run.wanted)
    try:
        with listening():
            integral = _integral(start, run.seed)
    except KeyboardInterrupt:
        return Answer(None, Outcome(None, is_interrupted=True))
    covariance = trained_covariance(start) if isinstance(start, Fit) else None
    with progress() if start.runner.process_index == 0 else Progress(False) as shown:
        outcome = find_posterior(integral, covariance, run, shown, may_leave)
    posterior = outcome.posterior
    if posterior is None:
        return Answer(None, outcome)
    try:
        with listening():
            fit = posing_as_q(posterior, start)
            require_valid(fit, is_last=True)
    except KeyboardInterrupt:
        # The posterior took far longer than this step does.
        fit, outcome = posing_as_q(posterior, start), outcome._replace(is_interrupted=True)
    for message in posterior.calibration.warnings:
        warn(message)
    fit.update_model()
    return Answer(fit, outcome)


def by_rows(
    start: Draft | Fit, run: Run, progress: Callable[[], Progress], whole: Whole | None
) -> Answer:
    """The lowest rung. Where a check fails, it leaves a model that `whole` can take."""
    can_climb = whole is not None and whole.is_ready
    # NUTS with the discrete variables summed out is better than PyMC's moves of them.
    may_leave = can_climb and whole is not None and whole.is_continuous
    try:
        return _by_rows(start, run, progress, may_leave)
    except (Refusal, Uncompilable) as error:
        if not can_climb or isinstance(error, Mistake):
            raise
        return Answer(None, Outcome(None))


def with_warnings(sampled: Sampled, outcome: Outcome) -> Sampled:
    """Other modes that a lower rung has seen may be missing from a higher one's draws too."""
    warnings = [*outcome.warnings, *sampled.calibration.warnings]
    return sampled._replace(calibration=replace(sampled.calibration, warnings=warnings))


def _holding_the_weights(checks: Calibration, fit: Fit) -> Calibration:
    """The checks of a rung that has taken a fit's weights and point estimates as they are."""
    warnings = list(checks.warnings)
    if plain := [p.name for p in Layout.of(fit.problem).estimates]:
        warnings.append(
            f"{quoted(plain)} is held as it was trained. Give it a prior to get its uncertainty."
        )
    count = sum(math.prod(p.shape) for p in fit.structure.used_parameters)
    return replace(checks, warnings=warnings, fixed_weights=count)


def given_the_weights(sampled: Sampled, fit: Fit) -> Sampled:
    return sampled._replace(calibration=_holding_the_weights(sampled.calibration, fit))


def _row_by_row(fit: Fit, seed: int) -> Fit:
    """Without global variables, each row's own ladder is all that there is to climb."""
    problem = fit.problem
    rows = problem.train_rows("be calibrated")
    found = evidence.by_ladder(fit, rows, evidence.USUAL_DRAWS, seed).estimate
    variance = float(np.sum(found.error**2))
    error = math.hypot(math.sqrt(variance), variance / 2)
    checks = _holding_the_weights(
        Calibration("rows", [], float(found.log_integral.sum()), error), fit
    )
    if count := np.sum(~found.is_reliable):
        checks.warnings.append(
            f"{count:,} rows failed their last check, so their draws may be off. "
            "approx.log_evidence() says which."
        )
    for message in checks.warnings:
        warn(message)
    unsolved = Solutions.unsolved(problem.structure, problem.n_train)
    layout = Layout.of(problem, with_estimates=False)
    return posing_as_q(Posterior(layout, np.zeros((1, 0)), np.zeros(0), checks, unsolved), fit)


def as_fit(
    sampled: Sampled, start: Draft | Fit, estimates: Mapping[str, np.ndarray] | None = None
) -> Fit:
    """A fit whose posterior is the global part of a whole model's draws."""
    problem, posterior = start.problem, sampled.groups["posterior"]
    layout = Layout.of(problem, with_estimates=bool(estimates))
    count = posterior.sizes["chain"] * posterior.sizes["draw"]
    size = layout.n_variables
    shape = {"the global values' covariance": (size, size)}
    require_memory(shape, "Use pv.sample.", "Calibration", _COPIES_OF_THE_COVARIANCE)
    values = {
        site.value: posterior[site.name].to_numpy().reshape(count, *site.shape)
        for site in layout.variables
    }
    graphs = [unconstrained(x, x.value) for x in layout.variables]
    draws = np.empty((count, size))
    for number in range(count):
        parts = Interpreter({var: x[number] for var, x in values.items()})(graphs)
        draws[number] = np.concatenate([np.zeros(0), *map(np.ravel, parts)])
    unsolved = Solutions.unsolved(problem.structure, problem.n_train)
    found = [np.ravel(estimates[p.name]) for p in layout.estimates] if estimates else []
    flat = np.concatenate([np.zeros(0), *found])
    return posing_as_q(Posterior(layout, draws, flat, sampled.calibration, unsolved), start)


def is_as_written(problem: Problem) -> bool:
    """Whether the model by itself has the problem's posterior."""
    split = problem.split
    if split is None or not split.given.dataset.is_declared or len(split.train) < len(split.given):
        return False
    return holds_its_data(problem.model)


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
