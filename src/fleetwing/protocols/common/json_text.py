"""JSON text, read strictly and written in pieces.

Reading has none of Python's leniencies, and gives a line and column for every fault. Writing is lazy, so
that a large response is never in memory, nor made in one go.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from fleetwing.errors import FleetwingError
from fleetwing.unicode import ESCAPED_BYTE, position

Json = dict[str, Any]

MAX_NESTING = 64

_TOKEN = re.compile(
    r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?'
    r"|(?P<open>[\[{])|(?P<close>[\]}])"
    r"|(?P<number>NaN|-?Infinity|-?[0-9][0-9.eE+-]*)"
)
_ADVICE = {
    "Expecting property name enclosed in double quotes": "expected a key in double quotes",
    "Expecting ',' delimiter": "expected a comma or a closing bracket",
    "Expecting ':' delimiter": "expected a colon after the key",
    "Expecting value": "expected a value: a string in double quotes, a number, true, false, null, [ or {",
    "Extra data": "expected nothing more after the closing bracket",
    "Invalid control character at": "close the string, or write its line breaks as \\n and its tabs as \\t",
    "Invalid \\escape": "write a backslash in a string as \\\\",
    "Unterminated string starting at": "this string is never closed; is the file cut short?",
}

# ASCII only: some readers split lines at U+2028, and a message may quote a lone surrogate.
to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode

_ITEMS_AT_ONCE = 16
_CHUNK_CHARS = 256 << 10


class JsonError(FleetwingError):
    """The text is not valid JSON."""


def parse_json(text: str, first_line: int = 1) -> Any:
    """Parses `text`, which starts on line `first_line` of its file."""
    if not text.isascii() and (bad_byte := ESCAPED_BYTE.search(text)):
        offset, fault = bad_byte.start(), "not valid UTF-8; save the file as UTF-8"
    else:
        try:
            value = _DECODER.decode(text)
            check_nesting(value)
            return value
        except json.JSONDecodeError as error:
            offset, fault = _explain_syntax_error(error)
        except (ValueError, RecursionError):
            offset, fault = _find_refused_token(text)
    raise JsonError(f"{position(text, offset, first_line)}: {fault}")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("duplicate key")
    return fields


def _finite_float(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError("not finite")
    return number


_DECODER = json.JSONDecoder(
    object_pairs_hook=unique_keys, parse_float=_finite_float, parse_constant=_finite_float
)


def check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise ValueError("too deep")


def _explain_syntax_error(error: json.JSONDecodeError) -> tuple[int, str]:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not after.strip():
        return error.pos, "the JSON ends too early; is a closing bracket missing?"
    if before.endswith(",") and after.startswith(("]", "}")):
        return len(before) - 1, "remove this comma, as JSON allows none before a closing bracket"
    if after.startswith(("//", "/*", "#")):
        return error.pos, "remove this comment, as JSON allows none"
    if after.startswith("```"):
        return error.pos, "remove this Markdown fence"
    return error.pos, _ADVICE.get(error.msg, error.msg)


def _find_refused_token(text: str) -> tuple[int, str]:
    """Finds what the decoder's hooks refused, since they are not told where they are."""
    open_scopes: list[set[str]] = []  # the keys seen in each
    for token in _TOKEN.finditer(text):
        if token["open"]:
            open_scopes.append(set())
            if len(open_scopes) > MAX_NESTING:
                return token.start(), f"nested deeper than the limit of {MAX_NESTING} levels"
        elif token["close"]:
            open_scopes.pop()
        elif token["colon"]:
            key = json.loads(token["string"])
            if key in open_scopes[-1]:
                return token.start(), f"the key {key[:60]!r} appears twice in one object; keep one"
            open_scopes[-1].add(key)
        elif token["number"] and not math.isfinite(float(token["number"])):
            return token.start(), f"{token['number'][:20]} is not a finite number; write one that is"
    return 0, "not valid JSON"


def json_pieces(value: Any) -> Iterator[str]:
    """The text of a value. An iterator, in an object or in another iterator, stands for a list."""
    if isinstance(value, Iterator):
        opening = "["
        while items := list(islice(value, _ITEMS_AT_ONCE)):
            if (plain := _plain(items)) is not None:
                yield opening + plain[1:-1]
            else:
                for number, item in enumerate(items):
                    yield "," if number else opening
                    yield from json_pieces(item)
            opening = ","
        yield "]" if opening == "," else "[]"
    elif (plain := _plain(value)) is not None:
        yield plain
    else:
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{to_json(key)}:"
            yield from json_pieces(item)
        yield "}"


def next_chunk(pieces: Iterator[str]) -> tuple[str, bool]:
    """As many pieces as are worth sending at once, and whether more may follow."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= _CHUNK_CHARS:
            break
    return "".join(taken), size >= _CHUNK_CHARS


def _plain(value: Any) -> str | None:
    """The text of a value, or None if there is an iterator within."""
    try:
        return to_json(value)
    except TypeError:
        return None
