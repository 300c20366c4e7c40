"""The progress bar, in the style of `pm.fit`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pymc.progress_bar import CustomProgress, default_progress_theme
from rich.console import Console
from rich.progress import Progress, TextColumn

from pm_vae._training.record import Record


@contextmanager
def progress_bar(
    record: Record, stop: int, n_rows: int, show: bool, theme: Any = None
) -> Iterator[Callable[[], None]]:
    """Yields a function that brings the bar up to date with `record`."""
    if not show:
        yield lambda: None
        return
    first, shown_at = record.step, 0.0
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
            window = int(np.clip((record.step - first) // 10, 1, 1000))
            recent = record.table[max(0, record.step - window) : record.step, 0]
            recent = recent[np.isfinite(recent)]
            text = f"Average Loss = {recent.mean() * n_rows:,.5g}" if len(recent) else ""
            if record.validation:
                text += f", validation ELBO = {record.validation[max(record.validation)]:,.5g}"
            bar.update(task, completed=record.step - first, loss=text, refresh=True)

        try:
            yield update
        finally:
            update(final=True)
