"""Rebuilds a model's `tokenizer.json` from the vocabulary in its GGUF file.

The file holds the tokens, with BPE's merges or SentencePiece's scores. How text is split into words first is
not stored, only named, so `_PRE_TOKENIZERS` lists the names that we know.
"""

import base64
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from fleetwing.errors import ModelError
from fleetwing.sources.base import StoredTokenizer
from fleetwing.sources.gguf.header import GGUFHeader
from fleetwing.sources.tokenizer_spec import SPACE, AddedToken, Stage, TokenizerSpec, metaspace

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_MOST_TOKEN_CHARS = 1024
# The ids that a file may state, by the names that chat templates give their tokens.
_NAMED_IDS = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}
_NAMED_IDS |= {"mask": "mask", "eot": "eot", "eom": "eom", "cls": "cls"}
# A model may list several EOS ids, and the converter keeps one. llama.cpp too knows the others by their text.
_END_TOKENS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<end_of_turn>", "<end_of_utterance>"}
_END_TOKENS |= {"<eos>", "<turn|>", "<|tool_response>", "<|end|>"}
_HARMONY_ENDS = {"<|return|>", "<|call|>"}  # Beside these, <|end|> ends only one message of a turn.
# Some files type these as ordinary pieces, and the converter types Gemma 4's as text.
_TURN_MARKS = _END_TOKENS | _HARMONY_ENDS | {"<|im_start|>", "<start_of_turn>", "<|eot_id|>", "<|eom_id|>"}
_TURN_MARKS |= {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}


class _PreTokenizer(NamedTuple):
    """How a byte-level BPE vocabulary cuts text into words."""

    patterns: tuple[str, ...]  # Each cuts the pieces that the last one left.
    takes_whole_words: bool = False  # A word that is a token is that token, whatever the merges would give.
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # Text is put in Unicode's form NFC first.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# The letters with a case, but for those that DeepSeek's list leaves out.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff]]"
)


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """The pattern of GPT-4, which later models vary."""
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    """The pattern of GPT-4o, which also cuts where a capital follows a small letter."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # threes, counted from a number's end
# By `tokenizer.ggml.pre`.
_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 olmo mpt trillion granite-docling roberta-bpe": _PreTokenizer((_GPT2,)),
        "modern-bert": _PreTokenizer((_GPT2,), composes=True),
        "smollm starcoder refact command-r minerva-7b": _PreTokenizer((_ONE_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _PreTokenizer((_words(_THREE_DIGITS),), True, True),
        "smaug-bpe": _PreTokenizer((_words(_THREE_DIGITS),), takes_whole_words=True),
        "dbrx": _PreTokenizer((_words(_THREE_DIGITS),)),
        "qwen2 deepseek-r1-qwen": _PreTokenizer((_words(_ONE_DIGIT),), composes=True),
        "qwen35": _PreTokenizer((_words(_ONE_DIGIT, r"\p{L}\p{M}"),), composes=True),
        "tekken pixtral": _PreTokenizer((_cased_words(_ONE_DIGIT),), True, True),
        "tekken-num3": _PreTokenizer((_cased_words(_THOUSANDS),), True, True),
        "gpt-4o": _PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
        "deepseek-coder": _PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _ONE_DIGIT)),
        "deepseek-llm": _PreTokenizer(
            (
                *(r"[\r\n]", rf"\s?{_CASED}+"),
                "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
                *(r"\s+$", _CJK, r"\p{N}+"),
            )
        ),
    }.items()
    for name in names.split()
}


class Vocabulary:
    """The tokenizer's part of a header. Making one refuses a kind that we do not know, and builds nothing."""

    def __init__(self, header: GGUFHeader) -> None:
        self._header = header
        self._meta = meta = header.settings("tokenizer.ggml.")
        self._kind = meta.choice("model", _BUILDERS)
        if self._kind == "gpt2" and "pre" not in meta:
            raise ModelError(
                f"{header.path} has no tokenizer.ggml.pre, so it does not say how to split text. Files from "
                "before May 2024 lack it: use a newer one"
            )
        self._pre = _PRE_TOKENIZERS[meta.choice("pre", _PRE_TOKENIZERS)] if self._kind == "gpt2" else None
        self.tokens = meta.names("tokens")
        if not self.tokens or max(map(len, self.tokens)) > _MOST_TOKEN_CHARS:
            meta.refuse("tokens", f"there must be some, each of at most {_MOST_TOKEN_CHARS} characters")
        architecture = header.metadata.get("general.architecture")
        is_causal = header.metadata.get(f"{architecture}.attention.causal", True)
        # BERT's and its kin's put a token before and after a text, and between the two of a pair.
        self._is_berts = self._kind == "bert" or (self._kind in ("gpt2", "t5") and not is_causal)
        if self._kind == "bert":
            self.tokens = [*map(_word_piece, self.tokens, self._types)]
            if 10 * sum(token.startswith(SPACE) for token in self.tokens) > len(self.tokens):
                meta.refuse("model", "the converter took SentencePiece's tokens for WordPiece's")
        elif self._is_berts and self._kind == "t5":
            self._restore_mask()

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """Such as `bos_token`. SentencePiece's own ids hold where the file states none."""
        ids: dict[str, Any] = {"llama": {"unk": 0, "bos": 1, "eos": 2}, "t5": {"pad": 0, "eos": 1, "unk": 2}}
        ids = ids.get(self._kind, {})
        ids |= {
            n: self._meta.index(key, 0)
            for n, own in _NAMED_IDS.items()
            if (key := f"{own}_token_id") in self._meta
        }
        named = {f"{name}_token": self.tokens[id] for name, id in ids.items() if id < len(self.tokens)}
        if self._kind == "bert":
            usual = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep")}
            named = {name: text for name, text in usual.items() if text in self.tokens} | named
            # A BERT's config may state a BOS and an EOS that its tokenizer never adds.
            ends = {"bos_token": "cls_token", "eos_token": "sep_token"}
            named |= {end: named[own] for end, own in ends.items() if own in named}
        return named

    @cached_property
    def added_tokens(self) -> dict[str, bool]:
        """The tokens that are found in a text before it is split, and whether each is a control token."""
        marks = _TURN_MARKS | {text for text in self.named_tokens.values() if text.startswith(("<", "["))}
        return {
            token: kind != _USER_DEFINED or token in marks
            for token, kind in zip(self.tokens, self._types, strict=True)
            if (kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token) or (kind == _NORMAL and token in marks)
        }

    def adds(self, end: str) -> bool:
        """Whether a text gets a "bos" before it, or an "eos" after it."""
        if (self._kind, end) == ("gemma4", "bos"):  # Its first files say no, but the model needs one.
            return "bos_token" in self.named_tokens
        if self._is_berts:  # Older files do not say.
            return f"{end}_token" in self.named_tokens
        usual = {"bos": self._pre.adds_bos if self._pre else self._kind == "llama", "eos": self._kind == "t5"}
        return self._meta.flag(f"add_{end}_token", usual[end]) and f"{end}_token" in self.named_tokens

    def build(self) -> StoredTokenizer:
        try:
            spec = _BUILDERS[self._kind](self)
        except TypeError as error:  # A list holds lists where it should hold numbers.
            raise ModelError(f"The tokenizer in {self._header.path} is damaged: {error!r:.200}") from error
        added = self.added_tokens
        strips = self._stripping_tokens()
        mask = self._is_berts and self.named_tokens.get("mask_token")  # It takes in the blanks before it.
        spec.add_tokens(
            [
                AddedToken(
                    text,
                    special=is_control,
                    lstrip=text == mask,
                    rstrip=text in strips,
                    normalized=self._is_berts and not is_control,
                )
                for text, is_control in added.items()
            ]
        )
        spec.stages["post_processor"] = self._post_processor()
        ends = {text for name, text in self.named_tokens.items() if name[:3] in ("eos", "eot", "eom")}
        ends |= _END_TOKENS & added.keys()
        if added.keys() >= _HARMONY_ENDS:
            ends = (ends | _HARMONY_ENDS) - {"<|end|>"}
        return StoredTokenizer(spec, ends, forbids_first_space=False)

    def _stripping_tokens(self) -> set[str]:
        """Those that take in the blanks after them. No file says so, but Phi-3's prompts depend on it."""
        general = self._header.settings("general.").as_dict()
        is_phi3 = re.search("(?i)phi-?3", f"{general.get('architecture')} {general.get('name')}")
        if not (is_phi3 and self._kind == "llama"):
            return set()
        return self.added_tokens.keys() - {"<unk>", "<s>", "<|endoftext|>"}

    def _post_processor(self) -> Stage:
        texts = {end: self.named_tokens[f"{end}_token"] for end in ("bos", "eos") if self.adds(end)}
        special = {end: {"id": end, "tokens": [t], "ids": [self.tokens.index(t)]} for end, t in texts.items()}
        single = " ".join(name for name in ("bos", "A", "eos") if name in (*texts, "A"))
        pair = self._pair_template() if self._is_berts and len(texts) == 2 else "A B:1"
        layouts = {"single": _template(single), "pair": _template(pair)}
        return {"type": "TemplateProcessing", **layouts, "special_tokens": special}

    def _pair_template(self) -> str:
        """BERT gives the second text a token type of its own. RoBERTa puts two separators before it."""
        if self._kind == "bert" and self._meta.count("token_type_count", 2) > 1:
            return "bos A eos B:1 eos:1"
        is_doubled = self._meta.flag("add_sep_token", self.named_tokens["eos_token"] == "</s>")
        return "bos A eos eos B eos" if is_doubled else "bos A eos B eos"

    def _restore_mask(self) -> None:
        """XLM-RoBERTa's is not in its SentencePiece model, so the converter takes its row for padding."""
        id = self._meta.index("mask_token_id", 0)
        if id < len(self.tokens) and self._types[id] == _UNUSED:
            self.tokens, self._types, self._scores = [*self.tokens], [*self._types], [*self._scores]
            self.tokens[id], self._types[id], self._scores[id] = "<mask>", _CONTROL, 0

    def _wordpiece(self) -> TokenizerSpec:
        if "unk_token" not in self.named_tokens:
            self._meta.refuse("unknown_token_id", "WordPiece needs a token for unknown words")
        options = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        spec = self._spec("WordPiece", vocab=self._ids, unk_token=self.named_tokens["unk_token"], **options)
        # Older files do not say, but only a vocabulary for cased text has capitals.
        lowercases = self._meta.flag("normalizer.lowercase", "A" not in self._ids)
        strips_accents = self._meta.flag("normalizer.strip_accents", lowercases)
        spec.prepare_as_bert(lowercase=lowercases, strip_accents=strips_accents)
        spec.stages["decoder"] = {"type": "WordPiece", "prefix": "##", "cleanup": True}
        return spec

    def _byte_level(self) -> TokenizerSpec:
        assert self._pre is not None
        merges, whole = self._listed_merges(), self._pre.takes_whole_words
        spec = self._spec("BPE", vocab=self._ids, merges=merges, ignore_merges=whole)
        if self._meta.flag("normalizer.nfc", self._pre.composes):
            spec.stages["normalizer"] = {"type": "NFC"}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self._pre.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
        spec.stages["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}
        spec.stages["decoder"] = to_bytes
        return spec

    def _sentencepiece_bpe(self) -> TokenizerSpec:
        """SentencePiece joins whichever neighbours make the best piece, so each cut of a piece is a merge."""
        ids, scores = self._ids, self._scores
        pieces = [token for token, kind in zip(self.tokens, self._types, strict=True) if kind == _NORMAL]
        pieces.sort(key=lambda piece: -scores[ids.get(piece, 0)])
        merges = [
            (piece[:cut], piece[cut:])
            for piece in pieces
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        return self._bpe_of_characters(merges)

    def _gemma4(self) -> TokenizerSpec:
        """SentencePiece's BPE, with its merges in place of scores."""
        return self._bpe_of_characters(self._listed_merges())

    def _bpe_of_characters(self, merges: list[Any]) -> TokenizerSpec:
        options = {"unk_token": self.named_tokens.get("unk_token"), "fuse_unk": True, "byte_fallback": True}
        spec = self._spec("BPE", vocab=self._ids, merges=merges, **options)
        steps = [_replace({"String": SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if (scheme := self._prepend_scheme) == "always":
            marks = [{"type": "Prepend", "prepend": SPACE}, _replace({"String": " "}, SPACE)]
            spec.stages["normalizer"] = {"type": "Sequence", "normalizers": marks}
        else:
            spec.mark_spaces(scheme, split=None)
        if scheme != "never":
            steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        spec.stages["decoder"] = {"type": "Sequence", "decoders": steps}
        return spec

    def _unigram(self) -> TokenizerSpec:
        unknown = self._ids.get(self.named_tokens.get("unk_token", ""))
        spec = self._spec("Unigram", vocab=list(zip(self._ids, self._scores, strict=False)), unk_id=unknown)
        steps: list[Stage] = []
        if table := self._meta.as_dict().get("precompiled_charsmap"):
            if not isinstance(table, list) or not isinstance(table[0], int):
                self._meta.refuse("precompiled_charsmap", "it must be a list of bytes")
            encoded = base64.b64encode(bytes(byte & 255 for byte in table)).decode()
            steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
        if self._meta.flag("remove_extra_whitespaces", False):
            steps += [_replace({"Regex": r"\A +| +\z"}, ""), _replace({"Regex": " {2,}"}, " ")]
        spec.stages["normalizer"] = {"type": "Sequence", "normalizers": steps}
        spec.mark_spaces(self._prepend_scheme, split="blanks" if self._is_berts else "space")
        spec.stages["decoder"] = metaspace(self._prepend_scheme)
        return spec

    def _listed_merges(self) -> list[tuple[str, ...]]:
        return [tuple(merge.split(" ", 1)) for merge in self._meta.names("merges")]

    def _spec(self, kind: str, **model: Any) -> TokenizerSpec:
        return TokenizerSpec(self._header.path, {"model": {"type": kind, **model}})

    @property
    def _prepend_scheme(self) -> str:
        """Where a space goes before text: at its start, after each control token too, or nowhere.

        Few files say which of the first two. llama.cpp takes the second, but Mistral's templates write those
        spaces themselves, and would get two.
        """
        architecture = str(self._header.metadata.get("general.architecture"))
        is_gemma = self._kind == "gemma4" or architecture.startswith("gemma")  # Ollama's files do not say.
        if not self._meta.flag("add_space_prefix", not is_gemma):
            return "never"
        template = self._header.metadata.get("tokenizer.chat_template")
        is_mistral = "[INST]" in self.added_tokens or (isinstance(template, str) and "' [INST] '" in template)
        schemes = ("always", "first", "never")
        return self._meta.choice("metaspace.prepend_scheme", schemes, "first" if is_mistral else "always")

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Each token's id, in order. The tokens at the end that only pad the embedding are left out."""
        count = next((i + 1 for i in reversed(range(len(self.tokens))) if self._types[i] != _UNUSED), 0)
        ids = dict(zip(self.tokens, range(count), strict=False))
        if len(ids) < count:
            twice = next(token for id, token in enumerate(self.tokens) if ids[token] != id)
            raise ModelError(f"The tokenizer in {self._header.path} is damaged: it has {twice!r:.80} twice")
        return ids

    @cached_property
    def _types(self) -> list[float]:
        return self._for_each_token("token_type", _NORMAL)

    @cached_property
    def _scores(self) -> list[float]:
        return self._for_each_token("scores", 0)

    def _for_each_token(self, key: str, default: int) -> list[float]:
        values = self._meta.as_dict().get(key, [default] * len(self.tokens))
        if not isinstance(values, list) or len(values) != len(self.tokens) or isinstance(values[0], str):
            self._meta.refuse(key, f"it must have a number for each of the {len(self.tokens)} tokens")
        return values


def _template(layout: str) -> list[Stage]:
    """The pieces of a layout such as "bos A eos B:1", where a number is a token type."""
    pieces = (piece.partition(":") for piece in layout.split())
    return [
        {"Sequence" if name in ("A", "B") else "SpecialToken": {"id": name, "type_id": int(type or 0)}}
        for name, _, type in pieces
    ]


def _replace(pattern: dict[str, str], content: str) -> Stage:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _word_piece(token: str, kind: float) -> str:
    """The converter marks the pieces that start a word, with a space, where WordPiece marks the others."""
    if token.startswith(SPACE) and token != SPACE:
        return token[1:]
    is_bracketed = len(token) > 2 and token[0] + token[-1] == "[]"  # Older converters left all those alone.
    return token if is_bracketed or kind in (_UNKNOWN, _CONTROL) else f"##{token}"


# By `tokenizer.ggml.model`.
_BUILDERS: dict[str, Callable[[Vocabulary], TokenizerSpec]] = {
    "gpt2": Vocabulary._byte_level,
    "llama": Vocabulary._sentencepiece_bpe,
    "gemma4": Vocabulary._gemma4,
    "t5": Vocabulary._unigram,
    "bert": Vocabulary._wordpiece,
}
