"""Runs the parts of a benchmark within one time limit. Each has a process, so it may fail, crash or hang."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any


class LeftOut(Exception):
    """Why a part cannot run here, which is no failure."""


@dataclass
class Part:
    """`work` gets a folder of its own, and yields results. Those that it has yielded outlast any failure."""

    name: str
    work: Callable[[Path], Iterator[Any]]
    most_seconds: float
    is_timed: bool = False  # It then runs alone.
    results: list[Any] = field(default_factory=list)
    outcome: str = "left out"  # or "done", "failed" or "cut short"
    reason: str = "no time was left"
    seconds: float = 0


def run_parts(parts: list[Part], deadline: float, jobs: int = 1) -> None:
    """Runs them in order. One that is not timed takes the next such parts along, up to `jobs` at once."""
    waiting = list(parts)
    while waiting := [part for part in waiting if part.most_seconds / 5 < deadline - monotonic()]:
        together = (
            waiting[:1] if waiting[0].is_timed else [each for each in waiting if not each.is_timed][:jobs]
        )
        waiting = [part for part in waiting if not any(part is each for each in together)]
        print(f"Running: {'; '.join(part.name for part in together)}", file=sys.stderr, flush=True)
        _run_together(together, deadline)


def _run_together(parts: list[Part], deadline: float) -> None:
    # A fork spares each part the imports. The caller must not have touched the GPU.
    context, started, running = multiprocessing.get_context("fork"), monotonic(), {}
    with ExitStack() as cleanup:
        for part in parts:
            folder = Path(cleanup.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(part, folder, writer))
            process.start()
            writer.close()
            cleanup.callback(_end, process)
            part.outcome, part.reason = "cut short", "it was interrupted"
            running[reader] = part, process, min(started + part.most_seconds, deadline)
        while running:
            ready = wait(running, max(min(limit for _, _, limit in running.values()) - monotonic(), 0))
            for reader, (part, process, limit) in list(running.items()):
                part.seconds = monotonic() - started
                if reader in ready:
                    if _receive(part, process, reader):
                        continue
                elif monotonic() < limit:
                    continue
                else:
                    part.reason = "its time ran out"
                _end(process)
                del running[reader]


def _receive(part: Part, process: Any, reader: Any) -> bool:
    """Takes one message, and gives whether more will come."""
    try:
        kind, content = reader.recv()
    except EOFError:
        process.join(5)
        kind, content = "failed", f"its process ended with status {process.exitcode}"
    if kind == "result":
        part.results.append(content)
    else:
        part.outcome, part.reason = kind, content
    return kind == "result"


def _work(part: Part, folder: Path, writer: Any) -> None:
    os.setpgid(0, 0)  # so that its own children can be ended with it
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It may still write to the terminal.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(part.most_seconds) + 30)  # in case its parent is killed
    os.dup2(2, 1)  # Only the report goes to the standard output.
    try:
        for result in part.work(folder):
            writer.send(("result", result))
        writer.send(("done", ""))
    except LeftOut as reason:
        writer.send(("left out", str(reason)))
    except Exception as error:
        traceback.print_exc()
        writer.send(("failed", f"{type(error).__name__}: {error}"))


def _end(process: Any) -> None:
    if not getattr(process, "is_ended", False):
        process.is_ended = True
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join(10)
