"""Grids of cells, as in CSV files and workbooks: where the header is, and which columns are in use."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fleetwing.batch.files import FileError
from fleetwing.batch.tables.cells import cell_text, is_blank
from fleetwing.batch.tables.table import Row, Spool, Table, has_columns, no_such_column

log = logging.getLogger("fleetwing")

TOP_ROWS = 20  # The header is one of so many first rows.
BLANK = Row("", [])  # stands for any row with no cell filled


def find_header(
    top: Sequence[Sequence[str]], fits: Callable[[Sequence[str]], bool], *, any_titles: bool = False
) -> int | None:
    """The place of the first row that `fits`. Rows above it must look like titles, unless `any_titles`."""
    filled = [place for place, cells in enumerate(top) if _filled(cells)]
    for count, place in enumerate(filled):
        width, below = _filled(top[place]), [top[each] for each in filled[count + 1 : count + 2]]
        # A title may be the very name of a column.
        if not fits(top[place]) or (width == 1 and any(fits(row) and _filled(row) > 1 for row in below)):
            continue
        are_narrower = all(_filled(cells) < width for cells in top[:place])
        is_lone_title = count == 1 and _filled(top[filled[0]]) == 1 and not _filled(top[place - 1])
        return place if any_titles or are_narrower or is_lone_title else None
    return None


def no_header(name: str, rows: Iterable[Sequence[str]], wanted: Sequence[str]) -> FileError:
    """The error for a grid with no header that has the `wanted` columns. It lists the likeliest one."""
    rows = list(rows)
    header = max(rows, key=_filled, default=())
    if not _filled(header):
        return FileError(f"{name} has nothing in its first {TOP_ROWS} rows, where its header should be")
    missing = next((each for each in wanted if not has_columns(header, [each])), None)
    error = f"{name} has no clear header." if missing is None else str(no_such_column(name, header, missing))
    if any(has_columns(row, wanted) for row in rows):
        error += " If the header is a later row, delete the rows above it, which are too wide to be titles."
    return FileError(error)


def grid_table(
    name: str, format: str, above: Iterable[Sequence[str]], header: Row, rows: Iterable[Row]
) -> Table:
    """The table under a header, without `BLANK` rows, and the columns at its sides that hold nothing."""
    used = [place for place, cell in enumerate(header.cells) if not is_blank(cell)]
    start, end, blanks_within = used[0], used[-1] + 1, 0

    def measured() -> Iterator[Row]:
        nonlocal start, end, blanks_within
        blanks = 0
        for row in rows:
            if row is BLANK:
                blanks += 1
                continue
            blanks_within = blanks
            if start or len(row.cells) > end:
                for place, cell in enumerate(row.cells):
                    if not is_blank(cell):
                        start, end = min(start, place), max(end, place + 1)
            yield row

    spool = Spool(measured())
    if any(map(_filled, above)):
        log.info("%s: the header is on %s, and what is above it is left out", name, header.label)
    if blanks_within:
        log.info("%s: blank rows between the others are left out (%s)", name, f"{blanks_within:,}")
    cells = [*header.cells, *[None] * end][start:end]
    columns = list(map(cell_text, cells))
    return Table(
        name=name,
        format=format,
        columns=columns,
        rows=spool,
        length=len(spool),
        first_column=start,
        header=cells,
    )


def _filled(cells: Iterable[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)
