"""The tools of a Responses body. The model sees each as a function, and its calls are told apart by name."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fleetwing.frontend.tools.toolset import MAX_TOOLS
from fleetwing.protocols.common.chat_builder import function_tool
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.validation import FieldError, Items, JsonObject, Unsupported, one_of
from fleetwing.protocols.openai.messages import custom_tool

TOOL_SEARCH = "tool_search"
_HOSTED = "file_search mcp code_interpreter image_generation computer computer_use_preview"
_BUILT_IN = "local_shell shell apply_patch"
_UNSUPPORTED = {
    **dict.fromkeys(_HOSTED.split(), Unsupported("tools that the server runs", instead="a function")),
    **dict.fromkeys(
        _BUILT_IN.split(), Unsupported("tools that only OpenAI's models know", instead="a function")
    ),
}


class FunctionTool(JsonObject):
    """A tool that takes a JSON object."""

    type: Literal["function"]
    name: str
    about: Annotated[str | None, Field(alias="description")] = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False


class CustomTool(JsonObject):
    """A tool that takes text."""

    type: Literal["custom"]
    name: str
    about: Annotated[str | None, Field(alias="description")] = None
    format: dict[str, Any] | None = None
    defer_loading: bool = False


class Namespace(JsonObject):
    """A group of tools."""

    type: Literal["namespace"]
    name: str
    about: Annotated[str | None, Field(alias="description")] = None
    tools: Annotated[
        Items[Annotated[FunctionTool | CustomTool, one_of(FunctionTool | CustomTool)]],
        Field(max_length=MAX_TOOLS),
    ]


class ToolSearch(JsonObject):
    """The client's search for more tools."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    about: Annotated[str | None, Field(alias="description")] = None
    parameters: dict[str, Any] | None = None


class WebSearch(JsonObject):
    """OpenAI's own search. Codex offers it with every request."""

    type: Literal[
        "web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"
    ]


AnyTool = FunctionTool | CustomTool | Namespace | ToolSearch | WebSearch
Tools = Annotated[
    Items[Annotated[AnyTool, one_of(AnyTool, unsupported=_UNSUPPORTED)]], Field(max_length=MAX_TOOLS)
]


class Offer(NamedTuple):
    """A tool as the model is shown it, and what its calls are to the client."""

    definition: Json
    item_type: str
    name: str
    namespace: str | None = None
    is_deferred: bool = False


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def offers(tools: Iterable[AnyTool], found: Iterable[AnyTool]) -> dict[str, Offer]:
    """By the name that the model calls. `found` are those that the conversation has added since."""
    given: dict[str, Offer] = {}
    for name, offer in _offers(tools):
        if given.setdefault(name, offer) is not offer:
            raise FieldError("tools", f"repeats the name {name[:128]!r}")
    if TOOL_SEARCH in given:  # With no search, the model could never learn of a deferred tool.
        given = {name: offer for name, offer in given.items() if not offer.is_deferred}
    return given | dict(_offers(found))


def _offers(tools: Iterable[AnyTool]) -> Iterator[tuple[str, Offer]]:
    for tool in tools:
        match tool:
            case Namespace():
                for place, member in enumerate(tool.tools):
                    # Templates have no groups, and saying this once keeps the prompt short.
                    about = "\n".join(filter(None, (None if place else tool.about, member.about)))
                    yield _offer(member, about or None, tool.name)
            case FunctionTool() | CustomTool():
                yield _offer(tool, tool.about, None)
            case ToolSearch(execution="client"):
                definition = function_tool(TOOL_SEARCH, tool.about, tool.parameters)
                yield TOOL_SEARCH, Offer(definition, "tool_search_call", TOOL_SEARCH)


def _offer(tool: FunctionTool | CustomTool, about: str | None, namespace: str | None) -> tuple[str, Offer]:
    name = full_name(namespace, tool.name)
    if isinstance(tool, FunctionTool):
        kind, definition = "function_call", function_tool(name, about, tool.parameters, strict=tool.strict)
    else:
        kind, definition = "custom_tool_call", custom_tool(name, about or "", tool.format)
    return name, Offer(definition, kind, tool.name, namespace, tool.defer_loading)


def chat_choice(choice: Any) -> Any:
    """A `tool_choice` as the Python API takes it."""
    match choice:
        case {"type": "allowed_tools", "tools": [*tools]}:
            return choice | {"tools": list(map(chat_choice, tools))}
        case {"type": "function" | "custom", "name": str(name)}:
            return {"type": "function", "function": {"name": full_name(choice.get("namespace"), name)}}
        case "auto" | "none" | "required" | {"function": _} | {"allowed_tools": _}:
            return choice
        case "any":  # Mistral's word
            return "required"
    raise FieldError(
        "tool_choice",
        'this release does not support that choice; use "auto", "none", "required", '
        '{"type": "function", "name": ...} or {"type": "allowed_tools", ...}',
    )
