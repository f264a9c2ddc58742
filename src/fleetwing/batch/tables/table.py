"""`Table`: named columns and their rows, whatever file they came from.

A table is read once, into a temporary file. So it is checked before the model loads, takes no memory, and
may be edited while a long run lasts.
"""

import pickle
import tempfile
import unicodedata
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from fleetwing.batch.files import FileError

_T = TypeVar("_T")

MOST_NAMES_SHOWN = 40


class Row(NamedTuple):
    """One row. It may have fewer cells than its table has columns."""

    label: str  # its place as messages give it, such as `line 3`
    cells: list[Any]
    json: str = ""  # the record as it was written, if the file is JSONL
    error: str = ""  # why it cannot be answered


class Spool(Generic[_T]):
    """A list that is written once to a nameless temporary file, and can then be read many times."""

    def __init__(self, items: Iterable[_T]) -> None:
        with temporary_files():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        weakref.finalize(self, self._file.close)
        self._count = 0
        for item in items:
            try:
                self._file.write(pickle.dumps(item))
            except OSError:
                with temporary_files():
                    raise
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[_T]:
        """Only one iterator may be in use at a time."""
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


@contextmanager
def temporary_files(kind: type[Exception] = OSError) -> Iterator[None]:
    """Explains an error of this kind as a failure to write one."""
    try:
        yield
    except kind as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(
            f"cannot write a temporary file: {cause}; make room, or set TMPDIR to another folder"
        ) from error


class TextStyle(NamedTuple):
    """How a file of delimited text is written. An output follows its input's."""

    delimiter: str = ","
    line_end: str = "\n"
    has_bom: bool = False  # Excel needs one to read UTF-8.


@dataclass(kw_only=True)
class Table:
    """A table that has been read. Iterating gives its rows, each with a cell for every column."""

    name: str
    format: str
    columns: list[str]
    rows: Iterable[Row]
    length: int
    folder: Path = field(default_factory=Path)  # where the images that it names must be
    first_column: int = 0  # So many empty cells begin each of `rows`.
    style: TextStyle = field(default_factory=TextStyle)
    sheet: str = ""  # of a workbook
    header: Sequence[Any] = ()  # the cells that `columns` are the text of, if there are any
    arrow_batches: Iterable[Any] = ()  # of a Parquet file, whose types are richer than Python's

    def __iter__(self) -> Iterator[Row]:
        start, width = self.first_column, len(self.columns)
        for row in self.rows:
            if start or len(row.cells) != width:
                cells = row.cells[start : start + width]
                row = row._replace(cells=cells + [None] * (width - len(cells)))
            yield row


class Column(NamedTuple):
    """A column that a run adds."""

    name: str
    kind: type | None = None  # of its cells, if that is known beforehand


@dataclass(frozen=True)
class AnsweredTable:
    """A table with the columns that a run adds. A trial has their cells for only its first rows."""

    table: Table
    added: list[Column]
    added_cells: Callable[[], Iterator[list[Any]]]
    answer_width: int  # So many of the added columns hold the answer. Any reasoning and the error follow.

    @property
    def names(self) -> list[str]:
        return [*self.table.columns, *(column.name for column in self.added)]

    def __iter__(self) -> Iterator[tuple[Row, list[Any]]]:
        return zip(self.table, self.added_cells(), strict=False)


def name_key(name: str) -> str:
    """What two names of a column have in common, though they differ in case or spacing."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def has_columns(header: Iterable[str], names: Iterable[str]) -> bool:
    return set(map(name_key, names)) <= set(map(name_key, header))


def find_columns(table: str, header: Sequence[str], names: Iterable[str]) -> list[int]:
    """Each name's place in the header. An exact spelling wins, and a name that is missing is an error."""
    keys, places = list(map(name_key, header)), []
    for name in names:
        alike = [place for place, key in enumerate(keys) if key == name_key(name)]
        found = [place for place in alike if header[place] == name] or alike
        if not found:
            raise no_such_column(table, header, name)
        if len(found) > 1:
            raise FileError(f"{table}: two columns are named {name[:60]!r}; rename one")
        places += found
    return places


def no_such_column(table: str, header: Sequence[str], name: str) -> FileError:
    named = [each for each in header if each.strip()]
    listing = ", ".join(repr(each[:60]) for each in named[:MOST_NAMES_SHOWN]) or "unnamed"
    if len(named) > MOST_NAMES_SHOWN:
        listing += f" and {len(named) - MOST_NAMES_SHOWN:,} more"
    close = get_close_matches(name, named, 1)
    advice = f"Did you mean {close[0]!r}?" if close else "For a brace that is only text, write two."
    return FileError(f"{table} has no column {name[:60]!r}; its columns are {listing}. {advice}")


def unused_names(wanted: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with a number after each that is taken or repeated."""
    used, names = set(map(name_key, taken)), []
    for name in wanted:
        free, number = name, 1
        while name_key(free) in used:
            free = f"{name}_{(number := number + 1)}"
        used.add(name_key(free))
        names.append(free)
    return names


def distinct_names(names: Sequence[str]) -> list[str]:
    """The names for a format that needs distinct ones. Only those that are empty or repeated change."""
    first = {name: place for place, name in reversed(list(enumerate(names))) if name.strip()}
    others = {
        place: name if name in first else f"column_{place + 1}"
        for place, name in enumerate(names)
        if first.get(name) != place
    }
    renamed = dict(zip(others, unused_names(others.values(), first), strict=True))
    return [renamed.get(place, name) for place, name in enumerate(names)]
