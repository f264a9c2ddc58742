"""The guides that hold a reply to one grammar, or to any of several, with llguidance."""

import copy
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from fleetwing.errors import RequestError
from fleetwing.frontend.structured.unique_items import Tracker
from fleetwing.frontend.structured.vocabulary import GrammarVocabulary

_MAX_ERROR_CHARS = 500
_SLOW_MASK_SECONDS = 0.005  # A token takes no longer than the mask that allowed it.
# llguidance quotes the grammar, which the user may never have written, with carets beneath. It may also add
# its state or a backtrace.
_EXCERPT = re.compile(r"^ +(\d+ \|.*|\^+)$|<non-verbose/>|<backtrace>(?s:.*)", re.MULTILINE)

_per_thread = threading.local()


@dataclass
class GrammarGuide:
    """A guide over one llguidance matcher. Its mask and forced tokens are computed once for each token."""

    matcher: LLMatcher
    vocabulary: GrammarVocabulary
    unique: Tracker | None
    max_forced_bytes: int  # in one run
    idle_matcher: LLMatcher  # one that has failed, and so does nothing; see `_consume`
    _is_slow: bool = field(default=False, init=False)
    _mask: NDArray[np.int32] | None = field(default=None, init=False)
    _forced: Sequence[int] | None = field(default=None, init=False)

    def forced(self) -> Sequence[int]:
        """The tokens that must follow, less any last ones that could merge with what comes after them."""
        if self._forced is None:
            self.allowed()  # That finds the forced text too, and does it without the GIL.
            self._forced = self.matcher.compute_ff_tokens()
        return self._forced

    def allowed(self) -> NDArray[np.int32]:
        if self._mask is None:
            self._check_writable()
            started = time.perf_counter()
            mask = np.frombuffer(self.matcher.compute_bitmask(), np.int32)
            self._is_slow = time.perf_counter() - started > _SLOW_MASK_SECONDS
            if len(self.matcher.compute_ff_bytes()) > (most := self.max_forced_bytes):
                raise RequestError(f"The constraint leaves no choice for more than {most} bytes")
            self._check()
            if self.unique and self.unique.is_in_unique_array:
                mask = self._without_repeats(mask, self.unique)
            self._mask = mask
        return self._mask

    def allowed_unforced(self) -> NDArray[np.int32]:
        """The mask, with every token that begins the forced text. `allowed` has only the usual one."""
        mask, vocabulary = self.allowed().view(np.uint32).copy(), self.vocabulary
        text = self._forced_text()[: vocabulary.longest_token]
        for token in (token for end in range(len(text)) for token in vocabulary.ids.get(text[: end + 1], ())):
            if self.can_take(token):
                mask[token // 32] |= 1 << token % 32
        return mask.view(np.int32)

    def can_take(self, token: int) -> bool:
        if int(self.allowed()[token // 32]) >> token % 32 & 1:
            return True
        return bool(self.matcher.validate_tokens([token])) and not (
            self.unique and self.unique.read(self.vocabulary.tokens[token]) is None
        )

    def accept(self, token: int) -> bool:
        self._mask = self._forced = None
        self._consume(token)
        self._check()
        if self.unique:
            self.unique = self.unique.read(self.vocabulary.tokens[token])
            if self.unique is None:
                raise RequestError("An array with uniqueItems needs more items than its schema has values")
        return self.matcher.is_stopped()

    def fork(self) -> "GrammarGuide":
        twin = copy.copy(self)
        twin.matcher = self.matcher.deep_copy()
        return twin

    def _forced_text(self) -> bytes:
        """Up to any token that has no text, which llguidance writes as the byte 0xFF and its id."""
        return self.matcher.compute_ff_bytes().partition(b"\xff")[0]

    def _consume(self, token: int) -> None:
        """Advances the matcher, without the GIL if it is slow. llguidance does that only for two at once."""
        if not self._is_slow:
            self.matcher.consume_token(token)
            return
        if not hasattr(_per_thread, "executor"):
            _per_thread.executor = LLExecutor(1)
        both = [(self.matcher, token), (self.idle_matcher.deep_copy(), token)]
        _per_thread.executor.consume_token_par(both)

    def _without_repeats(self, mask: NDArray[np.int32], unique: Tracker) -> NDArray[np.int32]:
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_)
        allowed[list(unique.refused_tokens(allowed, self.vocabulary))] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def _check_writable(self) -> None:
        if unwritable := self.vocabulary.unwritable:
            text = self._forced_text().decode(errors="ignore")
            if char := next((char for char in text if not unwritable.isdisjoint(char.encode())), None):
                raise RequestError(f"This model's vocabulary has no token with {char!r}")

    def _check(self) -> None:
        if self.matcher.is_error():
            words = _EXCERPT.sub("", self.matcher.get_error()).split()
            raise RequestError(" ".join(words)[:_MAX_ERROR_CHARS])


@dataclass
class AnyOfGuide:
    """A guide over several grammars, for a reply that may be an answer or calls, with or without reasoning.

    A grammar is dropped at the first token that it cannot take. As alternatives of one grammar they would
    share llguidance's greedy lexer, in which an answer that begins like a tag or a call could only go on to
    be one.
    """

    answers: list[GrammarGuide]
    reasoned: list[GrammarGuide]  # These start with `opening`, and once that is written they alone are left.
    opening: bytes
    texts: Sequence[bytes]  # of the tokens
    start: bytes = b""  # of the reply, without white space before it

    def forced(self) -> Sequence[int]:
        places = zip(*(guide.forced() for guide in self.answers + self.reasoned), strict=False)
        return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, places)]

    def allowed(self) -> NDArray[np.int32]:
        first, *others = self.answers + self.reasoned
        if not others:
            return first.allowed()
        mask = first.allowed_unforced()
        for other in others:
            mask |= other.allowed_unforced()
        return mask

    def accept(self, token: int) -> bool:
        if self.reasoned and len(self.start) < len(self.opening):
            self.start = (self.start + self.texts[token]).lstrip()
        self.answers = [guide for guide in self.answers if guide.can_take(token)]
        # White space that an answer allows may yet turn out to come before reasoning.
        is_waiting = self.answers and not self.start
        if not is_waiting:
            self.reasoned = [guide for guide in self.reasoned if guide.can_take(token)]
        if self.reasoned and self.start.startswith(self.opening):
            self.answers = []
        guides = self.answers if is_waiting else self.answers + self.reasoned
        if not guides:
            raise RequestError("The request's constraints allow no next token")
        are_complete = [guide.accept(token) for guide in guides]
        return all(are_complete)

    def fork(self) -> "AnyOfGuide":
        answers = [guide.fork() for guide in self.answers]
        return replace(self, answers=answers, reasoned=[guide.fork() for guide in self.reasoned])
