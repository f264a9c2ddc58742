"""Parquet and workbooks. XlsxWriter writes those that we read, and Calamine reads those that we write."""

import json
import re
import zipfile
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook
from support.tables import cells_of, save, written

from fleetwing.batch.files import FileError
from fleetwing.batch.tables.cells import prompt_text
from fleetwing.batch.tables.formats import read_table

# A value, its number format, and what the model reads.
CELLS = [
    ("007", None, "007"),
    (7, "000", "007"),
    (12345678, "000\\-00\\-0000", "012-34-5678"),
    (7, '"ID-"000;@', "ID-007"),
    (0.25, "0.00\\ %;[Red]-0.0%", "25%"),
    (1.5, "[h]:mm", "36:00:00"),
    (0.1 + 0.7, None, "0.7999999999999999"),
    (20.0, "0.00", "20"),
    (0.155, "0.0%", "15.5%"),
    (True, None, "true"),
    (date(2024, 1, 31), "dd/mm/yyyy", "2024-01-31"),
    (datetime(2024, 1, 31, 0, 0), "yyyy-mm-dd hh:mm", "2024-01-31 00:00:00"),
    (time(9, 30), "hh:mm", "09:30:00"),
    ("=1+1", None, "=1+1"),
    ("#N/A", None, "#N/A"),
    (" Two\r\nlines \x1b[0m", None, " Two\nlines \x1b[0m"),
]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_sheets(**sheets):
    with xlsxwriter.Workbook("a.xlsx") as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return "a.xlsx"


def by_calamine(name):
    return CalamineWorkbook.from_path(name).get_sheet_by_index(0, load_merged_cells=False).to_python()


def sheet_xml(name):
    with zipfile.ZipFile(name) as book:
        return book.read("xl/worksheets/sheet1.xml").decode()


@pytest.mark.parametrize("options", [{}, {"date_1904": True}, {"constant_memory": True}], ids=str)
def test_a_workbooks_cells_keep_their_values_and_formats(options):
    with xlsxwriter.Workbook("a.xlsx", options | {"strings_to_formulas": False}) as book:
        sheet = book.add_worksheet("Reviews")
        sheet.write(0, 0, "text")
        for number, (value, code, _) in enumerate(CELLS, 1):
            sheet.write(number, 0, value, code and book.add_format({"num_format": code}))
    table = read_table("a.xlsx", ["text"])
    assert [prompt_text(row.cells[0]) for row in table] == [text for _, _, text in CELLS]
    written(table, "o.xlsx", "=2+2")
    assert by_calamine("o.xlsx") == [
        ["text", "answer"],
        *([cell, "=2+2"] for [cell] in by_calamine("a.xlsx")[1:]),
    ]
    formats = [row[0].number_format for row in openpyxl.load_workbook("o.xlsx")["Reviews"]][1:]
    assert formats == [code or "General" for _, code, _ in CELLS]
    assert not re.search("<f[ >]", sheet_xml("o.xlsx"))


def test_a_formula_is_its_saved_result():
    with xlsxwriter.Workbook("a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["text", "a", "b", "c"])
        sheet.write_formula(0, 1, "=2000+24", value=2024)
        sheet.write_formula(1, 1, "=A2&A2", value="aa")
        sheet.write_formula(3, 1, "=1/0", value="#DIV/0!")
    table = read_table("a.xlsx", ["2024"])
    assert written(table, "o.csv").split() == ["\ufefftext,2024,answer", "a,aa,A", "b,,A", "c,#DIV/0!,A"]
    written(table, "o.xlsx")
    assert by_calamine("o.xlsx")[0] == ["text", 2024, "answer"]


def test_a_formula_with_no_saved_result_is_refused():
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["=1+1"])
    book.save("b.xlsx")
    for name in ("b.xlsx", save_sheets(Data=[["text"], ["=) love it"]])):
        with pytest.raises(FileError, match="cell A2 holds a formula with no saved result"):
            read_table(name, ["text"])


def test_the_table_is_found_among_notes_and_titles():
    rows = [["Reviews"], [], [None, "id", "Text "], [None, "1", "a"], [], [None, "2", "b", "note"]]
    table = read_table(save_sheets(Notes=[["Read me"]], Data=rows), ["text"])
    assert cells_of(table) == [["id", "Text ", ""], ["1", "a", None], ["2", "b", "note"]]
    assert (table.sheet, [row.label for row in table]) == ("Data", ["row 4", "row 6"])


def test_a_merged_cell_is_in_each_of_its_rows():
    with xlsxwriter.Workbook("a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["text", "a", None, "c"])
        sheet.write(0, 1, "shop")
        sheet.merge_range("B2:B3", "North")
    assert cells_of(read_table("a.xlsx", ["text"]))[1:] == [["a", "North"], [None, "North"], ["c", None]]


def test_two_sheets_that_fit_need_a_choice():
    name = save_sheets(May=[["text"], ["a"]], June=[["text"], ["b"]])
    with pytest.raises(FileError, match="'May', 'June'; pick one with --sheet"):
        read_table(name, ["text"])
    assert cells_of(read_table(name, ["text"], "june")) == [["text"], ["b"]]
    with pytest.raises(FileError, match="no sheet 'July'; its sheets are 'May', 'June'"):
        read_table(name, ["text"], "July")


def test_a_recorded_size_that_is_too_small_loses_no_row():
    with (
        zipfile.ZipFile(save_sheets(Data=[["text"], ["a"], ["b"]])) as old,
        zipfile.ZipFile("b.xlsx", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'ref="A1:A3"', b'ref="A1"'))
    assert read_table("b.xlsx", ["text"]).length == 2


def test_what_a_workbook_would_round_or_cut():
    record = '{"text": "a", "id": 12345678901234567890, "price": 1.10, "exact": 0.12345678901234567890}'
    written(read_table(save("a.jsonl", record), []), "o.xlsx", 0.1 + 0.2)
    assert by_calamine("o.xlsx")[1] == ["a", "12345678901234567890", 1.1, "0.12345678901234567890", 0.1 + 0.2]
    with pytest.raises(FileError, match="line 2: 'text' is longer than the 32,767 characters"):
        written(read_table(save("a.csv", "text\n" + "a" * 32_768), ["text"]), "o.xlsx")


def test_parquet_passes_through_with_its_types():
    columns = {
        "text": pa.array(["007", None]).dictionary_encode(),
        "small": pa.array([7, None], pa.int8()),
        "share": pa.array([0.1, 20], pa.float32()),
        "price": pa.array([Decimal("1.10"), None], pa.decimal128(5, 2)),
        "at": pa.array([1, None], pa.timestamp("ns")),
        "zoned": pa.array([datetime(2024, 1, 31, tzinfo=UTC), None]),
        "nested": pa.array([{"tags": ["a"]}, None]),
    }
    pq.write_table(pa.table(columns, metadata={"note": "kept"}), "a.parquet", row_group_size=1)
    table = read_table("a.parquet", ["text"])
    written(table, "o.parquet", np.array([0.5, 1], np.float32))
    back = pq.read_table("o.parquet")
    assert back.drop_columns("answer").to_pylist() == pq.read_table("a.parquet").to_pylist()
    assert back.schema.types == [*(each.type for each in columns.values()), pa.list_(pa.float32())]
    assert back.schema.metadata[b"note"] == b"kept"
    assert list(map(prompt_text, next(iter(table)).cells)) == [
        *("007", "7", "0.1", "1.10", "1970-01-01 00:00:00.000000001", "2024-01-31 00:00:00+00:00"),
        '{"tags": ["a"]}',
    ]


def test_a_named_index_of_pandas_is_a_column():
    frame = pd.DataFrame({"text": ["a", "b"]}, pd.RangeIndex(100, 104, 2, name="id"))
    frame.to_parquet("a.parquet")
    table = read_table("a.parquet", ["text"])
    assert written(table, "o.csv").split() == ["id,text,answer", "100,a,A", "102,b,A"]
    written(table, "o.parquet")
    assert pd.read_parquet("o.parquet").equals(frame.assign(answer="A"))


def test_a_column_gets_a_parquet_type_only_if_that_holds_every_cell():
    first = {
        "text": "007",
        "count": 1,
        "share": 1,
        "mixed": 1,
        "long": 2**60 + 1,
        "\ud800": 2**70,
        "tags": [],
    }
    second = {"count": None, "share": 0.5, "mixed": "a", "long": 0.5, "tags": ["a"], "nested": {"a": 1}}
    written(read_table(save("a.jsonl", "\n".join(map(json.dumps, (first, second)))), []), "o.parquet", True)
    assert pq.read_table("o.parquet").to_pydict() == {
        "text": ["007", None],
        "count": [1, None],
        "share": [1.0, 0.5],
        "mixed": ["1", "a"],
        "long": [str(2**60 + 1), "0.5"],
        "\\ud800": [str(2**70), None],
        "tags": [[], ["a"]],
        "nested": [None, '{"a": 1}'],
        "answer": [True, True],
    }
