"""What a calibration is doing. Its length is not known ahead, so it counts evaluations."""

import time
from types import TracebackType

from pymc.progress_bar import CustomProgress, default_progress_theme
from rich.console import Console
from rich.progress import TextColumn, TimeElapsedColumn
from rich.theme import Theme


class Progress:
    def __init__(self, show: bool, theme: Theme | None = None) -> None:
        self._count, self._shown_at, self._bar = 0, 0.0, None
        if show:
            text = TextColumn("Sampling: {task.description}{task.fields[count]}")
            console = Console(theme=theme or default_progress_theme)
            self._bar = CustomProgress(
                text, TimeElapsedColumn(), console=console, auto_refresh=False
            )
            self._task = self._bar.add_task("compiling", total=None, count="")

    def __enter__(self) -> "Progress":
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if self._bar:
            self._show_count()
            self._bar.stop()

    def stage(self, name: str) -> None:
        if self._bar:
            self._bar.update(self._task, description=name, refresh=True)

    def tick(self) -> None:
        self._count += 1
        if self._bar and time.monotonic() - self._shown_at > 0.25:
            self._shown_at = time.monotonic()
            self._show_count()

    def _show_count(self) -> None:
        if self._bar and self._count:
            self._bar.update(self._task, count=f", {self._count:,} evaluations", refresh=True)
