"""Plausible values of a fit's point estimates, from short refits under the Bayesian bootstrap.

All refits take the same batches and the same noise, so they differ only by the rows' weights.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np

from pm_vae._base import hashed, limits
from pm_vae._base.validate import warn
from pm_vae._variational.feed import Bootstrap
from pm_vae._variational.fit import Fit
from pm_vae._variational.history import History
from pm_vae._variational.preferences import preferences_of
from pm_vae._variational.schedule import Cycle
from pm_vae._variational.state import TrainState
from pm_vae._variational.steering import trainer_of
from pm_vae._variational.trainer import Pace

# The refits share as many steps as the fit took. Each needs some to settle, and gains little from
# many.
_FEWEST_STEPS, _MOST_STEPS = 40, 400
_FEWEST_REFITS = 5
# A refit's result is the mean of its states at this spacing, over this last share of its steps.
_SPACING, _AVERAGED = 4, 0.5

Weights = Mapping[str, np.ndarray]


def _refit(fit: Fit, names: list[str], length: int, weighting: Bootstrap) -> Weights:
    trainer, first = trainer_of(fit), fit.state.step
    cycle = Cycle(0, limits.MOST_STEPS, shape="level", decay=fit.cycle.decay)
    haste = preferences_of(fit.model).haste
    pace = Pace(cycle, fit.recovery.damping, undone_until=first, bootstrap=weighting, haste=haste)
    history, state = History(fit.history.statistics, {}), trainer.step.started(fit.state.lasting())
    start, stop = first + math.ceil((1 - _AVERAGED) * length), first + length
    sums, count = {name: np.zeros(()) for name in names}, 0
    run = trainer.run(state, stop, pace, history, lambda step: max(start, step + _SPACING))
    with closing(run):
        for state in (x for x in run if x.step >= start):
            sums = {name: x + np.asarray(state.weights[name]) for name, x in sums.items()}
            count += 1
    return {name: x / count for name, x in sums.items()}


def _plausible_weights(fit: Fit, n_refits: int, seed: int) -> list[Weights]:
    """A network's good weights lie on a curved set, so refits are neither centred nor mixed."""
    drawn = {p for x in fit.program.gaussians.values() for p in (x.mean, *x.spreads)}
    names = [p.name for p in fit.program.parameters if p not in drawn]
    length = int(np.clip(fit.state.step // (n_refits + 1), 1, _MOST_STEPS))
    # The mean of fewer rows than all is noisier, which weights closer to 1 make up for.
    spread = math.sqrt(min(1, _AVERAGED * length / fit.steps_per_epoch))
    seeds = hashed.key(seed, "bootstrap", np.arange(n_refits)).tolist()
    refits = [_refit(fit, names, length, Bootstrap(own, spread)) for own in seeds]
    if spread == 1:
        return refits
    # They also share the error of those few rows, which a refit with equal weights shows.
    control, weights = _refit(fit, names, length, Bootstrap(seed, 0.0)), fit.weights
    return [{k: x[k] - control[k] + weights[k] for k in names} for x in refits]


def plausible_fits(fit: Fit, count: int, seed: int) -> Callable[[int], Fit]:
    """From the number of a draw, out of `count`, to the fit with weights of its own."""
    if fit.trained:
        trained = plausible_fits(fit.trained, count, seed)
        return lambda number: replace(fit, state=trained(number).state)
    if not (fit.structure.used_parameters and fit.state.step):
        return lambda number: fit
    if fit.split is None or fit.settings.lacking:
        lacking = "data" if fit.split is None else " and ".join(fit.settings.lacking)
        warn(
            f"This fit was loaded without its {lacking}, so all draws share its point estimates, "
            "and pooled intervals will be too narrow. Pass that to pv.load."
        )
        return lambda number: fit
    n_refits = min(count, max(_FEWEST_REFITS, fit.state.step // _FEWEST_STEPS - 1))
    key = (_plausible_weights, n_refits, seed)
    refits = fit.of_state(key, lambda: _plausible_weights(fit, n_refits, seed))

    def plausible(number: int) -> Fit:
        weights = {**fit.weights, **refits[number % n_refits]}
        return replace(fit, state=TrainState(fit.state.step, weights))

    return plausible
