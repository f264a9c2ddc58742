"""Generated tokens to a reply, as they arrive.

A `ReplyParser` passes each token through four stages: the detokenizer, the reasoning parser, the stop checker
and the tool-call parser. Each holds back text that may yet turn out to be the start of something, so what
comes out is never taken back, and does not depend on where the tokens cut the text.
"""

import codecs
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple, Self

from fleetwing.frontend.text.tags import CALL_SIGN, start_of_partial_match
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.results import ToolCall

if TYPE_CHECKING:
    from fleetwing.frontend.text.harmony import ChannelParser
    from fleetwing.frontend.text.reasoning import ReasoningParser
    from fleetwing.frontend.tools.parser import ToolCallParser

_MARKS = range(0xD800, ord(CALL_SIGN))  # Lone surrogates, which no reply's text holds.


class ReplyDelta(NamedTuple):
    """The part of a reply that a token has made safe to show."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()


@dataclass(slots=True)
class ReplyParser:
    """Parses one reply, token by token, into reasoning, answer and tool calls. Stop strings see the answer.

    A `copy` of any stage is a fork of it, and costs little: they keep their state in immutable values.
    """

    detokenizer: "Detokenizer"
    thinking: "ReasoningParser | ChannelParser | None"
    stops: "StopChecker"
    tools: "ToolCallParser | None"
    stop_strings: "StopStrings"  # those that `stops` scans for
    min_tokens: int = 0  # no stop string ends within so many tokens
    tokens_read: int = 0

    def add(self, token: int) -> ReplyDelta:
        self.tokens_read += 1
        return self._read(self.detokenizer.add(token) + self.stop_strings.marks.get(token, ""), token)

    def finish(self) -> ReplyDelta:
        """All that was still held back."""
        return self._read(self.detokenizer.finish(), None)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, as it was given."""
        return self.stops.matched and self.stop_strings.given[self.stops.matched]

    @property
    def is_over(self) -> bool:
        """Whether the text says that the reply ends here."""
        is_full = self.tools is not None and self.tools.is_full
        return (
            self.stops.matched is not None or is_full or (self.thinking is not None and self.thinking.is_over)
        )

    def fork(self) -> Self:
        return replace(
            self,
            detokenizer=copy(self.detokenizer),
            thinking=copy(self.thinking),
            stops=copy(self.stops),
            tools=copy(self.tools),
        )

    def _read(self, text: str, token: int | None) -> ReplyDelta:
        """`token`: the one that spelled the text, or None at the end."""
        reasoning, last = "", token is None
        if self.thinking is not None:
            reasoning, text = self.thinking.add(text, -1 if token is None else token)
            if last:
                held_reasoning, held_text = self.thinking.finish()
                reasoning, text = reasoning + held_reasoning, text + held_text
        text = self.stops.add(text, may_stop=self.tokens_read > self.min_tokens)
        if last:
            text += self.stops.finish()
        text, reasoning = self.stop_strings.unmarked(text), self.stop_strings.unmarked(reasoning)
        if self.tools is None:
            return ReplyDelta(text.replace(CALL_SIGN, ""), reasoning)
        text, calls = self.tools.add(text)
        return ReplyDelta(text + self.tools.finish() if last else text, reasoning, calls)


class Detokenizer:
    """An incremental detokenizer. A character comes out with its last byte; special tokens have no text."""

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool) -> None:
        """`starts_text`: the tokens begin a text of their own, and do not continue the prompt's."""
        self._tokenizer = tokenizer
        self._incomplete = b""
        self._drop_space = starts_text and tokenizer.pads_first_word

    def add(self, token_id: int) -> str:
        if token_id in self._tokenizer.special_ids:
            return ""
        spelled = self._tokenizer.token_bytes(token_id)
        if self._drop_space and spelled:
            spelled = spelled.removeprefix(b" ")
            self._drop_space = False
        spelled = self._incomplete + spelled
        text, used = codecs.utf_8_decode(spelled, "replace", False)
        self._incomplete = spelled[used:]
        return text

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._incomplete.decode(errors="replace")


class StopStrings:
    """A request's stop strings, which may spell special tokens although those have no text.

    A string that is one such token is a stop token. For a longer one, each of its special tokens leaves a
    mark in the text that is scanned.
    """

    def __init__(self, strings: Sequence[str], special: Mapping[int, str]) -> None:
        """`special`: the special tokens in the strings, with their spellings."""
        self.tokens = {token: text for token, text in special.items() if text in strings}
        longer = [token for token in special if token not in self.tokens]
        self.marks = dict(zip(longer, map(chr, _MARKS), strict=False))
        self._no_marks = dict.fromkeys(map(ord, self.marks.values()))
        # By what to scan for. A model can also write a special token's spelling as ordinary text.
        self.given = {text: text for text in strings}
        for text in strings:
            marked = text
            for token, mark in self.marks.items():
                marked = marked.replace(special[token], mark)
            self.given[marked] = text

    def unmarked(self, text: str) -> str:
        return text.translate(self._no_marks) if self.marks else text


class StopChecker:
    """Passes text on up to the first stop string, holding back any ending that could grow into one.

    The first is the one that is complete first, so the cut does not depend on how the text was split.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        # Where each stop string's partial match begins in the held text. The next begins no earlier.
        self._starts = (0,) * len(stops)
        self.matched: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to show. Unless it `may_stop`, a stop string that ends here is text."""
        if not self._stops:
            return piece
        if self.matched is not None:
            return ""
        text = self._held + piece
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches and may_stop:
            _, start, self.matched = min(matches)
            self._held = ""
            return text[:start]
        starts = list(map(start_of_partial_match, repeat(text), self._stops, self._starts))
        safe = min(starts)
        self._held, self._starts = text[safe:], tuple(start - safe for start in starts)
        return text[:safe]

    def finish(self) -> str:
        """What was held back for a stop string that never came."""
        return self._held
