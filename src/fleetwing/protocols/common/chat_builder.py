"""From the turns of any protocol to messages and tools in the one form that chat templates know."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from pydantic import BeforeValidator

from fleetwing.frontend.text.messages import image_parts, joined_texts
from fleetwing.protocols.common.json_text import Json

MAX_MESSAGES = 16_384

_PLACE = re.compile(r"messages\[(\d+)\](?:\.\w+|\[\d+\])*")
_IMAGES_FOLLOW = "The result has images, which follow."


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str = "auto") -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def content_parts(content: Any) -> Any:
    """A message's content as a list of parts."""
    return [text_part(content)] if isinstance(content, str) else content


def parts_or_text(parts: Any) -> BeforeValidator:
    """Lets a string stand for a list, of the type `parts`, that has one text."""
    return BeforeValidator(content_parts, json_schema_input_type=str | parts)


def plain_content(parts: Iterable[Json]) -> str | list[Json]:
    """One string, unless there is an image. Texts that follow each other get a line break between them."""
    joined: list[Json] = []
    for is_text, run in groupby(parts, key=lambda part: "text" in part):
        adjacent = list(run)
        joined += [text_part(joined_texts(adjacent))] if is_text else adjacent
    return "".join(part["text"] for part in joined) if all("text" in part for part in joined) else joined


def function_tool(name: str, description: str | None, parameters: Any, *, strict: bool = False) -> Json:
    """A tool with its keys in OpenAI's order, since a template prints them as they come."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def without_message_paths(error: str, messages: Sequence[Json]) -> str:
    """An error about the messages of a `ChatBuilder`, without their paths, which the body does not have."""
    if not (found := _PLACE.match(error)):
        return error
    images, rest = [part.where for part in image_parts(messages)], error[found.end() :]
    if found[0] not in images:
        return f"A message in the role {messages[int(found[1])]['role']!r}{rest}"
    if rest.startswith(" is an image"):
        return f"The conversation has{rest.removeprefix(' is')}"
    return f"Image {images.index(found[0]) + 1} of the conversation{rest}"


class ChatBuilder:
    """Collects a conversation in which the assistant's reasoning, words and calls may each come apart."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._images: list[Json] = []  # of the latest results

    def say(self, role: str, parts: Iterable[Json]) -> None:
        content, reply = plain_content(parts), self._reply_under_way()
        if role == "assistant" and reply and isinstance(content, str) and not _is_answer(reply):
            reply["content"] += content
        else:
            self._add({"role": role, "content": content})

    def reason(self, text: str) -> None:
        if not text:
            return
        if (reply := self._reply_under_way()) is None or _is_answer(reply):
            reply = self._add({"role": "assistant", "content": ""})
        reply["reasoning_content"] = "\n\n".join(filter(None, (reply.get("reasoning_content"), text)))

    def call(self, id: str, name: str, arguments: str | Json) -> None:
        reply = self._reply_under_way() or self._add({"role": "assistant", "content": ""})
        function = {"name": name, "arguments": arguments}
        reply.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})

    def result(self, call_id: str | None, parts: list[Json], name: str | None = None) -> None:
        """Few templates have a place for an image here, so the user shows it after the last result."""
        images = [part for part in parts if "text" not in part]
        text = joined_texts(part for part in parts if "text" in part) or _IMAGES_FOLLOW * bool(images)
        about = {key: value for key, value in (("name", name), ("tool_call_id", call_id)) if value}
        self._messages.append({"role": "tool", "content": text, **about})
        self._images += images

    def messages(self) -> list[Json]:
        if self._images:
            self._messages.append({"role": "user", "content": self._images})
            self._images = []
        return self._messages

    def _add(self, message: Json) -> Json:
        self.messages().append(message)
        return message

    def _reply_under_way(self) -> Json | None:
        last = self._messages[-1] if self._messages else None
        return last if last and last["role"] == "assistant" and isinstance(last["content"], str) else None


def _is_answer(reply: Json) -> bool:
    """Whether more words or reasoning would be another turn."""
    return bool(reply["content"]) and "tool_calls" not in reply
