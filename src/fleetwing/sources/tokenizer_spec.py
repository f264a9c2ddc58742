"""`TokenizerSpec`: a tokenizer as plain data, in the layout of `tokenizer.json`.

Sources write and edit that, and not the objects of the `tokenizers` library, whose versions 0.2x and 1.x have
little in common but that they read this file. `TokenEncoder` hands it to whichever is installed.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

Stage = dict[str, Any]  # a normalizer, pre-tokenizer, post-processor or decoder

SPACE = "\u2581"  # as SentencePiece writes it
TOKEN_FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")

_STAGES = {"normalizer", "pre_tokenizer", "post_processor", "decoder"}
_VOCABULARY = re.compile(r'"vocab"\s*:\s*(?=[\[{])')


class AddedToken(NamedTuple):
    """A token that is found in a text before the rest is split."""

    content: str
    special: bool = False
    normalized: bool = False  # It is looked for in the normalized text.
    lstrip: bool = False  # It takes in the blanks before it.
    rstrip: bool = False
    single_word: bool = False

    @classmethod
    def read(cls, entry: str | dict[str, Any], **flags: bool) -> "AddedToken":
        """From a file's entry, with `flags` in place of its own."""
        entry = ({"content": entry} if isinstance(entry, str) else entry) | flags
        flags = {name: entry[name] for name in TOKEN_FLAGS if name in entry}
        if not isinstance(entry["content"], str) or not all(type(flag) is bool for flag in flags.values()):
            raise TypeError(f"{entry} is no token")
        return cls(entry["content"], **{"normalized": not flags.get("special")} | flags)


class TokenizerSpec:
    """Its `stages` and its `model`'s settings are the file's, by the file's keys, and may be edited."""

    def __init__(self, path: Path, document: dict[str, Any], vocabulary: str | None = None) -> None:
        """`vocabulary` is the JSON text from the value of the model's "vocab" to the end of the file."""
        self.path = path
        # Some files keep these from training; they would cut or pad a prompt without a word.
        self.stages: dict[str, Any] = {"version": "1.0"} | document | {"truncation": None, "padding": None}
        self.model: dict[str, Any] = dict(self.stages.pop("model"))
        large = {
            key: self.model.pop(key) for key in ("vocab", "merges") if key in self.model and not vocabulary
        }
        self._vocabulary = vocabulary or _compact(large).removeprefix('{"vocab":') + "}"
        if "type" not in self.model:  # Older files do not say.
            of_words = "WordPiece" if "max_input_chars_per_word" in self.model else "WordLevel"
            is_scored = isinstance(large["vocab"], list)
            self.model["type"] = "BPE" if "merges" in large else "Unigram" if is_scored else of_words
        self.added = {t.content: t for t in map(AddedToken.read, self.stages.setdefault("added_tokens", []))}
        for stage in _STAGES:
            self.steps(stage)  # One that is malformed fails here, where the source names its file.
        self.unnumbered: list[AddedToken] = []  # The library finds their ids, or gives them the next ones.

    @classmethod
    def parse(cls, path: Path, text: str) -> "TokenizerSpec":
        """The vocabulary has megabytes. If it comes last, as the library writes it, it is left as text."""
        if found := _VOCABULARY.search(text):
            try:
                head = json.loads(text[: found.end()] + "null}}")
                kind = head["model"]["type"]  # The library puts a WordLevel's settings after its words.
                is_set = kind != "WordLevel" and not head["model"].keys().isdisjoint({"unk_token", "unk_id"})
                if is_set and head.keys() >= {*_STAGES, "added_tokens", "truncation", "padding"}:
                    return cls(path, head, text[found.end() :])
            except (ValueError, KeyError):
                pass
        return cls(path, json.loads(text))

    def to_json(self) -> str:
        head = _compact(self.stages | {"model": self.model | {"vocab": None}})
        return head.removesuffix("null}}") + self._vocabulary

    def add_tokens(self, tokens: Iterable[AddedToken]) -> None:
        """One that is there already keeps its id, and takes the new flags."""
        for token in tokens:
            self.added[token.content] = token
            self.unnumbered.append(token)

    def steps(self, stage: str) -> list[Stage]:
        """The steps of a stage, with no sequence among them."""
        return _flatten(self.stages.get(stage))

    def mark_spaces(self, prepend_scheme: str, *, split: str | None) -> None:
        """Sets SentencePiece's pre-tokenizer. It may `split` at each "space", or at each run of "blanks"."""
        if self.stages["version"] == "1.0":
            step = metaspace(prepend_scheme) | {"split": bool(split)}
            words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, step]}
            self.stages["pre_tokenizer"] = words if split == "blanks" else step
            return
        # tokenizers 1.x saves files in which that is two stages.
        blanks = "any_unicode" if split == "blanks" else "only_space"
        marks = {"type": "Metaspace", "replacement": SPACE, "prepend": prepend_scheme}
        cuts = {"type": "Split", "pattern": {"String": SPACE}, "behavior": "MergedWithNext", "invert": False}
        self.stages["piece_normalizer"] = marks | {"whitespace_match": blanks}
        self.stages["pre_tokenizer"] = cuts if split else None

    def prepare_as_bert(self, *, lowercase: bool, strip_accents: bool | None, chinese: bool = True) -> None:
        """Sets BERT's normalizer and pre-tokenizer. With `chinese`, each such character is a word."""
        flags = {"lowercase": lowercase, "strip_accents": strip_accents, "handle_chinese_chars": chinese}
        self.stages["normalizer"] = {"type": "BertNormalizer", "clean_text": True, **flags}
        self.stages["pre_tokenizer"] = {"type": "BertPreTokenizer"}


def metaspace(prepend_scheme: str) -> Stage:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme}


def _flatten(stage: Stage | None) -> list[Stage]:
    if stage and stage.get("type") == "Sequence":
        [steps] = (value for value in stage.values() if isinstance(value, list))
        return [step for inner in steps for step in _flatten(inner)]
    return [stage] if stage else []


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
