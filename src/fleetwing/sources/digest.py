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
from fleetwing.sources import cache
from fleetwing.sources.checkpoint import Checkpoint, weight_files
from fleetwing.sources.json_files import is_superseded
from fleetwing.sources.quantized.schemes import SCHEME_FILES
from fleetwing.sources.raw import are_equal
from fleetwing.system import cache_folder, open_private

_FORMAT_VERSION = 1
_REMEMBERED_BYTES = 8 << 20  # A smaller file is read in a few milliseconds.
# The coarsest clock of a file system, FAT's. Within one tick, a second change leaves the times as they were.
_TICK_NS = 2 * 10**9
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_ATTEMPTS = 3

_NETWORK_FILES = ("config.json", *SCHEME_FILES)
# The other files that can change an answer.
_TEXT_AND_IMAGE_FILES = (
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

_known: dict[str, str] = {}  # by the record's name, for when the cache cannot be written


def model_digest(folder: Path) -> str:
    """The digest of a model: its weights, configs, tokenizer and chat templates."""
    named = [folder / name for name in (*_NETWORK_FILES, *_TEXT_AND_IMAGE_FILES)]
    named += sorted(folder.glob("additional_chat_templates/*.jinja"))
    return _combine([*_with_names(named), files_digest(weight_files(folder))])


def checkpoint_digest(checkpoint: Checkpoint) -> str:
    """The part of a model's digest that decides what it computes from tokens: its weights and config."""
    named = (checkpoint.folder / name for name in _NETWORK_FILES)
    return _combine([*_with_names(named), files_digest(checkpoint.files)])


def require_unchanged(checkpoint: Checkpoint, digest: str) -> None:
    """Call this after reading the tensors, so that nothing is kept under the digest of other bytes."""
    if checkpoint_digest(checkpoint) != digest:
        raise ModelError(f"The model in {checkpoint.folder} changed while it was loaded; try again")


def holds_copy(checkpoint: Checkpoint, first: str, second: str) -> bool:
    """Whether two matrices are equal. The answer is remembered, since a warm start reads no other tensor."""
    digest = checkpoint_digest(checkpoint)
    record = _combine([digest, first, second])[:32]
    if not (answer := _recall(record)):
        answer = "equal" if are_equal(checkpoint, first, second) else "different"
        require_unchanged(checkpoint, digest)
        _remember(record, answer)
    return answer == "equal"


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
    if record not in _known:
        with suppress(OSError):
            path = cache_folder() / "digests" / record
            if match := re.fullmatch(rb"([0-9a-f]{64}|equal|different)\n", path.read_bytes()):
                _known[record] = match[1].decode()
                cache.mark_used(path)
    return _known.get(record)


def _remember(record: str, answer: str) -> None:
    """A failure, or a torn write, only costs the next start's time."""
    _known[record] = answer
    with suppress(OSError), open(cache.open_section("digests") / record, "wb", opener=open_private) as file:
        file.write(f"{answer}\n".encode())
    cache.forget_old_digests()


def _with_names(paths: Iterable[Path]) -> list[str]:
    return [f"{path.name} {file_digest(path)}" for path in paths if path.exists() and not is_superseded(path)]


def _combine(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
