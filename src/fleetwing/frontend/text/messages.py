"""OpenAI-style messages: checks them, copies them into plain data for a template, and finds their images."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from fleetwing.errors import RequestError
from fleetwing.system import expand_home

MAX_NESTING = 64
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # where templates look for past reasoning

Message = Mapping[str, Any]
Chat = list[dict[str, Any]]  # checked messages

_URL = re.compile(r"\s*(data(?=:)|[a-z][a-z0-9+.-]{1,30}(?=://))", re.IGNORECASE)


class ImagePart(NamedTuple):
    """An image in a message, as the request gave it."""

    where: str
    source: object
    is_url: bool  # so it never names a file
    low_detail: bool = False


def url_scheme(text: str) -> str | None:
    """The scheme in lower case, or None for a path."""
    return found[1].lower() if (found := _URL.match(text)) else None


def image_path(named: str) -> Path | None:
    """The file that a path or a file URL names. None for any other URL."""
    scheme = url_scheme(named)
    if scheme == "file":
        from urllib.request import url2pathname

        return Path(url2pathname(named.partition("://")[2].removeprefix("localhost")))
    return None if scheme else expand_home(named)


def is_message(value: object) -> bool:
    """Whether it is a mapping, or a Pydantic model such as the messages that OpenAI's client returns."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def clean_messages(messages: object) -> Chat:
    """A checked copy, in which an image is only `{"type": "image"}`.

    Keys that hold None are dropped, since many templates would print the word.
    """
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise RequestError(f"A conversation is a list of one or more messages, not {reprlib.repr(messages)}")
    return [_clean_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def joined_texts(parts: Iterable[Message]) -> str:
    """Text parts as one text. Each is a block of its own, so `Add 12` and `34` must not run together."""
    return "\n".join(part["text"] for part in parts if part["text"])


def image_parts(messages: object) -> list[ImagePart]:
    """The images in order. Faults in anything else are left for `clean_messages` to find."""
    found = []
    for index, message in enumerate(messages if isinstance(messages, Sequence) else ()):
        content = _fields(message).get("content") if is_message(message) else None
        for place, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if _is_image(part):
                found.append(_image_part(part, f"messages[{index}].content[{place}]"))
    return found


def with_images(messages: Any, sources: Sequence[object]) -> Any:
    """The messages with their images, in the order of `image_parts`, taken from other sources."""
    remaining = iter(sources)

    def replaced(message: object) -> object:
        content = _fields(message).get("content") if is_message(message) else None
        if not isinstance(content, list | tuple):
            return message
        parts = [{"type": "image", "image": next(remaining)} if _is_image(part) else part for part in content]
        return {**_fields(message), "content": parts}

    return [replaced(message) for message in messages] if sources else messages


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
        items = _fields(value).items()
        return {plain_data(key, where, depth + 1): plain_data(item, where, depth + 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [plain_data(item, where, depth + 1) for item in value]
    raise RequestError(f"{where} holds a value of type {type(value).__name__}, which is not JSON data")


def _fields(message: Any) -> Message:
    return message if isinstance(message, Mapping) else dict(message.model_dump())


def _clean_message(message: Any, where: str) -> dict[str, Any]:
    if not is_message(message):
        raise RequestError(f"{where} must be a dict with 'role' and 'content', not {reprlib.repr(message)}")
    fields = _fields(message)
    if not isinstance(fields.get("role"), str) or not fields["role"]:
        raise RequestError(f"{where} needs a 'role', such as 'user'")
    if "content" not in fields and not fields.get("tool_calls"):
        raise RequestError(f"{where} has no 'content'")
    if fields.get("images"):
        raise RequestError(f"{where} has 'images', which no template reads: make each a part of 'content'")

    content = fields.get("content")
    if isinstance(content, list | tuple):
        parts = [_clean_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
        fields = {**fields, "content": parts}
    elif not isinstance(content, str | None):
        raise RequestError(
            f"{where}.content must be a string or a list of parts, not {reprlib.repr(content)}"
        )
    return {key: value for key, value in plain_data(fields, where).items() if value is not None}


def _clean_part(part: object, where: str) -> Message:
    if not isinstance(part, Mapping) or "type" not in part:
        raise RequestError(f"{where} must be a dict with a 'type', not {reprlib.repr(part)}")
    if _is_image(part):
        return {"type": "image"}
    if part["type"] in ("audio", "audio_url", "input_audio"):
        raise RequestError(f"{where} has the type {part['type']!r}, but audio is not supported for any model")
    if part["type"] != "text":
        raise RequestError(f"{where} has the type {reprlib.repr(part['type'])}; use text, image or image_url")
    if not isinstance(part.get("text"), str):
        raise RequestError(f"{where} needs a 'text' that is a string")
    if part.get("image") is not None or part.get("image_url") is not None:
        raise RequestError(f"{where} has the type 'text', and an image too: give that a part of its own")
    # Data sets give every part every key, and some templates take any part with the key for an image.
    return {key: value for key, value in part.items() if value is not None}


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _image_part(part: Message, where: str) -> ImagePart:
    if part["type"] == "image":
        if part.get("image") is None:
            raise RequestError(f"{where} needs an 'image': a path, or a PIL image")
        return ImagePart(where, part["image"], is_url=False)
    holder = part.get("image_url")
    holder = holder if isinstance(holder, Mapping) else {"url": holder}
    if not isinstance(holder.get("url"), str):
        raise RequestError(f"{where} needs an 'image_url' with a 'url' that is a string")
    if holder.get("detail") not in (None, "auto", "low", "high", "original"):
        raise RequestError(f"{where} has a 'detail' other than 'auto', 'low', 'high' or 'original'")
    return ImagePart(where, holder["url"], is_url=True, low_detail=holder.get("detail") == "low")
