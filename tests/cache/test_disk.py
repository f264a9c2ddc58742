"""The disk tier: reuse by a later process, and every way in which a file or the disk can be bad."""

import errno
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from cache.harness import Driver, group, span

from fleetwing.cache.tiers import disk
from fleetwing.cache.tiers.disk import HEADER, BlockFolder, least_size_cap
from fleetwing.errors import ConfigError
from fleetwing.params import Retention, RetentionRange

PROMPT = span(0, 17)


def session(folder, *prompts, groups=(32,), fingerprint="slots", **options):
    """Runs the prompts in a cache that starts with nothing in memory. Gives the tokens that each reused."""
    d = Driver(*groups, folder=folder)
    d.store.fingerprint = fingerprint
    reused = [d.run(prompt, **options)[0] for prompt in prompts]
    d.disk.flush()
    d.disk.close()
    d.audit()
    return reused


def files(folder):
    """Least recently used first, which within one prompt is last block first."""
    return sorted(folder.glob("*.kv"), key=lambda file: file.stat().st_mtime_ns)


def name(number):
    return number.to_bytes(16)


def payload(number, size=1000):
    return np.full((1, size), number % 256, np.uint8)


@pytest.mark.parametrize("groups", [(32,), (group(32, 0, 6, 1), 32)])
def test_a_later_cache_reuses_full_blocks(tmp_path, groups):
    assert session(tmp_path, PROMPT, groups=groups) == [0]
    assert session(tmp_path, PROMPT, [*span(0, 8), 99], groups=groups) == [16, 9 if len(groups) == 1 else 8]


def test_another_model_adapter_or_salt_shares_nothing(tmp_path):
    session(tmp_path, PROMPT)
    assert session(tmp_path, PROMPT, fingerprint="other") == [0]
    for scope in ({"salt": "other"}, {"adapter": "other"}, {"adapter": "other", "salt": "other"}):
        assert [session(tmp_path, PROMPT, **scope) for _ in range(2)] == [[0], [16]]
    assert session(tmp_path, PROMPT) == [16]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "empty": lambda data, other: b"",
    "torn header": lambda data, other: data[:20],
    "torn payload": lambda data, other: data[:-1],
    "too long": lambda data, other: data + b"\0",
    "magic": lambda data, other: flip(data, 0),
    "version": lambda data, other: flip(data, 8),
    "payload": lambda data, other: flip(data, HEADER.size + 3),
    "another block's file": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_a_miss_and_is_written_again(tmp_path, damage):
    session(tmp_path, PROMPT)
    last, third, *_ = files(tmp_path)
    third.write_bytes(DAMAGE[damage](third.read_bytes(), last.read_bytes()))
    assert session(tmp_path, PROMPT) == [8]
    assert session(tmp_path, PROMPT) == [16]


def test_a_bad_file_that_cannot_be_deleted_is_a_miss(tmp_path):
    session(tmp_path, PROMPT)
    third = files(tmp_path)[1]
    third.unlink()
    third.mkdir()
    assert session(tmp_path, PROMPT) == [8]


def test_a_full_disk_costs_only_the_caching(tmp_path, monkeypatch, caplog):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk, "_header", no_space)  # which fails once the temporary file is open
    assert session(tmp_path, PROMPT, PROMPT) == [0, 17]
    assert list(tmp_path.iterdir()) == []
    assert caplog.text.count("No space left") == 1


def test_an_unusable_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"kv_cache_dir .* it is a file; name a folder"):
        BlockFolder(tmp_path / "file", 1000)


def test_the_cap_removes_the_least_recently_used_and_only_our_files(tmp_path):
    (tmp_path / "notes.kv").write_bytes(bytes(50_000))
    abandoned = tmp_path / f"{name(999).hex()}.{'0' * 16}.tmp"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    folder = BlockFolder(tmp_path, 20_000)
    for number in range(100):
        folder.write(name(number), payload(number))
        folder.touch(name(0))
        folder.wait()
        assert sum(file.stat().st_size for file in tmp_path.glob("0*")) <= 20_000
    folder.close()
    kept = [number for number in range(100) if name(number) in folder]
    assert kept == [0, *range(101 - len(kept), 100)] and len(kept) >= 15
    assert (tmp_path / "notes.kv").exists() and not abandoned.exists()


@pytest.mark.parametrize("sizes", [[1000], [100, 5000], [5000, 100], [1000] * 20])
def test_the_least_cap_keeps_a_block_of_each_group(tmp_path, sizes):
    folder = BlockFolder(tmp_path, least_size_cap(sizes))
    for number, size in enumerate(sizes):
        folder.write(name(number), payload(number, size))
    folder.close()
    assert len(files(tmp_path)) == len(sizes)


def test_a_stalled_disk_stalls_nothing_and_takes_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "QUEUE_BYTES", 64)  # two blocks
    resume, write_file = threading.Event(), BlockFolder._write_file
    monkeypatch.setattr(BlockFolder, "_write_file", lambda *args: resume.wait(30) and write_file(*args))
    d = Driver(32, folder=tmp_path)
    d.run(span(0, 40))
    d.cache.refresh()
    assert len(d.disk.backlog) == 8
    resume.set()
    d.disk.flush()
    d.disk.close()
    assert session(tmp_path, span(0, 40)) == [40]


WRITER = """
import itertools, sys, numpy as np
from pathlib import Path
from fleetwing.cache.tiers.disk import BlockFolder
folder = BlockFolder(Path(sys.argv[1]), 16 << 20)
for count in itertools.count():
    number = count % 100
    folder.write(number.to_bytes(16), np.full((1, 1 << 18), number, np.uint8))
    folder.wait()
    if count == 150:
        print(flush=True)
"""


def test_two_processes_share_a_folder_and_may_be_killed_in_mid_write(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(Path(disk.__file__).parents[3])}
    command = [sys.executable, "-c", WRITER, str(tmp_path)]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for _ in range(2)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()

    assert sum(file.stat().st_size for file in files(tmp_path)) <= 16 << 20
    folder, buffer = BlockFolder(tmp_path, 16 << 20), payload(0, 1 << 18)
    present = [number for number in range(100) if name(number) in folder]
    assert present
    for number in present:
        assert folder.read(name(number), buffer) and (buffer == number).all()
    folder.close()


def test_blocks_of_priority_zero_are_not_written(tmp_path):
    session(tmp_path, PROMPT, retention=Retention(ranges=[RetentionRange(8, None, 0)]))
    assert len(files(tmp_path)) == 2
    assert session(tmp_path, PROMPT) == [8]
