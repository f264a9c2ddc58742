"""Keeps two runs off one output. The operating system holds the lock, so a killed run leaves none."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path

from fleetwing.batch.destination import Destination
from fleetwing.batch.errors import FileError


@contextmanager
def sole_writer(output: Destination) -> Iterator[None]:
    if output.is_stream:
        yield
        return
    # The output and its journal are both replaced in the course of a run, so neither can carry the lock.
    name = blake2b(os.fsencode(output.path.name), digest_size=6).hexdigest()
    path = output.path.with_name(f".fleetwing-{name}.lock")
    try:
        descriptor = _acquire(path)
    except OSError as error:
        raise FileError(f"cannot lock {output.name} through {path}: {error.strerror}") from None
    if descriptor is None:
        raise FileError(f"another run is writing {output.name}; wait for it to end, or choose another path")
    try:
        yield
    finally:
        if sys.platform == "win32":  # An open file cannot be removed there.
            os.close(descriptor)
        with suppress(OSError):
            path.unlink()
        if sys.platform != "win32":
            os.close(descriptor)


def _acquire(path: Path) -> int | None:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        if not _try_lock(descriptor):
            os.close(descriptor)
            return None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)  # The last holder removed the file just after we opened it.


def _try_lock(descriptor: int) -> bool:
    """False only if someone else holds it. On a file system without locks, a run goes on unguarded."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
