"""Packed weights on disk, so that a second start maps them instead of converting them again.

A file is a 4096-byte header (magic, version, a digest of all that went in, a checksum) and then the
bytes of the `WeightLayout`. One that is stale, foreign or damaged is rebuilt.

A large file would take too long to check on every start. Once it is on disk and known to be sound, it is
trusted: it gets an mtime that follows from its checksum. Any write changes that, and has it checked again.
"""

import contextlib
import logging
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing import system
from fleetwing.backends.cpu._native import BUILD
from fleetwing.errors import ConfigError, format_size
from fleetwing.sources import cache
from fleetwing.sources.checkpoint import Checkpoint

FORMAT_VERSION = 1
_MAGIC = b"FWPACKED"
_HEADER = struct.Struct("<8sI16s16s4052x")
_TRUSTED_BYTES = 2 << 30  # A smaller file is checked in a tenth of a second, sooner than it is synced.

log = logging.getLogger("fleetwing")


class PackedWeights(NamedTuple):
    """The memory of a model's packed weights, and the digests that identify it."""

    memory: NDArray[np.uint8]
    sources: bytes  # a digest of all that went in
    checksum: bytes  # of what came out
    is_mapped: bool = True  # from a file, so that the system can drop its pages and read them again


def load_or_pack(
    checkpoint: Checkpoint, kind: str, details: object, size: int, pack: Callable[[NDArray[np.uint8]], None]
) -> PackedWeights:
    """The `size` bytes that `pack` fills in, from the cache if they are there.

    A model has one file of each `kind`. It is rebuilt when the kernels or the `details` change.
    """
    if not checkpoint.files:  # Weights that were made up are not worth a file.
        made = np.frombuffer(system.reserve_memory(size), np.uint8)
        pack(made)
        return PackedWeights(made, b"", xxhash.xxh3_128_digest(made.data), is_mapped=False)
    cache.size_cap()  # A bad setting shows now, and not after the packing.
    cache.make_private()
    digest = checkpoint.digest()
    name = f"{digest[:32]}-{kind}.packed"
    sources = xxhash.xxh3_128_digest(repr((BUILD, digest, details)).encode())
    with contextlib.suppress(OSError):
        path = system.cache_folder() / "weights" / name
        found = _map(path, sources, size)
        if found and (
            _is_trusted(path, found) or xxhash.xxh3_128_digest(found.memory.data) == found.checksum
        ):
            _mark_sound(path, found)
            cache.note_owner(path, checkpoint.source.path)
            return found
        log.info("The packed weights in %s are stale or damaged, and will be rebuilt", path)

    def fill(memory: memoryview) -> bytes:
        pack(np.frombuffer(memory, np.uint8))
        checkpoint.require_unchanged(digest)
        return xxhash.xxh3_128_digest(memory)

    place = ""
    try:
        place = f" in {system.cache_folder()}"
        path = cache.open_section("weights") / name
        _store(path, sources, size, fill)
        if found := _map(path, sources, size):  # Another process may have replaced it already.
            _mark_sound(path, found)
            cache.note_owner(path, checkpoint.source.path)
            cache.make_room()  # Others may have written meanwhile.
            return found
    except OSError as error:
        if 0 < system.available_memory() < size:
            raise ConfigError(
                f"The weights take {format_size(size)}, more than the memory available, and cannot be "
                f"mapped from a file{place} ({error.strerror}). Set FLEETWING_CACHE to a folder with room."
            ) from error
        log.warning(
            "Cannot cache the packed weights%s (%s), so each start packs them again. Set FLEETWING_CACHE to "
            "a folder that you can write to, with room for %d MB",
            *(place, error.strerror, size // 10**6 + 1),
        )
    memory = system.reserve_memory(size)
    return PackedWeights(np.frombuffer(memory, np.uint8), sources, fill(memory), is_mapped=False)


def _map(path: Path, sources: bytes, size: int) -> PackedWeights | None:
    """Maps the file, if its header and size are right. It counts as in use while it is mapped."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size != _HEADER.size + size:
            return None
        system.mark_in_use(file)
        content = system.map_file(file)
    magic, version, recorded, checksum = _HEADER.unpack_from(content)
    if (magic, version, recorded) != (_MAGIC, FORMAT_VERSION, sources):
        return None
    return PackedWeights(np.frombuffer(content, np.uint8, offset=_HEADER.size), sources, checksum)


def _trusted_mtime(weights: PackedWeights) -> int:
    """A time in 2001 or 2002, in nanoseconds. It is an even second, as FAT keeps no other."""
    return (10**9 + 2 * int.from_bytes(weights.checksum[:3])) * 10**9


def _is_trusted(path: Path, weights: PackedWeights) -> bool:
    return weights.memory.size >= _TRUSTED_BYTES and path.stat().st_mtime_ns == _trusted_mtime(weights)


def _mark_sound(path: Path, weights: PackedWeights) -> None:
    """Notes this use of a sound file, and marks a large one as trusted. No crash tears it after the sync."""
    if weights.memory.size < _TRUSTED_BYTES:
        cache.mark_used(path)
        return
    with contextlib.suppress(OSError):
        if not _is_trusted(path, weights):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        cache.mark_used(path, _trusted_mtime(weights))


def _store(path: Path, sources: bytes, size: int, fill: Callable[[memoryview], bytes]) -> None:
    """Has the weights packed straight into the file's pages, so that memory never holds them twice.

    No fsync: the checksum catches a file torn by a crash.
    """
    partial = path.with_name(f"{path.stem}.{os.urandom(8).hex()}.partial")
    cache.make_room(_HEADER.size + size)
    with system.write_then_rename(partial, path), open(partial, "x+b", opener=system.open_private) as file:
        content = system.map_new_file(file, _HEADER.size + size)
        _HEADER.pack_into(content, 0, _MAGIC, FORMAT_VERSION, sources, fill(content[_HEADER.size :]))
        del content  # Windows renames no file that is mapped.
