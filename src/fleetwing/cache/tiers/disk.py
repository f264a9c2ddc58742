"""The disk tier: a folder of blocks that outlives the process, and that several processes may share.

Blocks are written on a thread of their own, and read when no pool has them. Nothing is locked. A file appears
by rename, and is trusted only if its header and checksum are right, so the worst that a crash, a race or a
stranger's file can cause is a miss.
"""

import logging
import os
import queue
import re
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.base import BlockStore
from fleetwing.cache.hashing import hash_fields
from fleetwing.cache.pool import KVBlock
from fleetwing.errors import ConfigError
from fleetwing.system import make_private, open_private, write_then_rename

logger = logging.getLogger("fleetwing")

MAGIC, VERSION = b"FLEETWKV", 1
HEADER = struct.Struct("<8sI16sQ16s")  # magic, version, name, payload bytes, the payload's XXH3-128
QUEUE_BYTES = 32 << 20  # payloads waiting for the writer, plus at most one more
_QUEUE_ENTRIES = 4096
_EXPORT_BYTES_PER_STEP = 32 << 20  # Exporting is a copy on the engine's thread, so a step does only so much.
_OUR_FILE = re.compile(r"[0-9a-f]{32}\.(kv|[0-9a-f]{16}\.tmp)")  # nothing else is counted or deleted
_ABANDONED_SECONDS = 600
_SLICES = 16


def least_size_cap(payloads: list[int]) -> int:
    """The cap below which a file of each of these sizes cannot be kept at once."""
    size = sum(HEADER.size + payload for payload in payloads)
    return -(-size * _SLICES // (_SLICES - 2))


def _header(name: bytes, data: NDArray[np.uint8]) -> bytes:
    return HEADER.pack(MAGIC, VERSION, name, data.nbytes, xxhash.xxh3_128_digest(data.data))


class _Allowance:
    """The bytes that may be written before a folder is measured again. A process's engines share it."""

    def __init__(self) -> None:
        self.bytes, self.lock = 0, threading.Lock()


_ALLOWANCES = WeakValueDictionary[tuple[int, Path, int], _Allowance]()  # by process, folder and cap


class BlockFolder:
    """The files, by name. One thread calls it and reads; another makes every change to the folder."""

    def __init__(self, path: Path, size_cap: int) -> None:
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigError(
                f"kv_cache_dir {path} cannot be used: {cause}; name a folder that you can write to"
            ) from error
        make_private(path, _OUR_FILE)  # Even a block's name tells whether a guessed prompt was sent.
        self._path = path
        self._size_cap = size_cap
        self._jobs: queue.Queue[tuple[bytes, NDArray[np.uint8] | None] | None] = queue.Queue()
        self._unwritten: set[bytes] = set()
        self._bytes_queued = self._bytes_done = 0  # Each is changed by one thread only.
        self._unreadable: set[bytes] = set()  # damaged files that could not be deleted
        self._allowance = _ALLOWANCES.setdefault((os.getpid(), path.resolve(), size_cap), _Allowance())
        self._warned = False
        self._writer = threading.Thread(target=self._write_jobs, name="fleetwing-disk", daemon=True)
        self._writer.start()

    def __contains__(self, name: bytes) -> bool:
        """A search for a snapshot asks this for every token, and a `Path` would take most of that time."""
        return name not in self._unreadable and os.access(f"{self._path}/{name.hex()}.kv", os.R_OK)

    @property
    def busy(self) -> bool:
        return self._jobs.qsize() >= _QUEUE_ENTRIES or self._bytes_queued - self._bytes_done >= QUEUE_BYTES

    def read(self, name: bytes, into: NDArray[np.uint8]) -> bool:
        """Fills `into`, which has the expected size. After a failure the name is not in the folder."""
        with suppress(OSError), self._file(name).open("rb") as file:
            header = file.read(HEADER.size)
            if file.readinto(into.data) == into.nbytes and not file.read(1) and header == _header(name, into):
                return True
        try:
            self._file(name).unlink(missing_ok=True)
        except OSError:
            self._unreadable.add(name)
        return False

    def touch(self, name: bytes) -> bool:
        """Marks a file as just used. False if there is none, nor one on its way."""
        if name not in self._unwritten and name not in self:
            return False
        self._jobs.put((name, None))
        return True

    def write(self, name: bytes, data: NDArray[np.uint8]) -> None:
        """Returns at once. To keep memory bounded, call it only while the folder is not busy."""
        self._unwritten.add(name)
        self._bytes_queued += data.nbytes
        self._jobs.put((name, np.ascontiguousarray(data)))

    def wait(self) -> None:
        self._jobs.join()

    def close(self) -> None:
        self._jobs.put(None)
        self._writer.join()

    def _file(self, name: bytes) -> Path:
        return self._path / f"{name.hex()}.kv"

    def _write_jobs(self) -> None:
        while job := self._jobs.get():
            name, data = job
            try:
                if data is not None:
                    with self._allowance.lock:
                        self._write_file(name, data)
                with suppress(FileNotFoundError):
                    now = time.time_ns()  # The file system's own clock is too coarse to order a chain.
                    os.utime(self._file(name), ns=(now, now))
            except OSError as error:
                if not self._warned:
                    logger.warning("Cannot write to kv_cache_dir %s: %s", self._path, error)
                self._warned = True
            finally:
                if data is not None:
                    self._unwritten.discard(name)
                    self._bytes_done += data.nbytes
                self._jobs.task_done()

    def _write_file(self, name: bytes, data: NDArray[np.uint8]) -> None:
        size = HEADER.size + data.nbytes
        if size > self._allowance.bytes:
            # Measuring is a scan, so it is done once for each slice of the cap. A second slice is kept clear
            # for another process, whose writes show only in the next scan.
            share = self._size_cap // _SLICES
            self._trim(self._size_cap - max(share, size) - share)
            self._allowance.bytes = max(share, size)
        self._allowance.bytes -= size
        temporary = self._path / f"{name.hex()}.{os.urandom(8).hex()}.tmp"
        with (
            write_then_rename(temporary, self._file(name)),
            open(temporary, "xb", opener=open_private) as file,
        ):
            file.write(_header(name, data))
            file.write(data.data)

    def _trim(self, target: int) -> None:
        """Deletes what killed writers left, then the least recently used files, down to `target` bytes."""
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        files = []
        with os.scandir(self._path) as entries:
            for entry in entries:
                with suppress(OSError):  # Another process may be trimming too.
                    if not _OUR_FILE.fullmatch(entry.name):
                        continue
                    status = entry.stat()
                    if entry.name.endswith(".tmp") and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        Path(entry.path).unlink()
                    else:
                        files.append((status.st_mtime_ns, status.st_size, entry.path))
        excess = sum(size for _, size, _ in files) - target
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            with suppress(OSError):
                Path(path).unlink(missing_ok=True)
                excess -= size


def _if_stored(block: KVBlock) -> KVBlock | None:
    return block if block.hash else None


class DiskTier:
    """Moves one store's blocks to and from a folder. A file's name covers the store's fingerprint."""

    def __init__(self, folder: BlockFolder, store: BlockStore) -> None:
        self._folder = folder
        self._store = store
        self._buffers = [np.empty((1, group.block_bytes), np.uint8) for group in store.groups]
        # Blocks wait here uncopied, and unheld: one that is dropped before its turn is not written.
        self.backlog: OrderedDict[tuple[int, bytes], Callable[[], KVBlock | None]] = OrderedDict()

    def has(self, group: int, block_hash: bytes) -> bool:
        return self._name(group, block_hash) in self._folder

    def load(self, group: int, block_hash: bytes, block_id: int) -> bool:
        buffer = self._buffers[group]
        if not self._folder.read(self._name(group, block_hash), buffer):
            return False
        self._store.import_blocks(group, [block_id], buffer)
        return True

    def keep(self, group: int, blocks: Iterable[KVBlock]) -> None:
        """Queues full blocks to be written or, if they are on disk, to be marked as used, in this order.

        A request gives priority 0 to what no one will ask for again, so those are not worth a file.
        """
        for block in blocks:
            if block.hash and block.retention.priority:
                self.keep_found(group, block.hash, partial(_if_stored, block))

    def keep_found(self, group: int, block_hash: bytes, find: Callable[[], KVBlock | None]) -> None:
        """As `keep`, for whichever block `find` gives when its turn comes."""
        self.backlog[group, block_hash] = find
        self.backlog.move_to_end((group, block_hash))

    def touch(self, group: int, block_hash: bytes) -> None:
        """Marks a file as just used, if there is one and the writer has time."""
        if not self._folder.busy:
            self._folder.touch(self._name(group, block_hash))

    def drain(self) -> None:
        """Hands the writer as much of the backlog as it has room for. It never waits."""
        exported = 0
        while self.backlog and exported < _EXPORT_BYTES_PER_STEP:
            (group, block_hash), find = next(iter(self.backlog.items()))
            if (block := find()) and self._folder.busy:
                return
            del self.backlog[group, block_hash]
            name = self._name(group, block_hash)
            if block and block.retention.priority and not self._folder.touch(name):
                data = (
                    self._store.export_blocks(group, [block.block_id]) if block.data is None else block.data
                )
                self._folder.write(name, data)
                exported += data.nbytes

    def flush(self) -> None:
        self._folder.wait()
        while self.backlog:
            self.drain()
            self._folder.wait()

    def close(self) -> None:
        self._folder.close()

    def _name(self, group: int, block_hash: bytes) -> bytes:
        return hash_fields(model=self._store.fingerprint, group=str(group), block=block_hash)
