"""The bodies of `/v1/chat/completions` and `/v1/completions`, and what each asks of the model."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, cast

from pydantic import Field, field_validator

from fleetwing.llm.inputs import ChatOptions, unstreamable_field
from fleetwing.openai_api import unsupported
from fleetwing.openai_api.messages import Messages, Tools
from fleetwing.openai_api.query import Prompt, Query
from fleetwing.openai_api.sections import FieldError, Section, Validator
from fleetwing.openai_api.values import (
    Alternatives,
    Biases,
    Count,
    Integer,
    Positive,
    RetentionSection,
    Stops,
    Temperature,
    TopK,
    TopP,
    by_token_id,
)
from fleetwing.params import MAX_CHOICES, SamplingParams

MAX_PROMPTS = 256
MAX_OUTPUTS = 1024  # for all of a body's prompts together

Choices = Annotated[Positive, Field(le=MAX_CHOICES)]


class StreamOptions(Section):
    include_usage: bool = False


class NamedSchema(Section):
    # `name`, `description` and `strict` pass unread: a schema always binds.
    definition: Annotated[dict[str, Any], Field(alias="schema")]


class ResponseFormat(Section):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Annotated[dict[str, Any] | None, Field(alias="schema")] = None  # where llama.cpp takes it

    def binding_schema(self) -> dict[str, Any] | None:
        given = self.json_schema.definition if self.json_schema else self.definition
        if self.type == "json_schema" and given is None:
            raise FieldError("response_format.json_schema", "missing or null; give it a value")
        if self.type == "text" and given is not None:
            raise FieldError("response_format.type", "should be 'json_schema', since it has a schema")
        return {"type": "object"} if self.type == "json_object" and given is None else given


class GenerationBody(Section):
    """A field that has a namesake in `SamplingParams` is passed on to it, and checked there in full."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    seed: Integer | None = None
    stop: Stops | None = None
    n: Choices = 1
    best_of: Choices | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Biases | None = None
    response_format: ResponseFormat | None = None
    user: str | Integer | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    # The rest are not OpenAI's.
    top_k: TopK | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Count = 0
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool = False
    beam_width: Positive | None = None
    length_penalty: float = 1.0
    prompt_logprobs: Alternatives | None = None
    thinking_budget: Count | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    adapter: str | None = None
    speculate: bool = True
    priority: Integer = 0
    retention: RetentionSection | None = None
    cache_salt: str | None = None
    cache_user: str | None = None

    def _params(self, **own: Any) -> SamplingParams:
        passed_on = {name: getattr(self, name) for name in _PASSED_ON}
        converted: dict[str, Any] = {
            "stop": [text for text in self.stop or () if text] or None,
            "logit_bias": by_token_id(self.logit_bias),
            "json_schema": self._schema(),
            "retention": self.retention.build() if self.retention else None,
            "cache_salt": self.cache_salt or None,
            "cache_user": self._cache_user(),
            "grammar": self.grammar or None,
        }
        params = SamplingParams(**(passed_on | converted | own))
        if self.stream and (name := unstreamable_field(params)):
            raise FieldError(name, "cannot be streamed, since the best is known only at the end")
        return params

    def _query(self, params: SamplingParams, **own: Any) -> Query:
        return Query(
            params=params,
            model=self.model or None,
            stream=self.stream,
            stream_usage=bool(self.stream_options and self.stream_options.include_usage),
            lists_prompt_logprobs=self.prompt_logprobs is not None,
            **own,
        )

    def _cache_user(self) -> str | None:
        names = [self.user, self.safety_identifier, self.prompt_cache_key, self.cache_user]
        return ascii(names) if any(name not in (None, "") for name in names) else None

    def _schema(self) -> dict[str, Any] | None:
        formatted = self.response_format.binding_schema() if self.response_format else None
        if formatted is not None and self.json_schema is not None:
            raise FieldError("json_schema", "says the same thing as response_format; keep one")
        return self.json_schema if formatted is None else formatted


_PASSED_ON = GenerationBody.model_fields.keys() & {each.name for each in dataclasses.fields(SamplingParams)}


class Conversation(Section):
    """Messages, with all that decides how they become a prompt."""

    messages: Messages
    tools: Tools | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    # The rest are not OpenAI's.
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def plain_messages(self) -> list[dict[str, Any]]:
        return [message.flattened() for message in self.messages]

    def chat_options(self) -> ChatOptions:
        options = {name: getattr(self, name) for name in ChatOptions.__annotations__}
        if self.reasoning_effort is not None:
            if self.reasoning_effort != "none" or self.enable_thinking:
                raise FieldError("reasoning_effort", "only 'none' is known; use thinking_budget instead")
            options["enable_thinking"] = False
        # Clients send these whether or not they have any tools.
        if not self.tools and self.tool_choice in (None, "auto", "none"):
            options |= dict.fromkeys(("tools", "tool_choice", "parallel_tool_calls"))
        return cast(ChatOptions, {name: value for name, value in options.items() if value is not None})


class ChatBody(GenerationBody, Conversation):
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", 'has no effect alone; add "logprobs": true')
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise FieldError("max_tokens", "differs from max_completion_tokens; keep one")
        params = self._params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return self._query(params, messages=self.plain_messages(), chat_options=self.chat_options())


class CompletionBody(GenerationBody):
    prompt: Annotated[list[Any], Field(max_length=MAX_PROMPTS)]
    max_tokens: Count = 16
    logprobs: Alternatives | None = None
    echo: bool = False

    @field_validator("prompt", mode="before", json_schema_input_type=Prompt | list[Prompt])
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
            return prompt
        raise ValueError("should be a string or a list of token ids, or a list of either")

    def query(self) -> Query:
        if len(self.prompt) * max(self.n, self.best_of or 1, self.beam_width or 1) > MAX_OUTPUTS:
            raise FieldError("prompt", f"asks for over {MAX_OUTPUTS} outputs in all; send fewer at once")
        scores_echo = self.echo and self.logprobs is not None
        if scores_echo and self.prompt_logprobs not in (None, self.logprobs):
            raise FieldError("prompt_logprobs", "differs from logprobs, which echo gives the prompt")
        params = self._params(
            max_tokens=self.max_tokens or 1,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if scores_echo else self.prompt_logprobs,
        )
        return self._query(params, prompts=self.prompt, echo=self.echo, prompt_only=not self.max_tokens)


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(each) is int for each in value))


def body_validator(outer_places: Mapping[type[Section], str] | None = None) -> Validator:
    places: dict[type[Section], str] = {
        StreamOptions: "stream_options",
        CompletionBody: "a body for /v1/completions",
        ChatBody: "a body for /v1/chat/completions",
        GenerationBody: "the body",  # last, so that it wins for the keys that both routes take
    }
    return Validator({**places, **(outer_places or {})}, unsupported.KEYS)
