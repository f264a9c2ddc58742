"""Reasoning: the text between a pair of tags at the start of a reply."""

import sys
from collections.abc import Sequence
from enum import Enum, auto
from itertools import takewhile

from fleetwing.frontend.text.tags import Tags, start_of_partial_match
from fleetwing.frontend.text.tokenizer import Tokenizer


class ReasoningPhase(Enum):
    """Where a reply stands in relation to its reasoning."""

    UNDECIDED = auto()  # the opening tag may yet come
    THINKING = auto()
    CLOSED = auto()  # in the blank lines after the closing tag
    ANSWERING = auto()


def phase_after_prompt(
    prompt: Sequence[int], tokenizer: Tokenizer, tags: Tags, *, starts_text: bool
) -> ReasoningPhase:
    """A reply's first phase. A template may open the reasoning, or also close it to turn thinking off."""
    last_turn = [*takewhile(lambda token: token not in tokenizer.special_ids, reversed(prompt))]
    text = b"".join(map(tokenizer.token_bytes, reversed(last_turn))).decode(errors="replace").rstrip()
    if starts_text and not text.endswith(tags):
        return ReasoningPhase.UNDECIDED  # Any tag further back is the user's.
    _, closed, after = text.rpartition(tags.closing)
    if tags.opening in after:
        return ReasoningPhase.THINKING
    return ReasoningPhase.ANSWERING if closed else ReasoningPhase.UNDECIDED


class ReasoningParser:
    """Separates reasoning from answer in text that arrives in pieces, wherever the pieces are cut.

    The tags, the white space around the reasoning and the newlines before the answer belong to neither.
    """

    def __init__(self, tags: Tags, phase: ReasoningPhase, newlines: int | None = None) -> None:
        """`newlines`: how many at most are dropped before the answer, if not all."""
        self.phase = phase
        self._newlines = sys.maxsize if newlines is None else newlines
        self._tags = tags
        self._held = ""
        self._has_reasoned = False

    def add(self, piece: str) -> tuple[str, str]:
        """The reasoning and the answer that are now safe to show."""
        text, self._held, reasoning = self._held + piece, "", ""
        if self.phase is ReasoningPhase.UNDECIDED:
            text = self._look_for_opening(text)
        if self.phase is ReasoningPhase.THINKING:
            reasoning, text = self._look_for_closing(text)
        if self.phase is ReasoningPhase.CLOSED:
            dropped = min(len(text) - len(text.lstrip("\n")), self._newlines)
            self._newlines -= dropped
            if text := text[dropped:]:
                self.phase = ReasoningPhase.ANSWERING
        return reasoning, text

    def finish(self) -> tuple[str, str]:
        """What was held back for a tag that never came."""
        return (self._held.rstrip(), "") if self.phase is ReasoningPhase.THINKING else ("", self._held)

    def _look_for_opening(self, text: str) -> str:
        start = text.lstrip()
        if start.startswith(self._tags.opening):
            self.phase = ReasoningPhase.THINKING
            return start.removeprefix(self._tags.opening)
        if self._tags.opening.startswith(start):
            self._held = text
            return ""
        self.phase = ReasoningPhase.ANSWERING
        return text

    def _look_for_closing(self, text: str) -> tuple[str, str]:
        if not self._has_reasoned:
            text = text.lstrip()
        reasoning, closed, answer = text.partition(self._tags.closing)
        if closed:
            self.phase = ReasoningPhase.CLOSED
            return reasoning.rstrip(), answer
        reasoning = text[: start_of_partial_match(text, self._tags.closing)].rstrip()
        self._held = text[len(reasoning) :]
        self._has_reasoned |= bool(reasoning)
        return reasoning, ""
