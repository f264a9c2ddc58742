"""CSV, TSV, JSONL, lines and folders, read and written back with one added column."""

import csv
import io
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tables import cells_of, save, written

from fleetwing.batch.files import FileError
from fleetwing.batch.tables.formats import read_table
from fleetwing.batch.tables.formats.folder import read_folder

ROWS = [["id", "text"], ["007", 'Say "hi", twice'], ["1e3", "Café; a\ttab|bar"]]
CLEAN = 'id,text\n007,"Say ""hi"", twice"\n1e3,Café; a\ttab|bar\n'


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="a.csv", wanted=("text",)):
    return read_table(save(name, content), wanted)


def delimited(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        *(delimited(ROWS, delimiter=mark) for mark in ";\t|"),
        delimited(ROWS, quoting=csv.QUOTE_ALL),
        "sep=;\n" + delimited(ROWS, delimiter=";"),
        'The 5" reviews\n\n' + CLEAN,
        "Text,\n,\n" + CLEAN,
        "Text\n" + CLEAN,
        "\n" * 25 + CLEAN,
        "Reviews,\n" + CLEAN,
        CLEAN.replace("\n1e3", "\n\n  \n,\n1e3") + ",\n,\n",
        delimited([["", *row, ""] for row in ROWS]),
        'id, text\n007, "Say ""hi"", twice"\n1e3, Café; a\ttab|bar\n',
    ],
    ids=lambda content: repr(content)[:24],
)
def test_a_csv_as_people_save_it_is_the_clean_one(content):
    assert cells_of(read(content)) == ROWS


@pytest.mark.parametrize("name", ["A.CSV", "a.tsv", "a.txt", "export"])
def test_a_table_of_any_name(name):
    assert cells_of(read(delimited(ROWS, delimiter="\t").encode("utf-16"), name)) == ROWS


def test_a_tsv_with_no_quoting():
    rows = [["id", "text"], ["1", '"Great" phone'], ["2", '"Never closed']]
    assert cells_of(read("".join("\t".join(row) + "\n" for row in rows), "a.tsv")) == rows


def test_a_lone_column_keeps_its_commas_and_empty_cells():
    table = read('text\nOne, two\n""\n\n"Three, four"\n')
    assert cells_of(table) == [["text"], ["One, two"], [""], ["Three, four"]]


def test_unnamed_repeated_and_short_columns_are_kept():
    table = read(",text,x,x\n0,a,1,2\n1,b\n")
    assert written(table, "o.csv") == ",text,x,x,answer\n0,a,1,2,A\n1,b,,,A\n"
    first = json.loads(written(table, "o.jsonl").split("\n")[0])
    assert first == {"column_1": "0", "text": "a", "x": "1", "x_2": "2", "answer": "A"}


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("id,body\n1,x\n", "a.csv", "no column 'text'; its columns are 'id', 'body'"),
        ("Title\nid;texts\n1;a, b, c\n2;d\n", "a.csv", "'id', 'texts'. Did you mean 'texts'"),
        ("kind,body\ntext,Hello\n", "a.csv", "its columns are 'kind', 'body'"),
        ("id,body\n1,a\n\n2,text\n", "a.csv", "are 'id', 'body'.* If the header is a later row, delete"),
        ('id\ttext\n1\t"Great\n2\tIt was 12"\n', "a.tsv", "line 2: a double quote either opens"),
        ("body\nOne, two\nThree\nFour\n", "a.csv", "its columns are 'body'"),
        ('id,text\n1,"a\nb"\n2,One, two\n', "a.csv", "line 4 has 3 cells, and the header has 2"),
        ('id,text\n1,"Why\n2,How', "a.csv", "line 2: a cell that opens with a double quote"),
        ("id,text\n1,a\n2,Café".encode("cp1252"), "a.csv", "line 3, column 6: not valid UTF-8"),
        ("```csv\nid,text\n1,a\n```", "a.csv", "Markdown fence"),
        ("\n \n", "a.csv", "is empty"),
        (b"\xd0\xcf\x11\xe0\0\0", "a.xls", "old .xls workbook"),
        ("id,text\n", "a.xlsx", "is text, whatever its name says"),
        (b"PK\3\4 cut short", "a.xlsx", "cannot read a.xlsx as an xlsx workbook"),
        (b"PAR1\x15 cut short", "a.parquet", "cannot read a.parquet as a Parquet file"),
        (b"\x1f\x8b\x08", "a.csv.gz", "gzip"),
        ('{"text": "a"}\n{"text": "b",}', "a.jsonl", "line 2, column 13: remove this comma"),
        ('{"text": "a", "text": "b"}', "a.jsonl", "appears twice"),
        ('[{"text": "a"}]', "a.json", "a line of its own"),
        ('{"text": "a"}\n"b"', "a.jsonl", "line 2 is no record"),
        ('{"text": ' + "[" * 99 + "]" * 99 + "}", "a.jsonl", "nested deeper"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_cannot_be_read_is_named(content, name, message):
    with pytest.raises(FileError, match=message):
        read(content, name)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.lists(st.text(' ,;\t"\r\n=0é\0x', max_size=6), min_size=2, max_size=2), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t"),
)
def test_any_cell_comes_back_exactly(tmp_path_factory, cells, delimiter):
    folder = tmp_path_factory.mktemp("table")
    rows = [["id", "text", "more"], *(["7", *pair] for pair in cells)]
    try:
        table = read_table(save(folder / "a.csv", delimited(rows, delimiter=delimiter)), ["text"])
    except FileError as error:
        assert delimiter == "\t" and "either opens a cell of several lines" in str(error)
        return
    back = written(table, folder / ("o.tsv" if delimiter == "\t" else "o.csv"))
    assert [row[:3] for row in csv.reader(io.StringIO(back, newline=""), delimiter=delimiter)] == rows


def test_an_output_is_in_its_inputs_style():
    table = read("id;text\r\n007;=1+1\r\n".encode("utf-8-sig"))
    assert written(table, "o.csv") == "\ufeffid;text;answer\r\n007;=1+1;A\r\n"


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "- a list", "＝1"])
def test_text_never_becomes_a_formula(text):
    table = read(json.dumps({"text": text}), "a.jsonl")
    assert list(csv.reader(io.StringIO(written(table, "o.csv", text))))[1] == [f"'{text}"] * 2


@pytest.mark.parametrize("answer", [-3, "-3", "-1.5e-3", "+12%", "a=b"])
def test_a_number_is_no_formula(answer):
    assert written(read("text\nx\n"), "o.csv", answer) == f"text,answer\nx,{answer}\n"


def test_json_lines_come_back_as_they_were_written():
    lines = ['{"text":"a","price":1.10,"id":12345678901234567890}', '{"tags": [1e3], "score": NaN}', "{}"]
    table = read("\r\n\ufeff".join(lines), "a.jsonl")
    assert written(table, "o.jsonl", "\u2028").split("\n") == [
        *(f'{line[:-1]}, "answer": "\\u2028"}}' for line in lines[:2]),
        *('{"answer": "\\u2028"}', ""),
    ]
    assert written(table, "o.csv").splitlines()[:3] == [
        "text,price,id,tags,score,answer",
        "a,1.10,12345678901234567890,,,A",
        ",,,[1E+3],,A",
    ]


def test_lines_of_text():
    lines = ["Text, as we know", ' "Quoted', "a\tb"]
    assert cells_of(read("\r\n\n".join(lines), "a.txt")) == [["text"], *([line] for line in lines)]


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, CLEAN.encode())
    os.close(writer)
    assert cells_of(read_table(f"/dev/fd/{reader}", ["text"])) == ROWS
    os.close(reader)


def test_a_folder():
    Path("in/sub").mkdir(parents=True)
    files = {"b.txt": "Two\r\nlines".encode("utf-16"), "sub/a.md": "One", "c.PNG": "", "d.pdf": "%PDF-1.4"}
    files |= {"old.csv": "", "old.csv.journal": '{"format": "fleetwing-table-journal", "version": 1}'}
    for name, content in (files | {".DS_Store": "", "Thumbs.db": "", "out.csv": ""}).items():
        save(f"in/{name}", content)
    Path("in/e.txt").symlink_to(Path(save("secret.txt", "Secret")).resolve())
    os.mkfifo("in/f")
    table = read_folder("in", [Path("in/out.csv").resolve()], lambda path: None)
    assert table.columns == ["file", "text", "image"]
    assert [(*row.cells, row.error.split(";")[0]) for row in table] == [
        ("b.txt", "Two\nlines", None, ""),
        ("c.PNG", None, "c.PNG", ""),
        ("d.pdf", None, None, "d.pdf is not a text file, but a PDF"),
        ("e.txt", None, None, "it is a link that leads out of the folder"),
        ("f", None, None, "it is not a regular file"),
        ("sub/a.md", "One", None, ""),
    ]
