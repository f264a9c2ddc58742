"""The files that hold tables. An input is known by its content and its name, and an output by its name."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from fleetwing.batch.files import FileError, OutputFile, explained, refuse_binary, refuse_other_kinds
from fleetwing.batch.formats import loose_json
from fleetwing.batch.tables.formats.delimited import (
    read_delimited,
    sniff_header,
    write_delimited,
)
from fleetwing.batch.tables.formats.records import read_jsonl, write_jsonl
from fleetwing.batch.tables.table import (
    AnsweredTable,
    Row,
    Spool,
    Table,
    TextStyle,
    has_columns,
    temporary_files,
)
from fleetwing.unicode import EncodingError, decode_lines

_FORMAT_OF_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_PIECE_BYTES = 1 << 20


def read_table(name: str, wanted: Sequence[str], sheet: str | None = None) -> Table:
    """Reads a file that should have the `wanted` columns, by which a header is told from a title."""
    with _opened(name) as file:
        start = file.read(8)
        if not start.startswith(b"PK"):
            refuse_sheet(name, sheet)
        if start.startswith(b"PK\3\4"):
            from fleetwing.batch.tables.formats.workbook import read_workbook

            table = read_workbook(name, file, wanted, sheet)
        elif start.startswith(b"PAR1\x15"):
            from fleetwing.batch.tables.formats.parquet import read_parquet

            table = read_parquet(name, file)
        else:
            table = _read_text(name, file, start, wanted)
    table.folder = Path(name).parent if Path(name).is_file() and not name.startswith("/dev/") else Path()
    return table


def refuse_sheet(name: str, sheet: str | None) -> None:
    if sheet is not None:
        raise FileError(f"--sheet chooses a sheet of an xlsx workbook, and {name} is none")


@contextmanager
def _opened(name: str) -> Iterator[BinaryIO]:
    """The file, or a copy of it if it is a pipe."""
    advice = "for standard input, write /dev/stdin" if name == "-" else "check the path"
    with ExitStack() as stack:
        with explained(f"cannot read {name}", advice):
            file: Any = stack.enter_context(Path(name).open("rb", buffering=0))
        if not file.seekable():
            with temporary_files():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
        yield file


def _read_text(name: str, file: BinaryIO, start: bytes, wanted: Sequence[str]) -> Table:
    if start.startswith(_OLD_WORKBOOK):
        raise FileError(f"{name} is an old .xls workbook, or has a password; save it as xlsx or CSV")
    refuse_other_kinds(start, name)

    def lines() -> Iterator[str]:
        rest = decode_lines(file)
        yield from (line.lstrip("\ufeff") for line in islice(rest, 1))
        yield from rest

    suffix = Path(name).suffix.lower()
    format = _FORMAT_OF_SUFFIX.get(suffix)
    try:
        first = refuse_binary(next(filter(str.strip, lines()), ""), name)
        if not first:
            raise FileError(f"{name} is empty")
        if format in ("xlsx", "parquet"):
            raise FileError(f"{name} is text, whatever its name says; give it the ending of what it holds")
        if first.startswith("```") and format:
            raise FileError(f"{name} opens with a Markdown fence; remove the lines that begin with ```")
        if format == "jsonl" or suffix == ".json" or (not format and loose_json(first)):
            return read_jsonl(name, lines())
        if format or sniff_header(lines, lambda names: has_columns(names, wanted)):
            line_end = "\r\n" if first.endswith("\r\n") else "\n"
            has_bom = start.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"))
            return read_delimited(
                name, lines, wanted, TextStyle("\t" if format == "tsv" else ",", line_end, has_bom)
            )
        return _read_lines(name, lines())
    except EncodingError as error:
        advice = ", which Excel calls 'CSV UTF-8', or as xlsx" * (format == "csv")
        raise FileError(f"{name}: {error}{advice}") from None


def _read_lines(name: str, lines: Iterator[str]) -> Table:
    numbered = enumerate(lines, 1)
    rows = Spool(Row(f"line {number}", [line.rstrip("\r\n")]) for number, line in numbered if line.strip())
    return Table(name=name, format="lines", columns=["text"], rows=rows, length=len(rows))


class TableWriter:
    """Writes tables in the format that an output's name asks for."""

    def __init__(self, output: OutputFile) -> None:
        """Raises `FileError` now if there is no such format, or its library is missing."""
        self._format = _FORMAT_OF_SUFFIX.get(Path(output.name).suffix.lower())
        if self._format is None and not output.is_stream:
            *others, last = _FORMAT_OF_SUFFIX
            raise FileError(
                f"cannot write {output.name}: a table's name ends in {', '.join(others)} or {last}"
            )
        if self._format == "parquet":
            import_module(f"{__name__}.parquet")

    def check(self, table: Table, rows: int) -> None:
        """Refuses so many first rows of a table if the format cannot hold them."""
        if self._format == "xlsx":
            from fleetwing.batch.tables.formats.workbook import check_fits

            check_fits(table, rows)

    def cell_test(self) -> Callable[[Any], bool] | None:
        """The test of whether a value fits in a cell, if the format has a limit."""
        if self._format != "xlsx":
            return None
        from fleetwing.batch.tables.formats.workbook import fits_in_a_cell

        return fits_in_a_cell

    def pieces(self, answered: AnsweredTable) -> Iterator[bytes]:
        """The file. A stream gets JSONL or TSV if that is what came in, and otherwise CSV."""
        table = answered.table
        usual = "jsonl" if table.format == "jsonl" else "tsv" if table.style.delimiter == "\t" else "csv"
        match self._format or usual:
            case "xlsx":
                from fleetwing.batch.tables.formats.workbook import write_workbook

                return _through_a_file(partial(write_workbook, answered))
            case "parquet":
                from fleetwing.batch.tables.formats.parquet import write_parquet

                return _through_a_file(partial(write_parquet, answered))
            case "jsonl":
                return write_jsonl(answered)
            case format:
                return write_delimited(answered, format)


def _through_a_file(write: Callable[[Any], None]) -> Iterator[bytes]:
    with temporary_files(), tempfile.TemporaryFile() as file:
        write(file)
        file.seek(0)
        yield from iter(partial(file.read, _PIECE_BYTES), b"")
