"""Digests that identify a file or a model by every byte of its content, wherever it lies.

Reading gigabytes would delay every start, so a large file's digest is remembered in the cache folder, under
its inode, size, mtime and ctime. No program can set a ctime, so a change shows even if the mtime is put back.
"""

import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from fleetwing.errors import ModelError
from fleetwing.sources import cache

_FORMAT_VERSION = 1
_REMEMBERED_BYTES = 8 << 20  # A smaller file is read in a few milliseconds.
_ANNOUNCED_BYTES = 2 << 30
# The coarsest clock of a file system, FAT's. Within one tick, a second change leaves the times as they were.
_TICK_NS = 2 * 10**9
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_ATTEMPTS = 3

_known: dict[str, str] = {}  # by the record's name, for when the cache cannot be written


def model_digest(small_files: Iterable[Path], weight_files: Iterable[Path]) -> str:
    """The digest of a model. A small file's name gives its role, so it counts; a weight file's does not."""
    return _combine(
        [*(f"{path.name} {file_digest(path)}" for path in small_files), files_digest(weight_files)]
    )


def known_model_digest(small_files: Iterable[Path], weight_files: Iterable[Path]) -> str | None:
    """What `model_digest` would give, or None if that takes reading a large file. It may trust a file's name,
    so it serves to find a model's caches, and never to load them.
    """
    if None in (weights := [_known_digest(path) for path in weight_files]):
        return None
    small = (f"{path.name} {file_digest(path)}" for path in small_files)
    return _combine([*small, _combine(map(str, weights))])


def files_digest(paths: Iterable[Path]) -> str:
    """One digest for several files, in this order. Their names play no part."""
    return _combine(map(file_digest, paths))


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, in hex. Raises ModelError if it cannot be read, or is still being written."""
    try:
        for _ in range(_ATTEMPTS):
            if digest := _digest_if_unchanged(path):
                return digest
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}") from error
    raise ModelError(f"{path} keeps changing while it is read; try again once it is completely written")


def remembered_equality(question: Iterable[str], compare: Callable[[], bool]) -> bool:
    """The result of a slow comparison, made once. The `question` must hold a digest of what is compared."""
    record = _combine(question)[:32]
    if not (answer := _recall(record)):
        _remember(record, answer := "equal" if compare() else "different")
    return answer == "equal"


class FileHeader:
    """The bytes from which a file's offsets were read. A later read checks that they are still there.

    A header can list tens of thousands of tensors, so it is compared again only if the file may have changed.
    """

    def __init__(self, content: bytes, at: int = 0) -> None:
        self._content, self._at = content, at
        self._compared: tuple[int, ...] | None = None  # the file's stamp then

    def is_in(self, file: BinaryIO) -> bool:
        now, status = time.time_ns(), os.fstat(file.fileno())
        if file_stamp(status) != self._compared:
            file.seek(self._at)
            if file.read(len(self._content)) != self._content:
                return False
            self._compared = file_stamp(status) if _is_settled(status, now) else None
        return True


def _digest_if_unchanged(path: Path) -> str | None:
    with path.open("rb") as file:
        started, status = time.time_ns(), os.fstat(file.fileno())
        record = _record_name(file, status) if status.st_size >= _REMEMBERED_BYTES else None
        if record and (digest := _recall(record)):
            return digest
        if status.st_size >= _ANNOUNCED_BYTES:
            logging.getLogger("fleetwing").info("Reading %s once, to know it by its content", path.name)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        if file_stamp(os.fstat(file.fileno())) != file_stamp(status):
            return None
    if record and _is_settled(status, started):
        _remember(record, digest)
    return digest


def _known_digest(path: Path) -> str | None:
    """The hub's cache and Ollama's both name a large file after its SHA-256."""
    with path.open("rb") as file:
        if (status := os.fstat(file.fileno())).st_size < _REMEMBERED_BYTES:
            return file_digest(path)
        blob = path.readlink() if path.is_symlink() else path
        named = re.fullmatch(r"(?:sha256[-:])?([0-9a-f]{64})", blob.name)
        return _recall(_record_name(file, status)) or (named[1] if named else None)


def file_stamp(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file does. The device is left out: its number changes with each container."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_settled(status: os.stat_result, now: int) -> bool:
    """Whether any change from `now` on would show in the stamp."""
    return all(abs(now - at) > _TICK_NS for at in (status.st_mtime_ns, status.st_ctime_ns))


def _record_name(file: BinaryIO, status: os.stat_result) -> str:
    """Hashes the stamp, and samples too: two builds of a read-only image can agree in their stamps."""
    name = hashlib.sha256(repr((_FORMAT_VERSION, file_stamp(status))).encode())
    for sample in range(1, _SAMPLES + 1):
        file.seek(max(status.st_size * sample // _SAMPLES - _SAMPLE_BYTES, 0))
        name.update(file.read(_SAMPLE_BYTES))
    file.seek(0)
    return name.hexdigest()[:32]


def _recall(record: str) -> str | None:
    if record not in _known:
        content = cache.read_record("digests", record)
        if match := re.fullmatch(rb"([0-9a-f]{64}|equal|different)\n", content):
            _known[record] = match[1].decode()
    return _known.get(record)


def _remember(record: str, answer: str) -> None:
    _known[record] = answer
    cache.keep_record("digests", record, f"{answer}\n".encode())


def _combine(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
