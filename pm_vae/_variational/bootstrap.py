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
_FEWEST_STEPS, _MOST_STEPS = 80, 400
_FEWEST_REFITS = 5
# A refit's result is the mean of its states at this spacing, over this last share of its steps.
_SPACING, _AVERAGED = 4, 0.5

Weights = Mapping[str, np.ndarray]


def _refit(fit: Fit, names: list[str], length: int, seed: int) -> Weights:
    trainer, first = trainer_of(fit), fit.state.step
    # The mean of fewer rows than all is noisier, which weights closer to 1 make up for.
    spread = math.sqrt(min(1, _AVERAGED * length / fit.steps_per_epoch))
    cycle = Cycle(0, limits.MOST_STEPS, shape="level", decay=fit.cycle.decay)
    weighting, haste = Bootstrap(seed, spread), preferences_of(fit.model).haste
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


def _deviations(fit: Fit, n_refits: int, seed: int) -> Weights:
    """By (refit, ...). They are centred, since all refits drift alike as their rate rises again."""
    drawn = {p for x in fit.program.gaussians.values() for p in (x.mean, *x.spreads)}
    names = [p.name for p in fit.program.parameters if p not in drawn]
    length = int(np.clip(fit.state.step // n_refits, 1, _MOST_STEPS))
    seeds = hashed.key(seed, "bootstrap", np.arange(n_refits)).tolist()
    refits = [_refit(fit, names, length, own) for own in seeds]
    found = {name: np.array([refit[name] for refit in refits]) for name in names}
    factor = math.sqrt(n_refits / (n_refits - 1))
    return {name: factor * (x - x.mean(axis=0)) for name, x in found.items()}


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
    n_refits = max(_FEWEST_REFITS, min(count, fit.state.step // _FEWEST_STEPS))
    key = (_deviations, n_refits, seed)
    deviations = fit.of_state(key, lambda: _deviations(fit, n_refits, seed))

    def plausible(number: int) -> Fit:
        # Further draws are random mixtures of the refits, with the same covariance.
        signs = hashed.generator(seed, "mixture", number).choice([-1, 1], n_refits)
        shares = np.eye(n_refits)[number] if number < n_refits else signs / math.sqrt(n_refits)
        weights = fit.weights
        weights |= {
            name: weights[name] + np.tensordot(shares, x, 1) for name, x in deviations.items()
        }
        return replace(fit, state=TrainState(fit.state.step, weights))

    return plausible
