"""A model's tokenizer: text to ids, and each id to the bytes that it stands for."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from fleetwing.checks import check_unicode
from fleetwing.errors import ModelError
from fleetwing.frontend.text.token_starts import token_starts
from fleetwing.sources.base import ModelSource
from fleetwing.sources.token_encoder import TokenEncoder
from fleetwing.sources.tokenizer_spec import SPACE, AddedToken, Stage

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Llama's end of turn, and its end of a message that waits for a tool. Its early configs list neither.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"}


class Tokenizer:
    """A byte-level or SentencePiece tokenizer. Threads may share it."""

    def __init__(
        self,
        source: ModelSource,
        markers: Sequence[str] = (),
        structure: Sequence[str] = (),
        *,
        decodes: bool = True,
    ) -> None:
        """A token within one of the `markers` counts as text, even if the file calls it special.

        So do the tokens of a reply's `structure`, if it has them all. No spelling stands in for those.
        Unless it `decodes`, it may be of any kind, and only encodes.
        """
        spec, end_tokens, forbids_first_space, _ = source.tokenizer()
        steps = spec.steps("decoder") or [{"type": "none"}]
        # SentencePiece puts a space before the first word of a text, and takes it off when decoding.
        self.pads_first_word = any(map(_strips_first_space, steps))
        if self.pads_first_word and forbids_first_space:
            self.pads_first_word, spec.stages["normalizer"] = False, None
            spec.mark_spaces("never", split=None)
        self._inner = TokenEncoder(spec)
        self._frame, self._normalizer = self._inner.frame(1), spec.steps("normalizer")
        self._spell = _speller(steps if decodes else [], source.tokenizer_file)
        self._bytes: dict[int, bytes] = {}
        added = self._inner.added_tokens
        self.markers = tuple(markers)
        self.added_tokens: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        structural = {id: text for id, text in self.added_tokens.items() if text in structure}
        self.structural_tokens = structural if len(structural) == len(structure) else {}
        self.eos_ids = self.ids_of(end_tokens | _END_TOKENS)
        self.special_ids = frozenset(
            token_id
            for token_id, token in added.items()
            if token.special and not any(token.content in marker for marker in markers)
        ).difference(self.structural_tokens)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """With `add_special_tokens`, adds what the model expects around a text, but never a second BOS."""
        ids = _encode(self._inner, text)
        if not add_special_tokens:
            return ids
        return self._frame.around(ids[1:] if ids[:1] == self._frame.runs[0] else ids)

    def encode_continuation(self, text: str) -> list[int] | None:
        """Tokens that spell exactly this text in the middle of another, or None if there are none."""
        wanted = text.encode()
        # After a newline, a tokenizer that pads the first word of a text leaves this one alone.
        for lead in ("", "\n"):
            ids = self.encode(lead + text, add_special_tokens=False)
            pieces = [self.token_bytes(token) for token in ids]
            start, surplus = 0, sum(map(len, pieces)) - len(wanted)
            while lead and surplus > 0:
                surplus -= len(pieces[start])
                start += 1
            if b"".join(pieces[start:]) == wanted:
                return ids[start:]
        return None

    def renamed(self, token_ids: Collection[int]) -> "RenamedTokenizer":
        return RenamedTokenizer(self._inner, token_ids)

    def token_starts(self, text: str) -> list[int]:
        """The character at which each of its tokens begins. An added BOS or EOS takes up none."""
        before, after = self._frame.runs
        space = " " if self._spell(SPACE) == b" " else SPACE  # To SentencePiece, its mark is a space.

        def piece(id: int) -> tuple[bytes, bool]:
            if (added := self._inner.added_tokens.get(id)) is None:
                return self.token_bytes(id), False
            # It was found by its spelling, which may decode to other bytes.
            return (self._inner.id_to_token(id) or "").replace(SPACE, space).encode(), added.rstrip

        pieces = map(piece, _encode(self._inner, text))
        starts = token_starts(text.replace(SPACE, space), pieces, self._normalizer)
        return [0] * len(before) + starts + [len(text)] * len(after)

    def ids_of(self, texts: Iterable[str]) -> frozenset[int]:
        """The ids of those texts that are tokens."""
        return frozenset(id for id in map(self._inner.token_to_id, texts) if id is not None)

    def has_token(self, text: str) -> bool:
        return self._inner.token_to_id(text) is not None

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes, which may be part of a character. An id that only pads the vocabulary has none."""
        spelled = self._bytes.get(token_id)
        if spelled is None:
            spelled = self._bytes[token_id] = self._spell(self._inner.id_to_token(token_id) or "")
        return spelled

    def token_text(self, token_id: int) -> str:
        """For display: part of a character shows as U+FFFD, and special tokens are spelled out."""
        return self.token_bytes(token_id).decode(errors="replace")


class RenamedTokenizer:
    """A tokenizer in which some added tokens have secret `names`, so that their usual spellings are text.

    It shares the original's vocabulary, and treats the spaces around each token as the original does.
    """

    def __init__(self, original: TokenEncoder, token_ids: Collection[int]) -> None:
        secret = secrets.token_hex(8)
        self.names = {token_id: f"\ufdd0{secret}{token_id};" for token_id in token_ids}
        added = dict(original.added_tokens)
        # A Unigram vocabulary, such as T5's, also has its special tokens as pieces that text can match.
        self._original_ids = {
            id: original.spelled_out(added[id].content) for id in self.names.keys() - {original.unknown_id}
        }
        for id, name in self.names.items():
            added[id] = AddedToken(name, lstrip=added[id].lstrip, rstrip=added[id].rstrip)
        self._inner, self._frame = original.with_added_tokens(added.values()), original.frame(1)
        own_ids = {token.content: id for id, token in self._inner.added_tokens.items()}
        self._original_ids |= {own_ids[token.content]: [id] for id, token in added.items()}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The text's ids in the original tokenizer."""
        ids = [id for own in _encode(self._inner, text) for id in self._original_ids.get(own, (own,))]
        return self._frame.around(ids) if add_special_tokens else ids


def _encode(encoder: TokenEncoder, text: str) -> list[int]:
    check_unicode("The prompt", text)
    return encoder.encode([text])[0]


def _strips_first_space(step: Stage) -> bool:
    if step.get("type") == "Metaspace":
        return bool(step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never")
    return bool(step.get("type") == "Strip" and step.get("start"))


def _speller(steps: list[Stage], path: Path) -> Callable[[str], bytes]:
    """Restates the file's decoder for a single token, which is what makes detokenizing O(1) per token."""
    replacements: list[tuple[str, str]] = []
    byte_fallback = False
    alphabet: dict[str, int] = {}
    for step in steps:
        match step:
            case {"type": "ByteLevel"}:
                alphabet = _byte_alphabet()
            case {"type": "ByteFallback"}:
                byte_fallback = True
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                replacements.append((old, new))
            case {"type": "Metaspace", "replacement": old}:
                replacements.append((old, " "))
            case {"type": "Fuse"} | {"type": "Strip", "content": " ", "start": 0 | 1, "stop": 0}:
                pass  # These act on the whole text.
            case _:
                raise ModelError(
                    f"{path} has the decoder {json.dumps(step)}. Only byte-level and SentencePiece "
                    "tokenizers are supported."
                )

    def spell(token: str) -> bytes:
        if byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        for old, new in replacements:
            token = token.replace(old, new)
        try:
            return bytes([alphabet[char] for char in token])
        except KeyError:  # Not byte-level, or an added token, which is stored as plain text.
            return token.encode()

    return spell


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    hidden = sorted(set(range(256)) - visible)
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
