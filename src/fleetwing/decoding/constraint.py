"""Holds a reply to a grammar, with llguidance."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from fleetwing.errors import RequestError
from fleetwing.text.tokenizer import Tokenizer

_MAX_ERROR_CHARS = 500
# llguidance quotes the grammar, which the user may never have written, with carets beneath.
_EXCERPT = re.compile(r"^ +(\d+ \|.*|\^+)$", re.MULTILINE)
# Without the control characters and the rarest lead bytes, which some byte-level vocabularies lack too.
_TEXT_BYTES = (*b"\t\n", *range(0x20, 0x7F), *range(0x80, 0xC0), *range(0xC2, 0xF1))


class GrammarGuide:
    def __init__(self, matcher: LLMatcher, unwritable: frozenset[int]) -> None:
        """`unwritable`: the bytes that are in no token."""
        self._matcher = matcher
        self._unwritable = unwritable

    def forced(self) -> Sequence[int]:
        """llguidance leaves out any last tokens that could merge with what the model writes next."""
        self._check_writable()
        return self._matcher.compute_ff_tokens()

    def allowed(self) -> NDArray[np.int32]:
        self._check_writable()
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32)

    def accept(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def fork(self) -> "GrammarGuide":
        return GrammarGuide(self._matcher.deep_copy(), self._unwritable)

    def _check_writable(self) -> None:
        if self._unwritable:
            text = self._matcher.compute_ff_bytes().decode(errors="ignore")
            if char := next((char for char in text if not self._unwritable.isdisjoint(char.encode())), None):
                raise RequestError(f"This model's vocabulary has no token with {char!r}")

    def _check(self) -> None:
        if self._matcher.is_error():
            words = _EXCERPT.sub("", self._matcher.get_error()).split()
            raise RequestError(" ".join(words)[:_MAX_ERROR_CHARS])


class GrammarCompiler:
    """Indexes a model's vocabulary, which is slow, so make one and keep it. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        eos = sorted(token for token in eos_token_ids if 0 <= token < vocab_size)
        if not eos:
            raise RequestError("Structured output needs an eos_token_id, and this model's config has none")
        vocabulary = _Vocabulary(tokenizer, vocab_size, eos)
        self._index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=eos)
        self._unwritable = vocabulary.unwritable()

    def compile(self, grammar: str, fields: Sequence[str]) -> GrammarGuide:
        limits = LLParserLimits(verbose_errors=False)
        guide = GrammarGuide(LLMatcher(self._index, grammar, log_level=0, limits=limits), self._unwritable)
        try:
            guide.allowed()  # Some faults show only in a mask.
        except RequestError as error:
            raise RequestError(f"{' or '.join(fields)} cannot be enforced: {error}") from None
        return guide


class _Vocabulary:
    """Our tokenizer as llguidance wants it, so that a grammar sees the very bytes that a caller will."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: list[int]) -> None:
        self._tokenizer = tokenizer
        spelled = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        self._textless = {
            token for token, text in enumerate(spelled) if not text or token in tokenizer.special_ids
        }
        self._textless.update(eos)
        self.tokens = [text or b"<unused>" for text in spelled]
        self.special_token_ids = sorted(self._textless)
        self.eos_token_id = eos[0]

    def __call__(self, text: bytes) -> list[int]:
        """The usual tokens of some forced text, or single bytes if those would not spell it."""
        ids = self._tokenizer.encode_continuation(text.decode())
        if ids is not None and self._textless.isdisjoint(ids) and max(ids, default=0) < len(self.tokens):
            return ids
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    def unwritable(self) -> frozenset[int]:
        """Empty for most. T5's vocabulary has no bytes to fall back on, and lacks even braces."""
        texts = b"".join(text for token, text in enumerate(self.tokens) if token not in self._textless)
        return frozenset(byte for byte in _TEXT_BYTES if byte not in texts)

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {
            text[0]: token
            for token, text in enumerate(self.tokens)
            if len(text) == 1 and token not in self._textless
        }
