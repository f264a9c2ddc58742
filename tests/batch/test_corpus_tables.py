"""Tables and other files that are not plain text, given as prompts or as a corpus."""

import csv
import gzip
import io
import zipfile

import pytest

from fleetwing.batch.datasets import read_passages, read_prompts
from fleetwing.batch.files import FileError

PROMPTS = ['Say "hi", twice', "Two\nlines; and a\ttab", "Café | bar"]


@pytest.fixture
def save(tmp_path):
    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def prompts(path):
    return [message["content"] for [message] in read_prompts(path)]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.txt", "stdin"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_table_is_read_by_its_columns(save, name, delimiter, quoting):
    rows = [["id", "Prompt", "answer"], *([7, prompt, "Yes"] for prompt in PROMPTS)]
    path = save(table(rows, delimiter=delimiter, quoting=quoting).encode("utf-16"), name)
    assert prompts(path) == PROMPTS
    assert list(read_passages(path)) == [each for p in PROMPTS for each in ((p, False), ("Yes", True))]


@pytest.mark.parametrize(
    "text",
    [
        'prompt\n"One, two"\nThree\n',
        "prompt\nOne, two\n\nThree",
        "sep=;\nid;prompt\n1;One, two\n2;Three\n",
        '\nMy prompts,,\n,,\n id , prompt ,\n1, "One, two",\n,,\n2,Three \n',
        ',prompt\n0,"One, two"\n1,Three\n',
        'Exported by,me,today\nid,prompt\n1, "One, two"\n2,Three',
    ],
)
def test_tables_as_people_save_them(save, text):
    assert prompts(save(text)) == ["One, two", "Three"]


@pytest.mark.parametrize(
    "text",
    [
        ',prompt\n0,"One, two"\n1,Three\n',
        "No.\tPrompt\tAnswer (short)\n1\tOne, two\ta\n2\tThree\tb",
        'My prompts,\n,\nid,prompt\n1,"One, two"\n2,Three',
        "sep=;\nid;prompt\n1;One, two\n2;Three",
    ],
    ids=["pandas", "Excel's Unicode text", "a title", "a declared separator"],
)
def test_a_table_of_any_name_is_known_by_its_column_of_text(save, text):
    assert prompts(save(text, "a.txt")) == ["One, two", "Three"]


def test_a_long_cell(save):
    assert prompts(save("id,text\n1," + "a" * 200_000)) == ["a" * 200_000]


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nText, again",
        "Text, as we know\nIs, well",
        "Sort these: 3,1,2\nAnd 5,4",
        "prompt\nText",
        "Yes,no\nMaybe",
        "a|b?\nc|d",
        "Sort them\nb,a\nd,c",
    ],
)
def test_prose_is_no_table(save, text):
    assert prompts(save(text, "a.txt")) == text.split("\n")


@pytest.mark.parametrize(
    "read", [read_prompts, lambda path: list(read_passages(path))], ids=["prompts", "corpus"]
)
@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("id,query\n1,Why", "a.txt", "is a table, and its header, 'id,query', has no column of text"),
        ("Why?\nHow?", "a.csv", "is a table"),
        ("\nid,prompt\n1,Why\n2,One, two", "a.csv", "line 4 has 3 cells, and the header has 2"),
        ('id,prompt\n1,"Why\n2,How', "a.csv", "line 2: a cell that opens with a double quote"),
        ("prompt,Prompt\na,b", "a.csv", "two columns are named 'prompt'"),
        ("{\\rtf1\\ansi Why?}", "a.txt", "an RTF document"),
        ("%PDF-1.4\n1 0 obj", "a", "a PDF"),
        (gzip.compress(b"Why?", mtime=0), "a.jsonl.gz", "gzip"),
        (b"PAR1\x15\x04\x15\x80", "a.parquet", "a Parquet table"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_named(save, read, text, name, message):
    with pytest.raises(FileError, match=message):
        read(save(text, name))


def test_a_workbook_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(FileError, match="not a text file, but a spreadsheet"):
        read_prompts(tmp_path / "a.xlsx")
