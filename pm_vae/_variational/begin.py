"""From a problem to a fit before its first step."""

from dataclasses import dataclass, replace

import numpy as np

from pm_vae._model.parameters import first_weights
from pm_vae._problem.problem import Problem
from pm_vae._q.check import require_independent_qs
from pm_vae._q.form import GuideChoice, Preconditioner
from pm_vae._q.handwritten import Choices
from pm_vae._q.precision import needed
from pm_vae._q.program import Program
from pm_vae._runners.base import Runner
from pm_vae._variational import raw, warm
from pm_vae._variational.fit import Fit
from pm_vae._variational.origin import Origin
from pm_vae._variational.settings import Settings
from pm_vae._variational.sheared import first_spreads
from pm_vae._variational.state import TrainState

# A fit of fewer steps is a trial, for which finding the mode would take most of the time.
_FEWEST_STEPS_FROM_THE_MODE = 100


@dataclass(frozen=True)
class Draft:
    """All that a fit will have but its q. The marginal method needs no more than this."""

    problem: Problem
    choices: Choices
    settings: Settings
    origin: Origin
    runner: Runner
    # None lets the fit find its own length.
    n_steps: int | None
    # The fit that `start=` has named.
    earlier: Fit | None

    @property
    def guiding(self) -> GuideChoice:
        return GuideChoice.usual(self.problem.structure, self.settings.global_guide == "fullrank")

    def with_program(self, program: Program, weights: dict[str, np.ndarray]) -> Fit:
        """The fit of a program. Its own weights start afresh, but for those in `weights`."""
        problem, own = self.problem, [p for p in program.parameters if p.internal]
        weights = {**problem.weights, **first_weights(own, self.settings.seed), **weights}
        require_independent_qs(program, weights, problem.examples)
        runner, state = self.runner.at(needed(program, problem.examples)), TrainState(0, weights)
        return Fit(problem.model, program, self.settings, self.origin, problem.split, runner, state)


def _from_earlier(draft: Draft, earlier: Fit) -> Fit:
    problem = draft.problem
    scaling, guiding, preconditioner = warm.form_from(earlier, problem, draft.guiding)
    program = Program.build(
        problem.structure, scaling, problem.masked, draft.choices, guiding, preconditioner
    )
    carried, kept = warm.weights_from(earlier, program)
    program = replace(program, frozen=warm.frozen(program, draft.settings.freeze, kept))
    origin = replace(draft.origin, extents=warm.extents_from(earlier, draft.origin.extents))
    return replace(draft, origin=origin).with_program(program, carried)


def begun(draft: Draft) -> Fit:
    if draft.earlier:
        return _from_earlier(draft, draft.earlier)
    problem, settings, preconditioner = draft.problem, draft.settings, Preconditioner()
    is_long = draft.n_steps is None or draft.n_steps >= _FEWEST_STEPS_FROM_THE_MODE
    if is_long and settings.own_optimizer and not settings.freeze and raw.has_raw_scales(problem):
        problem, preconditioner = raw.at_the_mode(problem, settings, draft.runner)
    program = Program.build(
        problem.structure,
        problem.scaling,
        problem.masked,
        draft.choices,
        draft.guiding,
        preconditioner,
    )
    program = replace(program, frozen=warm.frozen(program, settings.freeze, None))
    spreads = first_spreads(program, problem.examples) if program.basis is None else {}
    return replace(draft, problem=problem).with_program(program, spreads)
