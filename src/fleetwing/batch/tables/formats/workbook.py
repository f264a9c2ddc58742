"""Excel's xlsx. A cell keeps its value and its number format, and a formula counts as its saved result."""

import logging
import math
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils import get_column_letter, range_boundaries

from fleetwing.batch.files import FileError
from fleetwing.batch.tables.cells import SheetCell, cell_text, equals_a_float, is_blank, is_missing
from fleetwing.batch.tables.formats.grid import BLANK, TOP_ROWS, find_header, grid_table, no_header
from fleetwing.batch.tables.table import AnsweredTable, Row, Table, TextStyle, has_columns
from fleetwing.errors import FleetwingError

log = logging.getLogger("fleetwing")

MAX_ROWS, MAX_COLUMNS, MAX_CELL_CHARS = 1_048_576, 16_384, 32_767
_EXACT_DIGITS = 15  # Excel rounds a number that has more.
_FIRST_YEAR = 1900
_WIDTHS = range(10, 61)  # of a column, in characters
# XML cannot hold these characters, so a workbook writes them as _x001B_.
_UNWRITABLE = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MERGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+[0-9]+:[A-Z]+[0-9]+)""")
_FORMULA = re.compile(rb"<(?:\w+:)?f[\s/>]")
_UNCOMPUTED = re.compile(rb"""fullCalcOnLoad=["'](?:1|true)""")  # what a library says, which computes nothing
_PIECE_BYTES = 1 << 20
_ESCAPE = re.compile("_x(00[01][0-9A-F]|005F|FFF[EF])_", re.IGNORECASE)


def read_workbook(name: str, file: IO[bytes], wanted: Sequence[str], sheet: str | None) -> Table:
    """Reads the `sheet`, or else the one that has the `wanted` columns."""
    with _naming_faults(name), closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        tops = {each.title: _top(each) for each in _sheets(name, book, sheet)}
        places = {
            title: find_header(top, lambda row: has_columns(row, wanted)) for title, top in tops.items()
        }
        found = {title: place for title, place in places.items() if place is not None}
        if not found:
            raise no_header(name, chain.from_iterable(tops.values()), wanted)
        if len(found) > 1 and wanted:
            raise FileError(
                f"{name} has those columns in the sheets {', '.join(map(repr, found))}; pick one with --sheet"
            )
        title, place = next(iter(found.items()))
        if len(book.worksheets) > 1:
            log.info("%s: only the sheet %r is read and written", name, title)
        rows = _rows(name, file, book[title], place)
        table = grid_table(name, "xlsx", tops[title][:place], next(rows), rows)
    table.sheet, table.style = title, TextStyle(has_bom=True)
    return table


@contextmanager
def _naming_faults(name: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They tell of charts and the like, which are left out.
        warnings.filterwarnings("error", ".* is marked as a date")  # The library would drop its value.
        try:
            yield
        except (FleetwingError, MemoryError):
            raise
        except Exception as error:  # The library lets those of ZIP, XML and its own checks through.
            raise FileError(
                f"cannot read {name} as an xlsx workbook: {str(error)[:200]}; save it again as xlsx or CSV"
            ) from error


def _sheets(name: str, book: Any, title: str | None) -> list[Any]:
    if title is None:
        return [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if named := [sheet for sheet in book.worksheets if sheet.title.casefold() == title.casefold()]:
        return named
    titles = ", ".join(repr(sheet.title) for sheet in book.worksheets)
    raise FileError(f"{name} has no sheet {title!r}; its sheets are {titles}")


def _all_rows(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # Some programs record too small a size, at which reading would stop.
    yield from sheet.iter_rows()


def _top(sheet: Any) -> list[list[str]]:
    return [[cell_text(_value(cell)) for cell in row] for row in islice(_all_rows(sheet), TOP_ROWS)]


def _rows(name: str, file: IO[bytes], sheet: Any, skipped: int) -> Iterator[Row]:
    merges, has_formulas = _scan(sheet)
    rows = _with_results_checked(name, file, sheet) if has_formulas else _all_rows(sheet)
    merged: dict[int, tuple[int, Any]] = {}  # by column: the last row of a merged cell, and its value
    for number, row in islice(enumerate(rows, 1), skipped, None):
        cells = list(map(_value, row))
        for column, (last, value) in merged.items():
            if number <= last:
                cells += [None] * (column + 1 - len(cells))
                cells[column] = value
        if number > skipped + 1:  # A tall header is no data.
            starting = merges.get(number, ())
            merged |= {column: (last, cells[column]) for column, last in starting if column < len(cells)}
        yield BLANK if all(map(is_blank, cells)) else Row(f"row {number}", cells)


def _scan(sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], bool]:
    """What the library does not tell while it streams: the merged cells, and whether there is a formula.

    A merged cell is its column and its last row, under its first row.
    """
    merges: dict[int, list[tuple[int, int]]] = {}
    has_formulas, rest = False, b""
    with sheet._get_source() as xml:
        while piece := xml.read(_PIECE_BYTES):
            whole, _, rest = (rest + piece).rpartition(b">")
            has_formulas = has_formulas or bool(_FORMULA.search(whole + b">"))
            for found in _MERGE.finditer(whole):
                column, first, _, last = range_boundaries(found[1].decode())
                merges.setdefault(first, []).append((column - 1, last))
    return merges, has_formulas


def _with_results_checked(name: str, file: IO[bytes], sheet: Any) -> Iterator[Sequence[Any]]:
    """The rows, unless a formula was never computed. Libraries save no result for one, or else 0."""
    with zipfile.ZipFile(file) as archive:
        parts = (archive.read(part) for part in archive.namelist() if part.endswith("/workbook.xml"))
        no_results = (None, 0) if any(map(_UNCOMPUTED.search, parts)) else (None,)
    formulas = _all_rows(openpyxl.load_workbook(file, read_only=True)[sheet.title])
    for results, written in zip(_all_rows(sheet), formulas, strict=True):
        for result, cell in zip(results, written, strict=True):
            if cell.data_type == "f" and result.data_type == "n" and result.value in no_results:
                raise FileError(
                    f"{name}: cell {cell.coordinate} holds a formula with no saved result; open the file "
                    "in a spreadsheet program and save it, or write the cell as text"
                )
        yield results


def _value(cell: Any) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return SheetCell(value, "General", is_error=True) if value else None
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
    if value is None or cell.number_format == "General":
        return value
    if (
        isinstance(value, datetime)
        and value.time() == time()
        and is_datetime(cell.number_format.lower()) == "date"
    ):
        value = value.date()
    elif isinstance(value, float) and value.is_integer() and abs(value) < 10**_EXACT_DIGITS:
        value = int(value)
    return SheetCell(value, cell.number_format)


def check_fits(table: Table, rows: int) -> None:
    """Refuses so many first rows of a table if a sheet cannot hold them."""
    advice = "write CSV, JSONL or Parquet"
    if rows >= MAX_ROWS or len(table.columns) >= MAX_COLUMNS:
        raise FileError(f"a sheet holds {MAX_ROWS:,} rows of {MAX_COLUMNS:,} columns, and no more; {advice}")
    for row in islice(table, rows) if table.format != "xlsx" else ():
        for column, cell in zip(table.columns, row.cells, strict=True):
            if not fits_in_a_cell(cell):
                raise FileError(
                    f"{table.name}: {row.label}: {column[:60]!r} is longer than the {MAX_CELL_CHARS:,} "
                    f"characters that a workbook's cell holds; {advice}"
                )


def fits_in_a_cell(cell: Any) -> bool:
    return len(cell_text(cell).encode("utf-16-le", "surrogatepass")) <= 2 * MAX_CELL_CHARS


def write_workbook(answered: AnsweredTable, file: IO[bytes]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet(answered.table.sheet or "Answers")
    rows = ([*row.cells, *added] for row, added in answered)
    top = list(islice(rows, TOP_ROWS))
    for place, cells in enumerate(zip(answered.names, *top, strict=True), 1):
        width = max(len(cell_text(cell)) for cell in cells) + 2
        sheet.column_dimensions[get_column_letter(place)].width = min(max(width, _WIDTHS[0]), _WIDTHS[-1])
    sheet.freeze_panes = "A2"
    own = answered.table.header or answered.table.columns
    header = [_cell(sheet, name) for name in [*own, *answered.names[len(own) :]]]
    for cell in filter(None, header):
        cell.font = Font(name="Calibri", size=11, bold=True)
    sheet.append(header)
    for row in chain(top, rows):
        sheet.append([_cell(sheet, value) for value in row])
    book.save(file)


def _cell(sheet: Any, value: Any) -> Any:
    """A cell of the value's own type. Left alone, the library makes formulas of text and rounds numbers."""
    if is_missing(value) or (isinstance(value, str) and not value):
        return None
    cell = WriteOnlyCell(sheet)
    value, number_format, is_error = value if isinstance(value, SheetCell) else (value, None, False)
    if _is_number(value):
        cell._value, cell.data_type = str(value), "n"
    elif isinstance(value, bool) or _is_time(value):
        cell.value = value
    else:
        text = _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", cell_text(value))
        cell._value, cell.data_type = text, "e" if is_error else "s"
    if number_format:
        cell.number_format = number_format
    return cell


def _is_number(value: Any) -> bool:
    if type(value) is int:
        return len(str(abs(value))) <= _EXACT_DIGITS
    if isinstance(value, Decimal):
        return equals_a_float(value)
    return isinstance(value, float) and math.isfinite(value)


def _is_time(value: Any) -> bool:
    """Whether it is a date or a time that a workbook has a type for."""
    if getattr(value, "tzinfo", None) or getattr(value, "year", _FIRST_YEAR) < _FIRST_YEAR:
        return False
    return isinstance(value, date | time | timedelta)
