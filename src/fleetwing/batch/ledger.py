"""Which requests of a run have their response, and the files that keep those responses safe."""

from pathlib import Path

from fleetwing.batch.destination import Destination
from fleetwing.batch.errors import FileError
from fleetwing.batch.fingerprints import fingerprint_entries
from fleetwing.batch.jobs import Answer, Job, Record, Rejected, RequestFile
from fleetwing.batch.journal import Journal, Setup
from fleetwing.unicode import EncodingError, decode_text


class Ledger:
    """Used in this order: `plan`, `begin`, `settle` for each entry that is still open, `finish`.

    Nothing on disk changes before `begin`. Failures are never journaled, so resuming tries them again.
    """

    def __init__(self, file: RequestFile, output: Destination, *, resume: bool, restart: bool) -> None:
        if resume and restart:
            raise FileError("--resume keeps earlier answers and --restart discards them; pass only one")
        if resume and output.is_stream:
            raise FileError(f"cannot resume into {output.name}, which is not a regular file; name one")
        self._file = file
        self._output = output
        self._resume = resume
        self._journal = None if output.is_stream else Journal(output.path)
        self._setup: Setup = {}
        self._fingerprints: list[str] = []
        self.answers: dict[int, Record] = {}
        self.failures: dict[int, str] = {}
        if self._journal and not restart:
            self._journal.load()
            if self._journal.records and not resume:
                raise FileError(
                    f"{self._journal.path} holds {len(self._journal.records)} answers of an unfinished run; "
                    "pass --resume to keep that work, or --restart to discard it"
                )

    @property
    def journal_path(self) -> Path | None:
        return self._journal.path if self._journal else None

    def plan(self, setup: Setup) -> list[tuple[int, Job]]:
        """Takes over the earlier answers that still hold, and gives the jobs that remain."""
        self._setup = setup
        self._fingerprints = fingerprint_entries(self._file.entries, setup)
        if self._resume and self._journal:
            self._journal.check_setup(setup)
            # If there is a journal, the output is from a run before the one that is being resumed.
            earlier = self._journal.records if self._journal.setup else self._answers_in_output()
            self.answers = {i: earlier[name] for i, name in enumerate(self._fingerprints) if name in earlier}
        entries = enumerate(self._file.entries)
        return [(i, entry) for i, entry in entries if isinstance(entry, Job) and i not in self.answers]

    def begin(self) -> None:
        if self._journal:
            self._journal.begin(self._setup)
            if not self._journal.records:
                self._journal.add({self._fingerprints[i]: record for i, record in self.answers.items()})

    def settle(self, index: int, outcome: Answer | Rejected) -> None:
        if isinstance(outcome, Rejected):
            self.failures[index] = outcome.error
            return
        record = self._file.answered(index, outcome, self._fingerprints[index])
        if self._journal:
            self._journal.add({self._fingerprints[index]: record})
        self.answers[index] = record

    def finish(self) -> None:
        records = [
            self.answers.get(index) or self._file.failed(self.failures[index], fingerprint)
            for index, fingerprint in enumerate(self._fingerprints)
        ]
        self._output.write(self._file.write(records))
        if self._journal:
            self._journal.remove()

    def _answers_in_output(self) -> dict[str, Record]:
        """A finished run leaves no journal, but its output has the fingerprints too."""
        try:
            return self._file.read_answered(decode_text(self._output.path.read_bytes()))
        except (OSError, EncodingError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return {}  # There is no such file, or it is not one of ours.
