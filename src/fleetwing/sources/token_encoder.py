"""`TokenEncoder`: all our use of the `tokenizers` library, alike under its versions 0.2x and 1.x.

Users get 1.x, unless they also have `transformers`. It has no offsets, no mask of the tokens around a text,
and no way to run one stage alone, so nothing here gives those under 0.2x either.
"""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from fleetwing.errors import ModelError
from fleetwing.sources.tokenizer_spec import TOKEN_FLAGS, AddedToken, TokenizerSpec

_library: Any = tokenizers  # Its types are those of one version.
_IS_1X = hasattr(tokenizers, "CompiledTokenizer")
_SHARED_STAGES = ("normalizer", "piece_normalizer", "pre_tokenizer")


class Frame(NamedTuple):
    """The special tokens around one text or a pair. Runs of them alternate with the texts."""

    runs: list[list[int]]
    run_types: list[list[int]]
    text_types: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    def around(self, *texts: list[int]) -> list[int]:
        ids = self.runs[0]
        for text, run in zip(texts, self.runs[1:], strict=True):
            ids = ids + text + run
        return ids

    def types(self, *lengths: int) -> list[int]:
        """The token types, for texts of these lengths."""
        types = self.run_types[0]
        for length, type, run in zip(lengths, self.text_types, self.run_types[1:], strict=True):
            types = types + [type] * length + run
        return types


class TokenEncoder:
    """A spec, loaded: it turns text into ids, and looks up tokens. Threads may share it."""

    def __init__(self, spec: TokenizerSpec) -> None:
        # Callers bring their own threads, and the library's pool would only compete with the kernels.
        if os.environ.setdefault("TOKENIZERS_PARALLELISM", "false") == "false" and _IS_1X:
            _library.set_max_threads(1)
        self._path, self._unknown = spec.path, {key: spec.model.get(key) for key in ("unk_token", "unk_id")}
        try:
            self._load(_library.Tokenizer.from_str(spec.to_json()), spec.unnumbered)
        except Exception as error:  # The library raises plain Exception.
            other = "tokenizers<1" if _IS_1X else "tokenizers>=1"
            raise ModelError(
                f"The tokenizer in {spec.path} is damaged, or needs '{other}' in place of the installed "
                f"{_library.__version__}: {error!s:.300}"
            ) from error

    def _load(self, editable: Any, tokens: Iterable[AddedToken]) -> None:
        editable.add_tokens([_library.AddedToken(**token._asdict()) for token in tokens])
        self._editable, self._inner = editable, _compiled(editable)
        self._specials_are_text = False

    def with_added_tokens(self, tokens: Iterable[AddedToken]) -> "TokenEncoder":
        """An encoder with the same vocabulary and stages, and only these added tokens, at ids of its own."""
        editable = _library.Tokenizer(self._editable.model)
        for stage in (*_SHARED_STAGES, "post_processor"):
            if (step := getattr(self._editable, stage, None)) is not None:
                setattr(editable, stage, step)
        other = object.__new__(TokenEncoder)
        other._path, other._unknown = self._path, self._unknown
        other._load(editable, tokens)
        return other

    def read_specials_as_text(self) -> None:
        """From now on, the spelling of a special token is ordinary text."""
        self._specials_are_text = True
        if not _IS_1X:
            self._inner.encode_special_tokens = True

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with no frame. It lets go of the GIL, so a long text stalls no running request."""
        if _IS_1X:
            encodings = self._inner.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=self._specials_are_text
            )
        else:
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def frame(self, count: int) -> Frame:
        """What the model expects around so many texts: what its post-processor puts around any word."""
        probe = _library.Tokenizer(_library.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
        if self._editable.post_processor is not None:
            probe.post_processor = self._editable.post_processor
        one, other = _compiled(probe).encode_batch([(word, word) if count == 2 else word for word in "ab"])
        frame = Frame([[]], [[]], [])
        for id, other_id, type in zip(one.ids, other.ids, one.type_ids, strict=True):
            if id == other_id:
                frame.runs[-1].append(id)
                frame.run_types[-1].append(type)
            else:
                frame.runs.append([])
                frame.run_types.append([])
                frame.text_types.append(type)
        if len(frame.text_types) != count:
            raise ModelError(f"The post-processor of {self._path} does not lay out {count} text(s)")
        return frame

    @cached_property
    def added_tokens(self) -> dict[int, AddedToken]:
        tokens = self._inner.added_tokens if _IS_1X else self._inner.get_added_tokens_decoder()
        return {
            id: AddedToken(token.content, **{flag: getattr(token, flag) for flag in TOKEN_FLAGS})
            for id, token in tokens.items()
        }

    @cached_property
    def unknown_id(self) -> int | None:
        """The token of text that the vocabulary cannot spell, if there can be such text."""
        if None not in self._byte_ids("\U0010fffd"):
            return None
        token = self._unknown["unk_token"]
        return self._unknown["unk_id"] if token is None else self.token_to_id(token)

    def spelled_out(self, text: str) -> list[int]:
        """The text a character at a time, with no stage run on it."""
        ids: list[int | None] = []
        for char in text:
            if (id := self.token_to_id(char)) is not None:
                ids.append(id)
            else:
                ids += [self.unknown_id] if None in (byte_ids := self._byte_ids(char)) else byte_ids
        return [id for id in ids if id is not None]

    def _byte_ids(self, char: str) -> list[int | None]:
        return [self.token_to_id(f"<0x{byte:02X}>") for byte in char.encode()]

    def token_to_id(self, token: str) -> int | None:
        id: int | None = self._inner.token_to_id(token)
        return id

    def id_to_token(self, id: int) -> str | None:
        token: str | None = self._inner.id_to_token(id)
        return token

    def vocabulary(self) -> dict[str, int]:
        ids: dict[str, int] = self._inner.get_vocab()
        return ids


def _compiled(editable: Any) -> Any:
    return editable.compile() if _IS_1X else editable
