"""Keys that OpenAI or other servers act on and Fleetwing does not.

They are refused by name unless their value asks for nothing. To support one, delete its row here and give
it a field in `requests.py`, or a translation in `dialects.py`.
"""

from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    feature: str
    neutral: tuple[Any, ...] = ()  # besides null, "", [], {} and, unless true is listed, false
    instead: str | None = None  # our key for the same purpose
    asks_when_empty: bool = False  # `{}` turns it on, with its defaults

    def allows(self, value: Any) -> bool:
        if value is False:
            return not any(each is True for each in self.neutral)
        if value == {}:
            return not self.asks_when_empty
        return value is None or value in ("", []) or value in self.neutral

    @property
    def problem(self) -> str:
        advice = f"use {self.instead}" if self.instead else "remove it"
        return f"this release does not support {self.feature}; {advice}"


KEYS = {
    "web_search_options": Unsupported("web search", asks_when_empty=True),
    "moderation": Unsupported("moderation"),
    "audio": Unsupported("audio"),
    "modalities": Unsupported("output other than text", (["text"],)),
    "suffix": Unsupported("filling in the middle"),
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

CONTENT_TYPES = {
    "image": Unsupported("an image by its path here", instead="image_url, with a data URL"),
    "input_image": Unsupported("this type", instead="image_url"),
    "video_url": Unsupported("video"),
    "video": Unsupported("video"),
    "audio": Unsupported("audio"),
    "input_audio": Unsupported("audio"),
    "file": Unsupported("attached files"),
}
