"""Checks OpenAI-style messages, and copies them into the plain data that a template may see."""

import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from fleetwing.errors import RequestError

MAX_NESTING = 64

Message = Mapping[str, Any]


def is_message(value: object) -> bool:
    """A mapping, or a Pydantic model such as the messages that OpenAI's client returns."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def clean_messages(messages: object) -> list[dict[str, Any]]:
    """A checked copy. Keys that hold None are dropped, since many templates would print the word."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise RequestError(f"A conversation is a list of one or more messages, not {reprlib.repr(messages)}")
    return [_clean_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def plain_data(value: Any, where: str, depth: int = 0) -> Any:
    """A copy made of JSON's types alone: a template could call the methods of any other object."""
    if depth > MAX_NESTING:
        raise RequestError(f"{where} is nested more than {MAX_NESTING} levels deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # For a string enum, its value and not its name.
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if is_message(value):
        items = value.items() if isinstance(value, Mapping) else value.model_dump().items()
        return {plain_data(key, where, depth + 1): plain_data(item, where, depth + 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [plain_data(item, where, depth + 1) for item in value]
    raise RequestError(f"{where} holds a value of type {type(value).__name__}, which is not JSON data")


def _clean_message(message: Any, where: str) -> dict[str, Any]:
    if not is_message(message):
        raise RequestError(f"{where} must be a dict with 'role' and 'content', not {reprlib.repr(message)}")
    fields = message if isinstance(message, Mapping) else message.model_dump()
    if not isinstance(fields.get("role"), str) or not fields["role"]:
        raise RequestError(f"{where} needs a 'role', such as 'user'")
    if "content" not in fields and not fields.get("tool_calls"):
        raise RequestError(f"{where} has no 'content'")

    content = fields.get("content")
    if isinstance(content, list | tuple):
        for index, part in enumerate(content):
            _check_part(part, f"{where}.content[{index}]")
    elif not isinstance(content, str | None):
        raise RequestError(
            f"{where}.content must be a string or a list of parts, not {reprlib.repr(content)}"
        )
    return {key: value for key, value in plain_data(fields, where).items() if value is not None}


def _check_part(part: object, where: str) -> None:
    if not isinstance(part, Mapping) or "type" not in part:
        raise RequestError(f"{where} must be a dict with a 'type', not {reprlib.repr(part)}")
    if part["type"] != "text":
        raise RequestError(f"{where} has the type {reprlib.repr(part['type'])}, but only text is supported")
    if not isinstance(part.get("text"), str):
        raise RequestError(f"{where} needs a 'text' that is a string")
