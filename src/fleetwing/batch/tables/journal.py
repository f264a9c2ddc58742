"""`TableJournal`: a table's answers, from the moment that each is finished.

A table has no place for fingerprints, so its journal outlasts the run, and is all that resuming reads. It
also has the digest of the output, by which an output that is ours is told from one that someone has edited.

After the header, a line is an answer, `{"output": ...}` just before an output replaces the last, or
`{"finished": true}` just after.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from fleetwing.batch.files import FileError, OutputFile, explained
from fleetwing.batch.fingerprints import Setup
from fleetwing.batch.items import Record
from fleetwing.batch.journal_file import JournalFile, json_line, parse_line

VERSION = 1
_FORMAT = "fleetwing-table-journal"
_ANSWER = b'{"fingerprint": "'  # how such a line begins


def is_journal(path: Path) -> bool:
    start = json_line({"format": _FORMAT}).removesuffix(b"}\n")
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(start)) == start
    return False


class TableJournal:
    """The journal of one output. Call `load`, `begin`, `add` for each answer, and `finish`."""

    def __init__(self, file: OutputFile) -> None:
        self.file = file
        self._lines = JournalFile(file, _FORMAT)
        # What `load` finds of earlier runs:
        self.setup: Setup = {}
        self.unfinished = 0  # how many answers it has, if its last run did not finish
        self._has_answers = False
        self._outputs: list[Any] = []

    def load(self) -> bool:
        """False if the file is of another kind."""
        header = self._lines.header() if self.file.has_content else {}
        if not header:
            return header is not None
        if header.get("version") != VERSION or not isinstance(header.get("setup"), dict):
            raise FileError(
                f"{self.file.name} is a journal of version {header.get('version')}, which this release "
                "cannot read; use the release that wrote it, or delete it"
            )
        self.setup, self._has_answers = header["setup"], True
        for line in self._lines.after_header():
            if line.startswith(_ANSWER):
                self.unfinished += 1
            elif "output" in (fields := parse_line(line)):
                self._outputs.append(fields["output"])
            elif fields.get("finished"):
                self.unfinished, self._outputs = 0, self._outputs[-1:]
        return True

    def discard_answers(self) -> None:
        """The file keeps them until `begin`."""
        self._has_answers, self.unfinished = False, 0

    def find_output(self, output: OutputFile) -> dict[str, Any] | None:
        """What it recorded of this very file, if a run wrote it and nothing has changed it."""
        if not self._outputs:
            return None
        with (
            explained(f"cannot read {output.name}", "fix that or choose another path"),
            output.path.open("rb") as file,
        ):
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        marks = (each for each in reversed(self._outputs) if isinstance(each, dict))
        return next((each for each in marks if each.get("sha256") == digest), None)

    def answers(self, request_digest: str) -> Iterator[tuple[str, Record]]:
        """The records that were given for this request, by their rows' keys, the oldest first."""
        for line in self._answer_lines(_ANSWER + request_digest.encode()):
            match parse_line(line):
                case {"fingerprint": str(fingerprint), "record": dict(record)}:
                    yield fingerprint.removeprefix(request_digest), record

    def begin(self, setup: Setup) -> None:
        """Writes the journal anew, with the answers that it keeps."""
        marks = (json_line({"output": each}) for each in self._outputs)
        self._lines.begin({"version": VERSION, "setup": setup}, chain(marks, self._answer_lines(_ANSWER)))

    def add(self, request_digest: str, key: str, record: Record) -> None:
        self._lines.add({"fingerprint": request_digest + key, "record": record})

    def recording(self, pieces: Iterable[bytes], *, is_trial: bool) -> Iterator[bytes]:
        """The pieces of an output. It notes their digest after the last, before the file is in place."""
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
            yield piece
        self._lines.add({"output": {"sha256": digest.hexdigest(), "is_trial": is_trial}}, sync=True)

    def finish(self) -> None:
        self._lines.add({"finished": True}, sync=True)

    def _answer_lines(self, start: bytes) -> Iterator[bytes]:
        lines = self._lines.after_header() if self._has_answers else ()
        return (line.rstrip() + b"\n" for line in lines if line.startswith(start))
