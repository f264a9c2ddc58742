"""The fault that stops a whole file, as opposed to the `RequestError` that fails one request in it."""

from fleetwing.errors import FleetwingError


class FileError(FleetwingError):
    """A file cannot be read or written, or is not what it should be."""
