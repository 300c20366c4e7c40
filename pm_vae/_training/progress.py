"""The progress bar, in the style of `pm.fit`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from pymc.progress_bar import CustomProgress, default_progress_theme
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.theme import Theme

from pm_vae._training.history import History


@contextmanager
def progress_bar(
    history: History, stop: int, n_rows: int, show: bool, theme: Theme | None
) -> Iterator[Callable[[], None]]:
    """Yields a function that brings the bar up to date with `history`."""
    if not show:
        yield lambda: None
        return
    first, shown_at = len(history.loss), 0.0
    columns = [*Progress.get_default_columns(), TextColumn("{task.fields[loss]}")]
    console = Console(theme=theme or default_progress_theme)
    # Redrawing from a thread would take the interpreter from the loop that feeds the steps.
    with CustomProgress(*columns, console=console, auto_refresh=False) as bar:
        task = bar.add_task("Fitting:", total=stop - first, loss="")

        def update(final: bool = False) -> None:
            nonlocal shown_at
            if not final and time.monotonic() - shown_at < 0.25:
                return
            shown_at = time.monotonic()
            done = len(history.loss) - first
            recent = history.loss[-int(np.clip(done // 10, 1, 1000)) :]
            recent = recent[np.isfinite(recent)]
            text = f"Average Loss = {recent.mean() * n_rows:,.5g}" if len(recent) else ""
            if history.validation:
                text += f", validation ELBO = {history.validation[max(history.validation)]:,.5g}"
            bar.update(task, completed=done, loss=text, refresh=True)

        try:
            yield update
        finally:
            update(final=True)
