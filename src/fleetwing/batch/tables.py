"""Reads CSV and TSV files as spreadsheets and data sets write them, a record for each row."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from fleetwing.batch.files import MAX_FILE_BYTES, FileError

_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # A delimiter that never occurs, so that the commas of a lone column stay text.
_TITLE_LINES = 10  # A spreadsheet may have so many above its header.
_COLUMN_NAME = re.compile(r"\w+([ .-]\w+)?")


def read_table(path: Path, text: str, columns: Collection[str]) -> Iterator[dict[str, str]] | None:
    """Each row's filled cells by the names in the header, in lower case. None if the file is no table.

    It is one if its name says so or it opens with a header. One of `columns` must be in that header.
    """
    lines = list(islice(io.StringIO(text[:65536].lstrip("\n")), _TITLE_LINES))
    if path.suffix.lower() not in _SUFFIXES and not _opens_with_header(lines, columns):
        return None
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = _cells(line, delimiter)
            if len(names) > 1 and any(name in columns for name in names):
                return _rows(path, text, number, delimiter)
        if _cells(line, _ONE_COLUMN)[:1] in ([name] for name in columns):
            return _rows(path, text, number, _ONE_COLUMN)
    raise FileError(
        f"{path} is a table, and its header, {lines[0].strip()[:60]!r}, has no column of text; name one "
        + ", ".join(f'"{name}"' for name in islice(columns, 5))
    )


def _opens_with_header(lines: list[str], columns: Collection[str]) -> bool:
    """Short names, or one of `columns`, above a row with the same delimiter. Prose has a space after that."""
    for delimiter in _DELIMITERS if lines else ():
        names = [name.strip('"').lower() for name in lines[0].rstrip().split(delimiter)]
        is_row = len(names) > 1 and delimiter in "".join(lines[1:]) and f"{delimiter} " not in lines[0]
        if is_row and (all(map(_COLUMN_NAME.fullmatch, names)) or any(name in columns for name in names)):
            return True
    return False


def _cells(line: str, delimiter: str) -> list[str]:
    [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip().lower() for cell in cells]


def _rows(path: Path, text: str, title_lines: int, delimiter: str) -> Iterator[dict[str, str]]:
    csv.field_size_limit(MAX_FILE_BYTES)
    body = text.lstrip("\n")
    above = len(text) - len(body) + title_lines
    lines = islice(io.StringIO(body), title_lines, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = above + 1
    try:
        names = [name.strip().lower() for name in next(reader)]
        if repeated := next((name for name in names if name and names.count(name) > 1), None):
            raise FileError(f"{path}: line {start}: two columns are named {repeated[:40]!r}; rename one")
        start = above + reader.line_num + 1
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise FileError(
                    f"{path}: line {start} has {len(cells)} cells, and the header has {len(names)}; "
                    f"put double quotes around text that holds {delimiter!r}"
                )
            if any(cells):
                yield {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            start = above + reader.line_num + 1
    except csv.Error:
        raise FileError(
            f"{path}: line {start}: a cell that opens with a double quote must end with one, "
            'and each one inside it is written as ""'
        ) from None
