"""The guides that need no grammar: the thinking budget, and a request's own ways to stop."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fleetwing.engine.request import Guide
from fleetwing.frontend.text.detokenizer import ReplyParser
from fleetwing.frontend.text.reasoning import ReasoningPhase


@dataclass
class ThinkingBudgetGuide:
    """A guide that forces the end of the reasoning after an exact number of tokens.

    It counts from the token after the opening tag, or from the first if the prompt has opened the reasoning.
    """

    reader: ReplyParser
    budget: int  # the tokens that are left
    closing: Sequence[int]  # what is left to force once the budget is spent
    constraint: Guide | None  # of the reasoning and the answer
    # Of the answer alone. It takes over after a forced closing, which may cut a character in two and so
    # be more than `constraint` can follow.
    answer_constraint: Guide | None
    is_closing: bool = False

    def forced(self) -> Sequence[int]:
        if self._is_spent():
            return self.closing
        return self.constraint.forced() if self.constraint else ()

    def allowed(self) -> NDArray[np.int32] | None:
        return self.constraint.allowed() if self.constraint else None

    def accept(self, token: int) -> bool:
        if self._is_spent():
            self.reader.add(token)
            self.closing = self.closing[1:]
            self.is_closing = bool(self.closing)
            if not self.closing:
                self.constraint = self.answer_constraint and self.answer_constraint.fork()
            return False
        self.budget -= self._is_thinking()
        self.reader.add(token)
        return self.constraint is not None and self.constraint.accept(token)

    def fork(self) -> "ThinkingBudgetGuide":
        return replace(self, reader=self.reader.fork(), constraint=self.constraint and self.constraint.fork())

    def _is_thinking(self) -> bool:
        return self.reader.thinking is not None and self.reader.thinking.phase is ReasoningPhase.THINKING

    def _is_spent(self) -> bool:
        return self.is_closing or (self.budget == 0 and self._is_thinking())


@dataclass
class BeamStopGuide:
    """A guide that ends a beam at a stop string or a call. For samples, the output processor does that."""

    reader: ReplyParser
    inner: Guide | None

    def forced(self) -> Sequence[int]:
        return self.inner.forced() if self.inner else ()

    def allowed(self) -> NDArray[np.int32] | None:
        return self.inner.allowed() if self.inner else None

    def accept(self, token: int) -> bool:
        self.reader.add(token)
        is_complete = self.inner is not None and self.inner.accept(token)
        return is_complete or self.reader.is_over

    def fork(self) -> "BeamStopGuide":
        return BeamStopGuide(self.reader.fork(), self.inner and self.inner.fork())


@dataclass
class StopTokenGuide:
    """A guide that allows a request's stop tokens wherever a grammar allows the model's end of text."""

    inner: Guide
    eos_ids: Collection[int]
    stop_ids: Collection[int]

    def forced(self) -> Sequence[int]:
        return self.inner.forced()

    def allowed(self) -> NDArray[np.int32] | None:
        mask = self.inner.allowed()
        if mask is None or not any(int(mask[token // 32]) >> token % 32 & 1 for token in self.eos_ids):
            return mask
        bits = mask.view(np.uint32).copy()
        for token in self.stop_ids:
            bits[token // 32] |= 1 << token % 32
        return bits.view(np.int32)

    def accept(self, token: int) -> bool:
        return self.inner.accept(token)

    def fork(self) -> "StopTokenGuide":
        return replace(self, inner=self.inner.fork())
