import codecs
from pathlib import Path

import pytest

from fleetwing.batch import files as decoding
from fleetwing.batch.files import FileError, read_text
from fleetwing.protocols.common.json_text import MAX_NESTING, JsonError, parse_json

TEXT = '{"greeting": "héllo 世界 🙂"}\n\n{}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "bom"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_every_way_of_saving_reads_the_same(tmp_path: Path, encoding: str, mark: str, line_end: str) -> None:
    path = tmp_path / "file"
    path.write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\r\ncafé".encode("latin-1"), "line 2, column 4: not valid UTF-8"),
        (codecs.BOM_UTF16_LE + "ab".encode("utf-16-le") + b"c", "line 1, column 3: not valid UTF-16"),
    ],
)
def test_an_undecodable_byte_is_located(tmp_path: Path, data: bytes, message: str) -> None:
    path = tmp_path / "file"
    path.write_bytes(data)
    with pytest.raises(FileError, match=message):
        read_text(path)


def test_an_oversized_file_is_refused(tmp_path: Path) -> None:
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.truncate(decoding.MAX_FILE_BYTES + 1)
    with pytest.raises(FileError, match="limit of 256 MiB"):
        read_text(path)


@pytest.mark.parametrize("name", ["missing.json", "."])
def test_an_unreadable_path_is_named(tmp_path: Path, name: str) -> None:
    with pytest.raises(FileError, match="cannot read"):
        read_text(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n "a": 1\n "b": 2}', "line 3, column 2: expected a comma"),
        ('{"a": [1,\n]}', "line 1, column 9: remove this comma"),
        ('{\n// why\n"a": 1}', "line 2, column 1: remove this comment"),
        ("{'a': 1}", "line 1, column 2: expected a key in double quotes"),
        ('{"a": [1', "line 1, column 9: the JSON ends too early"),
        ('{"a": {"k": 1, "s": "\\"k\\": {",\n "\\u006b": 2}}', "line 2, column 2: the key 'k' appears twice"),
        ('{"NaN": "NaN", "a": NaN}', "line 1, column 21: NaN is not a finite number"),
        ('{"a": -Infinity}', "line 1, column 7: -Infinity is not a finite"),
        ('{"a": 1e999}', "line 1, column 7: 1e999 is not a finite"),
        pytest.param("[" + "9" * 5000 + "]", "line 1, column 2: 9+ is not a finite", id="huge"),
        pytest.param("[" * 65 + "]" * 65, "line 1, column 65: nested deeper", id="deep"),
        pytest.param("[" * 1_000_000, "line 1, column 65: nested deeper", id="bottomless"),
    ],
)
def test_a_json_fault_is_located_and_explained(text: str, message: str) -> None:
    with pytest.raises(JsonError, match=message):
        parse_json(text)


def test_nesting_up_to_the_limit_and_equal_keys_in_different_objects_pass() -> None:
    assert parse_json("[" * MAX_NESTING + "]" * MAX_NESTING)
    assert parse_json('{"a": {"a": 1}, "b": {"a": 2}}') == {"a": {"a": 1}, "b": {"a": 2}}
