"""Messages and tools as OpenAI writes them, and how they become those that chat templates know.

A custom tool takes free text. The model is shown it as a function of one string, `input`.
"""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from fleetwing.frontend.inputs import ChatOptions
from fleetwing.frontend.tools.toolset import MAX_TOOLS
from fleetwing.protocols.common import dialects
from fleetwing.protocols.common.chat_builder import MAX_MESSAGES, content_parts, function_tool, plain_content
from fleetwing.protocols.common.template_fields import TemplateFields
from fleetwing.protocols.common.validation import DataUrl, FieldError, Items, JsonObject, excerpt
from fleetwing.protocols.openai.lark_regex import lark_regex

_TYPES = ("text", "image_url")
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}  # what chat templates call them
_TEMPLATE_KEYS = {"images", "name", "reasoning_content", "tool_calls", "tool_call_id"}
# Whole characters only, since `max_tokens` can cut a call anywhere, even between two surrogates.
_CHARACTER = r'[^"\\]|\\[^u]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])\w{4}'
_INPUT = re.compile(rf'[^:]*:\s*"((?:{_CHARACTER})*+)', re.IGNORECASE)


class ImageUrl(JsonObject):
    """The image of a content part."""

    url: DataUrl
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Part(JsonObject):
    """One part of a message's content."""

    model_config = ConfigDict(validate_default=True)
    description = "Each type has its value under a key of the same name."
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
        if kind in dialects.UNSUPPORTED_PARTS:
            raise ValueError(f"{kind}: {dialects.UNSUPPORTED_PARTS[kind].problem}")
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


def _plain_part(part: Any) -> Any:
    """Reads the other ways to write a text part."""
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "input_text" | "output_text"}:
            return part | {"type": "text"}
    return part


class CalledFunction(JsonObject):
    """The name and arguments of an earlier call."""

    name: str
    arguments: str = "{}"

    @field_validator("arguments", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _as_text(cls, arguments: Any) -> Any:
        return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


class PastToolCall(JsonObject):
    """A call in an earlier message of the assistant."""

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
    """A message, as OpenAI's bodies and Edge-LLM's files both have it."""

    translations = dialects.MESSAGE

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

    def flattened(self, *, separates_texts: bool = False) -> dict[str, Any]:
        """The message as chat templates know it. `separates_texts` puts a line break between text parts."""
        rest = self.model_dump(include=_TEMPLATE_KEYS, exclude_none=True)
        if self.function_call and not self.tool_calls:
            rest["tool_calls"] = [{"type": "function", "function": self.function_call.model_dump()}]
        parts = [part.plain() for part in self.content or ()] or content_parts(self.refusal or "")
        if separates_texts:
            parts = content_parts(plain_content(parts))
        content = "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
        role = _TEMPLATE_ROLES.get(self.role, self.role)
        return {"role": role, "content": content} | {key: value for key, value in rest.items() if value}


class ChatMessage(BaseMessage):
    """A message of an OpenAI body."""

    description = "One of a body's messages."

    prefix: bool = False  # Mistral's and DeepSeek's `continue_final_message`


Messages = Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
# A tool reaches the template exactly as it was written, so the Python API checks it and this layer does not.
Tools = Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)]


class ConversationBody(TemplateFields):
    """Messages, with all that decides how they become a prompt."""

    translations = dialects.CONVERSATION

    messages: Messages
    tools: Tools | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    functions: Tools | None = None
    function_call: Any = None
    # The rest are not OpenAI's.
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def plain_messages(self) -> list[dict[str, Any]]:
        return [message.flattened(separates_texts=True) for message in self.messages]

    def chat_options(self) -> ChatOptions:
        options = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.messages[-1].prefix or self.continue_final_message,
            **self._template_options(),
            **self._tool_options(),
        }
        return cast(ChatOptions, {name: value for name, value in options.items() if value is not None})

    def _tool_options(self) -> dict[str, Any]:
        tools = self.tools and list(map(_as_function_tool, self.tools))
        choice, parallel = _as_function_choice(self.tool_choice), self.parallel_tool_calls
        if self.functions:
            if tools:
                raise FieldError("functions", "is the older form of tools; keep one")
            tools, parallel = [{"type": "function", "function": each} for each in self.functions], False
        if choice is None and (self.functions or not tools):
            named = self.function_call
            choice = {"type": "function", "function": named} if isinstance(named, dict) else named
        elif self.function_call not in (None, "auto", "none"):
            raise FieldError("function_call", "is the older form of tool_choice; keep that")
        if not tools and choice in (None, "auto", "none"):  # Clients send these even with no tools.
            return {}
        choice = "required" if choice == "any" else choice  # Mistral's word
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}


def custom_name(tool: Any) -> str | None:
    match tool:
        case {"type": "custom", "custom": {"name": str(name)}}:
            return name
    return None


def custom_tool(name: str, description: str, format: Any) -> dict[str, Any]:
    """A custom tool as a strict function, whose one string is held to the tool's format."""
    text = {"type": "string"}
    match format:
        case None | {"type": "text"}:
            pass
        # Chat completions have the syntax and the definition one level further down than responses do.
        case {"type": "grammar", "grammar": dict(grammar)} | ({"type": "grammar"} as grammar):
            text["pattern"] = f"^(?:{_regex_of(name, grammar)})$"
        case _:
            raise FieldError("tools", f"the format of {name[:128]!r} should be text or a grammar")
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function_tool(name, description, schema | {"additionalProperties": False}, strict=True)


def _regex_of(name: str, grammar: Mapping[Any, Any]) -> str:
    try:
        match grammar:
            case {"syntax": "regex" | "lark" as syntax, "definition": str(definition)}:
                return definition if syntax == "regex" else lark_regex(definition)
        raise ValueError("it needs a definition, in the syntax 'regex' or 'lark'")
    except ValueError as error:
        raise FieldError("tools", f"the format of {name[:128]!r} cannot be enforced: {error}") from None


def _as_function_tool(tool: Any) -> Any:
    """Any tool but a custom one is left as it is."""
    if (name := custom_name(tool)) is None:
        return tool
    return custom_tool(name, tool["custom"].get("description", ""), tool["custom"].get("format"))


def _as_function_choice(choice: Any) -> Any:
    """A `tool_choice` that names functions where it named custom tools."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": [*tools]} as allowed}:
            return choice | {"allowed_tools": {**allowed, "tools": list(map(_as_function_tool, tools))}}
    return _as_function_tool(choice)


def input_of(arguments: str) -> str:
    """The text in a call's arguments, or as much of it as was written."""
    return str(json.loads(f'"{found[1]}"')) if (found := _INPUT.match(arguments)) else ""
