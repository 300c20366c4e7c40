"""What happens between steps: validation, early stopping, callbacks, checkpoints, the bar."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc.variational.callbacks import CheckParametersConvergence

from pm_vae._training.progress import progress_bar
from pm_vae._training.record import Position, Record
from pm_vae._training.trainer import Trainer

_log = logging.getLogger("pymc")

_MOST_VALIDATIONS = 200


@dataclass
class Watchers:
    # The first argument of each callback.
    approx: Any
    callbacks: Sequence[Callable[..., Any]] = ()
    validate: Callable[[], float] | None = None
    patience: int | None = None
    checkpoint: Callable[[], None] | None = None
    progressbar: bool = True
    theme: Any = None


def _every(callback: Any) -> int:
    return callback.every if isinstance(callback, CheckParametersConvergence) else 1


def _validate(record: Record, watchers: Watchers, score: float) -> None:
    scores = record.validation
    scores[record.step] = score
    if watchers.patience is None:
        return
    if record.best is None or not scores[record.best.step] >= score:
        record.best = Position(record.step, [np.array(x) for x in record.position.state])
    record.stopped_early = sum(step > record.best.step for step in scores) >= watchers.patience


def supervise(trainer: Trainer, record: Record, stop: int, watchers: Watchers) -> None:
    """Train up to step `stop`, or until a watcher or the user ends it."""
    first, n_rows = record.step, len(trainer.feed.dataset)
    epoch = trainer.feed.order.steps_per_epoch
    length = record.cycle.stop - record.cycle.start
    validate_every = epoch * max(1, math.ceil(length / epoch / _MOST_VALIDATIONS))
    periods = [*map(_every, watchers.callbacks), *[validate_every] * bool(watchers.validate)]
    losses = np.concatenate([record.table[:first, :1].ravel() * n_rows, np.zeros(stop - first)])
    is_leader = trainer.runner.process_index == 0
    next_save, done, skipped = 0.0, first, len(record.skipped)

    def next_pause(step: int) -> int:
        # PyMC calls every callback after the first step, which some use to take their bearings.
        if watchers.callbacks and step == first:
            return step + 1
        return min([stop, *((step // period + 1) * period for period in periods)])

    def validate_if_due() -> None:
        due = record.step % validate_every == 0 or record.step == stop
        if watchers.validate and due and record.step and record.step not in record.validation:
            _validate(record, watchers, watchers.validate())

    bar = progress_bar(record, stop, n_rows, watchers.progressbar and is_leader, watchers.theme)
    try:
        validate_if_due()  # an interrupt may have come between a step and its validation
        with bar as show, closing(trainer.run(record, stop, next_pause)) as steps:
            for _ in () if record.stopped_early else steps:
                validate_if_due()
                if watchers.checkpoint and is_leader and (now := time.monotonic()) >= next_save:
                    watchers.checkpoint()
                    next_save = now + max(1.0, 30 * (time.monotonic() - now))
                show()
                losses[done : record.step] = record.table[done : record.step, 0] * n_rows
                done = record.step
                for callback in watchers.callbacks:
                    if done % _every(callback) == 0 or done == first + 1:
                        callback(watchers.approx, losses[:done], done)
                if record.stopped_early:
                    break
    except KeyboardInterrupt:
        _log.info(f"Interrupted at step {record.step:,}. approx.refine(n) trains on.")
    except StopIteration as reason:
        _log.info(str(reason))
        record.stopped_early = True
    if watchers.checkpoint and is_leader:
        watchers.checkpoint()
    if record.best is not None:
        record.position = Position(record.step, record.best.state)
        _log.info(f"Kept the state of step {record.best.step:,}, the best on the validation rows.")
    if (count := len(record.skipped) - skipped) > 0:
        warnings.warn(
            f"{count} step(s) were not finite and were skipped; in the last, {trainer.last_fault}. "
            "If the same rows fail in every epoch, they are not being fitted.",
            RuntimeWarning,
            stacklevel=4,
        )
