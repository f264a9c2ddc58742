"""Reads a text file the same way whichever editor or shell saved it."""

import json
from pathlib import Path

from fleetwing.batch.errors import FileError
from fleetwing.openai_api.strict_json import position

MAX_FILE_BYTES = 256 * 2**20


def read_text(path: Path, *, escape_bad_bytes: bool = False) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and with "\\n" line ends.

    With `escape_bad_bytes`, a byte that is not UTF-8 becomes a lone surrogate and not an error, so that
    the caller can fail only the line that holds it.
    """
    data = _read_bytes(path)
    encoding = json.detect_encoding(data).removesuffix("-sig")  # The mark is dropped below.
    try:
        text = data.decode(
            encoding, "surrogateescape" if escape_bad_bytes and encoding == "utf-8" else "strict"
        )
    except UnicodeDecodeError as error:
        before = _normalize(data[: error.start].decode(encoding))
        raise FileError(
            f"{path}: {position(before, len(before))}: not valid {encoding.upper()}; save the file as UTF-8"
        ) from None
    return _normalize(text)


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


def _normalize(text: str) -> str:
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
