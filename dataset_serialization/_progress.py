"""Draws a progress bar for a long job, if stderr is a terminal."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO

import rich.console
import rich.progress

_QUIET_SECONDS = 1.0
_stream: contextvars.ContextVar[IO[str] | None] = contextvars.ContextVar("stream", default=None)


@contextlib.contextmanager
def drawing_on(stream: IO[str]) -> Iterator[None]:
    """Sends this thread's progress bars to `stream`, for a program that has redirected stderr."""
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts finished items. A job that ends within a second shows nothing."""
    stream = _stream.get() or sys.stderr
    if not (stream and stream.isatty()):
        yield lambda count: None
        return
    display = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=rich.console.Console(file=stream),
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
