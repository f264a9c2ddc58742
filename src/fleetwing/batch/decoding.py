"""Reads a user's text file, up to a size limit."""

from pathlib import Path
from typing import BinaryIO

from fleetwing.batch.errors import FileError
from fleetwing.unicode import EncodingError, decode_text, position

MAX_FILE_BYTES = 256 * 2**20

# How files begin that people take for text. Some of them would even decode.
_NOT_TEXT = {
    b"PK\3\4": "a spreadsheet, a document or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or a document",
    b"{\\rtf": "an RTF document",
    b"%PDF-": "a PDF",
    b"PAR1\x15": "a Parquet table",
    b"\x1f\x8b": "compressed with gzip",
}


def read_text(path: Path, *, escape_bad_bytes: bool = False) -> str:
    """The file as `decode_text` reads it."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _too_large(str(path))
        with path.open("rb") as file:
            return read_stream(file, str(path), escape_bad_bytes=escape_bad_bytes)
    except OSError as error:
        advice = "for standard input, write /dev/stdin" if path == Path("-") else "check the path"
        raise FileError(f"cannot read {path}: {error.strerror}; {advice}") from None


def read_stream(stream: BinaryIO, name: str, *, escape_bad_bytes: bool = False) -> str:
    """The same for a file that is open, or a pipe, which has no size to ask for."""
    data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise _too_large(name)
    if kind := next((kind for start, kind in _NOT_TEXT.items() if data.startswith(start)), None):
        raise FileError(f"{name} is not a text file, but {kind}; save what it holds as text")
    try:
        return decode_text(data, escape_bad_bytes=escape_bad_bytes)
    except EncodingError as error:
        raise FileError(f"{name}: {error}") from None


def refuse_binary(text: str, name: str) -> str:
    """For text with no syntax to give a binary file away."""
    if (offset := text.find("\0")) >= 0:
        raise FileError(f"{name} is not a text file: {position(text, offset)} holds a NUL")
    return text


def _too_large(name: str) -> FileError:
    return FileError(f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it into smaller files")
