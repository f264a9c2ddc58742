"""The items of a Responses body's `input`, and the conversation that they make."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fleetwing.protocols.common.chat_builder import (
    MAX_MESSAGES,
    ChatBuilder,
    image_part,
    parts_or_text,
    text_part,
)
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.opaque import from_opaque
from fleetwing.protocols.common.validation import DataUrl, Items, JsonObject, Unsupported, one_of
from fleetwing.protocols.responses.tools import TOOL_SEARCH, AnyTool, Tools, full_name, offers

_UNSUPPORTED_PARTS = {
    "input_file": Unsupported("attached files", instead="input_text"),
    "input_audio": Unsupported("audio"),
}


class TextPart(JsonObject):
    """Text in a message, a result or reasoning."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def plain(self) -> Json:
        return text_part(self.text)


class RefusalPart(JsonObject):
    """An earlier refusal."""

    type: Literal["refusal"]
    refusal: str

    def plain(self) -> Json:
        return text_part(self.refusal)


class InputImage(JsonObject):
    """An image in a message or a result."""

    type: Literal["input_image"]
    image_url: DataUrl
    detail: Literal["auto", "low", "high", "original"] = "auto"

    def plain(self) -> Json:
        return image_part(self.image_url, self.detail)


_Part = TextPart | RefusalPart | InputImage
_Parts = Items[Annotated[_Part, one_of(_Part, unsupported=_UNSUPPORTED_PARTS)]]
Content = Annotated[_Parts, parts_or_text(_Parts)]


class MessageItem(JsonObject):
    """What someone said."""

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(JsonObject):
    """Earlier reasoning, in whichever of three places the client has kept it."""

    type: Literal["reasoning"]
    content: Items[TextPart] | None = None
    encrypted_content: str | None = None
    summary: Items[TextPart] | None = None

    @property
    def text(self) -> str:
        content, summary = (
            "\n\n".join(part.text for part in each or ()) for each in (self.content, self.summary)
        )
        return content or from_opaque(self.encrypted_content) or summary


class FunctionCallItem(JsonObject):
    """An earlier call to a function."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"


class CustomCallItem(JsonObject):
    """An earlier call to a custom tool."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class ResultItem(JsonObject):
    """What a tool gave."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content


class SearchCallItem(JsonObject):
    """An earlier search for tools."""

    type: Literal["tool_search_call"]
    call_id: str = TOOL_SEARCH
    arguments: dict[str, Any] | str = "{}"


class ToolsItem(JsonObject):
    """More tools, which a search found or the client adds."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = TOOL_SEARCH
    tools: Tools


class ReferenceItem(JsonObject):
    """An output item of a stored response, by its id."""

    type: Literal["item_reference"]
    id: str


_Item = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | ResultItem
    | SearchCallItem
    | ToolsItem
    | ReferenceItem
)


def _typed(given: Any) -> Any:
    """A text is the user's message, and an item with only an id is a reference."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or len(given) > MAX_MESSAGES:
        return given
    return [each | {"type": "item_reference"} if _has_only_an_id(each) else each for each in given]


def _has_only_an_id(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() - {"type"} == {"id"} and item.get("type") is None


_Items = Annotated[Items[Annotated[_Item, one_of(_Item, default="message")]], Field(max_length=MAX_MESSAGES)]
Input = Annotated[_Items, BeforeValidator(_typed, json_schema_input_type=str | _Items)]


class ItemList(JsonObject):
    """A stored response's output, read back as input."""

    items: Input


def conversation(instructions: str | None, items: Iterable[JsonObject]) -> tuple[list[Json], list[AnyTool]]:
    """The messages, and the tools that were added along the way. References must have been replaced."""
    chat, added = ChatBuilder(), list[AnyTool]()
    if instructions:
        chat.say("system", [text_part(instructions)])
    for item in items:
        match item:
            case MessageItem():
                role = "system" if item.role == "developer" else item.role
                chat.say(role, (part.plain() for part in item.content))
            case ReasoningItem():
                chat.reason(item.text)
            case FunctionCallItem():
                chat.call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            case CustomCallItem():
                chat.call(item.call_id, full_name(item.namespace, item.name), {"input": item.input})
            case SearchCallItem():
                chat.call(item.call_id, TOOL_SEARCH, item.arguments)
            case ResultItem():
                chat.result(item.call_id, [part.plain() for part in item.output])
            case ToolsItem():
                added += item.tools
                if item.type == "tool_search_output":
                    names = ", ".join(offers((), item.tools)) or "none"
                    chat.result(item.call_id, [text_part(f"Tools found, which can now be called: {names}")])
    return chat.messages(), added
