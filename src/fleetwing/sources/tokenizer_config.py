"""The tokens that a folder names or adds outside `tokenizer.json`, read as `transformers` reads them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from fleetwing.errors import ModelError
from fleetwing.sources.config import read_optional_json

_FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")
# Tokens that are in no vocabulary get their ids in this order.
_STANDARD_NAMES = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_END_NAMES = ("eos_token", "eot_token", "eom_token")


class TokenizerConfig:
    """`tokenizer_config.json`, with the `special_tokens_map.json` and `added_tokens.json` of older models."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = read_optional_json(folder / "tokenizer_config.json")
        self._map = read_optional_json(folder / "special_tokens_map.json")
        self._is_older = "added_tokens_decoder" not in self._config
        self._settings = self._config | self._map if self._is_older else self._config

    @property
    def named_tokens(self) -> dict[str, str]:
        """A template's variables, such as `bos_token`."""
        return {name: _text_of(token) for name, token in _named(self._settings).items()}

    @property
    def end_tokens(self) -> set[str]:
        """From both files, since a fine-tune often updates only one."""
        named = map(_named, (self._config, self._map))
        return {_text_of(tokens[name]) for tokens in named for name in _END_NAMES if name in tokens}

    @property
    def forbids_first_space(self) -> bool:
        """Whether `transformers` puts no space before a text, even if `tokenizer.json` does."""
        is_llama = self._config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        return is_llama and self._config.get("add_prefix_space") is False

    @property
    def chat_templates(self) -> dict[str, str]:
        entries = self._config.get("chat_template") or []
        if isinstance(entries, str):
            return {"default": entries}
        if not isinstance(entries, list) or not all(map(_is_named_template, entries)):
            file = self._folder / "tokenizer_config.json"
            raise ModelError(f"{file}: chat_template must be a string or a list of named templates")
        return {entry["name"]: entry["template"] for entry in entries}

    def tokens_to_add(self, present: Iterable[AddedToken]) -> list[AddedToken]:
        """What `tokenizer.json`, whose added tokens are `present`, lacks or flags otherwise."""
        known = {token.content: token for token in present}
        try:
            named = [*_named(self._settings).values()]
            extra = self._settings.get("extra_special_tokens")
            listed = isinstance(extra, list) and extra
            specials = [*named, *(listed or self._settings.get("additional_special_tokens") or ())]
            tokens = [
                token
                for token in self._numbered_tokens({*map(_text_of, specials)})
                if token.content not in known or (not self._is_older and token != known[token.content])
            ]
            names = {*map(_text_of, named)}
            for token in tokens:
                token.special |= token.content in names
            known |= {token.content: token for token in tokens}
            return tokens + [_added(each, special=True) for each in specials if _text_of(each) not in known]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{self._folder} lists added or special tokens in a form that we cannot read: {error!r}"
            ) from None

    def _numbered_tokens(self, specials: set[str]) -> list[AddedToken]:
        if self._is_older:
            ids = read_optional_json(self._folder / "added_tokens.json")
            return [_added(text, special=text in specials) for text in sorted(ids, key=ids.__getitem__)]
        entries = self._config["added_tokens_decoder"]
        return [_added(entries[key]) for key in sorted(entries, key=int)]


def is_superseded(file: Path) -> bool:
    """Whether it is an `added_tokens.json` that nothing reads, as `tokenizer_config.json` has that list."""
    config = file.with_name("tokenizer_config.json")
    return file.name == "added_tokens.json" and "added_tokens_decoder" in read_optional_json(config)


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))


def _named(settings: dict[str, Any]) -> dict[str, Any]:
    extra = settings.get("extra_special_tokens")
    tokens = dict.fromkeys(_STANDARD_NAMES) | {
        name: value for name, value in settings.items() if name.endswith("_token")
    }
    tokens |= extra if isinstance(extra, dict) else {}
    return {name: token for name, token in tokens.items() if isinstance(_text_of(token), str)}


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _added(token: Any, **flags: bool) -> AddedToken:
    saved = {name: token[name] for name in _FLAGS if name in token} if isinstance(token, dict) else {}
    return AddedToken(token["content"] if isinstance(token, dict) else token, **saved | flags)
