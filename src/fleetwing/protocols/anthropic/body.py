"""The body of `/v1/messages` and of `count_tokens`, and what it asks of the model."""

import dataclasses
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fleetwing.frontend.inputs import ChatOptions, Effort
from fleetwing.frontend.tools.toolset import MAX_TOOLS
from fleetwing.protocols.anthropic.blocks import (
    AnthropicMessage,
    System,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    conversation,
)
from fleetwing.protocols.common import dialects
from fleetwing.protocols.common.chat_builder import MAX_MESSAGES, function_tool
from fleetwing.protocols.common.generation_body import GenerationBody
from fleetwing.protocols.common.json_text import Json, to_json
from fleetwing.protocols.common.protocol import GenerationRequest
from fleetwing.protocols.common.template_fields import TemplateFields
from fleetwing.protocols.common.validation import (
    Count,
    FieldError,
    Items,
    JsonObject,
    Stops,
    Unsupported,
    Validator,
)

_MOST_TOOLS_LISTED = 8 * MAX_TOOLS  # Those that are deferred do not count against the model's limit.
_UNSUPPORTED = dialects.UNSUPPORTED_WITHOUT_SCORES | {
    "container": Unsupported("containers"),
    "mcp_servers": Unsupported("MCP servers that the server calls", instead="tools"),
    "compaction": Unsupported("compaction by the server"),
    "thread": Unsupported("stored threads"),
    "speed": Unsupported("a faster mode", ("standard",)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MessagesRequest(GenerationRequest):
    """A request with the options that shape an Anthropic reply."""

    omits_thinking: bool = False  # A thinking block is then empty, and its signature holds the text.


class Tool(JsonObject):
    """A tool that the client runs."""

    type: str = "custom"
    name: str = ""
    about: Annotated[str | None, Field(alias="description")] = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="after")
    def _has_a_schema(self) -> Self:
        if self.type != "custom":
            raise ValueError(
                Unsupported(f"Anthropic's own tool {self.type[:64]!r}", (), "a custom tool").problem
            )
        if self.input_schema is None:
            raise ValueError("input_schema is missing or null; give it a value")
        return self

    def definition(self) -> Json:
        examples = [f"Example input: {to_json(each)}" for each in self.input_examples or ()]
        about = "\n".join(filter(None, (self.about, *examples))) or self.about
        return function_tool(self.name, about, self.input_schema, strict=self.strict)


class ToolChoice(JsonObject):
    """A body's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def plain(self) -> Any:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise FieldError("tool_choice.name", "missing or null; give it a value")
        return {"type": "function", "function": {"name": self.name}}


class Thinking(JsonObject):
    """A body's `thinking`."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    display: str | None = None


class OutputFormat(JsonObject):
    """The schema of the answer."""

    type: Literal["json_schema"]
    definition: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(JsonObject):
    """A body's `output_config`."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(JsonObject):
    """A body's `metadata`."""

    user_id: Any = None  # It is only compared.


class MessagesBody(GenerationBody, TemplateFields):
    """The body of a request for a message."""

    translations = dialects.respelled(
        dialects.GENERATION | dialects.without(dialects.CONVERSATION, "thinking"), "stop", "stop_sequences"
    )

    messages: Annotated[Items[AnthropicMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: System | None = None
    max_tokens: Count | None = None
    stop: Annotated[Stops | None, Field(alias="stop_sequences")] = None
    tools: Annotated[Items[Tool], Field(max_length=_MOST_TOOLS_LISTED)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # its place in the beta
    metadata: Metadata | None = None
    include_reasoning: bool = True  # not Anthropic's

    def request(self) -> MessagesRequest:
        if not (messages := conversation(self.system or (), self.messages)):
            raise FieldError("messages", "has nothing for the model to read")
        thinking = self.thinking
        budget = thinking.budget_tokens if thinking and thinking.type == "enabled" else None
        return MessagesRequest(
            params=self._params(max_tokens=1 if self.max_tokens == 0 else self.max_tokens),
            messages=messages,
            chat_options=self._chat_options(messages[-1]),
            model=self.model or None,
            stream=self.stream,
            prompt_only=self.max_tokens == 0,
            # A client that did not ask takes the first block for text.
            hides_reasoning=thinking is None or not self.include_reasoning,
            omits_thinking=thinking is not None and thinking.display == "omitted",
            thinking_cap=budget,
        )

    def _chat_options(self, last: Json) -> ChatOptions:
        switch = {"enabled": True, "disabled": False}.get(self.thinking.type) if self.thinking else None
        effort = self.output_config.effort if self.output_config else None
        options = self._template_options({"thinking": switch}, {"output_config.effort": effort})
        if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
            options["continue_final_message"] = True  # a prefill
        tools, choice = self._offered(), self.tool_choice
        if tools or (choice and choice.type in ("any", "tool")):
            options["tools"] = tools
            options["tool_choice"] = choice.plain() if choice else None
            options["parallel_tool_calls"] = not (choice and choice.disable_parallel_tool_use)
        return options

    def _offered(self) -> list[Json]:
        """The tools that the model can call now. A deferred one waits until the conversation names it."""
        tools = [*(self.tools or ())]
        is_offered = {tool.name: not tool.defer_loading for tool in tools}
        for index, message in enumerate(self.messages):
            for block in message.content:
                for each in (block.content or ()) if isinstance(block, ToolResultBlock) else [block]:
                    if isinstance(each, ToolReferenceBlock):
                        is_offered[each.tool_name] = True
                    elif isinstance(each, ToolChangeBlock):
                        where, name = f"messages[{index}].content.tool", str(each.tool.get("name"))
                        if "definition" in each.tool:
                            added = messages_validator().validate(Tool, each.tool["definition"], where)
                            name, tools = added.name, [*(t for t in tools if t.name != added.name), added]
                        is_offered[name] = each.type == "tool_addition"
        return [tool.definition() for tool in tools if is_offered[tool.name]]

    def _users(self) -> list[Any]:
        *others, own = super()._users()
        return [*others, self.metadata.user_id if self.metadata and own is None else own]

    def _schemas(self) -> dict[str, Any]:
        format = self.output_config.format if self.output_config else None
        formats = {"output_config.format": format, "output_format": self.output_format}
        return {name: each.definition for name, each in formats.items() if each} | super()._schemas()


def messages_validator() -> Validator:
    return Validator({}, _UNSUPPORTED)
