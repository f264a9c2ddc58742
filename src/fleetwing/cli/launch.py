"""Runs a command, and turns whatever ends it into one line and an exit code."""

import errno
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import typer

from fleetwing.cli import wording
from fleetwing.cli.help_pages import Group
from fleetwing.cli.start import INTERRUPTED, INTERRUPTED_CODE, describe_shortage
from fleetwing.errors import FleetwingError

log = logging.getLogger("fleetwing")


class Terminated(BaseException):
    """SIGTERM, raised where a KeyboardInterrupt would be so that both unwind the same way."""


def new_app() -> typer.Typer:
    return typer.Typer(
        cls=Group,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )


def launch(app: typer.Typer, name: str, args: Sequence[str] | None) -> int:
    program = typer.main.get_command(app)
    _prepare_streams()
    args = sys.argv[1:] if args is None else args
    _note_flags(program, args)
    with _logging_to_stderr() as handler, _terminating_gently():
        code = _run(program, name, args)
        if code == INTERRUPTED_CODE and not handler.has_written:
            log.info(INTERRUPTED)
        return code


def _run(program: Any, name: str, args: Sequence[str]) -> int:
    try:
        return int(program.main(args, prog_name=name, standalone_mode=False) or 0)
    except typer.TyperException as error:
        log.error("%s", wording.describe_misuse(error, name, args))
    except (FleetwingError, OSError, MemoryError) as error:
        log.error("%s", _describe(error), exc_info=log.isEnabledFor(logging.DEBUG))
    except KeyboardInterrupt:
        return INTERRUPTED_CODE
    except Terminated:
        return 128 + signal.SIGTERM
    return 1


def _describe(error: FleetwingError | OSError | MemoryError) -> str:
    advice = describe_shortage(error)
    if isinstance(error, FleetwingError):
        return wording.describe_error(error) + (f" ({advice})" if advice else "")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error}; make room on that disk, or write to another (--debug shows where)"
    return advice or f"{error} (--debug shows where)"


def _prepare_streams() -> None:
    # A stream is None if the parent process closed it.
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115
    sys.stderr = sys.stderr or Path(os.devnull).open("w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A model can write what a terminal cannot show.


def _note_flags(program: Any, args: Sequence[str]) -> None:
    command = getattr(program, "commands", {}).get(args[0] if args else "", program)
    flags = (flag for parameter in command.params for flag in parameter.opts if flag.startswith("--"))
    wording.flag_of = {flag[2:].replace("-", "_"): flag for flag in flags}


def enable_debug(wanted: bool) -> None:
    if wanted:
        log.setLevel(logging.DEBUG)


class _StderrHandler(logging.Handler):
    """A log handler that looks `sys.stderr` up each time, since a progress bar swaps it."""

    has_written = False

    def emit(self, record: logging.LogRecord) -> None:
        self.has_written = True
        if record.levelno == logging.WARNING:
            # The arguments are left alone: they are data, such as paths.
            record = logging.makeLogRecord(vars(record) | {"msg": wording.as_flags(str(record.msg))})
        prefix = f"{record.levelname.lower()}: " if record.levelno != logging.INFO else ""
        text = self.format(record)
        if not record.exc_info:
            text = " ".join(text.splitlines())
        sys.stderr.write(prefix + text + "\n")


@contextmanager
def _logging_to_stderr() -> Iterator[_StderrHandler]:
    handler, level = _StderrHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield handler
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def _terminating_gently() -> Iterator[None]:
    def terminate(number: int, frame: FrameType | None) -> NoReturn:
        raise Terminated

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
