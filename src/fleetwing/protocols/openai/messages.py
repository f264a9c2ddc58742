"""Messages and tools as OpenAI writes them."""

import json
import re
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from fleetwing.frontend.text.messages import joined_texts, url_scheme
from fleetwing.frontend.tool_parsers import MAX_TOOLS
from fleetwing.protocols.common.validation import FieldError, Items, JsonObject, excerpt
from fleetwing.protocols.openai import dialects
from fleetwing.protocols.openai.unsupported import CONTENT_TYPES

MAX_MESSAGES = 16_384
_TYPES = ("text", "image_url")
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}  # what chat templates call them
_TEMPLATE_KEYS = {"images", "name", "reasoning_content", "tool_calls", "tool_call_id"}


class ImageUrl(JsonObject):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @field_validator("url")
    @classmethod
    def _holds_its_data(cls, url: str) -> str:
        if url_scheme(url) != "data":
            raise ValueError(f"should be a data URL (data:image/png;base64,...), not {excerpt(url)}")
        return url


class Part(JsonObject):
    """Each type has its value under a key of the same name."""

    model_config = ConfigDict(validate_default=True)
    types: ClassVar[tuple[str, ...]] = _TYPES

    type: Annotated[str, Field(json_schema_extra={"enum": [*_TYPES]})]
    text: str | None = None
    image_url: ImageUrl | None = None
    image: SkipJsonSchema[str | None] = None  # a path, where `types` allows one

    @field_validator("type")
    @classmethod
    def _is_known(cls, kind: str) -> str:
        if kind in cls.types:
            return kind
        if kind in CONTENT_TYPES:
            raise ValueError(f"{kind}: {CONTENT_TYPES[kind].problem}")
        raise ValueError(f"should be {' or '.join(map(repr, cls.types))}, not {excerpt(kind)}")

    @field_validator("image_url", mode="before", json_schema_input_type=ImageUrl | str | None)
    @classmethod
    def _as_object(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("text", "image_url", "image")
    @classmethod
    def _goes_with_the_type(cls, value: Any, info: ValidationInfo) -> Any:
        is_wanted = info.field_name == info.data.get("type")
        if is_wanted and value is None:
            raise ValueError("missing or null; give it a value")
        if value and not is_wanted:
            raise ValueError("does not go with this type; give it a part of its own")
        return value

    def plain(self) -> dict[str, Any]:
        return self.model_dump(include={"type", self.type})


def content_parts(content: Any) -> Any:
    """A message's content as a list of parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _plain_part(part: Any) -> Any:
    """Reads the other ways to write a text part."""
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "input_text" | "output_text"}:
            return part | {"type": "text"}
    return part


class CalledFunction(JsonObject):
    name: str
    arguments: str = "{}"

    @field_validator("arguments", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _as_text(cls, arguments: Any) -> Any:
        return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


class PastToolCall(JsonObject):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _as_function(cls, call: Any) -> Any:
        """Templates know only functions, so a custom tool's text becomes one argument."""
        match call:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                return {"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}}
        return call


class BaseMessage(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Items[Part] | None = None
    images: SkipJsonSchema[list[Any] | None] = None  # Ollama's, passed on to be refused and not overlooked
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastToolCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part] | None)
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError(f"should be a string or a list of parts, not {excerpt(content)}")
        return list(map(_plain_part, content_parts(content)))

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        # A reply or a result can be empty, and some servers write that as null.
        if self.content is None and self.role not in ("assistant", "tool", "function"):
            raise ValueError("content is missing or null; give it a value")
        return self

    def flattened(self, separator: str = "") -> dict[str, Any]:
        """As chat templates know it. `separator` goes between text parts that follow each other."""
        rest = self.model_dump(include=_TEMPLATE_KEYS, exclude_none=True)
        if self.function_call and not self.tool_calls:
            rest["tool_calls"] = [{"type": "function", "function": self.function_call.model_dump()}]
        parts = [part.plain() for part in self.content or ()] or content_parts(self.refusal or "")
        if separator:
            parts = _with_texts_joined(parts, separator)
        content = "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
        role = _TEMPLATE_ROLES.get(self.role, self.role)
        return {"role": role, "content": content} | {key: value for key, value in rest.items() if value}


class ChatMessage(BaseMessage):
    """One of a body's messages."""

    translations = dialects.MESSAGE

    prefix: bool = False  # Mistral's and DeepSeek's `continue_final_message`


def _with_texts_joined(parts: list[dict[str, Any]], separator: str) -> list[dict[str, Any]]:
    joined: list[dict[str, Any]] = []
    for is_text, run in groupby(parts, key=lambda part: "text" in part):
        if is_text:
            joined += content_parts(joined_texts(run, separator))
        else:
            joined += run
    return joined


Messages = Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
# A tool reaches the template exactly as it was written, so the Python API checks it and this layer does not.
Tools = Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)]


# MERGED: OpenAI's custom tools, whose input is free text. The model calls each as a function of one string.


# Whole characters only, since `max_tokens` can cut a call anywhere, even between two surrogates.
_CHARACTER = r'[^"\\]|\\[^u]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])\w{4}'
_INPUT = re.compile(rf'[^:]*:\s*"((?:{_CHARACTER})*+)', re.IGNORECASE)


def custom_name(tool: Any) -> str | None:
    match tool:
        case {"type": "custom", "custom": {"name": str(name)}}:
            return name
    return None


def as_function(tool: Any) -> Any:
    """Any other tool is left as it is."""
    if (name := custom_name(tool)) is None:
        return tool
    text = {"type": "string"}
    match tool["custom"].get("format"):
        case {"type": "grammar", "grammar": {"syntax": "regex", "definition": str(pattern)}}:
            text["pattern"] = f"^(?:{pattern})$"
        case None | {"type": "text"}:
            pass
        case _:
            raise FieldError("tools", f"the format of {name[:128]!r} cannot be enforced; use text or a regex")
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    function = {
        "name": name,
        "description": tool["custom"].get("description", ""),
        "parameters": schema | {"additionalProperties": False},
        "strict": True,
    }
    return {"type": "function", "function": function}


def as_function_choice(choice: Any) -> Any:
    """A `tool_choice` that names functions where it named custom tools."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": [*tools]} as allowed}:
            return choice | {"allowed_tools": {**allowed, "tools": list(map(as_function, tools))}}
    return as_function(choice)


def input_of(arguments: str) -> str:
    """The text in a call's arguments, or as much of it as was written."""
    return str(json.loads(f'"{found[1]}"')) if (found := _INPUT.match(arguments)) else ""
