"""Packed weights on disk, so that a second start maps them instead of converting them again.

A file is a 4096-byte header (magic, version, a digest of all that went in, a checksum) and then the
Layout's bytes. One that is stale, foreign or damaged is simply rebuilt.
"""

import contextlib
import logging
import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.system import HUGE_PAGE, map_file

FORMAT_VERSION = 1
_MAGIC = b"FWPACKED"
_HEADER = struct.Struct("<8sI16s16s4052x")
_ABANDONED_SECONDS = 3600

log = logging.getLogger("fleetwing")


class PackedWeights(NamedTuple):
    memory: NDArray[np.uint8]
    checksum: bytes

    @classmethod
    def of(cls, memory: NDArray[np.uint8]) -> "PackedWeights":
        return cls(memory, xxhash.xxh3_128_digest(memory.data))


def read_cached(path: Path, sources: bytes, size: int) -> PackedWeights | None:
    try:
        with path.open("rb") as file:
            content = map_file(file)
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    if len(content) == _HEADER.size + size:
        magic, version, recorded, checksum = _HEADER.unpack_from(content)
        if (magic, version, recorded) == (_MAGIC, FORMAT_VERSION, sources):
            weights = PackedWeights.of(np.frombuffer(content, np.uint8, offset=_HEADER.size))
            if weights.checksum == checksum:
                return weights
    log.info("The packed weights in %s are stale or damaged, and will be rebuilt", path)
    return None


def write_cached(path: Path, sources: bytes, weights: PackedWeights) -> None:
    """A failure costs only the next start's time. No fsync: the checksum catches a file torn by a crash."""
    partial = path.with_name(f"{path.stem}.{os.urandom(8).hex()}.partial")
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, sources, weights.checksum)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent)
        with partial.open("wb") as file:
            # Writes that start on a huge page's edge let the page cache hold the file in huge pages.
            file.write(header + weights.memory[: HUGE_PAGE - len(header)].tobytes())
            file.write(weights.memory[HUGE_PAGE - len(header) :].data)
        partial.replace(path)
    except OSError as error:
        log.warning(
            "Cannot cache the packed weights in %s (%s); set FLEETWING_CACHE", path.parent, error.strerror
        )
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob("*.partial"):
        with contextlib.suppress(OSError):
            if partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                partial.unlink()
