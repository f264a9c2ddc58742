"""JSON written a piece at a time, so that a large response is never in memory, nor made in one go."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

# ASCII only: some readers split lines at U+2028, and a message may quote a lone surrogate.
to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode

_ITEMS_AT_ONCE = 16
_CHUNK_CHARS = 256 << 10


def json_pieces(value: Any) -> Iterator[str]:
    """An iterator, in an object or in another iterator, stands for a list."""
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
    """None if there is an iterator within."""
    try:
        return to_json(value)
    except TypeError:
        return None
