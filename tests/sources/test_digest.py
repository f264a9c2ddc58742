"""A large file is read once, and again whenever it may have changed."""

import hashlib
import json
import os

import pytest

from fleetwing import ModelError
from fleetwing.sources import cache, digest
from fleetwing.sources.digest import file_digest
from fleetwing.sources.huggingface import HuggingFaceSource

SIZE = 1 << 20


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digest, "_REMEMBERED_BYTES", SIZE)
    (tmp_path / "file").write_bytes(bytes(SIZE))
    return tmp_path / "file"


@pytest.fixture
def settled(monkeypatch):
    """Files count as written long ago."""
    monkeypatch.setattr(digest, "_TICK_NS", -1)


@pytest.fixture
def reads(monkeypatch):
    calls, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *args: calls.append(1) or real(*args))
    return calls


def in_new_process(file):
    digest._known.clear()
    found = file_digest(file)
    assert found == hashlib.sha256(file.read_bytes()).hexdigest()
    return found


def flip_a_byte(file, at=5):
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(at)
        stream.write(b"\1")
    while file.stat().st_mtime_ns != before.st_mtime_ns or file.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_digest_is_remembered_until_any_byte_changes(file, settled, reads):
    first = in_new_process(file)
    assert (in_new_process(file), len(reads)) == (first, 1)
    flip_a_byte(file)
    assert in_new_process(file) != first


def test_a_file_written_within_a_tick_of_the_clock_is_not_remembered(file, reads, monkeypatch):
    monkeypatch.setattr(digest.time, "time_ns", lambda: file.stat().st_ctime_ns + 10**9)
    assert file_digest(file) == file_digest(file)
    assert len(reads) == 2


def test_two_images_with_the_same_inodes_and_times_are_told_apart(file, settled, monkeypatch):
    monkeypatch.setattr(digest, "file_stamp", lambda status: (1, SIZE, 0, 0))
    first = in_new_process(file)
    file.write_bytes(b"\1" * SIZE)
    assert in_new_process(file) != first


@pytest.mark.parametrize("changes", [1, 9])
def test_a_file_that_changes_while_it_is_read_is_read_again(file, settled, monkeypatch, changes):
    places, real = list(range(changes)), hashlib.file_digest

    def read_then_change(*args):
        found = real(*args)
        if places:
            flip_a_byte(file, places.pop())
        return found

    monkeypatch.setattr(hashlib, "file_digest", read_then_change)
    if changes == 1:
        assert in_new_process(file) == in_new_process(file)
    else:
        with pytest.raises(ModelError, match="keeps changing"):
            file_digest(file)


def test_a_torn_record_or_an_unusable_cache_only_costs_a_read(file, settled, reads, tmp_path, monkeypatch):
    first = in_new_process(file)
    [record] = (tmp_path / "cache/digests").iterdir()
    record.write_bytes(record.read_bytes()[:40])
    assert in_new_process(file) == first
    monkeypatch.setenv("FLEETWING_CACHE", str(file))
    assert in_new_process(file) == file_digest(file) == first
    assert len(reads) == 3


def test_records_are_private_and_few(file, settled, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_DIGESTS", 2)
    for at in range(4):
        flip_a_byte(file, at)
        in_new_process(file)
    paths = [tmp_path / "cache", *(tmp_path / "cache").rglob("*")]
    assert [path.stat().st_mode & 0o077 for path in paths] == [0] * 4


def test_a_model_is_its_shards_configs_and_templates_but_not_its_readme(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "part-1.st"}}))
    (tmp_path / "additional_chat_templates").mkdir()
    seen = set()
    for name in ("part-1.st", "config.json", "tokenizer.json", "additional_chat_templates/rag.jinja"):
        for content in ("a", "b"):
            (tmp_path / name).write_text(content)
            seen.add(HuggingFaceSource(tmp_path).digest())
    (tmp_path / "README.md").write_text("a")
    assert len(seen) == 8 and HuggingFaceSource(tmp_path).digest() in seen
