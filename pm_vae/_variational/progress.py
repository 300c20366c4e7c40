"""The progress bar, in the style of `pm.fit`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from pymc.progress_bar import CustomProgress, default_progress_theme
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.theme import Theme

from pm_vae._variational.fit import Fit
from pm_vae._variational.history import History

_DOING = {"starting": "trying starts", "trying": "trying starts", "holding": "until it levels off"}


def _end(fit: Fit, stop: int | None) -> int | None:
    """The last step, if that is known by now."""
    if stop is not None:
        return stop
    return None if fit.course and fit.course.is_open else fit.cycle.stop


def _position(fit: Fit, stop: int | None) -> str:
    step, epoch = len(fit.history.loss), fit.steps_per_epoch
    if stop is None and fit.course and fit.course.is_open:
        return f"Step {step:,}, {_DOING[fit.course.stage]}"
    if stop and epoch > 1 and stop > epoch and stop % epoch == 0:
        return f"Epoch {-(-step // epoch):,}/{stop // epoch:,}"
    return f"Step {step:,}/{_end(fit, stop):,}"


def _scores(history: History, count: int, validates: bool) -> str:
    """The ELBO itself, whatever the objective, so that it compares with the validation's."""
    recent = history.elbo(slice(-count, None))
    recent = recent[np.isfinite(recent)]
    if not len(recent):
        return ""
    text = f"ELBO per row {recent.mean():,.5g}"
    if validates and history.validation:
        text += f", validation {history.validation[max(history.validation)]:,.5g}"
    return text


@contextmanager
def progress_bar(
    fit: Fit, stop: int | None, show: bool, theme: Theme | None
) -> Iterator[Callable[[], None]]:
    """Yields a function that brings the bar up to date with the fit."""
    if not show:
        yield lambda: None
        return
    history, validates = fit.history, bool(fit.split and fit.split.validation)
    first, shown_at = len(history.loss), 0.0
    columns = [
        TextColumn("{task.description}"),
        BarColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[scores]}"),
    ]
    console = Console(theme=theme or default_progress_theme)
    # Redrawing from a thread would take the interpreter from the loop that feeds the steps.
    with CustomProgress(*columns, console=console, auto_refresh=False) as bar:
        task = bar.add_task(_position(fit, stop), total=None, scores="")

        def update(final: bool = False) -> None:
            nonlocal shown_at
            if not final and time.monotonic() - shown_at < 0.25:
                return
            shown_at, step = time.monotonic(), len(history.loss)
            end = _end(fit, stop)
            bar.update(
                task,
                total=None if end is None else end - first,
                completed=step - first,
                description=_position(fit, stop),
                scores=_scores(history, int(np.clip((step - first) // 10, 1, 1000)), validates),
                refresh=True,
            )

        try:
            yield update
        finally:
            update(final=True)
