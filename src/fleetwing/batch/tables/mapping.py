"""`LLM.map`: a table as dicts, on an engine that may have other callers."""

import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fleetwing.batch.files import FileError, OutputFile, sole_writer
from fleetwing.batch.fingerprints import describe_setup
from fleetwing.batch.progress import progress_bar
from fleetwing.batch.runner import SharedRunner
from fleetwing.batch.tables.columns import AnswerColumns
from fleetwing.batch.tables.formats.records import RecordColumns
from fleetwing.batch.tables.journal import TableJournal
from fleetwing.batch.tables.plan import Plan, explaining_a_full_disk
from fleetwing.batch.tables.request import TableRequest
from fleetwing.batch.tables.run import TableRun
from fleetwing.batch.tables.table import Row, Table
from fleetwing.batch.tables.template import RowTemplate
from fleetwing.checks import refuse
from fleetwing.errors import RequestError
from fleetwing.frontend.inputs import MapOptions
from fleetwing.frontend.runtime import Runtime
from fleetwing.params import SamplingParams, has_constraint, schema_text
from fleetwing.system import expand_home


def map_rows(
    runtime: Runtime,
    rows: Iterable[Mapping[Any, Any]],
    prompt: str,
    params: SamplingParams | None,
    *,
    system: str | None = None,
    schema: Any = None,
    choices: Sequence[str] | None = None,
    image: str | None = None,
    folder: str | os.PathLike[str] = ".",
    dimensions: int | None = None,
    truncate: bool = False,
    journal: str | os.PathLike[str] | None = None,
    progress: bool | Callable[[int, int], object] = False,
    **options: Any,
) -> list[dict[Any, Any]]:
    if not (isinstance(progress, bool) or callable(progress)):
        refuse("progress", "True, False or a function", progress)
    if (
        unknown := options.keys()
        - MapOptions.__annotations__.keys()
        - SamplingParams.__dataclass_fields__.keys()
    ):
        known = ", ".join(MapOptions.__annotations__)
        raise RequestError(f"Unknown keyword {min(unknown)!r}. The keywords of map are: {known}.")
    template = RowTemplate(prompt, system, image)
    template.require_a_column()
    params = _constrained(params, schema, choices)
    chat_options: Any = options
    request = TableRequest(template, params, chat_options, dimensions=dimensions, truncate=truncate)
    records = _as_records(rows)
    if not records:
        return []
    table = _as_table(records, _as_path("folder", folder))
    try:
        with explaining_a_full_disk(), ExitStack() as stack:
            plan = stack.enter_context(closing(Plan(table, template, is_sampled=request.is_sampled)))
            kept = None if journal is None else stack.enter_context(_opened(_as_path("journal", journal)))
            setup = describe_setup(runtime.source, runtime.config) if kept else {}
            run = TableRun(plan, request, SharedRunner(runtime), kept, setup)
            run.answer(partial(_progress, progress), lambda label, error: None)
            if kept:
                kept.finish()
            columns = AnswerColumns(request, table.columns)
            names = [column.name for column in columns.columns]
            answers = (zip(names, columns.cells(record), strict=True) for record in plan.records())
            return [record | dict(added) for record, added in zip(records, answers, strict=True)]
    except FileError as error:
        raise RequestError(str(error)) from None


def _constrained(params: object, schema: Any, choices: Sequence[str] | None) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        refuse("params", "one SamplingParams", params)
    params = params or SamplingParams()
    if schema is not None:
        if params.json_schema is not None:
            raise RequestError("schema and params.json_schema are the same setting, so set only one")
        params = replace(params, json_schema=schema_text("schema", schema))
    if choices is not None:
        listed = [] if isinstance(choices, str | Set) or not isinstance(choices, Iterable) else list(choices)
        if not (listed and all(isinstance(each, str) and each for each in listed)):
            refuse("choices", "a list of strings that are not empty", choices)
        if has_constraint(params):
            raise RequestError(
                "choices and another constraint each describe the whole answer, so set only one"
            )
        params = replace(params, choice=listed)
    return params


def _as_records(rows: Any) -> list[dict[Any, Any]]:
    if hasattr(rows, "columns") and hasattr(rows, "shape"):  # Iterating would give its columns.
        raise RequestError('rows must be dicts, not a data frame: pass frame.to_dict("records")')
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes | Mapping):
        refuse("rows", "an iterable of dicts", rows)
    records = []
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise RequestError(f"rows[{index}] must be a dict, not {reprlib.repr(row)}")
        records.append(dict(row))
    return records


def _as_table(records: list[dict[Any, Any]], folder: Path) -> Table:
    columns = RecordColumns()
    rows = [Row(f"rows[{index}]", columns.cells(record)) for index, record in enumerate(records)]
    return Table(
        name="rows", format="dicts", columns=columns.names, rows=rows, length=len(rows), folder=folder
    )


def _as_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        refuse(name, "a path", path)
    return expand_home(path)


@contextmanager
def _opened(path: Path) -> Iterator[TableJournal]:
    file = OutputFile(str(path))
    file.keep_private()
    with sole_writer(file):
        journal = TableJournal(file)
        if file.is_stream or not journal.load():
            raise FileError(f"{file.name} is in the way, and is not a table's journal; choose another path")
        yield journal


@contextmanager
def _progress(
    wanted: bool | Callable[[int, int], object], total: int, done: int
) -> Iterator[Callable[[int], None]]:
    if wanted is True:
        say = partial(print, file=sys.stderr)
        with progress_bar(total, done, "rows", say) as advance:
            yield advance
        say(f"{total:,} of {total:,} rows done")
        return

    def tell(rows: int) -> None:
        nonlocal done
        done += rows
        if wanted:
            wanted(done, total)

    tell(0)
    yield tell
