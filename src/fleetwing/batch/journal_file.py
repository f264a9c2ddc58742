"""What all journals share: a file of JSON lines under a header, and the rules for taking over its answers."""

import json
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import Any

from fleetwing import __version__
from fleetwing.batch.files import FileError, OutputFile, explained
from fleetwing.batch.fingerprints import Setup
from fleetwing.batch.formats import loose_json
from fleetwing.batch.items import ORIGIN, EngineSetup, Record
from fleetwing.unicode import EncodingError, decode_text

log = logging.getLogger("fleetwing")

# A written line survives a kill at once. Surviving a power cut takes a sync, which is too slow for each.
_SYNC_SECONDS = 2.0
_DIGESTED = ("model", "chat_template", "vocab_map")


class JournalFile:
    """JSON lines, of which the first names their `format`. A kill while one is added harms only that one."""

    def __init__(self, file: OutputFile, format: str) -> None:
        self._file, self._format = file, format
        self._synced_at = time.monotonic()

    def header(self) -> dict[str, Any] | None:
        """None in a file of another kind, and empty if it was cut short."""
        with self._explained(), self._file.path.open("rb") as file:
            line = file.readline(2**20)
        if not line.endswith(b"\n") and json_line({"format": self._format}).startswith(line[:20]):
            return {}
        return header if (header := parse_line(line)).get("format") == self._format else None

    def after_header(self) -> Iterator[bytes]:
        with self._explained(), self._file.path.open("rb") as file:
            yield from islice(file, 1, None)

    def begin(self, header: dict[str, Any], lines: Iterable[bytes]) -> None:
        """Replaces the file in one step. The lines may come from the old one."""
        self._file.write_bytes(chain([json_line({"format": self._format} | header)], lines))

    def add(self, fields: dict[str, Any], *, sync: bool = False) -> None:
        sync |= time.monotonic() - self._synced_at > _SYNC_SECONDS
        self._file.append(json_line(fields), sync=sync)
        if sync:
            self._synced_at = time.monotonic()

    def _explained(self) -> AbstractContextManager[None]:
        return explained(f"cannot read {self._file.name}", "fix that, then pass --resume")


def json_line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, default=list).encode() + b"\n"  # A vector is an `array`.


def parse_line(line: bytes) -> dict[str, Any]:
    """A line's object, or an empty one if the line is damaged."""
    try:
        return loose_json(decode_text(line)) or {}
    except EncodingError:
        return {}


def check_flags(output: OutputFile, *, resume: bool, restart: bool) -> None:
    if resume and restart:
        raise FileError("--resume keeps earlier answers and --restart discards them; pass only one")
    if resume and output.is_stream:
        raise FileError(f"cannot resume into {output.name}, which is not a regular file; name one")


def unfinished_run(journal: OutputFile, answers: int) -> FileError:
    return FileError(
        f"{journal.name} holds {answers} answers of an unfinished run; pass --resume to keep that work, or "
        "--restart to discard it"
    )


def check_same_setup(journal: OutputFile, earlier: Setup, setup: Setup, *, takes_auto: bool = True) -> None:
    """Refuses to go on where none of a journal's answers could be used. "auto" may yet prove equal."""
    for name in {**setup, **earlier}:
        before, now = earlier.get(name), setup.get(name)
        if before == now or (now == "auto" and takes_auto):
            continue
        if name in _DIGESTED:  # A digest would tell the reader nothing.
            before, now = before and "set", now and "set"
        change = f"{name}={before or 'unset'}, and this run has {now or 'unset'}"
        if before == now:
            change = f"another {name.replace('_', ' ')}"
        raise FileError(
            f"cannot resume: {journal.name} was written with {change}; go back to that, choose "
            "another output, or pass --restart to discard its answers"
        )


def is_from_elsewhere(record: Record, engine: EngineSetup) -> bool:
    origin = record.get(ORIGIN, {})
    return (origin.get("release"), origin.get("hardware")) != (__version__, engine.hardware)


def note_answers_from_elsewhere(count: int) -> None:
    if count:
        log.info(
            "Keeping answers from another processor or release (%s); this one might word them otherwise",
            f"{count:,}",
        )
