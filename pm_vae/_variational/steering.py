"""Steering a fit between its steps: the checks that may set it back, and its course."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from pm_vae._problem.problem import train_rows
from pm_vae._variational import recovery
from pm_vae._variational.conditions import require_valid
from pm_vae._variational.course import Judge, hinted_start, left_out, next_turn
from pm_vae._variational.fit import Fit
from pm_vae._variational.trainer import NonFiniteError, Pace, Trainer

# From this step on, PyMC's conditions and the digits are checked each time that the count doubles.
_FIRST_CHECK = 256


def trainer_of(fit: Fit) -> Trainer:
    rows = train_rows(fit.split, "train on")
    if lacking := fit.settings.lacking:
        raise ValueError(
            f"The fit's {' and '.join(lacking)} held Python code, which a file cannot. Pass "
            "the same again to pv.load."
        )
    parts = (fit.program, fit.settings, fit.runner, rows, list(fit.state.weights))
    return fit.compiled_for_training(Trainer, lambda: Trainer(*parts))


def _pace(fit: Fit) -> Pace:
    undone_until = max((stop for _, stop in fit.recovery.undone), default=0)
    rows = tuple(left_out(fit).tolist())
    return Pace(fit.cycle, fit.recovery.damping, rows, undone_until, hinted_start(fit))


def _mark_good(fit: Fit) -> None:
    fit.recovery = replace(fit.recovery, good=fit.state.lasting())


def _has_diverged(fit: Fit) -> bool:
    return recovery.is_guarded(fit) and recovery.has_diverged(fit, trainer_of(fit), _pace(fit))


def _check(fit: Fit) -> None:
    step, good = fit.state.step, fit.recovery.good
    is_due = step % recovery.ALARMS.period == 0 or step == fit.cycle.stop
    if is_due and good and good.step < step:
        has_gone_back = _has_diverged(fit) and recovery.go_back(fit)
        if not has_gone_back:
            _mark_good(fit)
    # That costs nothing in a long fit.
    has_doubled = step >= _FIRST_CHECK and step.bit_count() == 1
    if has_doubled:
        require_valid(fit)
    if (has_doubled or step == 0) and recovery.lacks_digits(fit):
        recovery.use_float64(fit, "a scale is too small for float32")


def _decide(fit: Fit, judge: Judge) -> None:
    """Make the decisions that are due. After an interrupt they can be made again."""
    _check(fit)
    while fit.course and fit.course.stage != "done" and fit.course.due == fit.state.step:
        state, cycle, course = next_turn(fit, fit.course, judge)
        mended = fit.recovery if state is fit.state else replace(fit.recovery, good=state.lasting())
        fit.state, fit.cycle, fit.course, fit.recovery = state, cycle, course, mended


def _mend(fit: Fit) -> bool:
    """Whether there is a way on from steps that keep failing."""
    if _has_diverged(fit) and recovery.go_back(fit):
        return True
    if not recovery.overflows(fit):
        return False
    recovery.use_float64(fit, "float32 overflows")
    # The failed steps have changed nothing, and must not count against the next ones.
    return recovery.go_back(fit)


def steered(
    fit: Fit, stop: int | None, judge: Judge, next_pause: Callable[[int], int]
) -> Generator[int, None, None]:
    """Train up to `stop`, or to the end of the course.

    It yields the step at first, then often and at each `next_pause(step)`, with the fit up to date.
    """

    def pause(step: int) -> int:
        period = recovery.ALARMS.period
        due = [fit.course.due] if fit.course else []
        return min([next_pause(step), (step // period + 1) * period, *due])

    def is_over() -> bool:
        if stop is None:
            return fit.course is None or fit.course.stage == "done"
        return fit.state.step == stop

    if not (is_over() or fit.stopping.stopped):
        if fit.recovery.good is None:
            _mark_good(fit)
        _decide(fit, judge)
    yield fit.state.step
    while not is_over():
        trainer, pace, runner = trainer_of(fit), _pace(fit), fit.runner
        end = fit.cycle.stop if stop is None else stop
        try:
            with closing(trainer.run(fit.state, end, pace, fit.history, pause)) as states:
                for state in states:
                    fit.state = state
                    _decide(fit, judge)
                    yield state.step
                    if (
                        fit.state is not state
                        or fit.cycle != pace.cycle
                        or fit.runner is not runner
                    ):
                        break
        except NonFiniteError:
            if not _mend(fit):
                raise
