"""Reads one reply, token by token, into reasoning, answer and tool calls."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from fleetwing.frontend.text.detokenizer import Detokenizer
from fleetwing.frontend.text.stops import StopScanner, StopStrings
from fleetwing.results import ToolCall

if TYPE_CHECKING:
    from fleetwing.frontend.text.thinking import ThinkingSplitter
    from fleetwing.frontend.text.tool_parser import ToolCallParser


class Piece(NamedTuple):
    """What has become safe to show. Nothing in it is ever taken back."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()


@dataclass(slots=True)
class ReplyReader:
    """Text flows through the stages in the order of the fields, so stop strings see only the answer.

    Each stage keeps its state in immutable values, which makes a shallow copy of it a fork.
    """

    detokenizer: Detokenizer
    thinking: "ThinkingSplitter | None"
    stops: StopScanner
    tools: "ToolCallParser | None"
    stop_strings: StopStrings  # those that `stops` scans for
    min_tokens: int = 0  # no stop string ends within so many tokens
    tokens_read: int = 0

    def add(self, token: int) -> Piece:
        self.tokens_read += 1
        return self._read(self.detokenizer.add(token) + self.stop_strings.marks.get(token, ""), last=False)

    def finish(self) -> Piece:
        """All that was still held back."""
        return self._read(self.detokenizer.finish(), last=True)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply, as it was given."""
        return self.stops.matched and self.stop_strings.given[self.stops.matched]

    @property
    def is_over(self) -> bool:
        """Whether the text says that the reply ends here."""
        return self.stops.matched is not None or (self.tools is not None and self.tools.is_full)

    def fork(self) -> Self:
        return replace(
            self,
            detokenizer=copy(self.detokenizer),
            thinking=copy(self.thinking),
            stops=copy(self.stops),
            tools=copy(self.tools),
        )

    def _read(self, text: str, *, last: bool) -> Piece:
        reasoning = ""
        if self.thinking is not None:
            reasoning, text = self.thinking.add(text)
            if last:
                held_reasoning, held_text = self.thinking.finish()
                reasoning, text = reasoning + held_reasoning, text + held_text
        text = self.stops.add(text, may_stop=self.tokens_read > self.min_tokens)
        if last:
            text += self.stops.finish()
        text, reasoning = self.stop_strings.unmarked(text), self.stop_strings.unmarked(reasoning)
        if self.tools is None:
            return Piece(text, reasoning)
        text, calls = self.tools.add(text)
        return Piece(text + self.tools.finish() if last else text, reasoning, calls)
