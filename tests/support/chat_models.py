"""Tiny chat models whose tokenizers and templates behave as those of well-known families do."""

import json

from support.random_models import save_random_llama
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

# Like Qwen3's: it knows tools, and looks for reasoning and for results inside the contents.
THINKER = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Use <tool_call>.<|im_end|>{% endif %}"
    "{% for d in documents or [] %}{{ d }}{% endfor %}{{ note | default('') | replace('/quiet', '') }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n"
    "{% set text = m.content or '' %}"
    "{% if m.role == 'assistant' %}"
    "{% set thought = m.reasoning_content or text.rpartition('</think>')[0].replace('<think>', '') %}"
    "{% if thought %}<think>{{ thought }}</think>{% endif %}{{ text.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.id }}{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% elif m.role == 'tool' %}<tool_response>{{ text }}</tool_response>"
    "{% else %}{{ text }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|eom_id|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
UNFLAGGED = [*TAGS, "<\uff5cUser\uff5c>"]
WORDS = ["<td>", "\n\n"]  # Added tokens that are plain vocabulary.
ADDED = [*SPECIAL, *UNFLAGGED, *WORDS]
IDS = {text: index for index, text in enumerate(ADDED)}
VOCAB_SIZE = 320


def small_tokenizer(kind="bytes"):
    """One token for each byte. The kinds other than "bytes" put a space before a word, as SentencePiece."""
    if kind == "bytes":
        pieces = [*ADDED, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    else:
        pieces = [*ADDED, "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=kind != "bytes"))
    strips = kind == "stripping"
    tokenizer.add_special_tokens([AddedToken(t, lstrip=strips, rstrip=strips, special=True) for t in SPECIAL])
    tokenizer.add_tokens([AddedToken(text, normalized=kind == "nfkc") for text in [*UNFLAGGED, *WORDS]])
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer
    if kind == "prepending":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "nfkc":
        tokenizer.normalizer = normalizers.NFKC()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def save_chat_model(folder, template=THINKER, kind="bytes", files=None, **config):
    """`files` are more JSON files, by name."""
    save_random_llama(folder, **{"vocab_size": VOCAB_SIZE, "eos_token_id": IDS["<|im_end|>"]} | config)
    small_tokenizer(kind).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for name, content in ({"tokenizer_config.json": {}} | (files or {})).items():
        (folder / name).write_text(json.dumps(content))
    return folder
