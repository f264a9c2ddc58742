"""The bodies of `/v1/chat/completions` and `/v1/completions`, and what each asks of the model."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from fleetwing.frontend.text.infill import Infill
from fleetwing.params import SamplingParams
from fleetwing.protocols.common import dialects
from fleetwing.protocols.common.generation_body import ChoiceCount, GenerationBody
from fleetwing.protocols.common.protocol import GenerationRequest
from fleetwing.protocols.common.validation import (
    FieldError,
    JsonObject,
    Limit,
    PositiveLimit,
    TopLogprobs,
    Validator,
)
from fleetwing.protocols.openai.messages import ConversationBody, custom_name

MAX_PROMPTS = 256
MAX_OUTPUTS = 1024  # for all of a body's prompts together

CompletionPrompt = str | list[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenAIRequest(GenerationRequest):
    """A request with the options that shape an OpenAI reply."""

    has_bodys_messages = True

    stream_usage: bool = False
    uses_functions: bool = False  # the older form of tools, whose reply has one `function_call`
    custom_tools: frozenset[str] = frozenset()  # by name


class StreamOptions(JsonObject):
    """A body's `stream_options`."""

    include_usage: bool = False


class OpenAIBody(GenerationBody):
    """The fields of both bodies."""

    stream_options: StreamOptions | None = None
    n: ChoiceCount = 1
    prompt_logprobs: TopLogprobs | None = None  # vLLM's

    def _params(self, **own: Any) -> SamplingParams:
        return super()._params(**{"n": self.n, "prompt_logprobs": self.prompt_logprobs} | own)

    def _request(self, params: SamplingParams, **own: Any) -> OpenAIRequest:
        return OpenAIRequest(
            params=params,
            model=self.model or None,
            stream=self.stream,
            stream_usage=bool(self.stream_options and self.stream_options.include_usage),
            lists_prompt_logprobs=self.prompt_logprobs is not None,
            **own,
        )


class ChatBody(OpenAIBody, ConversationBody):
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


class CompletionBody(OpenAIBody):
    """The body of a text completion."""

    translations = dialects.GENERATION | dialects.COMPLETION

    prompt: Annotated[list[Any], Field(max_length=MAX_PROMPTS)]
    max_tokens: Limit = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    suffix: str | None = None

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
        if self.suffix and (self.echo or not all(isinstance(each, str) for each in self.prompt)):
            raise FieldError("suffix", "goes with a prompt that is text, and without echo")
        params = self._params(
            max_tokens=1 if prompt_only else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if scores_echo else self.prompt_logprobs,
        )
        prompts = [Infill(each, self.suffix) for each in self.prompt] if self.suffix else self.prompt
        return self._request(params, prompts=prompts, echo=self.echo, prompt_only=prompt_only)


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(each) is int for each in value))


def body_validator(outer_places: Mapping[type[JsonObject], str] | None = None) -> Validator:
    """A validator for both bodies. `outer_places` names the objects around one, such as a file's line."""
    places: dict[type[JsonObject], str] = {
        StreamOptions: "stream_options",
        CompletionBody: "a body for /v1/completions",
        ChatBody: "a body for /v1/chat/completions",
        OpenAIBody: "the body",  # last, so that it wins for the keys that both routes take
    }
    return Validator({**places, **(outer_places or {})}, dialects.UNSUPPORTED_KEYS)
