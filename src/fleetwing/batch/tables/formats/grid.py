"""Grids of cells, as in CSV files and workbooks: where the header is, and which columns are in use."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fleetwing.batch.files import FileError
from fleetwing.batch.tables.cells import is_blank
from fleetwing.batch.tables.table import Row, Spool, Table, has_columns, no_such_column

log = logging.getLogger("fleetwing")

TOP_ROWS = 20  # The header is one of so many first rows.


def find_header(top: Sequence[Sequence[str]], fits: Callable[[Sequence[str]], bool]) -> int | None:
    """The place of the first row that `fits`, unless those above it are too wide to be titles."""
    place = next((place for place, cells in enumerate(top) if fits(cells)), None)
    if not place or not _filled(top[place - 1]):
        return place
    return place if all(_filled(cells) < _filled(top[place]) for cells in top[:place]) else None


def no_header(name: str, rows: Iterable[Sequence[str]], wanted: Sequence[str]) -> FileError:
    """The error for a grid with no header that has the `wanted` columns. It lists the likeliest one."""
    header = max(rows, key=_filled, default=())
    if not _filled(header):
        return FileError(f"{name} is empty")
    missing = next((each for each in wanted if not has_columns(header, [each])), None)
    if missing is None:
        return FileError(f"{name} has other rows above its header; delete them")
    return no_such_column(name, header, missing)


def grid_table(
    name: str, format: str, above: Iterable[Sequence[str]], header: Row, rows: Iterable[Row]
) -> Table:
    """The table under a header, without the columns at its sides that have neither a name nor a cell."""
    used = [place for place, cell in enumerate(header.cells) if not is_blank(cell)]
    start, end = used[0], used[-1] + 1

    def measured() -> Iterator[Row]:
        nonlocal start, end
        for row in rows:
            if start or len(row.cells) > end:
                for place, cell in enumerate(row.cells):
                    if not is_blank(cell):
                        start, end = min(start, place), max(end, place + 1)
            yield row

    spool = Spool(measured())
    if any(map(_filled, above)):
        log.info("%s: the header is on %s, and what is above it is left out", name, header.label)
    columns = [*header.cells, *[""] * end][start:end]
    return Table(name=name, format=format, columns=columns, rows=spool, length=len(spool), first_column=start)


def _filled(cells: Iterable[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)
