"""The output file and the journal, under every way of being cut short."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from fleetwing.batch.files import FileError, OutputFile
from fleetwing.batch.items import StoredAnswer
from fleetwing.batch.journal import Journal

SETUP = {"model": "m", "quantization": "int8"}
RECORD = {"output_text": "é\n", "finish_reason": "max-length"}


def loaded(folder: Path) -> Journal:
    journal = Journal(OutputFile(str(folder / "out.json")))
    journal.load()
    return journal


def test_a_failed_write_leaves_the_old_output_and_no_litter(tmp_path: Path) -> None:
    path = tmp_path / "out.json"
    path.write_text("old")

    def pieces() -> Iterator[str]:
        yield "half"
        raise OSError(28, "No space left on device")

    with pytest.raises(FileError, match="No space left"):
        OutputFile(str(path)).write(pieces())
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name == "nt", reason="needs links and permission bits")
def test_writing_through_a_link_keeps_the_link_and_the_permissions(tmp_path: Path) -> None:
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    OutputFile(str(link)).write(["new"])
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.skipif(os.name == "nt", reason="needs a named pipe")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path: Path) -> None:
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        OutputFile(str(pipe)).write(["through"])
        assert reader.read() == "through"
    assert pipe.is_fifo()


def test_a_journal_cut_at_any_byte_keeps_its_whole_records_and_takes_more(tmp_path: Path) -> None:
    journal = loaded(tmp_path)
    journal.begin(SETUP, resumes_output=False)
    ends = {}
    for name in "ab":
        journal.add(StoredAnswer(name, RECORD))
        ends[name] = journal.file.path.stat().st_size - 1  # A record is whole even without its line feed.
    whole = journal.file.path.read_bytes()

    for size in range(len(whole) + 1):
        journal.file.path.write_bytes(whole[:size])
        resumed = loaded(tmp_path)
        resumed.begin(SETUP, resumes_output=False)
        resumed.add(StoredAnswer("c", RECORD))
        expected = [name for name, end in ends.items() if end <= size] + ["c"]
        assert loaded(tmp_path).answers == [(name, RECORD) for name in expected]


def test_a_line_that_an_edit_has_spoilt_is_skipped(tmp_path: Path) -> None:
    journal = loaded(tmp_path)
    journal.begin(SETUP, resumes_output=False)
    for edit in ({"origin": "Paris"}, {"origin": {"cut_at": "64"}}, {"choices": 2}, {"response": {}}, {}):
        journal.add(StoredAnswer("a", RECORD | edit))
    assert loaded(tmp_path).answers == [("a", RECORD)]


def test_another_setup_cannot_continue_a_journal(tmp_path: Path) -> None:
    journal = loaded(tmp_path)
    journal.begin(SETUP, resumes_output=False)
    journal.add(StoredAnswer("a", RECORD))
    with pytest.raises(FileError, match="quantization=int8, and this run has int4"):
        loaded(tmp_path).check_setup(SETUP | {"quantization": "int4"})
    assert loaded(tmp_path).answers == [("a", RECORD)]


@pytest.mark.parametrize(
    ("text", "message"),
    [("Dear diary", "in the way"), ('{"format": "fleetwing-journal", "version": 99}\n', "version 99")],
)
def test_a_foreign_journal_is_left_alone(tmp_path: Path, text: str, message: str) -> None:
    path = tmp_path / "out.json.journal"
    path.write_text(text)
    with pytest.raises(FileError, match=message):
        loaded(tmp_path)
    assert path.read_text() == text
