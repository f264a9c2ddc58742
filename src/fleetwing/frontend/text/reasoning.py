"""Reasoning: the text between a pair of tags at the start of a reply."""

import sys
from collections.abc import Sequence
from enum import Enum, auto
from itertools import takewhile

from fleetwing.frontend.text.tags import ReasoningFormat, Tags, start_of_partial_match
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

    is_over = False  # Only a `ChannelParser` can tell.

    def __init__(
        self,
        format: ReasoningFormat,
        phase: ReasoningPhase,
        newlines: int | None = None,
        call_marker: str = "",
    ) -> None:
        """At most so many `newlines` are dropped before the answer. A `call_marker` also ends reasoning."""
        self.phase = phase
        self._newlines = sys.maxsize if newlines is None else newlines
        self._format = format
        self._closings = [text for text in (format.tags.closing, call_marker) if text]
        self._answer_closings = () if format.answer_opening else format.answer_closings
        self._held = ""
        self._has_reasoned = False

    def add(self, piece: str, token: int = -1) -> tuple[str, str]:
        """The reasoning and the answer that are now safe to show. Only the text counts, not its token."""
        text, self._held, reasoning = self._held + piece, "", ""
        if self.phase is ReasoningPhase.UNDECIDED:
            text = self._look_for_opening(text)
        if self.phase is ReasoningPhase.THINKING:
            reasoning, text = self._look_for_closing(text)
        if self.phase is ReasoningPhase.CLOSED:
            text = self._look_for_answer(text)
        if self.phase is ReasoningPhase.ANSWERING and self._answer_closings:
            shown = text.rstrip()  # With one more character, a whole closing is held as a partial one is.
            end = min(start_of_partial_match(shown, f"{each}.") for each in self._answer_closings)
            text, self._held = (text[:end], text[end:]) if end < len(shown) else (text, "")
        return reasoning, text

    def finish(self) -> tuple[str, str]:
        """What was held back for a tag that never came."""
        if self.phase is ReasoningPhase.THINKING:
            return self._held.rstrip(), ""
        return "", "" if self._held.rstrip() in self._answer_closings else self._held

    def _look_for_opening(self, text: str) -> str:
        start, opening = text.lstrip(), self._format.tags.opening
        if start.startswith(opening):
            self.phase = ReasoningPhase.THINKING
            return start.removeprefix(opening)
        if opening.startswith(start):
            self._held = text
            return ""
        self.phase = ReasoningPhase.ANSWERING
        return text

    def _look_for_closing(self, text: str) -> tuple[str, str]:
        if not self._has_reasoned:
            text = text.lstrip()
        if found := [at for closing in self._closings if (at := text.find(closing)) >= 0]:
            self.phase = ReasoningPhase.CLOSED
            return text[: min(found)].rstrip(), text[min(found) :].removeprefix(self._format.tags.closing)
        reasoning = text[: min(start_of_partial_match(text, closing) for closing in self._closings)].rstrip()
        self._held = text[len(reasoning) :]
        self._has_reasoned |= bool(reasoning)
        return reasoning, ""

    def _look_for_answer(self, text: str) -> str:
        dropped = min(len(text) - len(text.lstrip("\n")), self._newlines)
        self._newlines -= dropped
        text, opening = text[dropped:], self._format.answer_opening
        if opening and not self._answer_closings and text.startswith(opening):
            self._answer_closings = self._format.answer_closings
            return self._look_for_answer(text.removeprefix(opening))
        if not text or (not self._answer_closings and opening.startswith(text)):
            self._held = text
            return ""
        self.phase = ReasoningPhase.ANSWERING
        return text
