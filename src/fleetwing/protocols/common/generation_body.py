"""The sampling fields, which have the same names in every protocol's body: OpenAI's, and then our own."""

import dataclasses
import secrets
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from fleetwing.frontend.inputs import unstreamable_field
from fleetwing.params import MAX_CHOICES, SamplingParams
from fleetwing.protocols.common import dialects
from fleetwing.protocols.common.protocol import RequestBody
from fleetwing.protocols.common.validation import (
    Biases,
    Count,
    FieldError,
    Integer,
    Items,
    JsonObject,
    Limit,
    Positive,
    RetentionSection,
    Stops,
    Temperature,
    TopK,
    TopP,
    agreed,
    by_token_id,
)

ChoiceCount = Annotated[Positive, Field(le=MAX_CHOICES)]
Schema = Annotated[Any, WithJsonSchema({"type": ["object", "string", "null"]})]  # or the JSON text of one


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
    """The fields that every protocol takes. Those that `SamplingParams` also has are checked there."""

    translations = dialects.GENERATION

    model: str | None = None
    stream: bool = False
    temperature: Temperature | None = None
    top_p: TopP | None = None
    seed: Integer | None = None
    stop: Stops | None = None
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
    repeat_last_n: Annotated[Integer, Field(ge=-2)] | None = None  # -1 and -2: all
    min_tokens: Count = 0
    stop_token_ids: Items[Count] | None = None
    ignore_eos: bool = False
    beam_width: Positive | None = None
    length_penalty: float = 1.0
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
            "json_schema": agreed(self._schemas() | {"json_schema": self.json_schema}),
            "retention": self.retention.build() if self.retention else None,
            "cache_salt": (self.cache_salt or None) if self.cache_prompt else secrets.token_hex(16),
            "seed": None if self.seed == -1 else self.seed,  # as in vLLM and llama.cpp
            "temperature": self.temperature if self.do_sample else 0.0,
            "repeat_last_n": self._repeat_last_n(),
            "cache_user": self._cache_user(),
            "grammar": self.grammar or None,
        }
        params = SamplingParams(**(passed_on | converted | own))
        if self.stream and (name := unstreamable_field(params)):
            raise FieldError(name, "cannot be streamed, since the best is known only at the end")
        return params

    def _repeat_last_n(self) -> int | None:
        """Beside a penalty of the request's own, all tokens count anyway, so both forms are one request."""
        if self.repeat_last_n is None or self.repeat_last_n >= 0:
            return self.repeat_last_n
        return -1 if self.repetition_penalty is None else None

    def _cache_user(self) -> str | None:
        names = self._users()
        return ascii(names) if any(name not in (None, "") for name in names) else None

    def _users(self) -> list[Any]:
        return [self.user, self.safety_identifier, self.prompt_cache_key, self.cache_user]

    def _schemas(self) -> dict[str, Any]:
        """The answer's schema, or None, in each of the API's own fields for it."""
        return {"response_format": self.response_format and self.response_format.binding_schema()}


_PASSED_ON = GenerationBody.model_fields.keys() & {each.name for each in dataclasses.fields(SamplingParams)}
