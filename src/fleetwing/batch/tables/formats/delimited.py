"""CSV and TSV, as spreadsheets and data sets write them. Every cell is text."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from fleetwing.batch.files import MAX_FILE_BYTES, FileError
from fleetwing.batch.tables.cells import cell_text, is_blank
from fleetwing.batch.tables.formats.grid import BLANK, TOP_ROWS, find_header, grid_table, no_header
from fleetwing.batch.tables.table import AnsweredTable, Row, Table, TextStyle, has_columns

Lines = Callable[[], Iterator[str]]
"""Gives a file's lines from the first, with their ends, as often as it is called."""

DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # A delimiter that never occurs, so that the commas of a lone column stay text.
_DECLARATION = re.compile(r'"?sep=."?\s*')  # for Excel
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]+)*(?:[eE][+-]?[0-9]+)?%?")


class Header(NamedTuple):
    """The row that names the columns, and what it tells of the file."""

    names: list[str]
    above: list[list[str]]
    first_line: int
    last_line: int
    delimiter: str
    is_spaced: bool  # A space follows each delimiter, and is no part of the cell.


def read_delimited(name: str, lines: Lines, wanted: Sequence[str], style: TextStyle) -> Table:
    header = find_delimited_header(lines, lambda names: has_columns(names, wanted))
    if header is None:
        raise no_header(name, _likeliest_headers(lines), wanted)
    names = Row(f"line {header.first_line}", header.names)
    table = grid_table(name, "csv", header.above, names, delimited_rows(name, lines, header))
    table.style = style if header.delimiter == _ONE_COLUMN else style._replace(delimiter=header.delimiter)
    return table


def find_delimited_header(
    lines: Lines, fits: Callable[[Sequence[str]], bool], *, any_titles: bool = False
) -> Header | None:
    """The earliest and then the widest header that `fits`, under any delimiter. A lone column comes last."""
    found: list[Header] = []
    for delimiter in DELIMITERS + _ONE_COLUMN:
        top = _top(lines, delimiter)
        place = find_header([each.names for each in top], fits, any_titles=any_titles)
        if place is not None and (len(top[place].names) > 1 or (delimiter == _ONE_COLUMN and not found)):
            found.append(top[place]._replace(above=[each.names for each in top[:place]]))
    return min(found, key=lambda header: (header.first_line, -len(header.names)), default=None)


def sniff_header(lines: Lines, fits: Callable[[Sequence[str]], bool]) -> Header | None:
    """The header of a file of any name, if it is a table. Prose has a space after its commas."""
    header = find_delimited_header(lines, fits)
    return header if header and len(header.names) > 1 and not header.is_spaced else None


def delimited_rows(name: str, lines: Lines, header: Header) -> Iterator[Row]:
    """The rows under a header. Spreadsheets quote the cells of a TSV file, and most data sets do not."""
    quoted, unquoted = (partial(_rows, name, lines, header, is_quoted=each) for each in (True, False))
    if header.delimiter != "\t":
        return quoted()

    def is_whole_unquoted() -> bool:
        with suppress(FileError):
            return all(row is BLANK or len(row.cells) == len(header.names) for row in unquoted())
        return False

    try:
        spanning = deque((row for row in quoted() if any(map(_spans_lines, row.cells))), 1)
    except FileError:
        if is_whole_unquoted():
            return unquoted()
        raise
    if spanning and is_whole_unquoted():
        raise FileError(
            f"{name}: {spanning[0].label}: a double quote either opens a cell of several lines, or is "
            "only text; put that cell in double quotes with each one inside it doubled, or save it as CSV"
        )
    return quoted()


def _spans_lines(cell: str) -> bool:
    return "\t" in cell and ("\n" in cell or "\r" in cell)


def _top(lines: Lines, delimiter: str) -> list[Header]:
    """Each of the first rows, as if it were the header."""
    csv.field_size_limit(MAX_FILE_BYTES)
    first = ["\n" if _DECLARATION.fullmatch(line) else line for line in islice(lines(), 5 * TOP_ROWS)]
    reader = csv.reader(first, delimiter=delimiter, skipinitialspace=True)
    top: list[Header] = []
    for names in reader:
        if sum(any(each.names) for each in top) == TOP_ROWS:
            break
        start = top[-1].last_line if top else 0
        [as_written, *_] = csv.reader(first[start : reader.line_num], delimiter=delimiter)
        is_spaced = len(names) > 1 and all(cell.startswith(" ") for cell in as_written[1:] if cell)
        is_spaced &= as_written != names
        names = names if is_spaced or len(as_written) != len(names) else as_written
        top.append(Header(names, [], start + 1, reader.line_num, delimiter, is_spaced))
    return top


def _likeliest_headers(lines: Lines) -> list[list[str]]:
    """The first rows, under the delimiter that splits most of them alike."""

    def evenness(rows: list[list[str]]) -> tuple[int, int]:
        widths = [len(row) for row in rows if len(row) > 1]
        return max(((widths.count(width), width) for width in widths), default=(0, 0))

    rows = max(([each.names for each in _top(lines, mark)] for mark in DELIMITERS), key=evenness)
    filled, (count, width) = [row for row in rows if any(row)], evenness(rows)
    return [row for row in filled if len(row) == width] if 2 * count > len(filled) else filled[:1]


def _rows(name: str, lines: Lines, header: Header, *, is_quoted: bool) -> Iterator[Row]:
    reader = csv.reader(
        islice(lines(), header.last_line, None),
        delimiter=header.delimiter,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        strict=True,
    )
    width, start = len(header.names), header.last_line + 1
    try:
        for cells in reader:
            if len(cells) > width and not all(map(is_blank, cells[width:])):
                raise FileError(
                    f"{name}: line {start} has {len(cells)} cells, and the header has {width}; "
                    f"put double quotes around text that holds {header.delimiter!r}, with no space first"
                )
            # In a lone column, "" is how programs write an empty cell.
            is_row = not all(map(is_blank, cells)) or (width == 1 and cells == [""])
            yield Row(f"line {start}", cells) if is_row else BLANK
            start = header.last_line + reader.line_num + 1
    except csv.Error:
        raise FileError(
            f"{name}: line {start}: a cell that opens with a double quote must end with one, "
            'and each one inside it is written as ""'
        ) from None


class _Echo:
    """A file for `csv.writer` that makes `writerow` return its line."""

    def write(self, line: str) -> str:
        return line


def write_delimited(answered: AnsweredTable, format: str) -> Iterator[bytes]:
    table = answered.table
    delimiter, line_end, has_bom = table.style
    delimiter = "\t" if format == "tsv" else delimiter.replace("\t", ",")
    writer = csv.writer(_Echo(), delimiter=delimiter)  # Its own line end makes it quote either character.
    # A cell that was in such a file before is to a spreadsheet whatever it was there.
    own_text = cell_text if table.format == "csv" else _as_text_cell

    def line(own: Sequence[Any], added: Sequence[Any]) -> bytes:
        text: str = writer.writerow([*map(own_text, own), *map(_as_text_cell, added)])
        return (text.removesuffix("\r\n") + line_end).encode(errors="backslashreplace")

    yield "\ufeff".encode() * has_bom + line(table.columns, [column.name for column in answered.added])
    for row, added in answered:
        yield line(row.cells, added)


def _as_text_cell(cell: Any) -> str:
    """A cell's text, with an apostrophe before it if a spreadsheet would take it for a formula."""
    text = cell_text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
