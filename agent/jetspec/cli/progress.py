"""A run's progress as it happens: a bar on a terminal, and a few lines in a pipe."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jetspec.cli.views import Document, describe_progress

LINES_A_STEP = 5


class ProgressView:
    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = (BarColumn(bar_width=24), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=self._console, transient=True)
        self._task = self._bar.add_task("", total=None)
        self._said, self._part, self._longest = "", 0, 0

    def show(self, status: Document) -> None:
        if status["message"] != self._said:
            self._said, self._part, self._longest = status["message"], 0, 0
            self._console.print(f"{status['phase']}: {self._said}")
        progress = status["progress"] or {"step": status["phase"], "done": None, "total": None}
        done, total, left = progress["done"], progress["total"], progress.get("seconds_left")
        if not total and left is not None:  # A start has only its time to go by.
            self._longest = max(self._longest, left)
            done, total = self._longest - left, self._longest
        if self._console.is_terminal:
            self._bar.start()
            self._bar.tasks[0].total = total or None
            self._bar.update(
                self._task, completed=done or 0, description=describe_progress(progress)
            )
        elif total and self._part != (part := LINES_A_STEP * done // total):
            self._part = part
            self._console.print(f"  {describe_progress(progress)}")

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
