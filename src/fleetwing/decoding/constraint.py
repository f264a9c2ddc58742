"""Holds a reply to a grammar, with llguidance."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from fleetwing.errors import RequestError
from fleetwing.text.tokenizer import Tokenizer

_MAX_ERROR_CHARS = 500


class GrammarGuide:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def forced(self) -> Sequence[int]:
        """llguidance leaves out any last tokens that could merge with what the model writes next."""
        return self._matcher.compute_ff_tokens()

    def allowed(self) -> NDArray[np.int32]:
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32)

    def accept(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def fork(self) -> "GrammarGuide":
        return GrammarGuide(self._matcher.deep_copy())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(self._matcher.get_error().strip()[:_MAX_ERROR_CHARS])


class GrammarCompiler:
    """Indexes a model's vocabulary, which is slow, so make one and keep it. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        eos = sorted(token for token in eos_token_ids if 0 <= token < vocab_size)
        if not eos:
            raise RequestError("Structured output needs an eos_token_id, and this model's config has none")
        self._index = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, eos)), eos_token=eos)

    def compile(self, grammar: str, fields: Sequence[str]) -> GrammarGuide:
        limits = LLParserLimits(verbose_errors=False)
        guide = GrammarGuide(LLMatcher(self._index, grammar, log_level=0, limits=limits))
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

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {
            text[0]: token
            for token, text in enumerate(self.tokens)
            if len(text) == 1 and token not in self._textless
        }
