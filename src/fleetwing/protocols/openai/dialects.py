"""Other servers' names for our request fields: vLLM's, llama.cpp's, Ollama's and hosted providers'.

A body is translated before it is checked, so each value is checked once, as the field that it stands for.
An empty value asks for nothing, so it is never translated.
"""

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]
# From a key's value and the whole body to the keys that it stands for, which are translated in turn.
# None leaves the key as it is, since a value of another shape may be the user's own. A ValueError refuses it.
Translation = Callable[[Any, Fields], Fields | None]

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


def _renamed(ours: str) -> Translation:
    return lambda value, _: {ours: value}


def _dropped(*neutral: Any) -> Translation:
    """For the values that ask for nothing."""
    return lambda value, _: {} if value in neutral else None


def _opened(value: Any, _: Fields) -> Fields | None:
    """For an object whose keys belong in the body."""
    return value if isinstance(value, dict) else None


def _structured_outputs(value: Any, _: Fields) -> Fields:
    if not isinstance(value, dict) or value.keys() - _STRUCTURED_KEYS.keys():
        raise ValueError(f"should be an object with one of {', '.join(list(_STRUCTURED_KEYS)[:5])}")
    return {ours: value[key] for key, ours in _STRUCTURED_KEYS.items() if ours and key in value}


def _json_object(wanted: Any, _: Fields) -> Fields:
    return {"json_schema": {"type": "object"}} if wanted else {}


def _format(value: Any, _: Fields) -> Fields | None:
    if value == "json":
        return {"json_object": True}
    return {"json_schema": value} if isinstance(value, dict) and value else None


def _beam_search(wanted: Any, body: Fields) -> Fields:
    return {"beam_width": body.get("best_of") or body.get("n") or 1, "do_sample": False} if wanted else {}


def _n_probs(count: Any, body: Fields) -> Fields:
    if count == 0:
        return {}
    return {"logprobs": True, "top_logprobs": count} if "messages" in body else {"logprobs": count}


def _thinking(value: Any, _: Fields) -> Fields:
    match value:
        case bool():
            return {"enable_thinking": value}
        case str():
            return (
                {"enable_thinking": _SWITCHES[value]} if value in _SWITCHES else {"reasoning_effort": value}
            )
        case {"type": str(kind)} if kind in _SWITCHES:
            return {"enable_thinking": _SWITCHES[kind], "thinking_budget": value.get("budget_tokens")}
    raise ValueError('should be true, false, a level of effort, or like {"type": "enabled"}')


def _reasoning(value: Any, body: Fields) -> Fields:
    if not isinstance(value, dict):
        return _thinking(value, body)
    return {
        "reasoning_effort": value.get("effort"),
        "enable_thinking": value.get("enabled"),
        "thinking_budget": value.get("max_tokens"),
        "include_reasoning": False if value.get("exclude") is True else None,
    }


def _past_reasoning(text: Any, message: Fields) -> Fields | None:
    if not isinstance(text, str) or message.get("role") != "assistant":
        return None
    return {} if message.get("reasoning_content") else {"reasoning_content": text}


def _each(names: str, translation: Translation) -> dict[str, Translation]:
    return dict.fromkeys(names.split(), translation)


GENERATION: dict[str, Translation] = {
    **_each("n_predict num_predict max_new_tokens max_output_tokens", _renamed("max_tokens")),
    **_each("random_seed sampling_seed", _renamed("seed")),
    **_each("thinking_token_budget thinking_budget_tokens", _renamed("thinking_budget")),
    **_each("guided_grammar ebnf", _renamed("grammar")),
    **_each("stop_sequences stopping_strings", _renamed("stop")),
    **_each("structured_outputs guided_decoding", _structured_outputs),
    # OpenAI's client opens `extra_body` itself, but those who write a batch file often leave it in.
    **_each("options extra_body extraBody", _opened),
    # The AI SDK passes its own spellings through.
    "promptCacheKey": _renamed("prompt_cache_key"),
    "safetyIdentifier": _renamed("safety_identifier"),
    "min_new_tokens": _renamed("min_tokens"),
    "repeat_penalty": _renamed("repetition_penalty"),
    "repetition_penalty_range": lambda count, _: {"repeat_last_n": count or None},  # 0 is every token
    "n_cmpl": _renamed("n"),
    "num_beams": _renamed("beam_width"),
    "lora_path": _renamed("adapter"),
    "guided_json": _renamed("json_schema"),
    "guided_regex": _renamed("regex"),
    "guided_choice": _renamed("choice"),
    "json_object": _json_object,
    "format": _format,
    "use_beam_search": _beam_search,
    "n_probs": _n_probs,
    # These only tune what we refuse, and would pass for slips.
    **_each("n_keep mirostat_tau mirostat_eta", lambda *_: {}),
}
COMPLETION: dict[str, Translation] = {
    "max_completion_tokens": _renamed("max_tokens"),
    "include_reasoning": _dropped(True, False),  # Clients send it to both routes, and only a chat has any.
}
CONVERSATION: dict[str, Translation] = {
    **_each("think thinking", _thinking),
    "reasoning": _reasoning,
    "reasoningEffort": _renamed("reasoning_effort"),
    "reasoning_effort": _dropped("auto"),
    "reasoning_format": lambda value, _: {"include_reasoning": False} if value == "hidden" else None,
    # A template writes the special tokens, and a reply never repeats the messages.
    **_each("add_special_tokens echo", _dropped(False)),
}
MESSAGE: dict[str, Translation] = {
    **_each("reasoning thinking", _past_reasoning),
    "reasoning_content": _dropped(""),
    "tool_name": _renamed("name"),
    **_each("model user", lambda *_: {}),  # who wrote it, and not a misplaced setting
}
