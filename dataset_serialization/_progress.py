"""Draws a progress bar for a long job, if stderr is a terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts finished items. A job that ends within a second shows nothing."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    display = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = display.add_task(description, total=total)
    show_at = time.monotonic() + _QUIET_SECONDS

    def advance(count: int) -> None:
        display.advance(task, count)
        if not display.live.is_started and time.monotonic() > show_at:
            display.start()

    try:
        yield advance
    finally:
        if display.live.is_started:
            display.stop()
