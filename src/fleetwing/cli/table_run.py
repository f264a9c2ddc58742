"""The run of one table: `fleetwing run TABLE --prompt TEXT`."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from fleetwing.batch.files import FileError, OutputFile, sole_writer
from fleetwing.batch.fingerprints import describe_setup
from fleetwing.batch.journal_file import check_flags, check_same_setup, unfinished_run
from fleetwing.batch.progress import progress_bar
from fleetwing.batch.tables.cells import cell_text
from fleetwing.batch.tables.columns import AnswerColumns
from fleetwing.batch.tables.formats import TableWriter, read_table, refuse_sheet
from fleetwing.batch.tables.formats.folder import IMAGE_COLUMN, IMAGE_SUFFIXES, TEXT_COLUMN, read_folder
from fleetwing.batch.tables.journal import TableJournal
from fleetwing.batch.tables.plan import Plan, explaining_a_full_disk
from fleetwing.batch.tables.request import TableRequest
from fleetwing.batch.tables.table import AnsweredTable, Table, find_columns, has_columns
from fleetwing.batch.tables.template import RowTemplate
from fleetwing.cli import display
from fleetwing.cli.file_run import (
    MOST_FAILURES_SHOWN,
    FileRun,
    is_profile,
    note_stop,
    open_runner,
    profile_file,
    save_profile,
)
from fleetwing.cli.flags import only_adapter
from fleetwing.cli.launch import Terminated, log
from fleetwing.cli.table_flags import TableFlags, read_choices, read_schema, read_template
from fleetwing.cli.table_report import print_answers, print_estimate, print_totals
from fleetwing.cli.wording import as_flags
from fleetwing.frontend.inputs import ChatOptions
from fleetwing.loader import fetch_if_usable
from fleetwing.params import SamplingParams

_MOST_SKIPPED_SHOWN = 5


def run_table(run: FileRun, flags: TableFlags, params: SamplingParams) -> int:
    """Answers the table, and returns the exit code. Faults that need no model are found before it loads."""
    template = read_template(flags)
    params = replace(params, json_schema=read_schema(flags), choice=read_choices(flags))
    sources = [Path(run.input), *flags.files]
    output = OutputFile(run.output, sources)
    for source in sources:
        output.refuse_if_same(source, "input")
    with sole_writer(output), explaining_a_full_disk():
        return _TableCommand(run, flags, output).run(template, params)


class _TableCommand:
    """One run's files, from the first check of them to the report."""

    def __init__(self, run: FileRun, flags: TableFlags, output: OutputFile) -> None:
        self._run, self._flags, self._output = run, flags, output
        self._started = time.monotonic()
        self._writer = TableWriter(output)
        self._profile = profile_file(run, output)
        self._journal = self._open_journal()
        for path in flags.files:
            self._note_source(path)
        if self._profile and self._profile.has_content and not is_profile(run, self._profile.path):
            self._refuse_inside_input(self._profile)
        self._failures = count(1)

    def run(self, template: RowTemplate, params: SamplingParams) -> int:
        flags = self._flags
        table, template = self._read(template)
        options = ChatOptions() if flags.thinking is None else ChatOptions(enable_thinking=flags.thinking)
        adapters = only_adapter(params.adapter, self._run.config.adapters or {})
        request = TableRequest(
            template,
            params,
            options,
            dimensions=flags.dimensions,
            truncate=flags.truncate,
            adapter_path=next(iter(adapters.values()), None),
        )
        plan = Plan(
            table, template, is_sampled=request.is_sampled, limit=flags.limit, on_read=self._note_source
        )
        with closing(plan):
            self._writer.check(table, plan.length)
            self._refuse_to_replace(is_trial=plan.length < table.length)
            _note_skipped(table, plan)
            _hint_at_images(table, template)
            for label, error in plan.faulty_rows():
                self._show_failure(label, error)
            return self._answer(table, plan, request)

    def _open_journal(self) -> TableJournal | None:
        run = self._run
        check_flags(self._output, resume=run.resume, restart=run.restart)
        if self._output.is_stream:
            return None
        journal = TableJournal(self._output.beside(".journal"))
        for path in (Path(run.input), *self._flags.files):
            journal.file.refuse_if_same(path, "input")
        if self._profile:
            journal.file.refuse_if_same(self._profile.path, "profile")
        if not journal.load() and not run.overwrite:
            raise journal.file.in_the_way("a table's journal")
        if journal.unfinished and not (run.resume or run.restart):
            raise unfinished_run(journal.file, journal.unfinished)
        if not run.resume:
            journal.discard_answers()
        return journal

    def _refuse_to_replace(self, *, is_trial: bool) -> None:
        """An output may replace only one that a run wrote, and that holds nobody's edits."""
        output = self._output
        if not (self._journal and output.has_content):
            return
        earlier = self._journal.find_output(output)
        if earlier is None:
            self._refuse_inside_input(output)
        if self._run.overwrite:
            return
        advice = "choose another path, or pass --overwrite to replace it"
        if earlier is None and not self._journal.file.has_content:
            raise FileError(
                f"{output.name} is in the way, and no journal beside it shows that it is ours; {advice}"
            )
        if earlier is None:
            raise FileError(
                f"{output.name} is in the way: it has been edited, or is no output of ours; {advice}"
            )
        if is_trial and not earlier.get("is_trial"):
            raise FileError(f"{output.name} has every row, and --limit would leave only some; {advice}")

    def _refuse_inside_input(self, file: OutputFile) -> None:
        source = Path(self._run.input)
        if source.is_dir() and file.path.is_relative_to(source.resolve()):
            raise FileError(f"cannot write {file.name}: it is a file of {source}; choose another path")

    def _read(self, template: RowTemplate) -> tuple[Table, RowTemplate]:
        name, sheet = self._run.input, self._flags.sheet
        if not Path(name).is_dir():
            if not template.names:
                template.require_a_column(_columns_of(name, sheet))
            table = read_table(name, template.names, sheet)
        else:
            refuse_sheet(name, sheet)
            own = [
                each.path
                for each in (self._output, self._profile, self._journal and self._journal.file)
                if each
            ]
            if self._output.is_stream and self._output.path.is_file():  # The shell has sent it to a file.
                own += [self._output.path.resolve()] * (self._output.path.stat().st_size == 0)
            table = read_folder(name, {*own, *map(Path.resolve, self._flags.files)}, self._note_source)
            reads_images = has_columns(template.names, [IMAGE_COLUMN]) or not has_columns(
                template.names, [TEXT_COLUMN]
            )
            if template.image is None and IMAGE_COLUMN in table.columns and reads_images:
                template = RowTemplate(template.prompt, template.system, IMAGE_COLUMN)
        if not table.length:
            raise FileError(f"{name} has no {'files' if table.format == 'folder' else 'rows'} to answer")
        template.require_a_column(table.columns)
        return table, template

    def _note_source(self, path: Path) -> None:
        if self._profile:
            self._profile.refuse_if_same(path, "input")
        if self._output.is_stream:
            self._output.refuse_if_same(path, "input")
        self._output.add_sources([path])
        if self._journal:
            self._journal.file.add_sources([path])

    def _show_failure(self, label: str, error: str) -> None:
        if next(self._failures) <= MOST_FAILURES_SHOWN:
            log.error(
                "%s", as_flags(error) if error.startswith(f"{label} ") else f"{label}: {as_flags(error)}"
            )

    def _answer(self, table: Table, plan: Plan, request: TableRequest) -> int:
        from fleetwing.batch.tables.run import TableRun

        run, journal = self._run, self._journal
        setup = describe_setup(
            fetch_if_usable(run.model, run.config, is_here=run.cluster.ray_address is None), run.config
        )
        if journal and journal.unfinished:
            check_same_setup(journal.file, journal.setup, setup)
        with open_runner(run, 1, max(plan.count_asking(), 1)) as runner:
            if journal and journal.unfinished:
                check_same_setup(journal.file, journal.setup, setup | runner.setup.formats)
            answering = TableRun(plan, request, runner, journal, setup)
            tried = plan.pending_workload() if plan.length < table.length else None
            try:
                answering.answer(partial(progress_bar, things="rows"), self._show_failure)
            except (KeyboardInterrupt, Terminated):
                if journal and answering.answered:
                    note_stop(answering.answered, plan.length)
                raise
            profile = runner.profile() if answering.computed else {}
        columns = AnswerColumns(request, table.columns, self._writer.cell_test())
        for old, new in columns.renamed.items():
            log.info("There is a column %r already, so the new one is %r", old, new)
        answered = AnsweredTable(table, columns.columns, lambda: _cells(plan, columns), columns.answer_width)
        self._write(answered, is_trial=tried is not None)
        save_profile(run, self._profile, profile)

        console = display.console_beside(self._output)
        if run.print_answers:
            print_answers(answered, console)
        if profile:
            display.print_speeds(profile, console)
        seconds = time.monotonic() - self._started
        failed = print_totals(answered, answering, seconds, self._output.name, console)
        if tried and profile:
            workloads = tried, plan.whole_workload()
            print_estimate(
                table.length, answering.seconds, profile, *workloads, run.config.max_batch_size, console
            )
        elif tried:
            print("No row had to be computed, so there is no estimate.", file=console)
        return 1 if failed else 0

    def _write(self, answered: AnsweredTable, *, is_trial: bool) -> None:
        self._refuse_to_replace(is_trial=is_trial)  # It may have been edited while this run lasted.
        pieces, journal = self._writer.pieces(answered), self._journal
        self._output.write_bytes(journal.recording(pieces, is_trial=is_trial) if journal else pieces)
        if journal and not (is_trial and journal.unfinished):  # A trial does not finish a whole run.
            journal.finish()


def _columns_of(name: str, sheet: str | None) -> list[str]:
    """Those that a prompt could name, as far as they show with no name to find the header by."""
    with suppress(FileError):
        if Path(name).is_file():
            return read_table(name, (), sheet).columns
    return []


def _note_skipped(table: Table, plan: Plan) -> None:
    """Names the rows that have nothing to ask. Totals and units are often among them."""
    skipped = plan.skipped_rows()
    shown = list(islice(skipped, _MOST_SKIPPED_SHOWN))
    more = sum(1 for _ in skipped)
    if len(shown) + more == table.length:
        raise FileError(f"{table.name}: the columns that the prompt names are empty in every row")
    if shown:
        places = ", ".join(shown) + f" and {more:,} more" * bool(more)
        log.warning(
            "These rows are kept but get no answer, as the cells that the prompt names are empty: %s", places
        )


def _hint_at_images(table: Table, template: RowTemplate) -> None:
    if template.image is not None or table.format == "folder":
        return
    first = next(iter(table))
    for name, place in zip(
        template.names, find_columns(table.name, table.columns, template.names), strict=True
    ):
        if cell_text(first.cells[place]).lower().endswith(IMAGE_SUFFIXES):
            log.info(
                "The model reads %r as text. To show it the images named there, add --image %s", name, name
            )


def _cells(plan: Plan, columns: AnswerColumns) -> Iterator[list[Any]]:
    for record in plan.records():
        *cells, error = columns.cells(record)
        yield [*cells, error and as_flags(error)]
