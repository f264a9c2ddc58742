"""Keeps a run's answers safe until its output is written, and takes over those of earlier runs.

Two files lie beside the output. The journal has each answer from the moment it is finished until the output
is written. The file of unused answers has those of earlier runs that a resumed run had no request for. In
both, the first line is a header with the format and its version, and every other line is one answer.
`AnswerStore` works with all three files.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from fleetwing.batch import version_1
from fleetwing.batch.files import FileError, OutputFile, explained
from fleetwing.batch.fingerprints import Setup, describe_setup, fingerprint_entries
from fleetwing.batch.formats import read_output
from fleetwing.batch.items import (
    ORIGIN,
    BatchItem,
    EngineSetup,
    ItemError,
    Outcome,
    Record,
    RequestFile,
    StoredAnswer,
)
from fleetwing.batch.journal_file import (
    JournalFile,
    check_flags,
    check_same_setup,
    is_from_elsewhere,
    json_line,
    note_answers_from_elsewhere,
    parse_line,
    unfinished_run,
)
from fleetwing.config import EngineConfig
from fleetwing.sources.base import ModelSource

log = logging.getLogger("fleetwing")

JOURNAL_VERSION = 2
UNUSED_VERSION = 1
_JOURNAL_FORMAT = "fleetwing-journal"
_UNUSED_FORMAT = "fleetwing-unused-answers"
# These say where a request stands in its file, and are no part of its answer.
_PLACE_KEYS = ("request_idx", "batch_idx", "messages", "custom_id")


class Journal:
    """The file of an unfinished run's answers. It is only appended to, so a kill harms only its last line."""

    def __init__(self, output: OutputFile) -> None:
        self.file = output.beside(".journal")
        self._lines = JournalFile(self.file, _JOURNAL_FORMAT)
        # What `load` finds of an earlier run:
        self.version = JOURNAL_VERSION
        self.setup: Setup = {}
        self.resumes_output = True  # False if that run set out to replace the answers in the output
        self.answers: list[StoredAnswer] = []

    def load(self, *, restart: bool = False, overwrite: bool = False) -> None:
        """`restart` passes over an earlier run's journal, and `overwrite` over a file of another kind."""
        if not self.file.has_content:
            return
        header, answers = _read(self._lines)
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
        if self.answers:
            check_same_setup(self.file, self.setup, setup, takes_auto=self.version == JOURNAL_VERSION)

    def begin(self, setup: Setup, *, resumes_output: bool) -> None:
        """Writes the journal anew with the loaded answers, which leaves out any torn line."""
        header = {"version": JOURNAL_VERSION, "setup": setup, "resumes_output": resumes_output}
        self._lines.begin(header, _lines(self.answers))

    def add(self, answer: StoredAnswer) -> None:
        self._lines.add(answer._asdict())


class UnusedAnswers:
    """The file of earlier answers that the output does not hold. It exists only while it has one."""

    def __init__(self, output: OutputFile) -> None:
        self.file = output.beside(".unused")
        self._lines = JournalFile(self.file, _UNUSED_FORMAT)
        self.answers: list[StoredAnswer] = []

    def load(self, *, overwrite: bool = False) -> None:
        if not self.file.has_content:
            return
        header, answers = _read(self._lines)
        if header and header.get("version") == UNUSED_VERSION:
            self.answers = answers
        elif not overwrite:
            raise self.file.in_the_way("a file of unused answers")

    def save(self, answers: list[StoredAnswer]) -> None:
        if answers == self.answers:
            return
        if answers:
            self._lines.begin({"version": UNUSED_VERSION}, _lines(answers))
        else:
            self.file.remove()
        self.answers = answers


def _read(file: JournalFile) -> tuple[dict[str, Any] | None, list[StoredAnswer]]:
    """The header, as `JournalFile` gives it, and the answers."""
    if not (header := file.header()):
        return header, []
    answers = (
        StoredAnswer(entry["fingerprint"], entry["record"])
        for entry in map(parse_line, file.after_header())
        if isinstance(entry.get("fingerprint"), str) and isinstance(entry.get("record"), dict)
    )
    return header, [answer for answer in answers if answer.is_intact]


def _lines(answers: Iterable[StoredAnswer]) -> Iterator[bytes]:
    return (json_line(answer._asdict()) for answer in answers)


class AnswerStore:
    """The answers and failures of one run, and the files that keep them.

    Call `load`, `check`, `begin`, `settle` for each entry that is still open, and `finish`, in that order.
    Nothing on disk changes before `begin`. Failures are never journaled, so resuming tries them again.
    A resumed run destroys no answer: each one that it found ends in the output or among the unused answers.
    """

    def __init__(
        self, file: RequestFile, output: OutputFile, *, resume: bool, restart: bool, overwrite: bool
    ) -> None:
        check_flags(output, resume=resume, restart=restart)
        self._file = file
        self._output = output
        self._resume = resume
        self._restart = restart
        self._overwrite = overwrite
        self._journal = None if output.is_stream else Journal(output)
        self._unused = UnusedAnswers(output) if resume else None
        self._in_output: list[StoredAnswer] = []
        self._setup: Setup = {}
        self._version_1_setup: Setup = {}
        self._fingerprints: list[str] = []
        self.answers: dict[int, Record] = {}
        self.failures: dict[int, str] = {}
        self.kept = 0  # how many of the answers are from an earlier run

    @property
    def side_files(self) -> list[OutputFile]:
        """The files that it writes besides the output."""
        return [each.file for each in (self._journal, self._unused) if each]

    def load(self) -> None:
        """Reads what earlier runs left, and refuses a file of any other kind that is in the way."""
        if self._journal:
            self._journal.load(restart=self._restart, overwrite=self._overwrite)
            if self._journal.answers and not self._resume:
                raise unfinished_run(self._journal.file, len(self._journal.answers))
        if self._journal and self._unused:
            self._unused.load(overwrite=self._overwrite)
            self._unused.file.add_sources([self._journal.file.path])
            if self._output.has_content:
                with explained(f"cannot read {self._output.name}", "fix that or choose another path"):
                    found = read_output(self._output.path)
                if found is None and not self._overwrite:
                    raise self._output.in_the_way("an output of ours")
                self._in_output = found or []

    def check(self, source: ModelSource, config: EngineConfig) -> None:
        """Refuses a journal of another model or other settings, as far as that shows without the engine."""
        self._setup = describe_setup(source, config)
        if any(map(version_1.is_version_1, self._stored())):
            self._version_1_setup = version_1.describe_setup(source, config)
        if self._journal:
            self._journal.check_setup(self._version_1_setup if self._journal.version == 1 else self._setup)

    def begin(self, engine: EngineSetup | None) -> list[tuple[int, BatchItem]]:
        """Takes over the earlier answers that still hold, and returns the items that remain.

        There is no `engine` if the file has no item to run.
        """
        setup = self._setup | (engine.formats if engine else {})
        self._fingerprints = fingerprint_entries(self._file.entries, setup)
        if self._journal and engine:
            resumes_output = self._resume and self._journal.resumes_output
            if self._journal.version != 1:
                self._journal.check_setup(setup)
            if self._in_output and not resumes_output:
                log.info(
                    "The unfinished run set out to replace the answers in %s; to keep those, delete %s",
                    *(self._output.name, self._journal.file.name),
                )
            self._migrate(self._journal)
            self._take(self._stored() if resumes_output else self._journal.answers, engine)
            self._journal.begin(setup, resumes_output=resumes_output)
        entries = enumerate(self._file.entries)
        return [(i, entry) for i, entry in entries if isinstance(entry, BatchItem) and i not in self.answers]

    def settle(self, index: int, outcome: Outcome) -> None:
        if isinstance(outcome, ItemError):
            self.failures[index] = outcome.error
            return
        fingerprint = self._fingerprints[index]
        record = self._file.answered(index, outcome, fingerprint) | {ORIGIN: outcome.origin}
        if self._journal:
            self._journal.add(StoredAnswer(fingerprint, record))
        self.answers[index] = record

    def finish(self) -> None:
        records = [
            self.answers.get(index) or self._file.failed(self.failures[index], fingerprint)
            for index, fingerprint in enumerate(self._fingerprints)
        ]
        unused = self._left_over()
        if self._unused:  # First it only gains answers, so that each is in some file at every moment.
            self._unused.save(_distinct([*self._unused.answers, *unused]))
        self._output.write(self._file.write(records))
        if self._unused:
            self._unused.save(unused)
        if self._journal:
            self._journal.file.remove()
        if self._unused and unused:
            log.info(
                "Earlier answers that %s does not hold are kept in %s (%s)",
                *(self._output.name, self._unused.file.name, f"{len(unused):,}"),
            )

    def _stored(self) -> list[StoredAnswer]:
        """Every answer that was found, the oldest first."""
        if not (self._journal and self._unused):
            return []
        return [*self._unused.answers, *self._in_output, *self._journal.answers]

    def _migrate(self, journal: Journal) -> None:
        if self._version_1_setup and self._unused:
            migrate = version_1.AnswerMigration(self._file.entries, self._fingerprints, self._version_1_setup)
            for answers in (self._unused.answers, self._in_output, journal.answers):
                answers[:] = map(migrate, answers)

    def _take(self, stored: Iterable[StoredAnswer], engine: EngineSetup) -> None:
        """Takes each request's newest answer, unless a shorter context than this engine's cut it."""
        earlier = {
            fingerprint: record
            for fingerprint, record in stored
            if record.get(ORIGIN, {}).get("cut_at", engine.max_model_len) >= engine.max_model_len
            and self._file.is_own(record)
        }
        self.answers = {i: earlier[name] for i, name in enumerate(self._fingerprints) if name in earlier}
        self.kept = len(self.answers)
        note_answers_from_elsewhere(sum(is_from_elsewhere(each, engine) for each in self.answers.values()))

    def _left_over(self) -> list[StoredAnswer]:
        """The answers that were found, and are not in the new output."""
        held = {self._fingerprints[index]: record for index, record in self.answers.items()}
        return _distinct(
            answer
            for answer in self._stored()
            if (record := held.get(answer.fingerprint)) is not answer.record
            and (record is None or _content(record) != _content(answer.record))
        )


def _distinct(answers: Iterable[StoredAnswer]) -> list[StoredAnswer]:
    return list({_content(answer.record): answer for answer in answers}.values())


def _content(record: Record) -> str:
    return json.dumps(
        {key: value for key, value in record.items() if key not in _PLACE_KEYS}, sort_keys=True, default=list
    )
