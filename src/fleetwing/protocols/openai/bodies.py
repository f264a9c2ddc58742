"""The bodies of `/v1/chat/completions` and `/v1/completions`, and what each asks of the model."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema, field_validator, model_validator

from fleetwing.frontend.inputs import unstreamable_field
from fleetwing.params import MAX_CHOICES, SamplingParams
from fleetwing.protocols.common.protocol import GenerationRequest, RequestBody
from fleetwing.protocols.common.validation import (
    Biases,
    Count,
    FieldError,
    Integer,
    Items,
    JsonObject,
    Limit,
    Positive,
    PositiveLimit,
    RetentionSection,
    Stops,
    Temperature,
    TopK,
    TopLogprobs,
    TopP,
    Validator,
    by_token_id,
)
from fleetwing.protocols.openai import dialects
from fleetwing.protocols.openai.messages import ConversationBody, custom_name

MAX_PROMPTS = 256
MAX_OUTPUTS = 1024  # for all of a body's prompts together

CompletionPrompt = str | list[int]
ChoiceCount = Annotated[Positive, Field(le=MAX_CHOICES)]
Schema = Annotated[Any, WithJsonSchema({"type": ["object", "string", "null"]})]  # or the JSON text of one


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenAIRequest(GenerationRequest):
    """A request with the options that shape an OpenAI reply."""

    stream_usage: bool = False
    uses_functions: bool = False  # the older form of tools, whose reply has one `function_call`
    custom_tools: frozenset[str] = frozenset()  # by name


class StreamOptions(JsonObject):
    """A body's `stream_options`."""

    include_usage: bool = False


class NamedSchema(JsonObject):
    """The schema of a response format. It always binds, so `name`, `description` and `strict` pass unread."""

    definition: dict[str, Any] = Field(alias="schema", default_factory=lambda: {"type": "object"})


class ResponseFormat(JsonObject):
    """A body's `response_format`."""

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


class GenerationBody(RequestBody):
    """The fields of both bodies. Those that `SamplingParams` also has are checked there in full."""

    translations = dialects.GENERATION

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    seed: Integer | None = None
    stop: Stops | None = None
    n: ChoiceCount = 1
    best_of: ChoiceCount | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Biases | None = None
    response_format: ResponseFormat | None = None
    # These three are only compared, and some clients send a number or an object.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    # The rest are not OpenAI's.
    top_k: TopK | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: Limit = None
    min_tokens: Count = 0
    stop_token_ids: Items[Count] | None = None
    ignore_eos: bool = False
    beam_width: Positive | None = None
    length_penalty: float = 1.0
    prompt_logprobs: TopLogprobs | None = None
    thinking_budget: Limit = None
    json_schema: Schema = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    adapter: str | None = None
    speculate: bool = True
    priority: Integer = 0
    retention: RetentionSection | None = None
    cache_salt: str | None = None
    cache_user: str | None = None
    # Other servers' fields that are more than another name for one of ours.
    do_sample: bool = True
    cache_prompt: bool = True

    def _params(self, **own: Any) -> SamplingParams:
        passed_on = {name: getattr(self, name) for name in _PASSED_ON}
        converted: dict[str, Any] = {
            "stop": [text for text in self.stop or () if text] or None,
            "logit_bias": by_token_id(self.logit_bias),
            "json_schema": self._schema(),
            "retention": self.retention.build() if self.retention else None,
            "cache_salt": (self.cache_salt or None) if self.cache_prompt else secrets.token_hex(16),
            "seed": None if self.seed == -1 else self.seed,  # as in vLLM and llama.cpp
            "temperature": self.temperature if self.do_sample else 0.0,
            "cache_user": self._cache_user(),
            "grammar": self.grammar or None,
        }
        params = SamplingParams(**(passed_on | converted | own))
        if self.stream and (name := unstreamable_field(params)):
            raise FieldError(name, "cannot be streamed, since the best is known only at the end")
        return params

    def _request(self, params: SamplingParams, **own: Any) -> OpenAIRequest:
        return OpenAIRequest(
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

    def _schema(self) -> Any:
        formatted = self.response_format.binding_schema() if self.response_format else None
        if formatted is not None and self.json_schema not in (None, formatted):
            raise FieldError(
                "json_schema", "differs from response_format, which sets the same thing; keep one"
            )
        return self.json_schema if formatted is None else formatted


_PASSED_ON = GenerationBody.model_fields.keys() & {each.name for each in dataclasses.fields(SamplingParams)}


class ChatBody(GenerationBody, ConversationBody):
    """The body of a chat completion."""

    translations = dialects.GENERATION | dialects.CONVERSATION

    max_tokens: PositiveLimit = None
    max_completion_tokens: PositiveLimit = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    include_reasoning: bool = True

    @model_validator(mode="before")
    @classmethod
    def _count_apart(cls, fields: Any) -> Any:
        """Some providers take the number of alternatives in `logprobs`, as completions do."""
        if isinstance(fields, dict) and type(count := fields.get("logprobs")) is int:
            return {"top_logprobs": count} | fields | {"logprobs": count != 0}
        return fields

    def request(self) -> OpenAIRequest:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", 'has no effect alone; add "logprobs": true')
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise FieldError("max_tokens", "differs from max_completion_tokens; keep one")
        params = self._params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return self._request(
            params,
            messages=self.plain_messages(),
            chat_options=self.chat_options(),
            hides_reasoning=not self.include_reasoning,
            uses_functions=bool(self.functions),
            custom_tools=frozenset(filter(None, map(custom_name, self.tools or ()))),
        )


class CompletionBody(GenerationBody):
    """The body of a text completion."""

    translations = dialects.GENERATION | dialects.COMPLETION

    prompt: Annotated[list[Any], Field(max_length=MAX_PROMPTS)]
    max_tokens: Limit = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False

    @field_validator(
        "prompt", mode="before", json_schema_input_type=CompletionPrompt | list[CompletionPrompt]
    )
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
            return prompt
        raise ValueError("should be a string or a list of token ids, or a list of either")

    @field_validator("logprobs", mode="before", json_schema_input_type=TopLogprobs | bool | None)
    @classmethod
    def _as_count(cls, logprobs: Any) -> Any:
        return {True: 0, False: None}[logprobs] if type(logprobs) is bool else logprobs

    def request(self) -> OpenAIRequest:
        if len(self.prompt) * max(self.n, self.best_of or 1, self.beam_width or 1) > MAX_OUTPUTS:
            raise FieldError("prompt", f"asks for over {MAX_OUTPUTS} outputs in all; send fewer at once")
        prompt_only = self.max_tokens == 0
        scores_echo = self.echo and self.logprobs is not None
        if scores_echo and self.prompt_logprobs not in (None, self.logprobs):
            raise FieldError("prompt_logprobs", "differs from logprobs, which echo gives the prompt")
        params = self._params(
            max_tokens=1 if prompt_only else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if scores_echo else self.prompt_logprobs,
        )
        return self._request(params, prompts=self.prompt, echo=self.echo, prompt_only=prompt_only)


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(each) is int for each in value))


def body_validator(outer_places: Mapping[type[JsonObject], str] | None = None) -> Validator:
    """A validator for both bodies. `outer_places` names the objects around one, such as a file's line."""
    places: dict[type[JsonObject], str] = {
        StreamOptions: "stream_options",
        CompletionBody: "a body for /v1/completions",
        ChatBody: "a body for /v1/chat/completions",
        GenerationBody: "the body",  # last, so that it wins for the keys that both routes take
    }
    return Validator({**places, **(outer_places or {})}, dialects.UNSUPPORTED_KEYS)
