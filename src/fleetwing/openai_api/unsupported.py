"""Keys that OpenAI or other servers act on and Fleetwing does not.

They are refused by name unless their value asks for nothing. To support one, delete its row here and give
it a field in `requests.py`.
"""

from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    feature: str
    neutral: tuple[Any, ...] = ()  # besides null, "", [], {} and, unless true is listed, false
    instead: str | None = None  # our key for the same purpose

    def allows(self, value: Any) -> bool:
        if value is False:
            return not any(each is True for each in self.neutral)
        return value is None or value in ("", [], {}) or value in self.neutral

    @property
    def problem(self) -> str:
        advice = f"use {self.instead}" if self.instead else "remove it"
        return f"this release does not support {self.feature}; {advice}"


KEYS = {
    "functions": Unsupported("the older form of tool calls", instead="tools"),
    "function_call": Unsupported("the older form of tool calls", ("none", "auto"), "tool_choice"),
    "web_search_options": Unsupported("web search"),
    "audio": Unsupported("audio"),
    "modalities": Unsupported("output other than text", (["text"],)),
    "suffix": Unsupported("filling in the middle"),
    "extra_body": Unsupported("this key", instead="its keys at the top level, where the client puts them"),
    # The rest are vLLM's, llama.cpp's and transformers'.
    "num_beams": Unsupported("this key", (1,), "beam_width"),
    "do_sample": Unsupported("this key", (True,), "temperature"),
    "cache_prompt": Unsupported("this key", (True,), "cache_salt"),
    "add_special_tokens": Unsupported("this key", (True,), "a prompt of token ids"),
    "reasoning": Unsupported("this key", instead="enable_thinking and thinking_budget"),
    "no_repeat_ngram_size": Unsupported("banning repeats", (0,), "repetition_penalty"),
    "early_stopping": Unsupported("ending a beam search early"),
    "top_n_sigma": Unsupported("top-n-sigma sampling", (0, -1)),
    "dry_multiplier": Unsupported("DRY sampling", (0,)),
    "xtc_probability": Unsupported("XTC sampling", (0,)),
    "use_beam_search": Unsupported("this key", instead="beam_width"),
    "guided_json": Unsupported("this key", instead="json_schema"),
    "guided_regex": Unsupported("this key", instead="regex"),
    "guided_choice": Unsupported("this key", instead="choice"),
    "guided_grammar": Unsupported("this key", instead="grammar"),
    "guided_decoding": Unsupported("this key", instead="json_schema, regex, choice or grammar"),
    "structured_outputs": Unsupported("this key", instead="json_schema, regex, choice or grammar"),
    "allowed_token_ids": Unsupported("this key", instead="logit_bias"),
    "bad_words": Unsupported("this key", instead="logit_bias"),
    "chat_template": Unsupported("a template in a request", instead="--chat-template"),
    "truncate_prompt_tokens": Unsupported("cutting a prompt"),
    "include_stop_str_in_output": Unsupported("keeping the stop string"),
    "skip_special_tokens": Unsupported("special tokens in the text", (True,)),
    "typical_p": Unsupported("typical sampling", (1,)),
    "mirostat": Unsupported("Mirostat sampling", (0,)),
}

CONTENT_TYPES = {
    "image": Unsupported("an image by its path here", instead="image_url, with a data URL"),
    "input_image": Unsupported("this type", instead="image_url"),
    "video_url": Unsupported("video"),
    "video": Unsupported("video"),
    "audio": Unsupported("audio"),
    "input_audio": Unsupported("audio"),
    "file": Unsupported("attached files"),
}
