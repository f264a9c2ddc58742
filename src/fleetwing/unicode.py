"""Bytes to text, for every file, pipe and HTTP body that a user gives us."""

import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from fleetwing.errors import FleetwingError

ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class EncodingError(FleetwingError):
    """The bytes are not text. The message gives the line and column, but not the file."""


def decode_text(data: bytes | bytearray, *, escape_bad_bytes: bool = False) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, with no byte-order mark and with "\\n" line ends.

    With `escape_bad_bytes`, a byte that is not UTF-8 becomes a lone surrogate and not an error, so that
    the caller can fail only the line that holds it.
    """
    encoding = json.detect_encoding(data).removesuffix("-sig")  # `_normalize` drops the mark.
    errors = "surrogateescape" if escape_bad_bytes and encoding == "utf-8" else "strict"
    try:
        return _normalize(data.decode(encoding, errors))
    except UnicodeDecodeError as error:
        before = _normalize(data[: error.start].decode(encoding))
        raise EncodingError(
            f"{position(before, len(before))}: not valid {encoding.upper()}; save it as UTF-8"
        ) from None


def decode_lines(file: BinaryIO) -> Iterator[str]:
    """The same for a file of any size, from its start. Lines keep their ends, and the first any mark."""
    with open(file.fileno(), "rb", closefd=False) as own:
        own.seek(0)
        encoding = json.detect_encoding(own.read(4)).removesuffix("-sig")
    errors = "surrogateescape" if encoding == "utf-8" else "strict"
    with open(file.fileno(), encoding=encoding, errors=errors, newline="", closefd=False) as text:
        text.seek(0)
        advice = f"not valid {encoding.upper()}; save it as UTF-8"
        try:
            for number, line in enumerate(text, 1):
                if not line.isascii() and (bad_byte := ESCAPED_BYTE.search(line)):
                    raise EncodingError(f"{position(line, bad_byte.start(), number)}: {advice}")
                yield line
        except UnicodeError:
            raise EncodingError(advice) from None


def position(text: str, offset: int, first_line: int = 1) -> str:
    """The line and column of `offset`, as an editor counts them."""
    line = first_line + text.count("\n", 0, offset)
    column = offset - text.rfind("\n", 0, offset)
    return f"line {line}, column {column}"


def _normalize(text: str) -> str:
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
