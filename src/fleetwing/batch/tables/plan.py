"""`Plan`: what each row of a table asks, and the answers so far, in a temporary database.

Rows that ask the same have one *request*. Requests come sorted by their cells, in the order in which the
prompt reads them, so those with a common prefix run together and find it in the KV cache. SQLite groups,
sorts and looks up on disk, so memory does not depend on the size of the table.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from fleetwing.batch.fingerprints import digest_image
from fleetwing.batch.items import Record
from fleetwing.batch.tables.cells import cell_text, prompt_text
from fleetwing.batch.tables.table import Row, Table, find_columns, temporary_files
from fleetwing.batch.tables.template import RowTemplate, image_in
from fleetwing.errors import RequestError

SKIPPED = "skipped: the cells that the prompt names are empty"

# `cells` is JSON: a text for each name, a digest for an image, and then the row's number among equal ones.
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (position INTEGER PRIMARY KEY, label, key TEXT, cells, image, error);
    CREATE TABLE records (key TEXT PRIMARY KEY, record);
    CREATE TABLE samples (key TEXT PRIMARY KEY, count) WITHOUT ROWID;
"""


class RowRequest(NamedTuple):
    """What one or more equal rows ask."""

    key: str  # a digest of their values
    label: str  # of the first
    rows: int
    values: list[str]  # as `RowTemplate.messages` takes them


class PromptTotals(NamedTuple):
    """How much some requests ask."""

    requests: int
    chars: int  # of their cells


class Plan:
    """The requests of a table's first `length` rows. The other rows only count towards `whole_workload`."""

    def __init__(
        self,
        table: Table,
        template: RowTemplate,
        *,
        is_sampled: bool = False,
        limit: int | None = None,
        on_read: Callable[[Path], None] = lambda path: None,
    ) -> None:
        """If answers are sampled, equal rows are separate requests. `on_read` is told of each image."""
        self.length = min(limit or table.length, table.length)
        self._places = find_columns(table.name, table.columns, template.names)
        self._template, self._folder, self._is_sampled, self._on_read = (
            template,
            table.folder,
            is_sampled,
            on_read,
        )
        self._digest_image = lru_cache(maxsize=1024)(digest_image)
        self._db = sqlite3.connect("")  # a file that has no name, and goes when it is closed
        self._db.executescript(_TABLES)
        self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", map(self._entry, enumerate(table)))

    def close(self) -> None:
        self._db.close()

    def add(self, records: Iterable[tuple[str, Record]]) -> None:
        """Keeps answers or failures by their requests' keys. A later one replaces an earlier."""
        texts = ((key, json.dumps(record)) for key, record in records)
        self._db.executemany("INSERT OR REPLACE INTO records VALUES (?, ?)", texts)

    def count_answered(self) -> int:
        return self._count("key IN (SELECT key FROM records)")

    def count_asking(self) -> int:
        """How many rows have a request."""
        return self._count("key IS NOT NULL")

    def faulty_rows(self) -> Iterator[tuple[str, str]]:
        """The label and the error of each row that has no request, and is not merely empty."""
        query = "SELECT label, error FROM rows WHERE position < ? AND error != ?"
        found = self._db.execute(query, (self.length, json.dumps(SKIPPED)))
        return ((json.loads(label), json.loads(error)) for label, error in found)

    def skipped_rows(self) -> Iterator[str]:
        query = "SELECT label FROM rows WHERE position < ? AND error = ?"
        return (json.loads(label) for [label] in self._db.execute(query, (self.length, json.dumps(SKIPPED))))

    def pending(self) -> Iterator[RowRequest]:
        """The requests that had no record when this was called."""
        # With `min`, SQLite takes the other columns from the row that has it.
        query = """
            SELECT key, label, count(*), cells, image, min(position) FROM rows
            WHERE position < ? AND key IS NOT NULL AND key NOT IN (SELECT key FROM records)
            GROUP BY cells ORDER BY cells
        """
        for key, label, rows, cells, image, _ in self._db.execute(query, (self.length,)):
            values = json.loads(cells)[:-1]
            if image:
                values[self._template.image_place] = json.loads(image)
            yield RowRequest(key, json.loads(label), rows, values)

    def records(self) -> Iterator[Record]:
        """Each row's answer, or its `error`, in the table's order."""
        query = """
            SELECT record, error FROM rows LEFT JOIN records USING (key) WHERE position < ? ORDER BY position
        """
        for record, error in self._db.execute(query, (self.length,)):
            yield json.loads(record) if error is None else {"error": json.loads(error)}

    def pending_workload(self) -> PromptTotals:
        return self._workload("position < ? AND key NOT IN (SELECT key FROM records)", self.length)

    def whole_workload(self) -> PromptTotals:
        return self._workload("position >= ?", 0)

    def _workload(self, condition: str, value: int) -> PromptTotals:
        distinct = f"SELECT DISTINCT cells FROM rows WHERE key IS NOT NULL AND {condition}"
        query = f"SELECT count(*), coalesce(sum(length(cells)), 0) FROM ({distinct})"
        return PromptTotals(*self._db.execute(query, (value,)).fetchone())

    def _count(self, condition: str) -> int:
        query = f"SELECT count(*) FROM rows WHERE position < ? AND {condition}"
        return int(self._db.execute(query, (self.length,)).fetchone()[0])

    def _entry(self, numbered: tuple[int, Row]) -> tuple[Any, ...]:
        """Texts are stored as JSON, since a cell or a file's name may hold what UTF-8 cannot."""
        position, row = numbered
        try:
            values, image = self._values(row, reads_image=position < self.length)
        except RequestError as error:
            return position, json.dumps(row.label), None, None, None, json.dumps(str(error))
        cells = json.dumps([*values, self._number_among_equals(values) if self._is_sampled else 0])
        return position, json.dumps(row.label), _digest(cells), cells, image and json.dumps(image), None

    def _values(self, row: Row, *, reads_image: bool) -> tuple[list[str], str | None]:
        if row.error:
            raise RequestError(row.error)
        cells = [row.cells[place] for place in self._places]
        for name, cell in zip(self._template.names, cells, strict=True):
            if isinstance(cell, bytes) or (isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes)):
                raise RequestError(f"{name!r} holds bytes, and a prompt takes text")
        values = list(map(prompt_text, cells))
        if not any(values):
            raise RequestError(SKIPPED)
        if (place := self._template.image_place) is None or not reads_image:
            return values, None
        if not values[place]:
            raise RequestError(f"{self._template.image!r} names no image")
        path = image_in(self._folder, cell_text(cells[place]))
        self._on_read(path)
        values[place] = self._digest_image(str(path))
        return values, str(path)

    def _number_among_equals(self, values: list[str]) -> int:
        key = _digest(json.dumps(values))
        [count] = self._db.execute("SELECT count FROM samples WHERE key = ?", (key,)).fetchone() or [0]
        self._db.execute("INSERT OR REPLACE INTO samples VALUES (?, ?)", (key, count + 1))
        return int(count)


def _digest(cells: str) -> str:
    return blake2b(cells.encode(), digest_size=12).hexdigest()


def explaining_a_full_disk() -> AbstractContextManager[None]:
    return temporary_files(sqlite3.OperationalError)
