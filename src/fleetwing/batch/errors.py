"""The fault that stops a whole file, as opposed to the `RequestError` that fails one request in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from fleetwing.errors import FleetwingError


class FileError(FleetwingError):
    """A file cannot be read or written, or is not what it should be."""


@contextmanager
def explained(failure: str, advice: str) -> Iterator[None]:
    """Turns the system's error into one that says what failed, why, and what to do."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{failure}: {error.strerror}; {advice}") from None
