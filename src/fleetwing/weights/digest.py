"""Digests that identify a file or a model by every byte of its content, wherever it lies.

Reading gigabytes would delay every start, so a large file's digest is remembered in the cache folder, under
its inode, size, mtime and ctime. No program can set a ctime, so a change shows even if the mtime is put back.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from fleetwing.errors import ModelError
from fleetwing.system import cache_folder
from fleetwing.weights.checkpoint import weight_files
from fleetwing.weights.schemes import SCHEME_FILES

_FORMAT_VERSION = 1
_REMEMBERED_BYTES = 8 << 20  # A smaller file is read in a few milliseconds.
# The coarsest clock of a file system, FAT's. Within one tick, a second change leaves the times as they were.
_TICK_NS = 2 * 10**9
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_ATTEMPTS = 3

# The files besides the weights that can change an answer.
_MODEL_FILES = (
    "config.json",
    *SCHEME_FILES,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
)


def model_digest(folder: Path) -> str:
    """The digest of a model: its weights, configs, tokenizer and chat templates."""
    named = [folder / name for name in _MODEL_FILES if (folder / name).exists()]
    named += sorted(folder.glob("additional_chat_templates/*.jinja"))
    parts = [f"{path.name} {file_digest(path)}" for path in named]
    return _combine([*parts, files_digest(weight_files(folder))])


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


def _digest_if_unchanged(path: Path) -> str | None:
    with path.open("rb") as file:
        started, status = time.time_ns(), os.fstat(file.fileno())
        record = _record_name(file, status) if status.st_size >= _REMEMBERED_BYTES else None
        if record and (digest := _recall(record)):
            return digest
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        if _stamp(os.fstat(file.fileno())) != _stamp(status):
            return None
    if record and all(abs(started - at) > _TICK_NS for at in (status.st_mtime_ns, status.st_ctime_ns)):
        _remember(record, digest)
    return digest


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """The device is left out, since its number changes with each start of a container."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _record_name(file: BinaryIO, status: os.stat_result) -> str:
    """Also covers samples, since two builds of a read-only image can agree in inode and in both times."""
    name = hashlib.sha256(repr((_FORMAT_VERSION, _stamp(status))).encode())
    for sample in range(1, _SAMPLES + 1):
        file.seek(max(status.st_size * sample // _SAMPLES - _SAMPLE_BYTES, 0))
        name.update(file.read(_SAMPLE_BYTES))
    file.seek(0)
    return name.hexdigest()[:32]


def _recall(record: str) -> str | None:
    with suppress(OSError, RuntimeError):
        if match := re.fullmatch(rb"([0-9a-f]{64})\n", (cache_folder() / "digests" / record).read_bytes()):
            return match[1].decode()
    return None


def _remember(record: str, digest: str) -> None:
    """A failure, or a torn write, only costs the next start's time."""
    with suppress(OSError, RuntimeError):
        folder = cache_folder() / "digests"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / record).write_text(f"{digest}\n", newline="")


def _combine(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
