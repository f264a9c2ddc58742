"""The `context` of `/api/generate`: numbers that a client sends back unread, to go on with a conversation.

Ollama's are token ids, which could hold control tokens and would bypass the template. Ours are the format's
version, and then the messages as JSON text, three bytes to a number.
"""

import json
from collections.abc import Sequence

from fleetwing.protocols.common.json_text import Json, to_json
from fleetwing.protocols.common.validation import FieldError

_VERSION_1 = 0x1F70001  # above any token id, and above any three bytes
_WIDTH = 3


def as_context(messages: Sequence[Json]) -> list[int]:
    """Images are left out, as Ollama leaves them."""
    turns = [[each["role"], _text_of(each["content"])] for each in messages]
    text = to_json(turns).encode()
    text += b" " * (-len(text) % _WIDTH)
    return [_VERSION_1, *(int.from_bytes(text[at : at + _WIDTH]) for at in range(0, len(text), _WIDTH))]


def from_context(context: Sequence[int]) -> list[Json]:
    try:
        turns = json.loads(b"".join(number.to_bytes(_WIDTH) for number in context[1:]))
    except (ValueError, OverflowError, RecursionError):
        turns = None
    if context[0] != _VERSION_1 or not isinstance(turns, list) or not all(map(_is_turn, turns)):
        raise FieldError(
            "context", "is not one that this server gave; start again without it, or use /api/chat"
        )
    return [{"role": role, "content": text} for role, text in turns]


def _is_turn(turn: object) -> bool:
    match turn:
        case ["system" | "user" | "assistant", str()]:
            return True
    return False


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
