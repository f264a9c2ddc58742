"""The body of `/v1/responses`, and what it asks of the model."""

import dataclasses
from typing import Annotated, Any, Literal, cast

from pydantic import Field, ValidationInfo, field_validator

from fleetwing.frontend.inputs import ChatOptions, Effort
from fleetwing.protocols.common import dialects
from fleetwing.protocols.common.generation_body import GenerationBody
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.protocol import GenerationRequest
from fleetwing.protocols.common.store import ScopedStore
from fleetwing.protocols.common.template_fields import TemplateFields
from fleetwing.protocols.common.validation import (
    Count,
    FieldError,
    Items,
    JsonObject,
    PositiveLimit,
    TopLogprobs,
    Unsupported,
    Validator,
    agreed,
)
from fleetwing.protocols.responses.history import History, read_history
from fleetwing.protocols.responses.items import Input, conversation
from fleetwing.protocols.responses.tools import Offer, Tools, WebSearch, chat_choice, offers

_UNSUPPORTED = dialects.UNSUPPORTED_WITH_ONE_CHOICE | {
    "background": Unsupported("responses in the background", instead="stream"),
    "conversation": Unsupported("conversation objects", instead="previous_response_id"),
    "prompt": Unsupported("stored prompts", instead="instructions"),
    "context_management": Unsupported("compaction by the server"),
    "file_id": Unsupported("uploaded files", instead="image_url, with a data URL"),
    "messages": Unsupported("messages on this route", instead="input"),
}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "top_logprobs",
    "top_p",
    "truncation",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResponsesRequest(GenerationRequest):
    """A request with what shapes a response object."""

    history: History  # with no store, unless the response is to be kept
    offers: dict[str, Offer]
    echoed: Json  # the settings that a response repeats
    as_summary: bool  # Reasoning goes where the client looks for a summary of it.
    seals_reasoning: bool  # and also into `encrypted_content`


class TextFormat(JsonObject):
    """The format of the answer. A schema always binds, so `strict` only comes back."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: Annotated[dict[str, Any] | None, Field(alias="schema")] = None
    strict: bool | None = None

    def binding_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.definition is None:
            raise FieldError("text.format.schema", "missing or null; give it a value")
        if self.type == "text" and self.definition is not None:
            raise FieldError("text.format.type", "should be 'json_schema', since it has a schema")
        return {"type": "object"} if self.type == "json_object" and not self.definition else self.definition


class TextOptions(JsonObject):
    """A body's `text`."""

    format: TextFormat | None = None


class ReasoningOptions(JsonObject):
    """A body's `reasoning`."""

    translations = {"generate_summary": dialects.renamed("summary")}  # noqa: RUF012 - a ClassVar of its base

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    # The rest are OpenRouter's, and a response does not repeat them.
    enabled: Annotated[bool | None, Field(exclude=True)] = None
    max_tokens: Annotated[Count | None, Field(exclude=True)] = None
    exclude: Annotated[bool, Field(exclude=True)] = False


class ResponsesBody(GenerationBody, TemplateFields):
    """The body of a request for a response."""

    translations = dialects.respelled(
        dialects.GENERATION | dialects.without(dialects.CONVERSATION, "reasoning"),
        "max_tokens",
        "max_output_tokens",
    )

    input: Input = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: PositiveLimit = None
    tools: Tools = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: Items[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] | None = None
    include_reasoning: bool = True  # not OpenAI's

    @field_validator("tools")
    @classmethod
    def _without_web_search(cls, tools: list[Any], info: ValidationInfo) -> list[Any]:
        """Beside other tools it is one that the model does not use. Alone, it is what the request is for."""
        others = [tool for tool in tools if not isinstance(tool, WebSearch)]
        if tools and not others:
            raise ValueError(Unsupported("web search", instead="a function of your own").problem)
        if len(others) < len(tools):
            cast(Validator, info.context).ignored_keys.add("web_search")
        return others

    def request(self) -> ResponsesRequest:
        return self._request(None)

    def request_with(self, store: ScopedStore) -> ResponsesRequest:
        return self._request(store)

    def _request(self, store: ScopedStore | None) -> ResponsesRequest:
        history = read_history(store, self.previous_response_id, self.input)
        messages, added = conversation(self.instructions, history.all_items())
        if not messages:
            raise FieldError("input", "missing or empty; give it a value")
        offered = offers(self.tools, added)
        is_scored = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        logprobs = (self.top_logprobs or 0) if is_scored else None
        reasoning, tools = self.reasoning or ReasoningOptions.model_construct(), {"tools"}
        budget = agreed(
            {"reasoning.max_tokens": reasoning.max_tokens, "thinking_budget": self.thinking_budget}
        )
        return ResponsesRequest(
            params=self._params(max_tokens=self.max_output_tokens, logprobs=logprobs, thinking_budget=budget),
            messages=messages,
            chat_options=self._chat_options(offered, reasoning),
            model=self.model or None,
            stream=self.stream,
            hides_reasoning=reasoning.exclude or not self.include_reasoning,
            history=history if self.store else History(None, (), []),
            offers=offered,
            echoed=self.model_dump(include=_ECHOED, by_alias=True)
            | self.model_dump(include=tools, by_alias=True, exclude_none=True, serialize_as_any=True),
            as_summary=reasoning.summary not in (None, "none"),
            seals_reasoning="reasoning.encrypted_content" in self.include,
        )

    def _chat_options(self, offered: dict[str, Offer], reasoning: ReasoningOptions) -> ChatOptions:
        options = self._template_options(
            {"reasoning.enabled": reasoning.enabled}, {"reasoning.effort": reasoning.effort}
        )
        if offered or self.tool_choice not in ("auto", "none"):
            options["tools"] = [offer.definition for offer in offered.values()]
            options["tool_choice"] = chat_choice(self.tool_choice)
            options["parallel_tool_calls"] = self.parallel_tool_calls
        return options

    def _schemas(self) -> dict[str, Any]:
        format = self.text.format if self.text else None
        return {"text.format": format and format.binding_schema()} | super()._schemas()


def responses_validator() -> Validator:
    return Validator({}, _UNSUPPORTED)
