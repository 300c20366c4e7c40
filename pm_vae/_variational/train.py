"""Training a fit, and what happens between its steps: validation, checkpoints and callbacks."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from pymc.variational.callbacks import CheckParametersConvergence
from rich.theme import Theme

from pm_vae._base import limits
from pm_vae._base.validate import quoted, warn
from pm_vae._data.rows import Rows
from pm_vae._runners.interrupts import listening
from pm_vae._variational.calibrated import forget_posterior
from pm_vae._variational.conditions import broken_condition, require_valid
from pm_vae._variational.course import Judge, first_turn
from pm_vae._variational.fit import Fit
from pm_vae._variational.history import Series
from pm_vae._variational.progress import progress_bar
from pm_vae._variational.schedule import Cycle
from pm_vae._variational.snapshot import replaced_since
from pm_vae._variational.state import Course, EarlyStopping
from pm_vae._variational.steering import steered, trainer_of
from pm_vae._variational.trainer import NonFiniteError

_log = logging.getLogger("pymc")

# A fit of more epochs than this validates less often than once in each.
_MOST_VALIDATIONS = 200
# A fit of unknown length validates at most so often while its steps double.
_VALIDATIONS_PER_DOUBLING = 32


class Checkpoint(Protocol):
    def write(self, fit: Fit, last: bool = False) -> None:
        """Save the fit if that is due, or in any case if this is the `last` time."""


@dataclass(frozen=True)
class Watchers:
    # The first argument of each callback, which an exception carries too.
    approx: object
    # The ELBO per row of held-out rows.
    score: Callable[[Fit, Rows], float]
    # Their evidence, by which a fit finds its own length.
    judge: Judge
    callbacks: Sequence[Callable[..., object]] = ()
    checkpoint: Checkpoint | None = None
    progressbar: bool = True
    theme: Theme | None = None


class Stretch(NamedTuple):
    """The training that one call asks for."""

    # None leaves it to the course.
    stop: int | None
    cycle: Cycle
    stopping: EarlyStopping
    course: Course | None = None


def rest_of(fit: Fit) -> Stretch:
    """What a resumed fit has still to do."""
    return Stretch(None if fit.course else fit.cycle.stop, fit.cycle, fit.stopping, fit.course)


def plan(fit: Fit, n: int | None, is_fresh: bool = False) -> Stretch:
    """`n` more steps, which finish an interrupted schedule or else get a new one.

    Without `n` the fit finds its own length. It `is_fresh` if no weight has been trained before.
    """
    step, cycle, stopping = fit.state.step, fit.cycle, fit.stopping
    if n != 0 and stopping.best and fit.split and not fit.split.validation:
        warn(
            "This fit was loaded without its validation rows, so it trains on without early "
            "stopping. Pass them to pv.load as validation=."
        )
        stopping = EarlyStopping(stopped=stopping.stopped)
    anew = replace(stopping, waited=0, stopped=False)
    if n is None:
        turn = first_turn(fit, is_fresh)
        return Stretch(None, turn.cycle, anew, turn.course)
    stop = limits.steps("The length of the fit", step + n, 0)
    if n == 0:
        return Stretch(stop, cycle, stopping, fit.course)
    if fit.course and fit.course.is_open:
        return Stretch(stop, Cycle(step, stop, decay=cycle.decay), anew)
    if stopping.stopped or stop > cycle.stop:
        # A few more steps at the full rate would undo more than they could mend.
        return Stretch(
            stop, Cycle(step, stop, peak=min(1.0, n / max(step, 1)), decay=cycle.decay), anew
        )
    return Stretch(stop, cycle, stopping)


def train(fit: Fit, stretch: Stretch, watchers: Watchers) -> bool:
    """Whether the training came to an end, rather than being interrupted.

    However this ends, the steps taken are in the fit and in its checkpoint.
    """
    if fit.calibration is not None and stretch.stop != fit.state.step:
        # A refusal must come before anything changes.
        trainer_of(fit)
        warn("Training on undoes the calibration. Call calibrate again afterwards.")
        forget_posterior(fit)
    if names := replaced_since(fit.snapshot, fit.model):
        warn(
            f"pm.set_data has changed {quoted(names)} since this fit began, and it trains on with "
            "the old data. To train on the new, use pv.fit(start=approx)."
        )
    trainer, before = trainer_of(fit), (fit.state, fit.cycle, fit.stopping, fit.course)
    skipped = len(fit.skipped)
    fit.state = trainer.step.started(fit.state)
    fit.cycle, fit.stopping, fit.course = stretch.cycle, stretch.stopping, stretch.course
    try:
        if fit.state.step == 0:
            require_valid(fit)
        has_ended = _run(fit, stretch.stop, watchers)
        if has_ended:
            require_valid(replace(fit, state=fit.stopping.kept(fit.state)), is_last=True)
    except BaseException as error:
        vars(error)["approx"] = watchers.approx
        if isinstance(error, NonFiniteError):
            _name_the_condition(fit, error)
        if fit.state.step == before[0].step:
            fit.state, fit.cycle, fit.stopping, fit.course = before
            fit.history.truncate(fit.state.step)
            raise
        _finish(fit, watchers.checkpoint)
        with suppress(AttributeError):  # a frozen exception
            error.add_note(f"This error's `approx` holds the fit after step {fit.state.step:,}.")
        raise
    _finish(fit, watchers.checkpoint)
    fit.update_model()
    if fit.course and fit.course.stage == "done" and fit.state.step > before[0].step:
        say = warn if fit.course.is_cut_short else _log.info
        say(f"The fit stopped after {fit.state.step:,} steps, since {fit.course.reason}.")
    if (count := len(fit.skipped) - skipped) > 0:
        fault = trainer_of(fit).last_fault
        warn(
            f"{count} step(s) were not finite and were skipped; in the last, {fault}. "
            "If the same rows fail in every epoch, they are not being fitted.",
            RuntimeWarning,
        )
    return has_ended


def _run(fit: Fit, stop: int | None, watchers: Watchers) -> bool:
    try:
        with listening():
            _take_steps(fit, stop, watchers)
    except KeyboardInterrupt:
        _log.info(f"Interrupted at step {fit.state.step:,}. approx.refine(n) trains on.")
        return False
    except StopIteration as reason:
        _log.info(str(reason))
        fit.stopping = replace(fit.stopping, stopped=True)
    return True


def _name_the_condition(fit: Fit, error: NonFiniteError) -> None:
    if broken := broken_condition(fit, at_centre=False, thorough=True, hidden=False):
        error.add_note(f"{broken}.")


def _finish(fit: Fit, checkpoint: Checkpoint | None) -> None:
    last, best = fit.state, fit.stopping.kept(fit.state)
    fit.history.truncate(last.step)
    # The checkpoint of a finished fit holds its result, and any other the state to resume from.
    is_at_end = fit.course.stage == "done" if fit.course else last.step == fit.cycle.stop
    if fit.stopping.stopped:
        fit.course = fit.course if is_at_end else None
    if fit.stopping.stopped or is_at_end:
        fit.state, fit.recovery = best, replace(fit.recovery, good=None)
    # A fit without one good step leaves no checkpoint in the way of its corrected call.
    if checkpoint and not 0 < last.step == len(fit.history.skipped):
        checkpoint.write(fit, last=True)
    fit.state = best
    fit.update_mirrors()
    if fit.stopping.best:
        step, score = fit.stopping.best.step, fit.stopping.best_score
        _log.info(f"Kept the state of step {step:,}, with the best validation ELBO: {score:,.5g}.")


def _every(callback: object) -> int:
    return callback.every if isinstance(callback, CheckParametersConvergence) else 1


def _validation_period(fit: Fit, step: int) -> int:
    epoch = fit.steps_per_epoch
    if fit.course:
        return epoch << (step // epoch // (2 * _VALIDATIONS_PER_DOUBLING)).bit_length()
    length = fit.cycle.stop - fit.cycle.start
    return epoch * max(1, math.ceil(length / epoch / _MOST_VALIDATIONS))


def _take_steps(fit: Fit, stop: int | None, watchers: Watchers) -> None:
    first, history = fit.state.step, fit.history
    validates = bool(fit.split and fit.split.validation)
    losses = Series(np.zeros(0))

    def next_pause(step: int) -> int:
        # PyMC calls every callback after the first step, which some use to take their bearings.
        if watchers.callbacks and step == first:
            return step + 1
        periods = [_every(callback) for callback in watchers.callbacks]
        if validates:
            periods.append(_validation_period(fit, step))
        return min([limits.MOST_STEPS, *((step // period + 1) * period for period in periods)])

    def validate_if_due(step: int) -> None:
        is_last = step == stop or (fit.course is not None and fit.course.stage == "done")
        is_due = step % _validation_period(fit, step) == 0 or is_last
        if validates and is_due and step and step not in history.validation:
            _validate(fit, watchers)

    shown = watchers.progressbar and fit.runner.process_index == 0
    steps = steered(fit, stop, watchers.judge, next_pause)
    with progress_bar(fit, stop, shown, watchers.theme) as show, closing(steps):
        for step in steps:
            # At the first step, an interrupt may have come between it and its validation.
            validate_if_due(step)
            if step > first:
                if watchers.checkpoint and not math.isnan(history.loss[-1]):
                    watchers.checkpoint.write(fit)
                show()
                fit.update_mirrors()
                for callback in watchers.callbacks:
                    if step % _every(callback) == 0 or step == first + 1:
                        known = len(losses.values)
                        losses.write(known, history.loss[known:] * fit.n_train)
                        callback(watchers.approx, losses.values, step)
            if fit.stopping.stopped:
                break


def _validate(fit: Fit, watchers: Watchers) -> None:
    assert fit.split and fit.split.validation
    scores, stopping = fit.history.validation, fit.stopping
    score = watchers.score(fit, fit.split.validation)
    if not math.isfinite(score) and all(map(math.isfinite, scores.values())):
        warn(
            f"The validation ELBO is {score} at step {fit.state.step:,}, so that state cannot "
            "count as the best. Look for held-out rows where approx.elbo is not finite."
        )
    if fit.settings.patience is not None:
        stopping = stopping.after(fit.state, score, fit.settings.patience)
    fit.stopping, scores[fit.state.step] = stopping, score
