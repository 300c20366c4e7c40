"""The course of a fit that finds its own length: it holds the rate, and then cools down.

A network is judged on rows that are left out until it cools. Any other model is judged by whether
it still moves by more than its noise. Each decision rests on the step and on what a file holds, so
a fit resumes exactly.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pm_vae._base import hashed, limits
from pm_vae._data.rows import Rows
from pm_vae._problem.problem import train_rows
from pm_vae._variational import starts
from pm_vae._variational.defaults import weight_decay
from pm_vae._variational.fit import Fit
from pm_vae._variational.schedule import Cycle
from pm_vae._variational.state import Course, TrainState

# The mean evidence of some rows.
Judge = Callable[[Fit, Rows], float]


@dataclass(frozen=True)
class ByHeldOutRows:
    """When a network is done.

    Attributes
    ----------
    fewest_rows
        With fewer, none are held out.
    share_of_few, few, share_of_many, most
        The first share of the rows is held out until that makes `few`, and then the second.
    first_look, growth
        The age in steps at the first look, and the factor by which it grows until the next.
    youngest, oldest_on_a_plateau, work
        A fit that neither gains nor overfits may be on a plateau. It gets as many steps as that
        work, in weights times rows, buys between those ages.
    clear_fall, slight_fall
        In nats per row below the best score. The first ends the wait for a plateau's end, and after
        the second the fit tries again with weight decay.
    least_decay
        Less would change nothing.
    share_of_kl, least_gain
        Doubling the steps must gain this share of what the latents carry, and so many nats per row.
    cooling, cooling_after_overfitting, shortest_cooling
        The length of the cooling as shares of the best state's age, and in steps.
    """

    fewest_rows: int = 25
    share_of_few: float = 0.2
    few: int = 200
    share_of_many: float = 0.05
    most: int = 1000
    first_look: int = 64
    growth: float = 2 ** (1 / 3)
    youngest: int = 400
    oldest_on_a_plateau: int = 4096
    work: int = 2**33
    clear_fall: float = 0.5
    slight_fall: float = 0.1
    least_decay: float = 0.3
    share_of_kl: float = 0.03
    least_gain: float = 0.005
    cooling: float = 0.75
    cooling_after_overfitting: float = 0.5
    shortest_cooling: int = 100


@dataclass(frozen=True)
class ByNoise:
    """When any other model is done.

    Attributes
    ----------
    looks
        So many are made while the age doubles, and their two halves are compared.
    first_window, youngest_encoder
        The age at which the first doubling begins, and the least at which an encoder is trusted.
    drift_of_loss, drift_of_value
        The distance between the halves that counts as a drift, in sds within them.
    drifting_share
        Among many values, this share seems to drift by chance.
    least_gain
        In nats of all rows. A smaller gain is a fraction of one standard error.
    patient_until, least_late_gain
        A value that the model does not identify wanders for ever. So from this age on only the loss
        counts, which must gain so many nats per row.
    fewest_epochs, ample_epochs, ample_steps
        The cooling averages the noise away. It takes the first number of epochs at least, and the
        second if that is within so many steps.
    """

    looks: int = 16
    first_window: int = 256
    youngest_encoder: int = 1024
    drift_of_loss: float = 1.5
    drift_of_value: float = 2.0
    drifting_share: float = 0.005
    least_gain: float = 0.1
    patient_until: int = 2048
    least_late_gain: float = 0.01
    fewest_epochs: int = 8
    ample_epochs: int = 60
    ample_steps: int = 20_000


HELD_OUT, NOISE = ByHeldOutRows(), ByNoise()
# No rate is held for longer than the greater of these.
_MOST_STEPS, _MOST_EPOCHS = 2**16, 20
# A schedule of the objective is waited for until this step.
_LONGEST_SCHEDULE = 10_000
_STEPS_OF_A_START = 300
# Without held-out rows, starts are compared on so many of the training rows.
_ROWS_FOR_STARTS = 1000
# In nats per row. A later start must win by this, so that components keep their labels in a tie.
_MARGIN = 0.01
# A short start of a network scores this much by chance, so one with hints is trusted within that.
_HEAD_START_OF_HINTS = 0.5


class Turn(NamedTuple):
    """How a fit goes on."""

    state: TrainState
    cycle: Cycle
    course: Course


def held_out(fit: Fit) -> np.ndarray:
    """The positions of the training rows by which a network is judged, in order."""
    n_rows = fit.n_train
    if not fit.structure.has_network or n_rows < HELD_OUT.fewest_rows:
        return np.zeros(0, int)
    count = min(HELD_OUT.share_of_few * n_rows, HELD_OUT.few)
    count = min(max(count, HELD_OUT.share_of_many * n_rows), HELD_OUT.most)
    rng = hashed.generator(fit.settings.seed, "held out")
    return np.sort(rng.choice(n_rows, round(count), replace=False))


def left_out(fit: Fit) -> np.ndarray:
    """The positions of the training rows that the present steps must not see."""
    return held_out(fit) if fit.course and fit.course.is_open else np.zeros(0, int)


def hinted_start(fit: Fit) -> int:
    """The number of the start that is being tried, if that has hints, and else 0."""
    number = len(fit.course.scores) if fit.course and fit.course.stage == "trying" else 0
    return number if number and starts.has_hints(fit, number) else 0


def _score(fit: Fit, judge: Judge) -> float:
    rows, held = train_rows(fit.split, "train on"), held_out(fit)
    score = judge(fit, rows.select(held) if len(held) else rows.spread(_ROWS_FOR_STARTS))
    # Every process must come to the same decision.
    return float(fit.runner.agreed(np.array([score if math.isfinite(score) else -np.inf]))[0])


def _held(state: TrainState, age: int, due: int) -> Turn:
    cycle = Cycle(state.step, limits.MOST_STEPS, shape="level")
    return Turn(state, cycle, Course("holding", state.step - age, due))


def _short(state: TrainState, course: Course) -> Turn:
    cycle = Cycle(state.step, state.step + _STEPS_OF_A_START)
    return Turn(state, cycle, replace(course, due=cycle.stop))


def first_turn(fit: Fit, is_fresh: bool) -> Turn:
    """Weights that have been trained before are worth a look as they are, and no other start."""
    state, step = fit.state, fit.state.step
    if is_fresh and starts.count(fit) > 1:
        return Turn(state, Cycle(step, step), Course("starting", step, step))
    return _held(state, 0, step + (HELD_OUT.first_look if is_fresh else 0))


def _after_start(fit: Fit, course: Course, judge: Judge) -> Turn:
    step, score = fit.state.step, _score(fit, judge)
    if fit.structure.has_network and hinted_start(fit):
        score += _HEAD_START_OF_HINTS
    best, scores = course.best, {**course.scores, step: score}
    if best is None or score > scores[best.step] + _MARGIN:
        best = fit.state.on_host()
    assert course.base is not None
    if len(scores) < starts.count(fit):
        following = starts.made_from(replace(fit, state=course.base), len(scores))
        return _short(replace(following, step=step), replace(course, scores=scores, best=best))
    return _held(replace(best, step=step), _STEPS_OF_A_START, step)


def _is_on_schedule(fit: Fit) -> bool:
    """Whether the objective is still changing, as in a warm-up of beta."""
    step, schedule = fit.state.step, fit.settings.objective.schedule
    return step < _LONGEST_SCHEDULE and not math.isclose(schedule(step), schedule(2 * step + 1))


def _at_the_limit(fit: Fit, course: Course) -> Course | None:
    age = fit.state.step - course.origin
    if age < max(_MOST_STEPS, _MOST_EPOCHS * fit.steps_per_epoch):
        return None
    reason = f"it was still improving after {age:,} steps, which is the most that it takes"
    return replace(course, reason=reason, is_cut_short=True)


def _cooled(state: TrainState, cycle: Cycle, course: Course) -> Turn:
    ended = Course("cooling", course.origin, cycle.stop)
    return Turn(
        state, cycle, replace(ended, reason=course.reason, is_cut_short=course.is_cut_short)
    )


def _youngest_network(fit: Fit, fall: float) -> int:
    settings, size = fit.settings, sum(math.prod(p.shape) for p in fit.program.parameters)
    # A convolution's cost is not in its weights.
    size = max(size, 100 * fit.structure.width)
    affordable = HELD_OUT.work // (size * settings.batch_size * settings.objective.n_samples)
    has_overfitted = fall > HELD_OUT.clear_fall or fit.cycle.decay
    patient = 0 if has_overfitted else min(affordable, HELD_OUT.oldest_on_a_plateau)
    return max(HELD_OUT.youngest, patient, fit.steps_per_epoch)


def _with_decay(fit: Fit, course: Course, best: TrainState) -> Turn | None:
    """A network that has overfitted goes on from its best state with weight decay, once."""
    step, own, decay = fit.state.step, fit.settings.own_optimizer, weight_decay(fit.n_train)
    has_fallen = course.scores[step] < course.scores[best.step] - HELD_OUT.slight_fall
    if own is None or own.weight_decay or fit.cycle.decay:
        return None
    if not has_fallen or decay < HELD_OUT.least_decay:
        return None
    state, age = replace(best, step=step), best.step - course.origin
    scores, due = {step: course.scores[best.step]}, step + HELD_OUT.first_look
    course = Course("holding", step - age, due, scores=scores, best=state)
    return Turn(state, replace(fit.cycle, decay=decay), course)


def _verdict_of_held_out(fit: Fit, course: Course, best: TrainState) -> Course | None:
    step, scores = fit.state.step, course.scores
    age, halfway = step - course.origin, (step + course.origin) / 2
    # The looks fall on whole steps, so the one at half the age may lie a little past it.
    earlier = [x for at, x in scores.items() if at <= halfway + 0.02 * age]
    if not earlier or age < _youngest_network(fit, scores[best.step] - scores[step]):
        return None
    names = [site.name for site in fit.structure.declared_locals]
    carried = np.nanmedian(fit.history.kl(names, slice(-HELD_OUT.first_look, None)))
    needed = max(HELD_OUT.least_gain, HELD_OUT.share_of_kl * abs(carried))
    gain = scores[best.step] - max(earlier)
    if gain > needed:
        return _at_the_limit(fit, course)
    subject = f"the evidence of {len(held_out(fit)):,} held-out rows"
    if gain > 0:
        reason = f"{subject} gained only {gain:.2g} nats per row as the steps doubled to {age:,}"
    else:
        reason = f"{subject} was best at step {best.step:,}, and no better up to step {step:,}"
    return replace(course, reason=reason)


def _by_held_out_rows(fit: Fit, course: Course, judge: Judge) -> Turn:
    step, age = fit.state.step, fit.state.step - course.origin
    due = course.origin + max(HELD_OUT.first_look, math.ceil(HELD_OUT.growth * age))
    if _is_on_schedule(fit):
        return Turn(fit.state, fit.cycle, replace(course, due=due))
    score, best = _score(fit, judge), course.best
    if best is None or score >= course.scores[best.step]:
        best = fit.state.on_host()
    course = replace(course, due=due, scores={**course.scores, step: score}, best=best)
    verdict = _verdict_of_held_out(fit, course, best)
    if verdict is None:
        return Turn(fit.state, fit.cycle, course)
    if turn := _with_decay(fit, course, best):
        return turn
    share = HELD_OUT.cooling_after_overfitting if fit.cycle.decay else HELD_OUT.cooling
    length = round(share * (best.step - course.origin))
    length = max(length, HELD_OUT.shortest_cooling, fit.steps_per_epoch)
    # The first score is that of the best state without the decay.
    before, *since = course.scores.values()
    decay = fit.cycle.decay if max(since) > before - HELD_OUT.slight_fall else 0.0
    cycle = Cycle(step, step + length, shape="linear", decay=decay)
    return _cooled(replace(best, step=step), cycle, verdict)


def _global_values(fit: Fit) -> np.ndarray:
    watched = list(fit.structure.plain_parameters)
    for gaussian in fit.program.gaussians.values():
        watched += [gaussian.mean, gaussian.log_scale]
    weights = fit.state.weights
    return np.concatenate([np.zeros(0), *(np.ravel(weights[p.name]) for p in watched)])


def _is_moving(fit: Fit, path: np.ndarray, age: int) -> bool:
    before, after = np.split(path, 2)
    change = after.mean(axis=0) - before.mean(axis=0)
    noise = np.sqrt((before.var(axis=0, ddof=1) + after.var(axis=0, ddof=1)) / 2)
    is_late = age >= NOISE.patient_until
    least = NOISE.least_late_gain if is_late else NOISE.least_gain / fit.n_train
    if -change[0] > max(NOISE.drift_of_loss * noise[0], least):
        return True
    drifts = np.abs(change[1:]) > NOISE.drift_of_value * noise[1:]
    return not is_late and drifts.sum() > NOISE.drifting_share * len(drifts)


def _youngest(fit: Fit) -> int:
    has_encoder = len(fit.program.local_qs) > len(fit.program.solved)
    return max(NOISE.youngest_encoder if has_encoder else 0, fit.steps_per_epoch)


def _by_noise(fit: Fit, course: Course) -> Turn:
    step, age = fit.state.step, fit.state.step - course.origin
    if age <= NOISE.first_window:
        due = course.origin + NOISE.first_window + NOISE.first_window // NOISE.looks
        return Turn(fit.state, fit.cycle, replace(course, due=due))
    window = 1 << ((age - 1).bit_length() - 1)
    spacing = window // NOISE.looks
    losses = fit.history.loss[-spacing:]
    loss = np.nanmean(losses) if np.isfinite(losses).any() else np.nan
    path = np.vstack([*course.path, np.r_[loss, _global_values(fit)]])
    if len(path) < NOISE.looks:
        return Turn(fit.state, fit.cycle, replace(course, due=step + spacing, path=path))

    course = replace(course, due=step + 2 * spacing, path=path[:0])
    if age < _youngest(fit) or _is_on_schedule(fit) or _is_moving(fit, path, age):
        verdict = _at_the_limit(fit, course)
    else:
        reason = f"from step {step - window:,} to {step:,} it moved by no more than its noise"
        verdict = replace(course, reason=reason)
    if verdict is None:
        return Turn(fit.state, fit.cycle, course)
    ample = min(NOISE.ample_epochs * fit.steps_per_epoch, NOISE.ample_steps)
    length = max(age, ample, NOISE.fewest_epochs * fit.steps_per_epoch)
    return _cooled(fit.state, Cycle(step, step + length, shape="cubic"), verdict)


def next_turn(fit: Fit, course: Course, judge: Judge) -> Turn:
    """The decision that is due at the fit's step."""
    if course.stage == "starting":
        return _short(fit.state, replace(course, stage="trying", base=fit.state.on_host()))
    if course.stage == "trying":
        return _after_start(fit, course, judge)
    if course.stage == "cooling":
        return Turn(fit.state, fit.cycle, replace(course, stage="done"))
    if len(held_out(fit)):
        return _by_held_out_rows(fit, course, judge)
    return _by_noise(fit, course)
