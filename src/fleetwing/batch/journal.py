"""The two files beside an output that hold the answers which it does not.

The journal has each answer from the moment it is finished until the output is written. The file of unused
answers has those of earlier runs that a resumed run had no request for. In both, the first line is a header
with the format and its version, and every other line is one answer.
"""

import json
import time
from collections.abc import Iterable
from itertools import chain
from typing import Any

from fleetwing.batch.destination import Destination
from fleetwing.batch.errors import FileError, explained
from fleetwing.batch.fingerprints import Setup
from fleetwing.batch.jobs import StoredAnswer
from fleetwing.unicode import EncodingError, decode_text

JOURNAL_VERSION = 2
UNUSED_VERSION = 1
_JOURNAL_FORMAT = "fleetwing-journal"
_UNUSED_FORMAT = "fleetwing-unused-answers"
# A written line survives a kill at once. Surviving a power cut takes a sync, which is too slow for each.
_SYNC_SECONDS = 2.0
_DIGESTED = ("model", "chat_template", "vocab_map")


class Journal:
    """Lines are only appended, so a kill can damage nothing but the last."""

    def __init__(self, output: Destination) -> None:
        self.file = output.beside(".journal")
        # What `load` finds of an earlier run:
        self.version = JOURNAL_VERSION
        self.setup: Setup = {}
        self.resumes_output = True  # False if that run set out to replace the answers in the output
        self.answers: list[StoredAnswer] = []
        self._synced_at = time.monotonic()

    def load(self, *, restart: bool = False, overwrite: bool = False) -> None:
        """`restart` passes over an earlier run's journal, and `overwrite` over a file of another kind."""
        if not self.file.has_content:
            return
        header, answers = _read(self.file, _JOURNAL_FORMAT)
        if header is None and not overwrite:
            raise self.file.in_the_way("a journal")
        if not header or restart:
            return
        if header.get("version") not in (1, JOURNAL_VERSION) or not isinstance(header.get("setup"), dict):
            raise FileError(
                f"{self.file.name} is a journal of version {header.get('version')}, which this release "
                "cannot read; finish it with the release that wrote it, or pass --restart"
            )
        self.version, self.setup, self.answers = header["version"], header["setup"], answers
        self.resumes_output = header.get("resumes_output") is True

    def check_setup(self, setup: Setup) -> None:
        """Refuses to go on where none of the loaded answers could be used. "auto" may yet prove equal."""
        for name in {**setup, **self.setup} if self.answers else ():
            before, now = self.setup.get(name), setup.get(name)
            if before == now or (now == "auto" and self.version == JOURNAL_VERSION):
                continue
            if name in _DIGESTED:  # A digest would tell the reader nothing.
                before, now = before and "set", now and "set"
            change = f"{name}={before or 'unset'}, and this run has {now or 'unset'}"
            if before == now:
                change = f"another {name.replace('_', ' ')}"
            raise FileError(
                f"cannot resume: {self.file.name} was written with {change}; go back to that, choose "
                "another output, or pass --restart to discard its answers"
            )

    def begin(self, setup: Setup, *, resumes_output: bool) -> None:
        """Writes the journal anew with the loaded answers, which leaves out any torn line."""
        header = {"format": _JOURNAL_FORMAT, "version": JOURNAL_VERSION}
        _write(self.file, header | {"setup": setup, "resumes_output": resumes_output}, self.answers)

    def add(self, answer: StoredAnswer) -> None:
        is_due = time.monotonic() - self._synced_at > _SYNC_SECONDS
        self.file.append(_line(answer._asdict()), sync=is_due)
        if is_due:
            self._synced_at = time.monotonic()


class UnusedAnswers:
    """The file exists only while it holds an answer."""

    def __init__(self, output: Destination) -> None:
        self.file = output.beside(".unused")
        self.answers: list[StoredAnswer] = []

    def load(self, *, overwrite: bool = False) -> None:
        if not self.file.has_content:
            return
        header, answers = _read(self.file, _UNUSED_FORMAT)
        if header and header.get("version") == UNUSED_VERSION:
            self.answers = answers
        elif not overwrite:
            raise self.file.in_the_way("a file of unused answers")

    def save(self, answers: list[StoredAnswer]) -> None:
        if answers == self.answers:
            return
        if answers:
            _write(self.file, {"format": _UNUSED_FORMAT, "version": UNUSED_VERSION}, answers)
        else:
            self.file.remove()
        self.answers = answers


def _read(source: Destination, format: str) -> tuple[dict[str, Any] | None, list[StoredAnswer]]:
    """The header and the answers. The header is None in a file of another kind, and empty if cut short."""
    with (
        explained(f"cannot read {source.name}", "fix that, then pass --resume"),
        source.path.open("rb") as file,
    ):
        first_line = file.readline(2**20)
        if not first_line.endswith(b"\n") and _line({"format": format}).startswith(first_line[:20]):
            return {}, []
        if (header := _parse(first_line)).get("format") != format:
            return None, []
        answers = (
            StoredAnswer(entry["fingerprint"], entry["record"])
            for entry in map(_parse, file)
            if isinstance(entry.get("fingerprint"), str) and isinstance(entry.get("record"), dict)
        )
        return header, [answer for answer in answers if answer.is_intact]


def _write(file: Destination, header: dict[str, Any], answers: Iterable[StoredAnswer]) -> None:
    file.write_bytes(map(_line, chain([header], (answer._asdict() for answer in answers))))


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _parse(line: bytes) -> dict[str, Any]:
    """A line's object, or an empty one if the line is damaged."""
    try:
        fields = json.loads(decode_text(line))
    except (EncodingError, ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
