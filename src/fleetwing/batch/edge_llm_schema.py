"""The keys of TensorRT Edge-LLM's request file, with ours among them, and the parameters that they make."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fleetwing.openai_api.messages import MAX_MESSAGES, Message, Part
from fleetwing.openai_api.sections import Section
from fleetwing.openai_api.unsupported import Unsupported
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
from fleetwing.params import SamplingParams

_GREEDY_BELOW = 0.001

# Other formats act on these, so taking them for keys of the user's own would drop a wish without a word.
FOREIGN_KEYS = {
    **dict.fromkeys(
        ("json_schema", "grammar", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        Unsupported("this key here", instead="guided_decoding"),
    ),
    "structured_outputs": Unsupported("this key here", instead="guided_decoding"),
    "response_format": Unsupported("this key here", ({"type": "text"},), "guided_decoding"),
    "use_beam_search": Unsupported("this key here", instead="beam_width"),
    "reasoning_effort": Unsupported("this key here", ("none",), "enable_thinking and thinking_budget"),
    **dict.fromkeys(
        ("tools", "chat_template_kwargs", "continue_final_message", "echo", "prompt_logprobs"),
        Unsupported("this key here", instead="an OpenAI batch file"),
    ),
    "structural_tag": Unsupported("structural tags", instead="ebnf"),
}


class _GuidedDecoding(Section):
    allows_own_keys = False

    json_object: bool = False
    json_schema: Any = None  # an object, or the JSON text of one
    regex: str | None = None
    ebnf: str | None = None
    choice: list[str] | None = None

    @model_validator(mode="after")
    def _has_one_mode(self) -> Self:
        modes = [name for name, value in self if value is not None and value is not False]
        if len(modes) > 1:
            raise ValueError(f"has {' and '.join(modes)}; keep one")
        return self

    def as_params(self) -> dict[str, Any]:
        schema = {"type": "object"} if self.json_object else self.json_schema
        return {"json_schema": schema, "regex": self.regex, "grammar": self.ebnf, "choice": self.choice}


class _Namesakes(Section):
    """Our own keys, which go to the fields of `SamplingParams` with the same names and are checked there."""

    n: Positive = 1
    best_of: Positive | None = None
    beam_width: Positive | None = None
    length_penalty: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: Count = 0
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool = False
    thinking_budget: Count | None = None
    priority: Integer = 0


class Inherited(_Namesakes):
    """Keys that the top level sets for all requests, and a request for itself."""

    sampling_seed: Integer | None = None
    logit_bias: Biases | None = None
    num_logprobs: Alternatives = 0
    guided_decoding: _GuidedDecoding | None = None
    enable_thinking: bool = False
    context_cache_lookup_policy: Literal["use_cache", "bypass"] = "use_cache"
    retention: RetentionSection | None = None
    cache_salt: str | None = None


class TopLevel(Inherited):
    requests: Annotated[list[Any], Field(min_length=1)]
    batch_size: Positive = 1
    temperature: Temperature = 1.0
    top_p: TopP = 0.8
    top_k: TopK = 50
    max_generate_length: Positive = 256
    apply_chat_template: bool = True
    add_generation_prompt: bool = True
    available_lora_weights: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)


class _FilePart(Part):
    types = (*Part.types, "image")


class _FileMessage(Message):
    """Unlike one that came over HTTP, it may name an image by its path."""

    content: list[_FilePart] | None = None  # type: ignore[assignment]


class Request(Inherited):
    messages: Annotated[list[_FileMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    lora_name: str = ""
    save_system_prompt_kv_cache: bool = False
    stop: Stops | None = None
    disable_spec_decode: bool = False

    def inheriting(self, top: TopLevel) -> Self:
        unset = Inherited.model_fields.keys() - self.model_fields_set
        return self.model_copy(update={key: getattr(top, key) for key in unset})


def sampling_params(top: TopLevel, own: TopLevel | Request) -> SamplingParams:
    fields: dict[str, Any] = {name: getattr(own, name) for name in _Namesakes.model_fields}
    if isinstance(own, Request):
        fields |= {
            "stop": [text for text in own.stop or () if text] or None,
            "adapter": own.lora_name or None,
            "speculate": not own.disable_spec_decode,
        }
    if "length_penalty" in top.model_fields_set and (own.beam_width or 1) == 1 and own.best_of is None:
        del fields["length_penalty"]  # It is there for the file's other requests.
    if own.guided_decoding:
        fields |= own.guided_decoding.as_params()
    # Only the top level has a temperature, so beams must be able to opt out of it to mix with sampling.
    samples = (own.beam_width or 1) == 1 or (own is top and "temperature" in top.model_fields_set)
    return SamplingParams(
        max_tokens=top.max_generate_length,
        temperature=top.temperature if samples and top.temperature >= _GREEDY_BELOW else 0.0,
        top_k=top.top_k,
        top_p=top.top_p,
        seed=own.sampling_seed,
        logit_bias=by_token_id(own.logit_bias),
        logprobs=own.num_logprobs or (0 if own.n > 1 else None),  # Several choices come with their scores.
        retention=own.retention.build() if own.retention else None,
        cache_salt=own.cache_salt or None,
        **fields,
    )
