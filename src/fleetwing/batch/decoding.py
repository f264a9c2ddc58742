"""Reads a user's text file, up to a size limit."""

from pathlib import Path

from fleetwing.batch.errors import FileError
from fleetwing.unicode import EncodingError, decode_text

MAX_FILE_BYTES = 256 * 2**20


def read_text(path: Path, *, escape_bad_bytes: bool = False) -> str:
    """The file as `decode_text` reads it."""
    try:
        return decode_text(_read_bytes(path), escape_bad_bytes=escape_bad_bytes)
    except EncodingError as error:
        raise FileError(f"{path}: {error}") from None


def _read_bytes(path: Path) -> bytes:
    try:
        # A pipe has no size to ask for, so the read is capped as well.
        if path.stat().st_size <= MAX_FILE_BYTES:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) <= MAX_FILE_BYTES:
                return data
    except OSError as error:
        advice = "for standard input, write /dev/stdin" if path == Path("-") else "check the path"
        raise FileError(f"cannot read {path}: {error.strerror}; {advice}") from None
    raise FileError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it into smaller files")
