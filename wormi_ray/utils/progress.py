"""Progress reporting. A long computation is a generator that yields completed units and returns a result."""

import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from wormi_ray.utils.uris import redact_text

_LOG_INTERVAL_SECONDS = 30
_console = Console(stderr=True)

type ProgressGenerator[Result] = Generator[int, None, Result]


def run_generator[Result](
    generator: ProgressGenerator[Result], advance: Callable[[int], None] = lambda unit_count: None
) -> Result:
    """Exhaust `generator`, pass each yielded unit count to `advance`, and return its result."""
    try:
        while True:
            advance(next(generator))
    except StopIteration as stop:
        return stop.value


def run_with_progress[Result](title: str, total: int | None, generator: ProgressGenerator[Result]) -> Result:
    """Exhaust `generator` under a progress bar of `total` units, and return its result."""
    with open_progress_bar(title, total) as advance:
        return run_generator(generator, advance)


def sanitize_text(text: object) -> str:
    """Return `text` with URI credentials removed and terminal control characters escaped."""
    return re.sub(r"[\0-\t\v-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], redact_text(str(text)))


def log_message(message: str) -> None:
    """Print the sanitized `message` to stderr."""
    _console.print(sanitize_text(message), markup=False, highlight=False, soft_wrap=True)


@contextmanager
def open_progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a callback that advances a progress bar of `total` units.

    If stderr is not a terminal, a line is logged every `_LOG_INTERVAL_SECONDS` instead.
    """
    columns = (TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=_console, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total)
        last_log_time = time.monotonic()

        def advance(unit_count: int) -> None:
            nonlocal last_log_time
            completed = int(progress.tasks[0].completed) + unit_count
            completed = min(completed, total or completed)  # a retried task reports twice
            progress.update(task, completed=completed)
            if not _console.is_terminal and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                log_message(f"{title} {completed}/{total or '?'}")
                last_log_time = time.monotonic()

        yield advance
