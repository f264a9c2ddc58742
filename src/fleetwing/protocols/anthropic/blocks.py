"""The messages of an Anthropic body, their content blocks, and the conversation that they make."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from fleetwing.protocols.common.chat_builder import ChatBuilder, image_part, parts_or_text, text_part
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.opaque import from_opaque
from fleetwing.protocols.common.validation import DataUrl, Items, JsonObject, Unsupported, one_of

# Claude Code's first system block. It differs between requests, so no prompt would ever be reused.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_UNSUPPORTED_SOURCES = {
    "file": Unsupported("uploaded files", instead="the data itself"),
    "url": Unsupported("fetching a document", instead="its text"),
    "base64": Unsupported("PDF documents", instead="their text"),
}


class TextBlock(JsonObject):
    """Text."""

    type: Literal["text"]
    text: str

    def parts(self) -> list[Json]:
        return [text_part(self.text)]


class Base64Source(JsonObject):
    """An image's bytes. They say what format it is in, whatever `media_type` does."""

    type: Literal["base64"]
    media_type: str | None = None
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(JsonObject):
    """An image by a URL that holds it."""

    type: Literal["url"]
    url: DataUrl


_ImageSource = Base64Source | UrlSource


class ImageBlock(JsonObject):
    """An image."""

    type: Literal["image"]
    source: Annotated[_ImageSource, one_of(_ImageSource, unsupported=_UNSUPPORTED_SOURCES)]

    def parts(self) -> list[Json]:
        return [image_part(self.source.url)]


_Shown = TextBlock | ImageBlock
_ShownBlocks = Items[Annotated[_Shown, one_of(_Shown)]]


class TextSource(JsonObject):
    """A document of plain text."""

    type: Literal["text"]
    data: str


class ContentSource(JsonObject):
    """A document of blocks."""

    type: Literal["content"]
    content: Annotated[_ShownBlocks, parts_or_text(_ShownBlocks)]


_DocumentSource = TextSource | ContentSource


class DocumentBlock(JsonObject):
    """A document, which the model reads under its title and context."""

    type: Literal["document"]
    source: Annotated[_DocumentSource, one_of(_DocumentSource, unsupported=_UNSUPPORTED_SOURCES)]
    title: str = ""
    context: str = ""

    def parts(self) -> list[Json]:
        source = self.source
        body = [text_part(source.data)] if isinstance(source, TextSource) else _parts(source.content)
        return [text_part(self.title), text_part(self.context), *body]


class SearchResultBlock(JsonObject):
    """A passage that the client has found."""

    type: Literal["search_result"]
    source: str
    title: str
    content: Items[TextBlock]

    def parts(self) -> list[Json]:
        return [text_part(f"{self.title} ({self.source})"), *_parts(self.content)]


class ToolReferenceBlock(JsonObject):
    """A deferred tool that the client's search has found."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Json]:
        return [text_part(f"The tool {self.tool_name} can now be called.")]


_Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
_ReadableBlocks = Items[Annotated[_Readable, one_of(_Readable)]]


class ThinkingBlock(JsonObject):
    """Earlier reasoning. Where the client asked not to see it, only the signature has it."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None


class ToolUseBlock(JsonObject):
    """An earlier call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] | None = None


class ToolResultBlock(JsonObject):
    """What a tool gave."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_ReadableBlocks, parts_or_text(_ReadableBlocks)] | None = None
    is_error: bool = False

    def parts(self) -> list[Json]:
        return [text_part("Error:" * self.is_error), *_parts(self.content or ())]


class ToolChangeBlock(JsonObject):
    """A tool that the client offers from here on, or no longer."""

    type: Literal["tool_addition", "tool_removal"]
    tool: dict[str, Any]


_Block = _Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock
_Blocks = Items[Annotated[_Block, one_of(_Block)]]
System = Annotated[Items[TextBlock], parts_or_text(Items[TextBlock])]


class AnthropicMessage(JsonObject):
    """One turn."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, parts_or_text(_Blocks)]


def conversation(system: Sequence[TextBlock], messages: Iterable[AnthropicMessage]) -> list[Json]:
    chat = ChatBuilder()
    if instructions := [text for each in system if (text := _BILLING_HEADER.sub("", each.text))]:
        chat.say("system", map(text_part, instructions))
    for message in messages:
        said: list[Json] = []
        for block in message.content:
            match block:
                case ThinkingBlock():
                    chat.reason(block.thinking or from_opaque(block.signature))
                case ToolUseBlock():
                    if said:
                        chat.say(message.role, said)
                    chat.call(block.id, block.name, block.input or {})
                    said = []
                case ToolResultBlock():
                    chat.result(block.tool_use_id, block.parts())
                case ToolChangeBlock():
                    pass  # The list of tools shows it.
                case _:
                    said += block.parts()
        if said or not message.content:
            chat.say(message.role, said)
    return chat.messages()


def _parts(blocks: Iterable[_Readable]) -> list[Json]:
    return [part for block in blocks for part in block.parts()]
