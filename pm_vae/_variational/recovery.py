"""Mending a fit as it trains: a lower rate where it diverges, and float64 where it needs digits."""

import logging
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm

from pm_vae._base.cache import Cache
from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.precision import LARGEST_VALUE, Precision
from pm_vae._graph.walk import op_of
from pm_vae._problem.problem import train_rows
from pm_vae._variational.fit import Fit
from pm_vae._variational.history import History
from pm_vae._variational.trainer import NonFiniteError, Pace, Trainer
from pm_vae._variational.values import values_of

_log = logging.getLogger("pymc")

_SCALE_LAST = (pm.Normal, pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic, pm.Gumbel)


@dataclass(frozen=True)
class Alarms:
    """What counts as a divergence, and as too few digits.

    Attributes
    ----------
    period
        Steps between checks.
    spreads, least_rise
        A loss is suspect this many interquartile ranges above the usual, if that is also more than
        the usual loss itself and than so many nats per row.
    worse_by
        It has diverged if it lies this many times as far out as with the last good weights.
    most_setbacks
        The rate is halved no more often.
    finest_scale
        A scale below this share of its location has few digits left in float32.
    numbers
        About how many are looked at for that.
    """

    period: int = 128
    spreads: float = 30.0
    least_rise: float = 10.0
    worse_by: float = 10.0
    most_setbacks: int = 6
    finest_scale: float = 2.0**-13
    numbers: int = 2**12


ALARMS = Alarms()


def is_guarded(fit: Fit) -> bool:
    """One of PyMC's optimizers with a given length takes the very steps that it would in PyMC."""
    return fit.course is not None or fit.settings.own_optimizer is not None


def _loss_with_good_weights(fit: Fit, trainer: Trainer, pace: Pace, step: int) -> float:
    """The loss of that step's rows and noise. It tells a bad row from a bad state."""
    assert fit.recovery.good is not None
    scratch = History(fit.history.statistics, {})
    states = trainer.run(replace(fit.recovery.good, step=step), step + 1, pace, scratch)
    with closing(states), suppress(NonFiniteError):
        next(states)
    return float(scratch.loss[step])


def has_diverged(fit: Fit, trainer: Trainer, pace: Pace) -> bool:
    """Whether a step since the last good state went far worse than it would have from there."""
    good, losses = fit.recovery.good, fit.history.loss
    if good is None or good.step == fit.state.step:
        return False
    usual = losses[max(0, good.step - ALARMS.period) : good.step]
    usual = usual[np.isfinite(usual)] if np.isfinite(usual).any() else losses[good.step :][:1]
    low, level, high = np.quantile(usual, [0.25, 0.5, 0.75])
    # NaN counts as the largest.
    step = good.step + int(np.argmax(losses[good.step : fit.state.step]))
    rise = losses[step] - level
    if rise <= max(ALARMS.spreads * (high - low), abs(level), ALARMS.least_rise):
        return False
    before = _loss_with_good_weights(fit, trainer, pace, step)
    return bool(np.isfinite(before) and not rise <= ALARMS.worse_by * (before - level))


def go_back(fit: Fit) -> bool:
    """Return to the last good state with half the rate, unless that has been tried too often."""
    good, undone, step = fit.recovery.good, fit.recovery.undone, fit.state.step
    if good is None or len(undone) == ALARMS.most_setbacks:
        return False
    _log.info(f"Diverged by step {step:,}. Going on from step {good.step:,} with half the rate.")
    state = replace(good, step=step)
    recovery = replace(fit.recovery, good=state, undone=(*undone, (good.step, step)))
    fit.state, fit.recovery = state, recovery
    return True


def lacks_digits(fit: Fit) -> bool:
    """Whether a likelihood or a global variable's q is too narrow for float32 where it lies."""
    if fit.runner.precision is Precision.DOUBLE:
        return False
    weights, pairs = fit.weights, []
    if fit.program.basis is None:
        for gaussian in fit.program.gaussians.values():
            pairs.append([weights[gaussian.mean.name], np.exp(weights[gaussian.log_scale.name])])
    sites = [x for x in fit.structure.observed if isinstance(op_of(x.rv), _SCALE_LAST)]
    if sites:
        values = values_of(fit, train_rows(fit.split, "train on"), ALARMS.numbers)
        interpreter = Interpreter(values.among())
        pairs += [interpreter([site.observed, random.params(site.rv)[-1]]) for site in sites]
    return any(np.any(scale < ALARMS.finest_scale * np.abs(at)) for at, scale in pairs)


def overflows(fit: Fit) -> bool:
    """Whether a fit in float32 has densities that only float64 can hold, or hold the square of."""
    if fit.runner.precision is not Precision.SINGLE:
        return False
    values = values_of(fit, train_rows(fit.split, "train on"), ALARMS.numbers, at_centre=False)
    terms = Interpreter(values.among())([site.log_density for site in fit.structure.sites])
    sizes = np.abs(np.concatenate([np.ravel(term) for term in terms]))
    return bool(np.any(np.isfinite(sizes) & (sizes > LARGEST_VALUE)))


def use_float64(fit: Fit, why: str) -> None:
    _log.info(f"Going on in float64 from step {fit.state.step:,}, since {why}.")
    # Arrays that are on a device keep their dtype.
    state, good = fit.state.on_host(), fit.recovery.good and fit.recovery.good.on_host()
    recovery = replace(fit.recovery, good=good, needs_float64=True)
    runner, cache = fit.runner.at(Precision.DOUBLE), Cache()
    fit.state, fit.recovery, fit.runner, fit.compiled_for_training = state, recovery, runner, cache
