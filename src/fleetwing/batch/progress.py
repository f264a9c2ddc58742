"""The progress of long work: a bar on a terminal, and a line now and then anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

log = logging.getLogger("fleetwing")

_SECONDS_BETWEEN_LINES = 10


class Advance(Protocol):
    """Counts so many more things as done."""

    def __call__(self, count: int = 1, /) -> None: ...


@contextmanager
def progress_bar(
    total: int, done: int, things: str, say: Callable[[str], object] = log.info
) -> Iterator[Advance]:
    """Gives the function to call as things end. `say` gets the lines."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield _progress_lines(total, done, things, say)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn(), "left:")
    with bars.Progress(
        bars.SpinnerColumn(),
        *columns,
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,  # Drawing takes a core from the kernels.
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda count=1: bar.advance(task, count)


def _progress_lines(total: int, done: int, things: str, say: Callable[[str], object]) -> Advance:
    said_at = time.monotonic()

    def advance(count: int = 1, /) -> None:
        nonlocal done, said_at
        done += count
        if time.monotonic() - said_at >= _SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            say(f"{done} of {total} {things} done")

    return advance
