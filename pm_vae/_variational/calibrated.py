"""The adapter by which a posterior poses as a q, so that every method of a fit reads it.

The q of the global variables becomes the Gaussian with the posterior's moments, and the posterior's
draws become that Gaussian's noise.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pm_vae._base.cache import Cache
from pm_vae._marginal.method import Posterior
from pm_vae._model.parameters import first_weights
from pm_vae._problem.problem import Problem
from pm_vae._q.form import GuideChoice, PosteriorAsNoise, Preconditioner
from pm_vae._q.handwritten import Choices
from pm_vae._q.precision import needed
from pm_vae._q.program import Program
from pm_vae._variational.begin import Draft
from pm_vae._variational.fit import Fit
from pm_vae._variational.history import History
from pm_vae._variational.state import EarlyStopping, TrainState


def _program(
    like: Program | Problem, choices: Choices, guiding: GuideChoice, posterior: Posterior
) -> Program:
    """Each row's continuous variables are solved for, so that they follow each global draw."""
    noise, guiding = PosteriorAsNoise.of(posterior.draws), replace(guiding, full_rank=False)

    def build(guiding: GuideChoice) -> Program:
        parts = (like.structure, like.scaling, like.masked, choices)
        return Program.build(*parts, guiding, Preconditioner(), noise)

    if like.structure.has_network:
        return build(guiding)
    try:
        return build(replace(guiding, solved="all"))
    except ValueError:
        # A hand-written q of a discrete variable reads a continuous one.
        return build(guiding)


def _global_weights(program: Program, posterior: Posterior) -> dict[str, np.ndarray]:
    means = posterior.layout.by_variable(posterior.draws.mean(axis=0))
    found = {x.mean.name: means[site.name] for site, x in program.gaussians.items()}
    return found | posterior.layout.by_estimate(posterior.estimates)


def _carried(old: Mapping[str, np.ndarray], program: Program) -> dict[str, np.ndarray]:
    """The trained weights that the new program has too. Its spreads are the posterior's."""
    spreads = {x for gaussian in program.gaussians.values() for x in gaussian.spreads}
    return {
        p.name: old[p.name]
        for p in program.parameters
        if p not in spreads and p.name in old and old[p.name].shape == p.shape
    }


def _from_fit(fit: Fit, posterior: Posterior) -> Fit:
    old = fit.program
    program = replace(_program(old, old.choices, old.guiding, posterior), frozen=old.frozen)
    weights = first_weights(program.parameters, fit.settings.seed) | _carried(fit.weights, program)
    return Fit(
        fit.model,
        program,
        fit.settings,
        fit.origin,
        fit.split,
        fit.runner.at(needed(program, {})),
        TrainState(fit.state.step, weights | _global_weights(program, posterior)),
        fit.cycle,
        EarlyStopping(stopped=fit.stopping.stopped),
        fit.course if fit.course and fit.course.stage == "done" else None,
        replace(fit.recovery, good=None),
        History(fit.history.statistics, fit.history.validation),
        snapshot=fit.snapshot,
    )


def posing_as_q(posterior: Posterior, start: Draft | Fit) -> Fit:
    """A new fit with `posterior` as its q. All else comes from where the method started."""
    if isinstance(start, Fit):
        fit = _from_fit(start, posterior)
    else:
        program = _program(start.problem, start.choices, start.guiding, posterior)
        fit = start.with_program(program, _global_weights(program, posterior))
    fit.calibration, fit.solutions = posterior.calibration, posterior.solutions
    fit.row_modes = posterior.modes
    return fit


def forget_posterior(fit: Fit) -> None:
    """The fit's q stays, as the Gaussian with the posterior's moments."""
    preconditioner = Preconditioner(basis=fit.program.basis)
    fit.program = replace(fit.program, posterior=None, preconditioner=preconditioner)
    fit.calibration = fit.solutions = fit.row_modes = None
    fit.compiled, fit.compiled_for_training = Cache(), Cache()
