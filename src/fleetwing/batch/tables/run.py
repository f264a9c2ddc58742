"""Answers a planned table on a batch runner. `fleetwing run` and `LLM.map` both come here."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing

from fleetwing.batch.fingerprints import Setup
from fleetwing.batch.items import BatchItem, Record
from fleetwing.batch.journal_file import is_from_elsewhere, note_answers_from_elsewhere
from fleetwing.batch.runner import BatchRunner
from fleetwing.batch.tables.journal import TableJournal
from fleetwing.batch.tables.plan import Plan, RowRequest
from fleetwing.batch.tables.request import TableRequest, in_a_rows_words
from fleetwing.errors import RequestError

Progress = Callable[[int, int], AbstractContextManager[Callable[[int], None]]]
"""Takes the rows in all and those that are done, and gives the function to call as more rows end."""


class TableRun:
    """One run over a plan. Making it checks the request against the model, and takes over earlier answers."""

    def __init__(
        self,
        plan: Plan,
        request: TableRequest,
        runner: BatchRunner,
        journal: TableJournal | None,
        setup: Setup,
    ) -> None:
        """`setup` describes the model, for the journal."""
        self._plan, self._request, self._runner, self._journal = plan, request, runner, journal
        request.choose_task(runner.tasks)
        try:
            runner.check(request.probe())  # A fault that every row would have stops the run.
        except RequestError as error:
            raise RequestError(in_a_rows_words(str(error))) from None
        self._setup = setup | runner.setup.formats
        self._digest = request.digest(self._setup, runner.adapter_digest(request.params.adapter))
        if journal:
            plan.add(self._earlier_answers(journal))
        self.kept = self.answered = plan.count_answered()  # rows
        self.computed = 0  # requests
        self.seconds = 0.0

    def answer(self, progress: Progress, on_failure: Callable[[str, str], None]) -> None:
        """Settles every request that has no answer. No failure is journaled, so resuming retries it."""
        if self._journal:
            self._journal.begin(self._setup)
        running: dict[int, RowRequest] = {}

        def items() -> Iterator[tuple[int, BatchItem]]:
            for index, each in enumerate(self._plan.pending()):
                running[index] = each
                yield index, self._request.item(each.values, each.key)

        started = time.monotonic()
        with (
            progress(self._plan.count_asking(), self.kept) as advance,
            closing(self._runner.answer(items())) as outcomes,
        ):
            for index, outcome in outcomes:
                asked, record = running.pop(index), self._request.record(outcome)
                if "error" in record:
                    on_failure(asked.label, record["error"])
                else:
                    if self._journal:
                        self._journal.add(self._digest, asked.key, record)
                    self.answered += asked.rows
                    self.computed += 1
                self._plan.add([(asked.key, record)])
                advance(asked.rows)
        self.seconds = time.monotonic() - started

    def _earlier_answers(self, journal: TableJournal) -> Iterator[tuple[str, Record]]:
        setup, others = self._runner.setup, 0
        for key, record in journal.answers(self._digest):
            if self._request.holds(record, setup.max_model_len):
                others += is_from_elsewhere(record, setup)
                yield key, record
        note_answers_from_elsewhere(others)
