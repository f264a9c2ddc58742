"""Saving, listing and writing small tables."""

import csv
from itertools import repeat
from pathlib import Path

from fleetwing.batch.files import OutputFile
from fleetwing.batch.tables.formats import TableWriter
from fleetwing.batch.tables.table import AnsweredTable, Column


def save(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(name)


def save_csv(name, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def load_csv(name):
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def cells_of(table):
    return [table.columns, *(row.cells for row in table)]


def written(table, name, answer="A"):
    """Writes the table with this answer in every row, and returns the file as text."""
    output = OutputFile(str(name))
    writer = TableWriter(output)
    writer.check(table, table.length)
    answered = AnsweredTable(table, [Column("answer")], lambda: repeat([answer], table.length), 1)
    output.write_bytes(writer.pieces(answered))
    return output.path.read_bytes().decode(errors="replace")
