"""The rungs that a draft and a trained fit share, with their posterior as a fit again."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted, warn
from pm_vae._graph.interpret import Interpreter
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
from pm_vae._results.integrals import integral_of, trained_covariance
from pm_vae._runners.base import Uncompilable
from pm_vae._runners.interrupts import listening
from pm_vae._variational.begin import Draft
from pm_vae._variational.calibrated import posing_as_q
from pm_vae._variational.conditions import require_valid
from pm_vae._variational.fit import Fit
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


def holding_the_weights(checks: Calibration, fit: Fit) -> Calibration:
    """The checks of a rung that has taken a fit's weights and point estimates as they are."""
    warnings = list(checks.warnings)
    if plain := [p.name for p in Layout.of(fit.problem).estimates]:
        warnings.append(
            f"{quoted(plain)} is held as it was trained. Give it a prior to get its uncertainty."
        )
    count = sum(math.prod(p.shape) for p in fit.structure.used_parameters)
    return replace(checks, warnings=warnings, fixed_weights=count)


def given_the_weights(sampled: Sampled, fit: Fit) -> Sampled:
    return sampled._replace(calibration=holding_the_weights(sampled.calibration, fit))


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
