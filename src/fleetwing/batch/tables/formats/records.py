"""Tables of records: JSONL files, and dicts from Python. The columns are the keys of all the records."""

import json
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from fleetwing.batch.files import FileError
from fleetwing.batch.tables.cells import json_text
from fleetwing.batch.tables.table import AnsweredTable, Row, Spool, Table, distinct_names
from fleetwing.protocols.common.json_text import JsonError, check_nesting, parse_json, unique_keys

# A decimal keeps its digits. NaN is no JSON, but is how many data sets write a missing value.
_decode = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=Decimal).decode


class RecordColumns:
    """The keys that some records have, in the order in which they first come."""

    def __init__(self) -> None:
        self._places: dict[Any, int] = {}

    @property
    def names(self) -> list[str]:
        return list(map(str, self._places))

    def cells(self, record: Mapping[Any, Any]) -> list[Any]:
        for key in record:
            self._places.setdefault(key, len(self._places))
        return [record.get(key) for key in self._places]


def read_jsonl(name: str, lines: Iterable[str]) -> Table:
    columns = RecordColumns()
    rows = Spool(
        Row(f"line {number}", columns.cells(_record(name, text, number)), text)
        for number, line in enumerate(lines, 1)
        if (text := line.lstrip("\ufeff").strip())  # Joined files leave their marks at the starts of lines.
    )
    return Table(name=name, format="jsonl", columns=columns.names, rows=rows, length=len(rows))


def _record(name: str, line: str, number: int) -> dict[str, Any]:
    if line.startswith("[") or line == "{":
        raise FileError(f"{name}: line {number}: put each record on a line of its own, with no list around")
    try:
        check_nesting(record := _decode(line))
    except (ValueError, RecursionError, InvalidOperation):
        try:
            record = parse_json(line, number)  # It is stricter, and says what is wrong.
        except JsonError as error:
            raise FileError(f"{name}: {error}") from None
    if not isinstance(record, dict):
        raise FileError(f'{name}: line {number} is no record; write one like {{"text": "..."}}')
    return record


def write_jsonl(answered: AnsweredTable) -> Iterator[bytes]:
    keys, width = list(map(json_text, distinct_names(answered.names))), len(answered.table.columns)

    def pairs(keys: list[str], cells: list[Any]) -> str:
        return ", ".join(f"{key}: {json_text(cell)}" for key, cell in zip(keys, cells, strict=True))

    for row, added in answered:
        own = row.json[1:-1].strip() if row.json else pairs(keys[:width], row.cells)
        line = f"{{{own}{', ' * bool(own)}{pairs(keys[width:], added)}}}\n"
        yield line.encode(errors="backslashreplace")  # That form of a lone surrogate is valid JSON.
