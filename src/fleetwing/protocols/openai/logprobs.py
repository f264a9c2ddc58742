"""Log-probabilities in the two layouts that OpenAI has for them. Their lists are for `json_pieces`."""

import codecs
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple, Protocol

from fleetwing.results import Delta, Output, Result

# JSON has no infinity, and this is what OpenAI writes in its place.
_IMPOSSIBLE = -9999.0
_HEAD_CHARS = 64


class Vocabulary(Protocol):
    special_ids: frozenset[int]

    def token_text(self, token_id: int) -> str: ...

    def token_bytes(self, token_id: int) -> bytes: ...

    def token_starts(self, text: str) -> list[int]: ...


class TokenScore(NamedTuple):
    token_id: int
    logprob: float | None  # None for a prompt's first token
    alternatives: dict[int, float] | None  # best first


def generated_scores(piece: Output | Delta) -> Iterator[TokenScore]:
    return map(TokenScore, piece.token_ids, piece.logprobs or (), piece.top_logprobs or repeat(None))


def prompt_scores(result: Result) -> Iterator[TokenScore]:
    scores = result.prompt_logprobs or (), result.prompt_top_logprobs or ()
    return map(TokenScore, result.prompt_token_ids, *scores)


def chat_layout(scores: Iterable[TokenScore], vocabulary: Vocabulary) -> Iterator[dict[str, Any]]:
    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": vocabulary.token_text(token_id),
            "logprob": _finite(logprob),
            "bytes": list(vocabulary.token_bytes(token_id)),
        }

    for token_id, logprob, others in scores:
        yield entry(token_id, logprob) | {"top_logprobs": [entry(*other) for other in (others or {}).items()]}


def text_layout(
    scores: Callable[[], Iterable[TokenScore]], offsets: Iterable[int], vocabulary: Vocabulary
) -> dict[str, Iterator[Any]]:
    """`scores` is called for each list that reads them."""
    return {
        "tokens": (vocabulary.token_text(scored.token_id) for scored in scores()),
        "token_logprobs": (_finite(scored.logprob) for scored in scores()),
        "top_logprobs": (_by_text(scored, vocabulary) for scored in scores()),
        "text_offset": iter(offsets),
    }


class TextOffsets:
    """Finds where tokens begin, in characters, in the text that was made from them.

    Tokens that share a character all begin at it. Those past the text's end, such as a stop string's, begin
    at that end.
    """

    def __init__(self, vocabulary: Vocabulary, start: int = 0, *, shows_special: bool = False) -> None:
        self._vocabulary = vocabulary
        self._start = start
        self._hidden = frozenset() if shows_special else vocabulary.special_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = ""  # the first characters that the tokens spell
        self._spelled = 0  # how many they spell in all
        self._shown = 0  # how many the text has
        self._dropped = 0  # 1 if the text lacks the space that SentencePiece puts before a first word
        self._waiting = array("q")

    def add(self, token_ids: Iterable[int], text: str, *, last: bool) -> "array[int]":
        """Takes more tokens and more text. Gives the offsets of the tokens that the text has now reached."""
        self._waiting.extend(map(self._spell, token_ids))
        if text and not self._shown and self._head.startswith(" "):
            self._dropped = int(not self._head.startswith(text[: len(self._head)]))
        self._shown += len(text)
        count = len(self._waiting) if last else bisect_right(self._waiting, self._shown + self._dropped)
        reached, self._waiting = self._waiting[:count], self._waiting[count:]
        return array("q", (self._start + min(max(at - self._dropped, 0), self._shown) for at in reached))

    def _spell(self, token_id: int) -> int:
        spelled = b"" if token_id in self._hidden else self._vocabulary.token_bytes(token_id)
        # Its first byte is part of a character still to be completed, or else of the last one so far.
        text = self._decoder.decode(spelled[:1])
        at = self._spelled + len(text) - bool(text and not self._decoder.getstate()[0])
        text += self._decoder.decode(spelled[1:])
        self._spelled += len(text)
        if len(self._head) < _HEAD_CHARS:
            self._head += text
        return at


def _by_text(scored: TokenScore, vocabulary: Vocabulary) -> dict[str, float | None] | None:
    """This layout lists the chosen token among the alternatives, even when it is not a top one."""
    if scored.logprob is None:
        return None
    listed: dict[str, float | None] = {}
    for token_id, logprob in (*(scored.alternatives or {}).items(), (scored.token_id, scored.logprob)):
        # Parts of characters all show as U+FFFD. Harnesses look for the maximum, so the best one stays.
        listed.setdefault(vocabulary.token_text(token_id), _finite(logprob))
    return listed


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _IMPOSSIBLE else _IMPOSSIBLE
