"""Sorts the keys that Edge-LLM does not define: the user's own pass, and other formats' settings fail."""

import re
from collections.abc import Callable
from typing import Any

from fleetwing.protocols.openai import dialects, unsupported
from fleetwing.protocols.openai.unsupported import Unsupported

_MEDIA_KEYS = "image images image_url image_urls image_path image_paths video videos audio audios"
# A data set's columns may have these names, and `lora` is a slip for `lora_name`.
_NOT_FOREIGN = ("modalities", "moderation", "suffix", "lora")
_PLAIN_VALUE = re.compile(r"\s*([-+]?[\d.]+(e[-+]?\d+)?|true|false)\s*", re.IGNORECASE)


def _use(ours: str, names: str, *neutral: Any) -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), Unsupported("this key here", neutral, ours))


# Other formats act on these, so taking them for keys of the user's own would drop a wish without a word.
FOREIGN_KEYS = {
    **{key: row for key, row in unsupported.KEYS.items() if key not in _NOT_FOREIGN},
    **_use("guided_decoding", "choice regex ebnf grammar json_object json_schema structured_outputs format"),
    **_use("guided_decoding", "guided_json guided_regex guided_choice guided_grammar"),
    **_use("guided_decoding", "response_format", {"type": "text"}),
    **_use("beam_width", "use_beam_search num_beams", 1),
    **_use("n", "n_cmpl num_return_sequences", 1),
    **_use("num_logprobs", "n_probs", 0),
    **_use("temperature", "do_sample", True),
    **_use("repetition_penalty", "repeat_last_n", -1),
    **_use("available_lora_weights and lora_name", "lora_path lora_weights"),
    **_use("enable_thinking and thinking_budget", "reasoning_effort reasoning thinking think", "none"),
    **_use("thinking_budget", "thinking_budget_tokens"),
    **_use("a system message", "default_system_prompt"),
    **_use("its keys at this level", "options extra_body sampling sampling_params generation_config"),
    **_use("an OpenAI batch file", "tools functions documents chat_template_kwargs echo prompt_logprobs"),
    **_use("an OpenAI batch file", "tool_choice function_call", "none", "auto"),
    **_use("an OpenAI batch file", "continue_final_message prefix"),
    **_use('a part of a message\'s content: {"type": "image", "image": PATH}', _MEDIA_KEYS),
    **dict.fromkeys(("video", "videos"), Unsupported("video")),
    **dict.fromkeys(("audio", "audios"), Unsupported("audio")),
    **_use("--max-image-tokens", "min_pixels max_pixels resized_width resized_height"),
    **_use("--max-image-tokens", "do_resize", True),
    "structural_tag": Unsupported("structural tags", instead="ebnf"),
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


def is_users_own(key: str, value: Any, meant: str | None, *, takes_no_text: bool, images: set[str]) -> bool:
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
