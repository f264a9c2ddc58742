"""Keeps two runs off one output. The operating system holds the lock, so a killed run leaves none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

from fleetwing.batch.destination import Destination
from fleetwing.batch.errors import FileError
from fleetwing.system import lock_file, unlock_file


@contextmanager
def sole_writer(output: Destination) -> Iterator[None]:
    if output.is_stream:
        yield
        return
    # The output and its journal are both replaced in the course of a run, so neither can carry the lock.
    name = blake2b(os.fsencode(output.path.name), digest_size=6).hexdigest()
    path = output.path.with_name(f".fleetwing-{name}.lock")
    try:
        descriptor = lock_file(path)
    except OSError as error:
        raise FileError(f"cannot lock {output.name} through {path}: {error.strerror}") from None
    if descriptor is None:
        raise FileError(f"another run is writing {output.name}; wait for it to end, or choose another path")
    try:
        yield
    finally:
        unlock_file(path, descriptor)
