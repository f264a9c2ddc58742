"""Parquet. From one such file to another the columns pass through as Arrow arrays, with their exact types."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from itertools import islice
from typing import IO, Any

import numpy as np

from fleetwing.batch.files import FileError
from fleetwing.batch.formats import loose_json
from fleetwing.batch.tables.cells import cell_text, equals_a_float, is_missing, plain_value
from fleetwing.batch.tables.table import AnsweredTable, Row, Spool, Table, distinct_names

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise FileError(
        "Parquet needs pyarrow: install Fleetwing's parquet extra, or pip install pyarrow"
    ) from None

_BATCH_ROWS = 4096
_READ_BUFFER_BYTES = 1 << 20  # Without one, a whole row group is read at once.
_ARROW_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    date: pa.date32(),
    datetime: pa.timestamp("us"),
    time: pa.time64("us"),
    np.ndarray: pa.list_(pa.float32()),
}
_LONG_INT = "long int"  # the kind of one that no float equals


@dataclass
class _BatchRows:
    """The rows of some record batches, as Python's values."""

    batches: Iterable[Any]

    def __iter__(self) -> Iterator[Row]:
        rows = (row for batch in self.batches for row in zip(*map(_values, batch.columns), strict=True))
        return (Row(f"row {number}", list(cells)) for number, cells in enumerate(rows, 1))


def read_parquet(name: str, file: IO[bytes]) -> Table:
    try:
        source = pq.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        batches = Spool(_with_index(source))
    except (pa.ArrowException, OSError) as error:
        raise FileError(f"cannot read {name} as a Parquet file: {error}") from None
    return Table(
        name=name,
        format="parquet",
        columns=next(iter(batches), source.schema_arrow.empty_table()).schema.names,
        rows=_BatchRows(batches),
        length=source.metadata.num_rows,
        arrow_batches=batches,
    )


def _with_index(source: Any) -> Iterator[Any]:
    """The file's batches. pandas saves an evenly spaced index as a mere note, but a named one is data."""
    batches, metadata = source.iter_batches(_BATCH_ROWS, use_threads=False), source.schema_arrow.metadata
    notes = loose_json((metadata or {}).get(b"pandas", b"").decode(errors="replace"))
    match notes:
        case {
            "index_columns": [{"name": str(name), "start": int(start), "step": int(step)}],
            "columns": list(columns),
        } if name not in source.schema_arrow.names:
            column = {
                "name": name,
                "field_name": name,
                "pandas_type": "int64",
                "numpy_type": "int64",
                "metadata": None,
            }
            metadata[b"pandas"] = json.dumps(notes | {"index_columns": [name], "columns": [column, *columns]})
            for batch in batches:
                numbers = pa.array(start + step * np.arange(len(batch)))
                yield batch.add_column(0, name, numbers).replace_schema_metadata(metadata)
                start += step * len(batch)
        case _:
            yield from batches


def _values(array: Any) -> list[Any]:
    if array.type == pa.float32():  # By way of its text, so that 0.1 does not become 0.10000000149.
        array = array.cast(pa.string()).cast(pa.float64())
    try:
        return list(array.to_pylist())
    except (ValueError, OverflowError):  # a time with nanoseconds, or of a year that Python lacks
        return [
            str(array[place : place + 1].to_string(skip_new_lines=True))[1:-1] for place in range(len(array))
        ]


def write_parquet(answered: AnsweredTable, file: IO[bytes]) -> None:
    batches = _batches_beside_arrow(answered) if answered.table.arrow_batches else _batches(answered)
    first = next(batches)
    with pq.ParquetWriter(file, first.schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)


def _batches(answered: AnsweredTable) -> Iterator[Any]:
    def rows() -> Iterator[list[Any]]:
        return ([*map(plain_value, row.cells), *added] for row, added in answered)

    declared = [*[None] * len(answered.table.columns), *(column.kind for column in answered.added)]
    types, names, waiting = _column_types(rows(), declared), distinct_names(answered.names), rows()
    while part := list(islice(waiting, _BATCH_ROWS)):
        yield pa.record_batch(_arrays(part, types), names=[_converted(name, pa.string()) for name in names])


def _batches_beside_arrow(answered: AnsweredTable) -> Iterator[Any]:
    types = _column_types(answered.added_cells(), [column.kind for column in answered.added])
    fields = [pa.field(column.name, type) for column, type in zip(answered.added, types, strict=True)]
    waiting = answered.added_cells()
    for own in answered.table.arrow_batches:
        if part := list(islice(waiting, len(own))):
            schema = pa.schema([*own.schema, *fields], own.schema.metadata)
            yield pa.record_batch([*own.slice(0, len(part)).columns, *_arrays(part, types)], schema=schema)


def _column_types(rows: Iterable[list[Any]], declared: list[type | None]) -> list[Any]:
    """The type that holds all of each column's cells unchanged. Where there is none, they become text."""
    kinds: list[set[Any]] = [{kind} if kind else set() for kind in declared]
    for cells in rows:
        for seen, cell in zip(kinds, cells, strict=True):
            if not is_missing(cell):
                seen.add(_kind(cell))
    return [_arrow_type(seen) or pa.string() for seen in kinds]


def _kind(cell: Any) -> Any:
    if type(cell) is int and abs(cell) > 2**53:
        return _LONG_INT if abs(cell) < 2**63 else object
    if isinstance(cell, Decimal) and equals_a_float(cell):
        return float
    if isinstance(cell, list):
        return frozenset(_kind(item) for item in cell if item is not None)
    return type(cell)


def _arrow_type(kinds: set[Any]) -> Any:
    if kinds and all(isinstance(kind, frozenset) for kind in kinds):
        items = set().union(*kinds)
        item_type = _arrow_type(items or {str})
        return item_type and pa.list_(item_type)
    if kinds in ({int, float}, {int, _LONG_INT}, {_LONG_INT}):
        return pa.float64() if float in kinds else pa.int64()
    return _ARROW_TYPES.get(*kinds) if len(kinds) == 1 else None


def _arrays(rows: list[list[Any]], types: list[Any]) -> list[Any]:
    columns = zip(zip(*rows, strict=True), types, strict=True)
    return [pa.array([_converted(cell, type) for cell in cells], type) for cells, type in columns]


def _converted(cell: Any, type: Any) -> Any:
    if is_missing(cell):
        return None
    if pa.types.is_string(type):
        return cell_text(cell).encode(errors="backslashreplace").decode()
    if isinstance(cell, list):
        return [_converted(item, type.value_type) for item in cell]
    return float(cell) if pa.types.is_float64(type) else cell
