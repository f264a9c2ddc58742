"""The keys of TensorRT Edge-LLM's request file, with ours among them, and the parameters that they make.

Edge-LLM skips every key that it does not define. We let the user's own keys pass too, but refuse those that
are settings in other formats. The first half of this file tells the two apart, and the second is the schema.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fleetwing.batch.edge_llm_tags import StructuralTag
from fleetwing.frontend.inputs import Effort
from fleetwing.params import MAX_OUTPUT_LOGPROBS, SamplingParams
from fleetwing.protocols.common import dialects
from fleetwing.protocols.common.chat_builder import MAX_MESSAGES, content_parts
from fleetwing.protocols.common.validation import (
    Biases,
    Count,
    Integer,
    JsonObject,
    KeyAdvisor,
    Positive,
    RetentionSection,
    Stops,
    Temperature,
    TopK,
    TopP,
    Unsupported,
    Validator,
    by_token_id,
)
from fleetwing.protocols.openai.messages import BaseMessage, Part

_MEDIA_KEYS = "image images image_url image_urls image_path image_paths video videos audio audios"
_SPEECH_KEYS = "talker_temperature talker_top_k talker_top_p max_audio_length streaming"
# A data set's columns may have these names, and `lora` is a slip for `lora_name`.
_NOT_FOREIGN = ("modalities", "moderation", "suffix", "lora")
_PLAIN_VALUE = re.compile(r"\s*([-+]?[\d.]+(e[-+]?\d+)?|true|false)\s*", re.IGNORECASE)
_GREEDY_BELOW = 0.001
_NUMBERS = ("temperature", "top_p", "top_k", "max_generate_length", "batch_size", "sampling_seed")
_MOST_KEYS_JUDGED = 256  # An object with more is refused anyway.


def _use(ours: str, names: str, *neutral: Any) -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), Unsupported("this key here", neutral, ours))


# Other formats act on these, so taking them for keys of the user's own would silently drop a setting.
FOREIGN_KEYS = {
    **{key: row for key, row in dialects.UNSUPPORTED_KEYS.items() if key not in _NOT_FOREIGN},
    **_use("guided_decoding", "choice regex ebnf grammar json_object json_schema structured_outputs format"),
    **_use("guided_decoding", "guided_json guided_regex guided_choice guided_grammar"),
    **_use("guided_decoding", "response_format", {"type": "text"}),
    **_use("beam_width", "use_beam_search num_beams", 1),
    **_use("n", "n_cmpl num_return_sequences", 1),
    **_use("num_logprobs", "n_probs", 0),
    **_use("temperature", "do_sample", True),
    **_use("repetition_penalty", "repeat_last_n", -1),
    **_use("available_lora_weights and lora_name", "lora_path lora_weights"),
    **_use("enable_thinking, reasoning_effort and thinking_budget", "reasoning thinking think", "none"),
    **_use("thinking_budget", "thinking_budget_tokens"),
    **_use("a system message", "default_system_prompt"),
    **_use("its keys at this level", "options extra_body sampling sampling_params generation_config"),
    **_use("its keys at the top level", "request_defaults"),
    **_use("an OpenAI batch file", "tools functions documents chat_template_kwargs echo prompt_logprobs"),
    **_use("an OpenAI batch file", "tool_choice function_call", "none", "auto"),
    **_use("an OpenAI batch file", "continue_final_message prefix"),
    **_use('a part of a message\'s content: {"type": "image", "image": PATH}', _MEDIA_KEYS),
    **dict.fromkeys(("video", "videos"), Unsupported("video")),
    **dict.fromkeys(("audio", "audios"), Unsupported("audio")),
    **_use("--max-image-tokens", "min_pixels max_pixels resized_width resized_height"),
    **_use("guided_decoding", "structural_tag"),
    # Edge-LLM's later releases act on these.
    "do_resize": Unsupported("images that skip the model's own resizing", (True,)),
    **dict.fromkeys(_SPEECH_KEYS.split(), Unsupported("speech output")),
    "diffusion_config": Unsupported("diffusion models"),
    "diffusion_max_denoising_steps": Unsupported("diffusion models", (0,)),
}

_SETTINGS = {
    *dialects.GENERATION,
    *FOREIGN_KEYS,
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "seed",
    "stop",
}


def _holds_settings(value: Any) -> bool:
    return isinstance(value, dict) and not _SETTINGS.isdisjoint(value)


# Everyday words, each with whether a value has the shape of the setting. No near miss of these is a slip.
_WORDS: dict[str, Callable[[Any], bool]] = {
    "choice": lambda value: isinstance(value, list),
    "regex": lambda value: isinstance(value, str),
    "format": lambda value: value == "json" or isinstance(value, dict),
    "prefix": lambda value: value is True,
    "streaming": lambda value: isinstance(value, dict) and value.get("enable") is True,
    "documents": lambda value: isinstance(value, list) and all(isinstance(each, dict) for each in value),
    "functions": lambda value: isinstance(value, list) and all(isinstance(each, dict) for each in value),
    **dict.fromkeys(("options", "sampling"), _holds_settings),
    **dict.fromkeys(
        ("reasoning", "thinking", "think"),
        lambda value: isinstance(value, bool | dict) or value in ("minimal", "low", "medium", "high"),
    ),
    **dict.fromkeys(_MEDIA_KEYS.split(), lambda value: isinstance(value, str | list | dict)),
}
# These change no answer, so only a value that they can take makes one ours.
_HINTS: dict[str, Callable[[Any], bool]] = {
    "priority": lambda value: type(value) in (int, float) and value == int(value),
    "retention": lambda value: isinstance(value, dict),
    "cache_salt": lambda value: isinstance(value, str),
}


def _is_users_own(key: str, value: Any, meant: str | None, *, takes_no_text: bool, images: set[str]) -> bool:
    """Whether a key is the user's, although it is or resembles the key `meant`, which may take no text.

    `images` are those that the messages beside it show, so that naming them again asks for nothing.
    """
    if meant in _HINTS:
        return key != meant or not _HINTS[key](value)
    if meant in _MEDIA_KEYS.split():
        named = value if isinstance(value, list) else [value]
        if all(isinstance(each, str) and each in images for each in named):
            return True
    if meant in _WORDS:
        return key.casefold() != meant or not _WORDS[meant](value)
    return takes_no_text and isinstance(value, str) and not _PLAIN_VALUE.fullmatch(value)


class _WithOwnKeys(JsonObject):
    """An object that may hold keys of the user's own, which are dropped and noted as ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_own_keys(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict) or len(fields) > _MOST_KEYS_JUDGED + len(cls.listed_keys()):
            return fields
        assert isinstance(info.context, Validator)
        own = {key for key, value in fields.items() if value is not None and cls._is_own(key, fields)}
        info.context.ignored_keys |= own
        return {key: value for key, value in fields.items() if key not in own}

    @classmethod
    def _is_own(cls, key: str, fields: dict[str, Any]) -> bool:
        if key in cls.listed_keys() and key not in _OUR_KEYS:
            return False
        if key in ("reasoning", "thinking") and fields.get("role") == "assistant":
            return False  # a past turn's
        if key in ("system", "system_prompt") and _opens_with(fields, fields[key]):
            return True  # It repeats what the messages say, so it asks for nothing.
        meant = _meaning_of(key)
        takes_no_text = meant in _SamplingKeys.model_fields or (key != meant and meant in _NUMBERS)
        return _is_users_own(key, fields[key], meant, takes_no_text=takes_no_text, images=_images_in(fields))


@lru_cache(maxsize=1024)
def _meaning_of(key: str) -> str | None:
    return KeyAdvisor(
        [*EdgeLlmTopLevel.listed_keys(), *EdgeLlmRequest.listed_keys(), *FOREIGN_KEYS], {}
    ).meant(key)


def _images_in(value: Any) -> set[str]:
    """The paths in the image parts of a request or a message that has not been checked yet."""
    match value:
        case {"type": "image", "image": str(path)}:
            return {path}
        case {"messages": list(items)} | {"content": list(items)}:
            return {path for item in items for path in _images_in(item)}
    return set()


def _opens_with(value: Any, system_text: Any) -> bool:
    """Whether a request that has not been checked yet, or each of a file's, has this system message."""
    match value:
        case {"requests": list(requests)}:
            return all(_opens_with(each, system_text) for each in requests)
        case {"messages": [{"role": "system", "content": content}, *_]}:
            return bool(content_parts(content) == content_parts(system_text))
    return False


class _GuidedDecoding(JsonObject):
    """The value of `guided_decoding`: one constraint on the answer."""

    allows_own_keys = False

    json_object: bool = False
    json_schema: Any = None  # an object, or the JSON text of one
    regex: str | None = None
    ebnf: str | None = None
    choice: list[str] | None = None
    structural_tag: StructuralTag | None = None
    jump_forward: bool = False  # Forced tokens are not sampled here, whatever this says.

    @field_validator("json_schema", "regex", "ebnf", "structural_tag", mode="before")
    @classmethod
    def _unset_if_empty(cls, value: Any) -> Any:
        return None if value == "" else value

    @model_validator(mode="after")
    def _has_one_mode(self) -> Self:
        modes = [name for name, value in self if value is not None and value is not False]
        if modes == ["jump_forward"]:
            raise ValueError("has jump_forward, which needs a constraint beside it")
        if len(modes := [name for name in modes if name != "jump_forward"]) > 1:
            raise ValueError(f"has {' and '.join(modes)}; keep one")
        return self

    def as_params(self) -> dict[str, Any]:
        schema = {"type": "object"} if self.json_object else self.json_schema
        grammar = self.structural_tag.format.lark if self.structural_tag else self.ebnf
        return {"json_schema": schema, "regex": self.regex, "grammar": grammar, "choice": self.choice}


class _SamplingKeys(JsonObject):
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


_OUR_KEYS = {*_SamplingKeys.model_fields, "retention", "cache_salt"}


class _SharedKeys(_SamplingKeys, _WithOwnKeys):
    """Keys that the top level sets for all requests, and a request for itself."""

    sampling_seed: Integer | None = None
    logit_bias: Biases | None = None
    num_logprobs: Annotated[Count, Field(le=MAX_OUTPUT_LOGPROBS)] = 0
    guided_decoding: _GuidedDecoding | None = None
    enable_thinking: bool = False
    reasoning_effort: Effort = "default"
    context_cache_lookup_policy: Literal["use_cache", "bypass"] = "use_cache"
    retention: RetentionSection | None = None
    cache_salt: str | None = None


class EdgeLlmTopLevel(_SharedKeys):
    """The file's top level. Its requests are checked one by one, so that a bad one fails alone."""

    requests: Annotated[list[Any], Field(min_length=1)]
    batch_size: Positive = 1
    temperature: Temperature = 1.0
    top_p: TopP = 0.8
    top_k: TopK = 50
    max_generate_length: Positive = 256
    apply_chat_template: bool = True
    add_generation_prompt: bool = True
    # These two tune Edge-LLM's cache and drafts. Neither of ours can change an answer.
    context_cache_commit_policy: Literal["including_generated_tokens", "prefill_state_only"] | None = None
    spec_proposal_sampling: Literal["auto", "greedy", "probabilistic"] | None = None
    available_lora_weights: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)


KEYS_WITHOUT_EFFECT = {"context_cache_commit_policy", "spec_proposal_sampling"}


class _FilePart(Part, _WithOwnKeys):
    """A part of a message's content, which may be an image with a path."""

    types = (*Part.types, "image")


class _FileMessage(BaseMessage, _WithOwnKeys):
    """A message in a file. Unlike one that came over HTTP, it may name an image by its path."""

    content: list[_FilePart] | None = None  # type: ignore[assignment]


class EdgeLlmRequest(_SharedKeys):
    """One entry of `requests`."""

    messages: Annotated[list[_FileMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    lora_name: str = ""
    save_system_prompt_kv_cache: bool = False
    stop: Stops | None = None
    disable_spec_decode: bool = False

    def inheriting(self, top: EdgeLlmTopLevel) -> Self:
        unset = _SharedKeys.model_fields.keys() - self.model_fields_set
        return self.model_copy(update={key: getattr(top, key) for key in unset})


def sampling_params(top: EdgeLlmTopLevel, own: EdgeLlmTopLevel | EdgeLlmRequest) -> SamplingParams:
    fields: dict[str, Any] = {name: getattr(own, name) for name in _SamplingKeys.model_fields}
    if isinstance(own, EdgeLlmRequest):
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
