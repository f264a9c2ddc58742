"""Other servers' request fields: vLLM's, llama.cpp's, Ollama's and hosted providers'.

Those that have a counterpart here are translated before a body is checked, so each value is checked once, as
the field that it stands for. The rest are refused by name. To support one, delete its row of
`UNSUPPORTED_KEYS`, and give it a field or a translation. An empty value asks for nothing.
"""

from typing import Any

from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.validation import Translation, Unsupported

_STRUCTURED_KEYS = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
    "json_object": "json_object",
    "structural_tag": "structural_tag",
    "whitespace_pattern": "guided_whitespace_pattern",
    "disable_additional_properties": "disable_additional_properties",
    "disable_any_whitespace": None,  # Our JSON never has more than one space in a row.
    "disable_fallback": None,
    "backend": None,
}
_SWITCHES = {"enabled": True, "on": True, "disabled": False, "off": False, "adaptive": None, "auto": None}


def renamed(ours: str) -> Translation:
    return lambda value, _: {ours: value}


def respelled(translations: dict[str, Translation], ours: str, theirs: str) -> dict[str, Translation]:
    """The translations of a body that has a field under their name, so that its errors use that name."""
    return without(translations, theirs) | {ours: renamed(theirs)}


def without(translations: dict[str, Translation], own: str) -> dict[str, Translation]:
    """The translations of a body in which one of their keys is a field of its own."""
    return {key: each for key, each in translations.items() if key != own}


def _dropped(*neutral: Any) -> Translation:
    """For the values that ask for nothing."""
    return lambda value, _: {} if value in neutral else None


def _opened(value: Any, _: Json) -> Json | None:
    """For an object whose keys belong in the body."""
    return value if isinstance(value, dict) else None


def _structured_outputs(value: Any, _: Json) -> Json:
    if not isinstance(value, dict) or value.keys() - _STRUCTURED_KEYS.keys():
        raise ValueError(f"should be an object with one of {', '.join(list(_STRUCTURED_KEYS)[:5])}")
    return {ours: value[key] for key, ours in _STRUCTURED_KEYS.items() if ours and key in value}


def _json_object(wanted: Any, _: Json) -> Json:
    return {"json_schema": {"type": "object"}} if wanted else {}


def _format(value: Any, _: Json) -> Json | None:
    if value == "json":
        return {"json_object": True}
    return {"json_schema": value} if isinstance(value, dict) and value else None


def _beam_search(wanted: Any, body: Json) -> Json:
    return {"beam_width": body.get("best_of") or body.get("n") or 1, "do_sample": False} if wanted else {}


def _n_probs(count: Any, body: Json) -> Json:
    if count == 0:
        return {}
    return {"logprobs": True, "top_logprobs": count} if "messages" in body else {"logprobs": count}


def _thinking(value: Any, _: Json) -> Json:
    match value:
        case bool():
            return {"enable_thinking": value}
        case str() if value in _SWITCHES:
            return {"enable_thinking": _SWITCHES[value]}
        case str():
            return {"reasoning_effort": value}
        case {"type": str(kind)} if kind in _SWITCHES:
            return {"enable_thinking": _SWITCHES[kind], "thinking_budget": value.get("budget_tokens")}
    raise ValueError('should be true, false, a level of effort, or like {"type": "enabled"}')


def _reasoning(value: Any, body: Json) -> Json:
    if not isinstance(value, dict):
        return _thinking(value, body)
    return {
        "reasoning_effort": value.get("effort"),
        "enable_thinking": value.get("enabled"),
        "thinking_budget": value.get("max_tokens"),
        "include_reasoning": False if value.get("exclude") is True else None,
    }


def _past_reasoning(text: Any, message: Json) -> Json | None:
    if not isinstance(text, str) or message.get("role") != "assistant":
        return None
    return {} if message.get("reasoning_content") else {"reasoning_content": text}


def _each(names: str, translation: Translation) -> dict[str, Translation]:
    return dict.fromkeys(names.split(), translation)


GENERATION: dict[str, Translation] = {
    **_each("n_predict num_predict max_new_tokens max_output_tokens", renamed("max_tokens")),
    **_each("random_seed sampling_seed", renamed("seed")),
    **_each("thinking_token_budget thinking_budget_tokens", renamed("thinking_budget")),
    **_each("guided_grammar ebnf", renamed("grammar")),
    **_each("stop_sequences stopping_strings", renamed("stop")),
    **_each("structured_outputs guided_decoding", _structured_outputs),
    # OpenAI's client opens `extra_body` itself, but those who write a batch file often leave it in.
    **_each("options extra_body extraBody", _opened),
    # The AI SDK passes its own spellings through.
    "promptCacheKey": renamed("prompt_cache_key"),
    "safetyIdentifier": renamed("safety_identifier"),
    "min_new_tokens": renamed("min_tokens"),
    "repeat_penalty": renamed("repetition_penalty"),
    "repetition_penalty_range": lambda count, _: {"repeat_last_n": -1 if count == 0 else count},  # 0 is all
    "n_cmpl": renamed("n"),
    "num_beams": renamed("beam_width"),
    "lora_path": renamed("adapter"),
    "guided_json": renamed("json_schema"),
    "guided_regex": renamed("regex"),
    "guided_choice": renamed("choice"),
    "json_object": _json_object,
    "format": _format,
    "use_beam_search": _beam_search,
    "n_probs": _n_probs,
    # These only tune what we refuse, and would pass for slips.
    **_each("n_keep mirostat_tau mirostat_eta", lambda *_: {}),
}
COMPLETION: dict[str, Translation] = {
    "max_completion_tokens": renamed("max_tokens"),
    "include_reasoning": _dropped(True, False),  # Clients send it to both routes, and only a chat has any.
}
CONVERSATION: dict[str, Translation] = {
    **_each("think thinking", _thinking),
    "reasoning": _reasoning,
    "reasoningEffort": renamed("reasoning_effort"),
    "reasoning_effort": _dropped("auto"),
    "reasoning_format": lambda value, _: {"include_reasoning": False} if value == "hidden" else None,
    # A template writes the special tokens, and a reply never repeats the messages.
    **_each("add_special_tokens echo", _dropped(False)),
}
MESSAGE: dict[str, Translation] = {
    **_each("reasoning thinking", _past_reasoning),
    "reasoning_content": _dropped(""),
    "tool_name": renamed("name"),
    **_each("model user", lambda *_: {}),  # who wrote it, and not a misplaced setting
}

UNSUPPORTED_KEYS = {
    "web_search_options": Unsupported("web search", asks_when_empty=True),
    "moderation": Unsupported("moderation"),
    "audio": Unsupported("audio"),
    "modalities": Unsupported("output other than text", (["text"],)),
    "suffix": Unsupported("a suffix here", instead="/v1/completions"),
    # The rest are vLLM's, SGLang's, llama.cpp's, Mistral's and transformers'.
    "add_special_tokens": Unsupported("this key", (True,), "a prompt of token ids"),
    "chat_template": Unsupported("a template in a request", instead="--chat-template"),
    "safe_prompt": Unsupported("a provider's safety prompt", instead="a system message"),
    "truncate_prompt_tokens": Unsupported("cutting a prompt"),
    "prompt_embeds": Unsupported("a prompt of embeddings"),
    "mm_processor_kwargs": Unsupported("a request's own image settings", instead="--max-image-tokens"),
    "lora": Unsupported("adapters by number and scale", instead="adapter, with a name"),
    "reasoning_format": Unsupported("reasoning within the content", ("auto", "deepseek", "parsed")),
    "include_stop_str_in_output": Unsupported("keeping the stop string"),
    "no_stop_trim": Unsupported("keeping the stop string"),
    "skip_special_tokens": Unsupported("special tokens in the text", (True,)),
    "return_tokens_as_token_ids": Unsupported("ids in place of tokens", instead="/tokenize"),
    "logprob_token_ids": Unsupported("the scores of chosen tokens", instead="top_logprobs"),
    "post_sampling_probs": Unsupported("probabilities after sampling", instead="logprobs"),
    "stop_regex": Unsupported("stopping at a pattern", instead="stop"),
    "n_indent": Unsupported("stopping at an indentation", (0,), "stop"),
    "t_max_predict_ms": Unsupported("a time limit", (0, -1), "max_tokens"),
    "repetition_detection": Unsupported("stopping at a repetition", instead="max_tokens"),
    "early_stopping": Unsupported("ending a beam search early"),
    "structural_tag": Unsupported("structural tags", instead="grammar"),
    "grammar_lazy": Unsupported("a grammar that waits for a trigger"),
    "guided_whitespace_pattern": Unsupported("a request's own white space in JSON", instead="grammar"),
    "disable_additional_properties": Unsupported("this key", instead='"additionalProperties": false'),
    "allowed_token_ids": Unsupported("this key", instead="logit_bias"),
    "bad_words": Unsupported("banning words", instead="logit_bias"),
    "banned_strings": Unsupported("banning words", instead="logit_bias"),
    "logits_processors": Unsupported("code in a request"),
    "custom_logit_processor": Unsupported("code in a request"),
    "no_repeat_ngram_size": Unsupported("banning repeats", (0,), "repetition_penalty"),
    "min_keep": Unsupported("a least number of candidates", (0, 1)),
    "top_n_sigma": Unsupported("top-n-sigma sampling", (0, -1)),
    "top_a": Unsupported("top-a sampling", (0,)),
    **dict.fromkeys(("tfs_z", "tfs"), Unsupported("tail-free sampling", (1,))),
    **dict.fromkeys(("typical_p", "typ_p", "typical"), Unsupported("typical sampling", (1,))),
    "dry_multiplier": Unsupported("DRY sampling", (0,)),
    "xtc_probability": Unsupported("XTC sampling", (0,)),
    "mirostat": Unsupported("Mirostat sampling", (0,)),
    "dynatemp_range": Unsupported("dynamic temperature", (0,)),
    "adaptive_target": Unsupported("adaptive sampling", (-1, -0.01)),
}

# For the protocols whose reply has one choice, and no place for the prompt.
UNSUPPORTED_WITH_ONE_CHOICE = UNSUPPORTED_KEYS | {
    "n": Unsupported("several choices on this route", (1,), "/v1/chat/completions"),
    "prompt_logprobs": Unsupported("scores of the prompt on this route", instead="/v1/chat/completions"),
    "add_generation_prompt": Unsupported("this key on this route", (True,), "/v1/chat/completions"),
    "continue_final_message": Unsupported("this key on this route", instead="/v1/chat/completions"),
}
UNSUPPORTED_WITHOUT_SCORES = UNSUPPORTED_WITH_ONE_CHOICE | dict.fromkeys(
    ("logprobs", "top_logprobs"), Unsupported("log-probabilities on this route", (0,), "OpenAI's routes")
)

UNSUPPORTED_PARTS = {
    "image": Unsupported("an image by its path here", instead="image_url, with a data URL"),
    "input_image": Unsupported("this type", instead="image_url"),
    "video_url": Unsupported("video"),
    "video": Unsupported("video"),
    "audio": Unsupported("audio"),
    "input_audio": Unsupported("audio"),
    "file": Unsupported("attached files"),
}
