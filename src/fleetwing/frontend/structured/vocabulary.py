"""A model's tokens, as grammars see them."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fleetwing.frontend.text.tokenizer import Tokenizer

# Without the control characters and the rarest lead bytes, which some byte-level vocabularies lack too.
_TEXT_BYTES = (*b"\t\n", *range(0x20, 0x7F), *range(0x80, 0xC0), *range(0xC2, 0xF1))


class GrammarVocabulary:
    """The tokenizer in the form that llguidance wants, so that a grammar sees the bytes a caller will."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: list[int]) -> None:
        self._tokenizer = tokenizer
        spelled = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        self._textless = {
            token for token, text in enumerate(spelled) if not text or token in tokenizer.special_ids
        }
        self._textless.update(eos, tokenizer.structural_tokens)
        self.structural_ids = {text: token for token, text in tokenizer.structural_tokens.items()}
        self.eos_token_ids = eos
        self.tokens = [text or b"<unused>" for text in spelled]
        self.special_token_ids = sorted(self._textless)
        self.eos_token_id = eos[0]

    def __call__(self, text: bytes) -> list[int]:
        """The usual tokens of some forced text, or single bytes if those would not spell it."""
        ids = self._tokenizer.encode_continuation(text.decode())
        if ids is not None and self._textless.isdisjoint(ids) and max(ids, default=0) < len(self.tokens):
            return ids
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    def find_token(self, name: str | int) -> int | None:
        """The id of a token that a grammar names by its text or id."""
        ids = [name] if isinstance(name, int) else self._tokenizer.encode_continuation(name)
        return ids[0] if ids and len(ids) == 1 and ids[0] < len(self.tokens) else None

    @cached_property
    def ids(self) -> dict[bytes, list[int]]:
        """The ids of the tokens with each text."""
        ids: dict[bytes, list[int]] = {}
        for token, text in enumerate(self.tokens):
            ids.setdefault(text, []).append(token)
        return ids

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.tokens))

    @cached_property
    def tokens_with_quote(self) -> NDArray[np.intp]:
        return np.flatnonzero([b'"' in text for text in self.tokens])

    @cached_property
    def unwritable(self) -> frozenset[int]:
        """The bytes in no token. Most vocabularies have none, but T5's lacks even braces."""
        texts = b"".join(text for token, text in enumerate(self.tokens) if token not in self._textless)
        return frozenset(byte for byte in _TEXT_BYTES if byte not in texts)

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {
            text[0]: token
            for token, text in enumerate(self.tokens)
            if len(text) == 1 and token not in self._textless
        }
