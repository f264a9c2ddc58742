"""Keys and flags that belong to the formats we read, but ask for a feature that Fleetwing lacks.

They are refused by name unless their value asks for nothing. To support one, delete its row here and give
it a field in the format's schema.
"""

from typing import Any, NamedTuple

from fleetwing.errors import RequestError


class Unsupported(NamedTuple):
    feature: str
    neutral: tuple[Any, ...] = ()  # besides null, false, "", [] and {}


KEYS = {
    "available_lora_weights": Unsupported("LoRA adapters"),
    "lora_name": Unsupported("LoRA adapters"),
    "enable_thinking": Unsupported("thinking"),
    "thinking_budget": Unsupported("thinking"),
    "reasoning_effort": Unsupported("thinking", ("none",)),
    "chat_template_kwargs": Unsupported("template arguments", ({"enable_thinking": False},)),
    "continue_final_message": Unsupported("continuing a message"),
    "logit_bias": Unsupported("logit biases"),
    "min_p": Unsupported("min-p sampling", (0,)),
    "min_tokens": Unsupported("a minimum length", (0,)),
    "stop_token_ids": Unsupported("stop ids"),
    "presence_penalty": Unsupported("penalties", (0,)),
    "frequency_penalty": Unsupported("penalties", (0,)),
    "repetition_penalty": Unsupported("penalties", (1,)),
    "n": Unsupported("several choices for a request", (1,)),
    "best_of": Unsupported("several choices for a request", (1,)),
    "beam_width": Unsupported("beam search", (1,)),
    "use_beam_search": Unsupported("beam search"),
    "length_penalty": Unsupported("beam search", (1,)),
    "guided_decoding": Unsupported("structured output"),
    "response_format": Unsupported("structured output", ({"type": "text"},)),
    "structured_outputs": Unsupported("structured output"),
    "guided_json": Unsupported("structured output"),
    "guided_regex": Unsupported("structured output"),
    "guided_choice": Unsupported("structured output"),
    "guided_grammar": Unsupported("structured output"),
    "tools": Unsupported("tool calls"),
    "tool_choice": Unsupported("tool calls", ("none", "auto")),
    "tool_calls": Unsupported("tool calls"),
    "tool_call_id": Unsupported("tool calls"),
    "functions": Unsupported("tool calls"),
    "function_call": Unsupported("tool calls", ("none", "auto")),
    "web_search_options": Unsupported("web search"),
    "audio": Unsupported("audio"),
    "modalities": Unsupported("output other than text", (["text"],)),
    "echo": Unsupported("echoing the prompt"),
    "suffix": Unsupported("filling in the middle"),
    "stream": Unsupported("streaming to a file"),
}

# Edge-LLM's flags. A neutral value is that tool's default, and a flag with none is a switch.
FLAGS = {
    "--multimodalEngineDir": Unsupported("images", ("",)),
    "--eagle": Unsupported("speculative decoding"),
    "--eagleDraftTopK": Unsupported("speculative decoding", (10,)),
    "--eagleDraftStep": Unsupported("speculative decoding", (6,)),
    "--eagleVerifyTreeSize": Unsupported("speculative decoding", (60,)),
    "--specDecode": Unsupported("speculative decoding"),
    "--specDraftTopK": Unsupported("speculative decoding", (10,)),
    "--specDraftStep": Unsupported("speculative decoding", (6,)),
    "--specVerifyTreeSize": Unsupported("speculative decoding", (60,)),
    "--draftCheckpointDir": Unsupported("speculative decoding", ("",)),
}

CONTENT_TYPES = {
    "image": "images",
    "image_url": "images",
    "video": "video",
    "audio": "audio",
    "input_audio": "audio",
    "file": "attached files",
}


def refuse_unless_neutral(name: str, value: Any, row: Unsupported) -> None:
    if value is None or value is False or value in ("", [], {}) or value in row.neutral:
        return
    raise refusal(name, row.feature)


def refusal(name: str, feature: str) -> RequestError:
    return RequestError(f"{name}: this release does not support {feature}; remove it")
